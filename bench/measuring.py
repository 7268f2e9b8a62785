"""Runs shardfit under the measure.py of a folder of benchmark jobs."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = Path(os.environ.get("SHARDFIT_PROGRAM", ROOT / "build/shardfit")).resolve()

Result = TypeVar("Result")


class RunFailed(Exception):
    """Its text is the end of what the run printed."""


def parse_arguments(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Adds --folder, and ends the script unless that folder and the program are there."""
    parser.add_argument(
        "--folder", type=Path, default=ROOT.parent / "shared/bench", help="holds measure.py (default: ../shared/bench)"
    )
    arguments = parser.parse_args(words)
    arguments.folder = arguments.folder.resolve()
    if not (arguments.folder / "measure.py").exists():
        parser.error(f"{arguments.folder} has no measure.py. Name the folder of benchmark jobs with --folder.")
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


def train(folder: Path, arguments: Sequence[object]) -> int:
    """Returns the peak memory of all the run's processes together, in MiB."""
    printed = output_of([sys.executable, "measure.py", PROGRAM, "train", *arguments], folder)
    return int(json.loads(printed.splitlines()[-1])["peak_mib"])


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
