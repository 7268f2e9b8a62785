"""Runs benchmark jobs with shardfit and, if it is installed, with the peer: LLaMA-Factory or ms-swift on DeepSpeed.

Prints time and memory; the limit, which is the time that the job's necessary arithmetic takes at this machine's rate of
matrix products; and how far shardfit's loss and gradient norm stray from the peer's curve, if one is recorded. "stolen"
is the share of the cores' time that a hypervisor gave to others, during shardfit's run and during the peer's.
Fails if a run fails, or strays by more than 0.1% in loss or 1% in gradient norm. Words after `--` go to shardfit.
"""

import argparse
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from limit import Rates, measure_rates
from measuring import PROGRAM, RunFailed, output_of, parse_arguments, read_json, train, with_stolen_share

RANKS = {"mixed": 2, "tuned": 2, "accumulate": 2, "short": 2, "single": 1, "lora": 2, "embedding": 2}
# "tuned" is `mixed` again, beside the peer at its fastest: without DeepSpeed, padding or recomputation.
TUNED = ["disable_gradient_checkpointing=true", "per_device_train_batch_size=1", "gradient_accumulation_steps=8"]
EMBEDDING_ROWS = 16  # As many as the folder's `peer` script makes.
TOLERANCES = {"loss": 0.001, "grad_norm": 0.01}
FIRST_LOSS_TOLERANCE = 1e-5
HEADINGS = (
    *("job", "time, s", "planned, s", "peer, s", "speed-up", "limit, s", "of limit", "BLAS limit, s"),
    *("MiB", "peer, MiB", "share", "loss off", "norm off", "stolen"),
)
PEER_ADVICE = """A peer is not run. To compare with both:
  common="torch==2.11.0 torchvision==0.26.0 transformers==4.57.6 deepspeed==0.20.3 py-cpuinfo"
  python3 -m venv ~/lf && ~/lf/bin/pip install $common torchaudio==2.11.0 llamafactory==0.9.5
  python3 -m venv ~/swift && ~/swift/bin/pip install $common ms-swift==4.6.0
  PEER_ENV=~/lf SWIFT_ENV=~/swift make bench
"""


@dataclass(frozen=True)
class Cost:
    seconds: float  # train_runtime
    mib: int


def embedding_rows(folder: Path, count: int) -> list[str]:
    return output_of([sys.executable, "embedding_rows.py", count], folder).splitlines(keepends=True)


def embedding_job(folder: Path, rows: list[str], output: Path) -> list[object]:
    """Writes the rows beside `output`, and returns the flags that both trainers take."""
    file = output.with_suffix(".jsonl")
    file.write_text("".join(rows))
    return [*(folder / "embedding.args").read_text().split(), "--dataset", file, "--output_dir", output]


def peak_mib(printed: str) -> int:
    """From the line that measure.py prints."""
    peak = re.search(r'"peak_mib": (\d+)', printed)
    if peak is None:
        raise RunFailed(f"The run reported no memory: {printed}")
    return int(peak[1])


def run_shardfit(folder: Path, job: str, ranks: int, extra: list[str], output: Path) -> Cost:
    # The peer runs on the CPU, so by default shardfit does too.
    device = [] if any(word.partition("=")[0] == "--device" for word in extra) else ["--device", "cpu"]
    resources = ["--nproc", ranks, *device, *extra]
    if job == "embedding":
        flags = embedding_job(folder, embedding_rows(folder, EMBEDDING_ROWS), output)
        mib = peak_mib(output_of([sys.executable, "measure.py", PROGRAM, "sft", *flags, *resources], folder))
    else:
        mib = train(folder, [f"{job}.yaml", f"output_dir={output}", *resources])
    return Cost(read_json(output / "train_results.json")["train_runtime"], mib)


def first_logged(output: Path, field: str) -> float:
    """From the log of a run with ms-swift's layout."""
    for line in (output / "logging.jsonl").read_text().splitlines():
        if field in (record := json.loads(line)):
            return float(record[field])
    raise RunFailed(f"{output}/logging.jsonl has no {field}.")


def run_peer(folder: Path, job: str, ranks: int, environment: Path, output: Path) -> Cost:
    arguments = ["single", ranks, *TUNED] if job == "tuned" else [job, ranks]
    variables = {**os.environ, "PEER_ENV": str(environment.expanduser().resolve()), "OUT": str(output)}
    mib = peak_mib(output_of([folder / "peer", *arguments], folder, variables))
    if job == "embedding":
        return Cost(first_logged(output, "train_runtime"), mib)
    return Cost(read_json(output / "train_results.json")["train_runtime"], mib)


def worst_deviation(output: Path, field: str, recorded: list[float]) -> float:
    """Relative. Infinite if a step has no number."""
    history = read_json(output / "trainer_state.json")["log_history"]
    found = [entry[field] for entry in history if isinstance(entry.get(field), int | float)]
    if len(found) != len(recorded):
        return math.inf
    return float(max(abs(ours / theirs - 1) for ours, theirs in zip(found, recorded, strict=True)))


def print_row(cells: Sequence[str], remark: str = "") -> None:
    padded = [cell.rjust(max(len(heading), 7)) for cell, heading in zip(cells[1:], HEADINGS[1:], strict=True)]
    print("  ".join([cells[0].ljust(10), *padded, remark]).rstrip(), flush=True)


def limit_cells(output: Path, seconds: float, rates: list[Rates]) -> list[str]:
    """`rates` are from before and after the run. The higher ones count, so that noise does not flatter the run."""
    flops = read_json(output / "train_results.json")["total_flos"]
    blas = flops / max(rate.blas for rate in rates)
    limit = min(blas, flops / max(rate.own for rate in rates))
    return [f"{limit:.1f}", f"{limit / seconds:.0%}", f"{blas:.1f}"]


