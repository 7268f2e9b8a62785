"""Times one AdamW step on the host: shardfit's, torch's fused one and DeepSpeedCPUAdam, each the best of five.

Run it with a Python that has DeepSpeed, after `make test`. Fails if shardfit's is not the fastest.
"""

import argparse
import os
import sys
import time
from typing import Any

from measuring import ROOT, output_of

TOOL = ROOT / "build/tests/cpp/adamw_rate"


def best_step(optimizer: Any) -> float:
    optimizer.step()  # Allocates the moments.
    times = []
    for _ in range(5):
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=100_000_000)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    # Both libraries read these as they are imported. The last gives them huge pages, which shardfit has.
    os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS=str(arguments.threads), THP_MEM_ALLOC_ENABLE="1")
    import torch
    from deepspeed.ops.adam import DeepSpeedCPUAdam  # type: ignore[import-not-found]

    weights = torch.nn.Parameter(torch.ones(arguments.parameters))
    weights.grad = torch.full_like(weights, 0.01)
    seconds = {
        "shardfit": float(output_of([TOOL, arguments.parameters, arguments.threads], ROOT)),
        "torch, fused": best_step(torch.optim.AdamW([weights], weight_decay=0.01, fused=True)),
        "DeepSpeedCPUAdam": best_step(DeepSpeedCPUAdam([weights], weight_decay=0.01)),
    }
    for name, taken in seconds.items():
        print(f"{name:<18}{1000 * taken:8.1f} ms")
    return 0 if seconds["shardfit"] == min(seconds.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
