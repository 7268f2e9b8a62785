"""This machine's rate of fp32 matrix products, with all cores busy, on a 1024 x 576 x 1536 product.

Run as a script, it prints the rate of torch's BLAS on one core.
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass

from measuring import PROGRAM, ROOT, output_of

ROWS, DEPTH, COLUMNS = 1024, 576, 1536
SECONDS = 0.5


@dataclass(frozen=True)
class Rates:
    """FLOP per second, of all cores together."""

    own: float
    blas: float


def measure_rates() -> Rates:
    """Also calibrates the plans that follow."""
    cores = len(os.sched_getaffinity(0))
    doctor = json.loads(output_of([PROGRAM, "doctor", "--device", "cpu", "--nproc", cores, "--json"], ROOT))
    own = sum(rank["rates"]["fp32_flops"] for rank in doctor["ranks"])
    workers = [subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE) for _ in range(cores)]
    return Rates(own, sum(float(worker.communicate()[0]) for worker in workers))


def blas_rate() -> float:
    import torch  # It takes seconds to import, and only the workers need it.

    torch.set_num_threads(1)
    left, right = torch.randn(ROWS, DEPTH), torch.randn(DEPTH, COLUMNS)
    result = left @ right
    start, products = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        torch.mm(left, right, out=result)
        products += 1
    return 2 * ROWS * DEPTH * COLUMNS * products / (time.perf_counter() - start)


if __name__ == "__main__":
    print(blas_rate())
