"""This machine's rates of arithmetic with all cores busy, as `shardfit doctor` measures them."""

import json
import os
from dataclasses import dataclass

from measuring import PROGRAM, ROOT, output_of


@dataclass(frozen=True)
class Rates:
    """FLOP per second, of all cores together."""

    peak: float  # Of multiplying and adding in registers.
    gemm: float  # Of shardfit's own kernel, on a 1024 x 576 x 1536 product and the two of its backward.


def measure_rates(bf16: bool) -> Rates:
    """Also calibrates the plans that follow."""
    cores = len(os.sched_getaffinity(0))
    doctor = json.loads(output_of([PROGRAM, "doctor", "--device", "cpu", "--nproc", cores, "--json"], ROOT))
    kind = "half" if bf16 else "fp32"
    return Rates(
        *(sum(rank["rates"][f"{kind}_{rate}"] for rank in doctor["ranks"]) for rate in ("peak_flops", "flops"))
    )
