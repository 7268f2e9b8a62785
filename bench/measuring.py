"""What the benchmarks share: their arguments, and running a command while its memory is watched."""

import argparse
import atexit
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from workloads import write_jobs

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = Path(os.environ.get("SHARDFIT_PROGRAM", ROOT / "build/shardfit")).resolve()

Result = TypeVar("Result")


class RunFailed(Exception):
    """Its text is the end of what the run printed."""


@dataclass(frozen=True)
class Usage:
    seconds: float
    mib: int  # The peak of all its processes together.


def parse_arguments(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Adds --folder, the jobs' folder, and ends the script unless the jobs and the program are there."""
    parser.add_argument("--folder", type=Path, help="has other jobs of the same names (default: those of workloads.py)")
    arguments = parser.parse_args(words)
    if arguments.folder is None:
        arguments.folder = Path(tempfile.mkdtemp(prefix="shardfit-jobs-"))
        atexit.register(shutil.rmtree, arguments.folder)
        write_jobs(arguments.folder)
    arguments.folder = arguments.folder.resolve()
    if not (arguments.folder / "mixed.yaml").exists():
        parser.error(f"{arguments.folder} has no mixed.yaml, so it is no folder of benchmark jobs.")
    if not PROGRAM.exists():
        parser.error(f"{PROGRAM} is missing. Run `make build`.")
    return arguments


def parse_cases(parser: argparse.ArgumentParser, known: Collection[str]) -> argparse.Namespace:
    """As parse_arguments, for a script whose command line names some of its `cases`."""
    parser.add_argument("cases", nargs="*", default=list(known), help="default: all")
    arguments = parse_arguments(parser, sys.argv[1:])
    if unknown := [name for name in arguments.cases if name not in known]:
        parser.error(f"unknown case {unknown[0]}. Choose from {', '.join(known)}.")
    return arguments


def run_cases(names: Sequence[str], meets_limit: Callable[[str, Path], bool]) -> int:
    """Gives each case a scratch folder, and returns the exit status. A run that fails ends the script."""
    missed = []
    for name in names:
        with tempfile.TemporaryDirectory(prefix="shardfit-bench-") as scratch:
            try:
                if not meets_limit(name, Path(scratch)):
                    missed.append(name)
            except RunFailed as failure:
                sys.exit(str(failure))
    if missed:
        print(f"missed: {', '.join(missed)}")
    return 1 if missed else 0


def output_of(command: Sequence[object], folder: Path, env: dict[str, str] | None = None) -> str:
    result = subprocess.run([str(word) for word in command], cwd=folder, env=env, capture_output=True, text=True)
    if result.returncode != 0:
        raise RunFailed("\n".join((result.stdout + result.stderr).splitlines()[-20:]))
    return result.stdout


def held_kib(pid: int) -> int:
    """Of a process and its descendants: anonymous and shared memory. Linux can drop mapped files, so not those."""

    def field(file: str, name: str) -> int:
        return int(Path(f"/proc/{pid}/{file}").read_text().partition(f"\n{name}:")[2].split()[0])

    with contextlib.suppress(OSError, IndexError):  # It has ended.
        # smaps_rollup walks the page tables, which takes time from the run.
        shared = field("smaps_rollup", "Pss_Shmem") if field("status", "RssShmem") > 1 << 14 else 0
        children = " ".join(file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children")).split()
        return field("status", "RssAnon") + shared + sum(held_kib(int(child)) for child in children)
    return 0


def usage_of(command: Sequence[object], folder: Path, env: dict[str, str] | None = None) -> Usage:
    began, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        run = subprocess.Popen([str(word) for word in command], cwd=folder, env=env, stdout=log, stderr=log)
        while run.poll() is None:
            peak = max(peak, held_kib(run.pid))
            time.sleep(0.25)
        if run.returncode != 0:
            log.seek(0)
            raise RunFailed("".join(log.readlines()[-20:]))
    return Usage(time.perf_counter() - began, peak // 1024)


def train(folder: Path, arguments: Sequence[object]) -> int:
    """Returns the peak memory of all the run's processes together, in MiB."""
    return usage_of([PROGRAM, "train", *arguments], folder).mib


def with_stolen_share(run: Callable[[], Result]) -> tuple[Result, float]:
    """Also returns the share of all cores' time that the hypervisor took meanwhile."""

    def ticks() -> list[int]:
        return [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]  # The last are the stolen ones.

    before = ticks()
    result = run()
    passed = [now - then for now, then in zip(ticks(), before, strict=True)]
    return result, passed[-1] / max(sum(passed), 1)


def read_json(file: Path) -> Any:
    return json.loads(file.read_text())
