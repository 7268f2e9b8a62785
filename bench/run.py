"""Runs benchmark jobs with shardfit and, if it is installed, with the peer: LLaMA-Factory or ms-swift on DeepSpeed.

Prints time and memory; MFU, which is the job's necessary arithmetic per second over the cores' peak rate of multiplying
and adding; and how far shardfit's loss and gradient norm stray from the peer's curve: that in the folder's curves.json,
or else that of the peer's run. "stolen" is the share of the cores' time that a hypervisor gave to others, during
shardfit's run and during the peer's.
Fails if a run fails, or strays by more than 0.1% in loss or 1% in gradient norm. Words after `--` go to shardfit.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from limit import Rates, measure_rates
from measuring import PROGRAM, RunFailed, output_of, parse_arguments, read_json, train, usage_of, with_stolen_share
from workloads import EMBEDDING_FLAGS, embedding_rows

RANKS = {
    "mixed": 2,
    "tuned": 2,
    "accumulate": 2,
    "short": 2,
    "single": 1,
    "lora": 2,
    "qlora": 1,
    "dpo": 2,
    "embedding": 2,
}
# "tuned" is `mixed` again, beside the peer at its fastest: without DeepSpeed, padding or recomputation.
TUNED = ["disable_gradient_checkpointing=true", "per_device_train_batch_size=1", "gradient_accumulation_steps=8"]
RANDOM_START = ("lora", "qlora", "embedding")  # The trainers draw adapters and order rows in their own ways.
PEER = Path(__file__).resolve().with_name("peer.py")
TOLERANCES = {"loss": 0.001, "grad_norm": 0.01}
FIRST_LOSS_TOLERANCE = 1e-5
HEADINGS = (
    *("job", "time, s", "planned, s", "peer, s", "speed-up", "peak GFLOP/s", "MFU", "GEMM's MFU"),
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


def embedding_job(rows: list[dict[str, object]], output: Path) -> list[object]:
    """Writes the rows beside `output`, and returns the flags that both trainers take."""
    file = output.with_suffix(".jsonl")
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [*EMBEDDING_FLAGS, "--dataset", file, "--output_dir", output]


def run_shardfit(folder: Path, job: str, ranks: int, extra: list[str], output: Path) -> Cost:
    # The peer runs on the CPU, so by default shardfit does too.
    device = [] if any(word.partition("=")[0] == "--device" for word in extra) else ["--device", "cpu"]
    resources = ["--nproc", ranks, *device, *extra]
    if job == "embedding":
        flags = embedding_job(embedding_rows(), output)
        mib = usage_of([PROGRAM, "sft", *flags, "--deepspeed", "zero2", *resources], folder).mib
    else:
        mib = train(folder, [f"{job}.yaml", f"output_dir={output}", *resources])
    return Cost(read_json(output / "train_results.json")["train_runtime"], mib)


def first_logged(output: Path, field: str) -> float:
    """From the log of a run with ms-swift's layout."""
    for line in (output / "logging.jsonl").read_text().splitlines():
        if field in (record := json.loads(line)):
            return float(record[field])
    raise RunFailed(f"{output}/logging.jsonl has no {field}.")


def call_peer(environment: Path, ranks: int, words: list[object], folder: Path) -> int:
    """Returns the peak memory in MiB."""
    programs = environment.expanduser().absolute() / "bin"
    variables = {
        **os.environ,
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",  # DeepSpeed compiles its operators with its own ninja.
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks)),
    }
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node", ranks] if ranks > 1 else []
    return usage_of([programs / "python", *launcher, PEER, *words], folder, variables).mib


def run_peer(folder: Path, job: str, ranks: int, extra: list[str], environment: Path, output: Path) -> Cost:
    if job == "embedding":
        flags = [*embedding_job(embedding_rows(), output), "--deepspeed", "zero2", "--ddp_backend", "gloo"]
        mib = call_peer(environment, ranks, [*flags, "--use_cpu", "true"], folder)
        return Cost(first_logged(output, "train_runtime"), mib)
    words: list[object] = ["single.yaml", *TUNED] if job == "tuned" else [f"{job}.yaml"]
    words += [f"output_dir={output}", "use_cpu=true", *extra, *(["ddp_backend=gloo"] if ranks > 1 else [])]
    mib = call_peer(environment, ranks, words, folder)
    return Cost(read_json(output / "train_results.json")["train_runtime"], mib)


