"""The part on Qwen3.5: whether its DeltaNets and its gated attention train as autograd does, and how fast."""

from engine_parts import ENGINE_SETUPS, check_setups
from random_hybrid import SHAPES
from speed_parts import Timed, calibrate, time_job
from training import Bench

SETUPS = ("fp32, stage 0", "bf16, stage 2", "fp16, stage 3", "bf16, no fused kernels", "fp32, LoRA with dropout")


def deltanet(bench: Bench) -> None:
    check_setups(bench, SHAPES["tiny"], SHAPES["tiny"].loss, {name: ENGINE_SETUPS[name] for name in SETUPS})
    calibrate(bench)
    for rows, tokens in ((32, 4096), (256, 512)):  # The scans have fewer rows to take at once in the first.
        time_job(bench, Timed("Qwen3.5-2B", rows, tokens, steps=5, shapes=SHAPES))
