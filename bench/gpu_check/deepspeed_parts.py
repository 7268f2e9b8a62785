"""The part that runs a PyTorch module under the DeepSpeed interface, on a stream of the script's own."""

import json
import sys

import torch
from checking import Failed, Skipped
from training import HERE, Bench

# Relative, for the loss, against PyTorch alone in fp32 on the same device.
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 1e-2}


def interface(bench: Bench) -> None:
    for ranks in (1, 2):
        with bench.session.check(("one rank", "two ranks")[ranks - 1]) as result:
            if bench.device == "cuda" and torch.cuda.device_count() < ranks:
                raise Skipped("it needs two GPUs")
            flags = ["--device", bench.device, "--nproc", ranks, "--offload-dir", bench.work]
            command = bench.shardfit(
                "run", *flags, "--no_local_rank", "--no_python", sys.executable, HERE / "deepspeed_script.py"
            )
            text = bench.session.run(command, 240, {"SHARDFIT_STREAM_JITTER": "1"})
            errors = json.loads(next(line for line in text.splitlines() if line.startswith("{")))
            result |= {"errors": errors, "details": "\n".join(f"{name}: {error:.1e}" for name, error in errors.items())}
            result["summary"] = f"{len(errors)} setups"
            if wrong := [name for name, error in errors.items() if not error < TOLERANCES[name[:4]]]:
                raise Failed(f"the losses are not PyTorch's: {'; '.join(wrong)}")
