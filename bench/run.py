"""Runs benchmark jobs with shardfit and, if it is installed, with the peer: LLaMA-Factory on DeepSpeed.

Prints time and memory, and how far shardfit's loss and gradient norm stray from the peer's recorded curves.
Fails if a run fails, or strays by more than 0.1% in loss or 1% in gradient norm. Words after `--` go to shardfit.
"""

import argparse
import math
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from measuring import RunFailed, output_of, parse_arguments, read_json, train

RANKS = {"mixed": 2, "accumulate": 2, "short": 2, "single": 1}
TOLERANCES = {"loss": 0.001, "grad_norm": 0.01}
ROW = "{:<11}{:>6}{:>10}{:>10}{:>9}{:>10}{:>10}{:>8}{:>11}{:>11}  {}"
HEADINGS = ("job", "ranks", "time, s", "peer, s", "speed-up", "MiB", "peer, MiB", "share", "loss off", "norm off", "")
PEER_ADVICE = """The peer is not run. To compare with it:
  python3 -m venv ~/lf && ~/lf/bin/pip install torch==2.11.0 torchvision==0.26.0 torchaudio==2.11.0 \\
      transformers==4.57.6 deepspeed==0.20.3 py-cpuinfo llamafactory==0.9.5
  PEER_ENV=~/lf make bench
"""


@dataclass(frozen=True)
class Cost:
    seconds: float  # train_runtime
    mib: int


def run_shardfit(folder: Path, job: str, ranks: int, extra: list[str], output: Path) -> Cost:
    # The peer runs on the CPU, so by default shardfit does too.
    device = [] if any(word.partition("=")[0] == "--device" for word in extra) else ["--device", "cpu"]
    mib = train(folder, [f"{job}.yaml", f"output_dir={output}", "--nproc", ranks, *device, *extra])
    return Cost(read_json(output / "train_results.json")["train_runtime"], mib)


def run_peer(folder: Path, job: str, ranks: int, environment: Path, output: Path) -> Cost:
    variables = {**os.environ, "PEER_ENV": str(environment.expanduser().resolve()), "OUT": str(output)}
    printed = output_of([folder / "peer", job, ranks], folder, variables)
    peak = re.search(r'"peak_mib": (\d+)', printed)
    if peak is None:
        raise RunFailed(f"The peer reported no memory: {printed}")
    return Cost(read_json(output / "train_results.json")["train_runtime"], int(peak[1]))


def worst_deviation(output: Path, field: str, recorded: list[float]) -> float:
    """Relative. Infinite if a step has no number."""
    history = read_json(output / "trainer_state.json")["log_history"]
    found = [entry[field] for entry in history if isinstance(entry.get(field), int | float)]
    if len(found) != len(recorded):
        return math.inf
    return float(max(abs(ours / theirs - 1) for ours, theirs in zip(found, recorded, strict=True)))


def compare(folder: Path, job: str, peer_environment: Path | None, extra: list[str], scratch: Path) -> bool:
    """Prints the job's row, and tells whether it kept to its curve."""
    ranks = RANKS[job]
    ours = run_shardfit(folder, job, ranks, extra, scratch / "shardfit")
    curve = read_json(folder / "curves.json")[job]
    deviations = {field: worst_deviation(scratch / "shardfit", field, curve[field]) for field in TOLERANCES}
    on_curve = all(deviations[field] <= tolerance for field, tolerance in TOLERANCES.items())

    time, memory = [f"{ours.seconds:.1f}", "-", "-"], [f"{ours.mib:,}", "-", "-"]
    if peer_environment is not None:
        peer = run_peer(folder, job, ranks, peer_environment, scratch / "peer")
        time[1:] = [f"{peer.seconds:.1f}", f"{peer.seconds / ours.seconds:.2f}x"]
        memory[1:] = [f"{peer.mib:,}", f"{ours.mib / peer.mib:.0%}"]
    strays = [f"{deviation:.4%}" for deviation in deviations.values()]
    print(ROW.format(job, ranks, *time, *memory, *strays, "" if on_curve else "OFF THE CURVE").rstrip(), flush=True)
    return on_curve


def main() -> int:
    words = sys.argv[1:]
    border = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(RANKS), help=f"default: {' '.join(RANKS)}")
    parser.add_argument(
        "--peer-env", type=Path, default=os.environ.get("PEER_ENV") or None, help="the peer's venv (default: $PEER_ENV)"
    )
    arguments = parse_arguments(parser, words[:border])
    if unknown := [job for job in arguments.jobs if job not in RANKS]:
        parser.error(f"unknown job {unknown[0]}. Choose from {', '.join(RANKS)}.")
    if arguments.peer_env is None:
        print(PEER_ADVICE, file=sys.stderr)
    elif not (arguments.peer_env.expanduser() / "bin/python").exists():
        parser.error(f"{arguments.peer_env} is not a Python environment.")

    print(ROW.format(*HEADINGS).rstrip(), flush=True)
    good = True
    for job in arguments.jobs:
        with tempfile.TemporaryDirectory(prefix="shardfit-bench-") as scratch:
            try:
                good &= compare(arguments.folder, job, arguments.peer_env, words[border + 1 :], Path(scratch))
            except RunFailed as failure:
                print(f"{job} failed:\n{failure}", file=sys.stderr)
                good = False
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
