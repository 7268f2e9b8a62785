"""Checks and times shardfit on this machine's GPU. It needs the torch that it was built against, and no network.

Each part stands alone, and ends within --minutes. All logs go into one archive. The exit status is 1 if a check fails,
and otherwise 3 if a target is missed.
"""

import argparse
import os
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import deepspeed_parts
import delta_parts
import dense_parts
import engine_parts
import expert_parts
import long_row_parts
import op_parts
import preference_parts
import speed_parts
import torch
import vision_parts
from checking import Session
from training import HERE, TORCH, Bench

PARTS: dict[str, Callable[[Bench], None]] = {
    "ops": op_parts.ops,
    "op-times": op_parts.op_times,
    "engine": engine_parts.engine,
    "families": dense_parts.families,
    "deepspeed": deepspeed_parts.interface,
    "preferences": preference_parts.preferences,
    "waits": engine_parts.waits,
    "long-rows": long_row_parts.long_rows,
    "deltanet": delta_parts.deltanet,
    "experts": expert_parts.experts,
    "experts-30b": expert_parts.experts_30b,
    "vision": vision_parts.vision,
    "llmq": speed_parts.llmq,
    "llmq-7b": speed_parts.llmq_7b,
    "lora": speed_parts.lora,
    "small-steps": speed_parts.small_steps,
}


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS), metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu implies --tiny")
    parser.add_argument("--tiny", action="store_true", help="tiny models and steps, to try the tool itself")
    parser.add_argument("--minutes", type=float, default=9.5, help="for each part; what is not done by then fails")
    parser.add_argument("--flags", default="", help="more flags for the timed jobs, as in --flags='--placement exact'")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the archive")
    parser.add_argument("--work", type=Path, default=Path(), help="where models and offload files lie meanwhile")
    options = parser.parse_args()
    if not (HERE / "bin/shardfit").exists():
        parser.error("run `make gpu-check`, and then the check.py in build/gpu-check")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu runs the check at small sizes")
    return options


def main() -> int:
    options = read_options()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Stops the job, and removes the models.
    for folder in (options.out, options.work):
        folder.mkdir(parents=True, exist_ok=True)
    archive = options.out.resolve() / f"gpu-check-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.tar.gz"
    with tempfile.TemporaryDirectory(prefix="gpu-check-work-", dir=options.work.resolve()) as work:
        environment = {"SHARDFIT_TORCH": str(TORCH), "SHARDFIT_CACHE": f"{work}/cache", "HF_HUB_OFFLINE": "1"}
        with Session(Path(work) / "logs", archive, environment) as session:
            for part in options.only:
                session.start_part(part, 60 * options.minutes)
                bench = Bench(session, Path(work) / part, options.device, options.tiny, shlex.split(options.flags))
                with session.check("the part as a whole", quiet=True), bench:
                    PARTS[part](bench)
    return session.status()


if __name__ == "__main__":
    sys.exit(main())
