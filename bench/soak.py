"""Kills a random rank with SIGKILL, again and again, during steps, saves and pruning.

Every restart must resume from the newest checkpoint, and the run must end with the weights and the losses of one that
nobody disturbed, bit for bit. The job is the tiny one of the checkpoint fixture, so that a restart takes a second.
"""

import argparse
import collections
import contextlib
import ctypes
import json
import os
import random
import select
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from measuring import PROGRAM, ROOT, read_json

JOB_FOLDER = ROOT / "tests/fixtures/checkpoint-v1"
SAVE_STEPS = 3
ENDLESS = 10**6  # The schedule does not depend on the run's length, which is settled after the last kill.
KEYS = [f"save_steps={SAVE_STEPS}", "save_total_limit=2", "lr_scheduler_type=inverse_sqrt", "warmup_steps=4"]
TIMEOUT_SECONDS = 120

# The name that appears in the output folder as each moment begins.
SIGNS = {"save": ".partial", "pruning": ".removed"}
IN_MOVED_TO, IN_CREATE = 0x80, 0x100


class SoakFailed(Exception):
    pass


@contextlib.contextmanager
def watching(folder: Path) -> Iterator[int]:
    """An inotify descriptor. Pruning takes under a millisecond, which polling would miss."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor = libc.inotify_init1(os.O_CLOEXEC)
    if descriptor < 0 or libc.inotify_add_watch(descriptor, os.fsencode(folder), IN_CREATE | IN_MOVED_TO) < 0:
        raise OSError(ctypes.get_errno(), "inotify")
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def new_checkpoint_names(descriptor: int, run: subprocess.Popen[bytes]) -> Iterator[str]:
    """Of checkpoints, whole or hidden, as they appear, for as long as the run lasts."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while run.poll() is None and time.monotonic() < deadline:
        events = os.read(descriptor, 1 << 16) if select.select([descriptor], [], [], 0.2)[0] else b""
        while events:
            (length,) = struct.unpack_from("I", events, 12)
            name, events = events[16 : 16 + length].rstrip(b"\0").decode(), events[16 + length :]
            if "checkpoint-" in name:
                yield name


