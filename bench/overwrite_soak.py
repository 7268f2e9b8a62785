"""Kills a job that has overwrite_output_dir with SIGKILL, and starts it again as a scheduler or torchrun would.

After every kill, each checkpoint in the folder must be whole, and the newest that any start has saved must be among
them. The kills fall in the start-up and around the first saves, where an earlier run's checkpoints are replaced.
"""

import argparse
import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import PROGRAM, read_json
from soak import ENDLESS, KEYS, TIMEOUT_SECONDS, LoggedRuns, SoakFailed, children_of, new_checkpoint_names, watching

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--no-python"]
KILLS_PER_TORCHRUN = 10
MOST_NAMES_AWAITED = 7  # By then a start has saved, replaced the earlier run and saved again.
LONGEST_DELAY_SECONDS = 0.002

Age = tuple[int, int]  # A checkpoint's run and step. The greater is the newer.


def is_alive(pid: int) -> bool:
    with contextlib.suppress(OSError):
        states = [(task / "stat").read_text().rsplit(") ", 1)[1][0] for task in Path(f"/proc/{pid}/task").iterdir()]
        return any(state not in "ZX" for state in states)
    return Path(f"/proc/{pid}").exists()


class OverwriteSoak(LoggedRuns):
    def __init__(self, folder: Path, ranks: int, torchrun: bool, seed: int) -> None:
        super().__init__(folder)
        self.output = folder / "output"
        self.output.mkdir()
        self.ranks, self.torchrun = ranks, torchrun
        self.chance = random.Random(seed)
        self.newest: Age = (0, 0)
        self.start_up_seconds = 0.0

    def started(self, *keys: str, torchrun: bool = False) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
        launcher = [*TORCHRUN, "--nproc-per-node", self.ranks, "--max-restarts", KILLS_PER_TORCHRUN] if torchrun else []
        job = [PROGRAM, "train", "job.yaml", "--device", "cpu", f"nproc={self.ranks}", f"output_dir={self.output}"]
        return self.running(*launcher, *job, *KEYS, *keys)

    def age_if_whole(self, checkpoint: Path) -> Age:
        manifest = read_json(checkpoint / "shardfit/manifest.json")
        for file in manifest["files"]:
            path = checkpoint / file["name"]
            self.require(path.exists() and path.stat().st_size == file["bytes"], f"{path} is not whole")
        return manifest["provenance"]["run"], manifest["state"]["step"]

    def ranks_of(self, run: subprocess.Popen[bytes]) -> list[int]:
        if self.ranks == 1 and not self.torchrun:
            return [run.pid]
        while len(ranks := [*filter(is_alive, children_of(run.pid))]) < self.ranks:
            self.require(run.poll() is None, "the launcher has ended")
            time.sleep(0.005)
        return ranks

    def kill_once(self, run: subprocess.Popen[bytes], restarted: bool) -> None:
        awaited = self.chance.randint(0 if self.start_up_seconds else 2, MOST_NAMES_AWAITED)
        began = time.monotonic()
        with watching(self.output) as descriptor:
            run.send_signal(signal.SIGCONT)
            names = list(itertools.islice(new_checkpoint_names(descriptor, run), awaited))
        self.require(len(names) == awaited, "the run did not get going")
        self.start_up_seconds = self.start_up_seconds or time.monotonic() - began
        time.sleep(self.chance.random() * (LONGEST_DELAY_SECONDS if awaited else self.start_up_seconds / 2))

        ranks = self.ranks_of(run)
        if self.torchrun:
            run.send_signal(signal.SIGSTOP)  # So that the folder can be looked at before the restart.
        self.chance.shuffle(ranks)
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank, signal.SIGKILL)
        while any(map(is_alive, ranks)):
            time.sleep(0.005)

        newest = max(map(self.age_if_whole, self.output.glob("checkpoint-*")), default=(0, 0))
        saved = [int(name.removeprefix("checkpoint-")) for name in names if not name.startswith(".")]
        self.require(newest >= self.newest, f"the newest checkpoint was {self.newest}, and is {newest}")
        self.require(not saved or (newest > self.newest and newest[1] >= saved[-1]), f"{names} appeared, and are gone")
        self.require(not restarted or newest[0] == self.newest[0], "a restart began afresh")
        self.newest = newest

    def run(self, kills: int) -> None:
        for done in range(0, kills, per_launch := KILLS_PER_TORCHRUN if self.torchrun else 1):
            earlier_run = self.newest[0]
            with self.started("overwrite_output_dir=true", f"max_steps={ENDLESS}", torchrun=self.torchrun) as run:
                for _ in range(min(per_launch, kills - done)):
                    self.kill_once(run, restarted=self.newest[0] != earlier_run)

        step = self.newest[1]
        with self.started("resume_from_checkpoint=true", f"max_steps={step + 1}") as run:
            self.require(run.wait(TIMEOUT_SECONDS) == 0, "the last resume failed")
        self.require(f"checkpoint-{step}, after step" in self.log.read_text(), f"it did not resume at step {step}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--nproc", type=int, default=1)
    parser.add_argument("--torchrun", action="store_true", help="torchrun restarts the ranks, and is itself relaunched")
    parser.add_argument("--seed", type=int, default=0, help="chooses the moments")
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            OverwriteSoak(Path(folder), arguments.nproc, arguments.torchrun, arguments.seed).run(arguments.kills)
    except SoakFailed as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 1
    print(f"None of {arguments.kills} kills left the folder without the newest whole checkpoint.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
