"""The job of the checkpoint fixture, in a folder of its own. A run takes well under a second."""

import json
import shutil

import program

FIXTURE = program.ROOT / "tests/fixtures/checkpoint-v1"
ENDLESS = ("max_steps=10000000", "save_steps=5000000", "lr_scheduler_type=constant", "learning_rate=1e-5")


class SmallJob:
    """Eight steps, with checkpoints after the fourth and the last."""

    def __init__(self, folder):
        self.folder = shutil.copytree(FIXTURE, folder)
        self.output = folder / "out"

    def started(self, *keys, **options):
        words = ("train", "job.yaml", "--device", "cpu", "output_dir=out", *keys)
        return program.started(*words, cwd=self.folder, **options)

    def run(self, *words, status=0, **options):
        """Returns what it printed."""
        result = program.run(*words, cwd=self.folder, check=False, **options)
        assert result.returncode == status, result.stderr
        return program.only_error(result) if status else result.stderr

    def train(self, *keys, **options):
        return self.run("train", "job.yaml", "--device", "cpu", "output_dir=out", *keys, **options)

    def lines(self):
        """Of the log, but for one that is half written."""
        log = self.output / "trainer_log.jsonl"
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    def losses(self):
        return {line["current_steps"]: line["loss"] for line in self.lines() if "loss" in line}

    def read(self, name):
        return (self.output / name).read_text()

    def put(self, name, text="mine"):
        (self.output / name).parent.mkdir(parents=True, exist_ok=True)
        (self.output / name).write_text(text)