def compare(folder: Path, job: str, peer_environment: Path | None, extra: list[str], scratch: Path) -> bool:
    """Prints the job's row, and tells whether it kept to its curve."""
    ranks = RANKS[job]
    own_job = "mixed" if job == "tuned" else job
    output = scratch / "shardfit"
    rates = [measure_rates()]
    ours, stolen = with_stolen_share(lambda: run_shardfit(folder, own_job, ranks, extra, output))
    shares_stolen = [stolen]
    rates.append(measure_rates())
    curve = read_json(folder / "curves.json").get(own_job)
    deviations = {field: worst_deviation(output, field, curve[field]) for field in TOLERANCES if curve}
    on_curve = all(deviation <= TOLERANCES[field] for field, deviation in deviations.items())
    planned = read_json(output / "plan.json")["step_seconds"] * read_json(output / "trainer_state.json")["global_step"]

    time, memory = [f"{ours.seconds:.1f}", f"{planned:.1f}", "-", "-"], [f"{ours.mib:,}", "-", "-"]
    if peer_environment is not None:
        peer, stolen = with_stolen_share(lambda: run_peer(folder, job, ranks, peer_environment, scratch / "peer"))
        shares_stolen.append(stolen)
        time[2:] = [f"{peer.seconds:.1f}", f"{peer.seconds / ours.seconds:.2f}x"]
        memory[1:] = [f"{peer.mib:,}", f"{ours.mib / peer.mib:.0%}"]
    strays = [f"{deviation:.4%}" for deviation in deviations.values()] or ["-", "-"]
    limits = limit_cells(output, ours.seconds, rates)
    remarks = [] if on_curve else ["OFF THE CURVE"]
    if extra:
        remarks.append(f"shardfit alone had {' '.join(extra)}")
    print_row(
        [job, *time, *limits, *memory, *strays, "/".join(f"{share:.0%}" for share in shares_stolen)], "; ".join(remarks)
    )
    return on_curve


def compare_first_loss(folder: Path, environment: Path, scratch: Path) -> bool:
    """One step of the embedding job on one rank. Its four short rows are one batch, so their order does not matter."""
    by_size = sorted(embedding_rows(folder, 128), key=len)
    rows = [next(row for row in by_size if len(json.loads(row)["negative_messages"]) == count) for count in (2, 5)]
    rows += [row for row in by_size if row not in rows][:2]

    def flags(name: str) -> list[object]:
        words = embedding_job(folder, rows, scratch / name)
        del words[words.index("--deepspeed") : words.index("--deepspeed") + 2]  # It needs a launcher in ms-swift.
        return words

    output_of([PROGRAM, "sft", *flags("shardfit"), "--nproc", 1, "--device", "cpu"], folder)
    output_of(
        [environment.expanduser().absolute() / "bin/python", "peer_entry.py", *flags("peer"), "--use_cpu", "true"],
        folder,
    )
    good = True
    for field, tolerance in {**TOLERANCES, "loss": FIRST_LOSS_TOLERANCE}.items():
        ours, theirs = (first_logged(scratch / name, field) for name in ("shardfit", "peer"))
        deviation = abs(ours / theirs - 1)
        good &= deviation <= tolerance
        verdict = "" if deviation <= tolerance else "  DIFFERENT"
        print(f"{field:<10} shardfit {ours:.8f}  ms-swift {theirs:.8f}  off by {deviation:.1e}{verdict}")
    return good


def passes(name: str, check: Callable[[Path], bool]) -> bool:
    """Gives `check` a scratch folder."""
    with tempfile.TemporaryDirectory(prefix="shardfit-bench-") as scratch:
        try:
            return check(Path(scratch))
        except RunFailed as failure:
            print(f"{name} failed:\n{failure}", file=sys.stderr)
            return False


def main() -> int:
    words = sys.argv[1:]
    border = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(RANKS), help=f"default: {' '.join(RANKS)}")
    for flag, variable, peer in (("--peer-env", "PEER_ENV", "LLaMA-Factory"), ("--swift-env", "SWIFT_ENV", "ms-swift")):
        default = os.environ.get(variable) or None
        parser.add_argument(flag, type=Path, default=default, help=f"the venv of {peer} (default: ${variable})")
    parser.add_argument(
        "--first-loss",
        action="store_true",
        help="only compare one step of the embedding job with ms-swift, on one rank",
    )
    arguments = parse_arguments(parser, words[:border])
    if unknown := [job for job in arguments.jobs if job not in RANKS]:
        parser.error(f"unknown job {unknown[0]}. Choose from {', '.join(RANKS)}.")
    for environment in (arguments.peer_env, arguments.swift_env):
        if environment is not None and not (environment.expanduser() / "bin/python").exists():
            parser.error(f"{environment} is not a Python environment.")

    if arguments.first_loss:
        if arguments.swift_env is None:
            parser.error("--first-loss runs ms-swift. Name its venv with --swift-env or SWIFT_ENV.")
        return 0 if passes("embedding", partial(compare_first_loss, arguments.folder, arguments.swift_env)) else 1

    peers = {job: arguments.swift_env if job == "embedding" else arguments.peer_env for job in arguments.jobs}
    if None in peers.values():
        print(PEER_ADVICE, file=sys.stderr)
    print_row(HEADINGS)
    extra = words[border + 1 :]
    verdicts = [passes(job, partial(compare, arguments.folder, job, peers[job], extra)) for job in arguments.jobs]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
