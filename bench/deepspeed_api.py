"""Runs LLaMA-Factory on benchmark jobs twice: over DeepSpeed, and over shardfit's stand-in for it.

Prints both times and peaks of memory, and how far the curves are apart. Fails if they are further than run.py allows.
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

from measuring import PROGRAM, parse_arguments
from run import RANKS, TOLERANCES, curve_of, passes, run_peer, worst_deviation


def compare(folder: Path, job: str, environment: Path, extra: list[str], scratch: Path) -> bool:
    with mock.patch.dict(os.environ, PYTHONPATH=str(PROGRAM.parent / "deepspeed_api")):
        ours = run_peer(folder, job, RANKS[job], extra, environment, scratch / "ours")
    theirs = run_peer(folder, job, RANKS[job], extra, environment, scratch / "theirs")
    curves = curve_of(scratch / "ours"), curve_of(scratch / "theirs")
    apart = {field: worst_deviation(curves[0][field], curves[1][field]) for field in TOLERANCES}
    print(
        f"{job}: {ours.seconds:.1f} s against {theirs.seconds:.1f} s ({ours.seconds / theirs.seconds:.2f}), "
        f"{ours.mib:,} MiB against {theirs.mib:,} MiB ({ours.mib / theirs.mib:.0%}), "
        f"loss off by {apart['loss']:.4%}, norm by {apart['grad_norm']:.4%}"
    )
    return all(apart[field] <= tolerance for field, tolerance in TOLERANCES.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["mixed", "short"], help="default: mixed short")
    parser.add_argument("--peer-env", type=Path, required=True, help="the venv of LLaMA-Factory and DeepSpeed")
    parser.add_argument("--steps", type=int, help="stop after so many")
    arguments = parse_arguments(parser, sys.argv[1:])
    if unknown := set(arguments.jobs) - {"mixed", "accumulate", "short", "lora"}:
        parser.error(f"{unknown.pop()} is no job of LLaMA-Factory with DeepSpeed.")
    extra = [f"max_steps={arguments.steps}"] if arguments.steps else []
    checks = {job: partial(compare, arguments.folder, job, arguments.peer_env, extra) for job in arguments.jobs}
    verdicts = [passes(job, check) for job, check in checks.items()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