def curve_of(output: Path) -> dict[str, list[float]]:
    history = read_json(output / "trainer_state.json")["log_history"]
    return {field: [row[field] for row in history if isinstance(row.get(field), int | float)] for field in TOLERANCES}


def worst_deviation(found: list[float], wanted: list[float]) -> float:
    """Relative. Infinite if a step has no number."""
    if len(found) != len(wanted):
        return math.inf
    return max(abs(ours / theirs - 1) for ours, theirs in zip(found, wanted, strict=True))


def print_row(cells: Sequence[str], remark: str = "") -> None:
    padded = [cell.rjust(max(len(heading), 7)) for cell, heading in zip(cells[1:], HEADINGS[1:], strict=True)]
    print("  ".join([cells[0].ljust(10), *padded, remark]).rstrip(), flush=True)


def rate_cells(output: Path, seconds: float, rates: list[Rates]) -> list[str]:
    """`rates` are from before and after the run. The higher ones count, so that noise does not flatter the run."""
    flops = read_json(output / "train_results.json")["total_flos"]
    peak = max(rate.peak for rate in rates)
    return [f"{peak / 1e9:.0f}", f"{flops / seconds / peak:.0%}", f"{max(rate.gemm for rate in rates) / peak:.0%}"]


def compare(folder: Path, job: str, environment: Path | None, bf16: bool, extra: list[str], scratch: Path) -> bool:
    """Prints the job's row, and tells whether it kept to its curve. `environment` is the peer's."""
    ranks = RANKS[job]
    own_job = "mixed" if job == "tuned" else job
    output = scratch / "shardfit"
    precision = ["bf16=true"] if bf16 else []
    rates = [measure_rates(bf16)]
    ours, stolen = with_stolen_share(lambda: run_shardfit(folder, own_job, ranks, precision + extra, output))
    shares_stolen = [stolen]
    rates.append(measure_rates(bf16))
    planned = read_json(output / "plan.json")["step_seconds"] * read_json(output / "trainer_state.json")["global_step"]
    recorded = folder / "curves.json"
    curve = read_json(recorded).get(own_job) if recorded.exists() else None

    time, memory = [f"{ours.seconds:.1f}", f"{planned:.1f}", "-", "-"], [f"{ours.mib:,}", "-", "-"]
    if environment is not None:
        peer, stolen = with_stolen_share(lambda: run_peer(folder, job, ranks, precision, environment, scratch / "peer"))
        shares_stolen.append(stolen)
        time[2:] = [f"{peer.seconds:.1f}", f"{peer.seconds / ours.seconds:.2f}x"]
        memory[1:] = [f"{peer.mib:,}", f"{ours.mib / peer.mib:.0%}"]
        if curve is None and job not in RANDOM_START:
            curve = curve_of(scratch / "peer")
    deviations = {field: worst_deviation(curve_of(output)[field], curve[field]) for field in TOLERANCES if curve}
    # The tolerances are those of fp32. In bf16 the deviations are only shown.
    on_curve = bf16 or all(deviation <= TOLERANCES[field] for field, deviation in deviations.items())
    strays = [f"{deviation:.4%}" for deviation in deviations.values()] or ["-", "-"]
    remarks = [] if on_curve else ["OFF THE CURVE"]
    if extra:
        remarks.append(f"shardfit alone had {' '.join(extra)}")
    stolen_cell = "/".join(f"{share:.0%}" for share in shares_stolen)
    print_row([job, *time, *rate_cells(output, ours.seconds, rates), *memory, *strays, stolen_cell], "; ".join(remarks))
    return on_curve


def compare_first_loss(folder: Path, environment: Path, scratch: Path) -> bool:
    """One step of the embedding job on one rank. Its four rows are one batch, so their order does not matter."""
    rows = embedding_rows()[:4]
    output_of([PROGRAM, "sft", *embedding_job(rows, scratch / "shardfit"), "--nproc", 1, "--device", "cpu"], folder)
    call_peer(environment, 1, [*embedding_job(rows, scratch / "peer"), "--use_cpu", "true"], folder)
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
    parser.add_argument("--bf16", action="store_true", help="both trainers compute in bf16; not for `embedding`")
    arguments = parse_arguments(parser, words[:border])
    if arguments.bf16:
        arguments.jobs = [job for job in arguments.jobs if job != "embedding"]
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
    verdicts = [
        passes(job, partial(compare, arguments.folder, job, peers[job], arguments.bf16, extra))
        for job in arguments.jobs
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