def children_of(pid: int) -> list[int]:
    return sorted(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


class LoggedRuns:
    """Runs one command at a time in the job's folder, and shows what it printed if a requirement fails."""

    def __init__(self, folder: Path) -> None:
        self.log = folder / "stderr.txt"

    @contextlib.contextmanager
    def running(self, *command: object) -> Iterator[subprocess.Popen[bytes]]:
        words = [str(word) for word in command]
        with (
            self.log.open("w") as log,
            subprocess.Popen(words, cwd=JOB_FOLDER, stdout=log, stderr=log, start_new_session=True) as run,
        ):
            try:
                yield run
            finally:
                if run.poll() is None:
                    os.killpg(run.pid, signal.SIGKILL)

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise SoakFailed(f"{problem}. The run printed:\n{self.log.read_text()}")


class Soak(LoggedRuns):
    def __init__(self, folder: Path, ranks: int, keys: list[str]) -> None:
        super().__init__(folder)
        self.folder, self.ranks, self.keys = folder, ranks, keys
        self.output = folder / "disturbed"
        self.output.mkdir(parents=True, exist_ok=True)

    def started(self, output: Path, *keys: str) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
        command = [PROGRAM, "train", "job.yaml", "--device", "cpu", "--nproc", self.ranks, f"output_dir={output}"]
        return self.running(*command, *KEYS, *self.keys, *keys)

    def newest_step(self) -> int:
        return max((int(folder.name.split("-")[1]) for folder in self.output.glob("checkpoint-*")), default=0)

    def require_resumed(self, step: int) -> None:
        printed = self.log.read_text()
        self.require("damaged" not in printed, "a kill has damaged a checkpoint")
        self.require(step == 0 or f"checkpoint-{step}, after step" in printed, f"it did not resume at step {step}")

    def kill_once(self, chance: random.Random) -> str:
        """Returns the moment at which the run died, as the folder shows it."""
        aim = chance.choice(["step", "save", "pruning"])
        victim = 0 if aim == "pruning" else chance.randrange(self.ranks)  # Only rank 0 prunes.
        share, step = chance.random(), self.newest_step()
        with watching(self.output) as descriptor, self.started(self.output, f"max_steps={ENDLESS}") as run:
            names = new_checkpoint_names(descriptor, run)
            # A first save shows that the run is under way, and how long things take on this machine.
            self.require(any(name.endswith(SIGNS["save"]) for name in names), "the run did not get going")
            began = time.monotonic()
            ranks = children_of(run.pid) or [run.pid]
            self.require(any(not name.startswith(".") for name in names), "the run saved nothing")
            saved = time.monotonic()
            self.require(any(name.endswith(SIGNS["save"]) for name in names), "the run did not go on")
            seconds = {"save": saved - began, "step": time.monotonic() - saved, "pruning": 0}[aim]
            if aim == "step":
                any(not name.startswith(".") for name in names)
            elif aim == "pruning":
                any(name.endswith(SIGNS["pruning"]) for name in names)
            if seconds > 0:
                time.sleep(share * seconds)
            os.kill(ranks[victim], signal.SIGKILL)
            self.require(run.wait(TIMEOUT_SECONDS) != 0, "the run outlived its rank")
        self.require_resumed(step)
        left = [path.suffix for path in self.output.glob(".checkpoint-*")]
        return next((moment for moment, sign in SIGNS.items() if sign in left), "step")

    def finish_and_compare(self) -> int:
        """Returns the run's steps."""
        resumed = self.newest_step()
        steps = resumed + 2 * SAVE_STEPS + 1
        undisturbed = self.folder / "undisturbed"
        with self.started(self.output, f"max_steps={steps}") as run:
            self.require(run.wait() == 0, "the last restart failed")
        self.require_resumed(resumed)
        with self.started(undisturbed, f"max_steps={steps}", "save_strategy=no", "overwrite_output_dir=true") as run:
            self.require(run.wait() == 0, "the undisturbed run failed")

        def outcome(output: Path) -> tuple[list[bytes], list[float]]:
            history = read_json(output / "trainer_state.json")["log_history"]
            weights = [file.read_bytes() for file in sorted(output.glob("*.safetensors"))]
            return weights, [entry["loss"] for entry in history if "loss" in entry]

        (weights, losses), (expected_weights, expected_losses) = outcome(self.output), outcome(undisturbed)
        self.require(len(weights) > 0 and weights == expected_weights, "the weights differ")
        self.require(len(losses) == steps and losses == expected_losses, "the logged losses differ")
        self.require(len(list(self.output.glob("*checkpoint-*"))) == 2, "more than the last two checkpoints are left")
        return steps


def soak(arguments: argparse.Namespace, folder: Path) -> None:
    job = Soak(folder.resolve(), arguments.nproc, arguments.keys)
    record = folder / "kills.json"
    moments: list[str] = read_json(record) if record.exists() else []
    deadline = time.monotonic() + arguments.seconds
    while len(moments) < arguments.kills:
        if time.monotonic() > deadline:
            print(f"Paused after {len(moments)} of {arguments.kills} kills. Run it again with the same --folder.")
            return
        moments.append(job.kill_once(random.Random(f"{arguments.seed} {len(moments)}")))
        record.write_text(json.dumps(moments))
    steps = job.finish_and_compare()
    counts = collections.Counter(moments)
    print(
        f"{len(moments)} kills: {counts['step']} in a step, {counts['save']} in a save, {counts['pruning']} in pruning."
    )
    print(f"Every restart resumed. After {steps} steps the weights and the losses equal the undisturbed run's.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="changes to the job, such as bf16=true")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="chooses the ranks and the moments")
    parser.add_argument("--folder", type=Path, help="keeps the run there, and goes on with one that was paused")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="pauses after this long")
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as temporary:
            soak(arguments, arguments.folder or Path(temporary))
    except SoakFailed as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
