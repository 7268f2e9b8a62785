"""The parts on mixtures of experts: whether they train as autograd does, and how fast."""

from engine_parts import ENGINE_SETUPS, JITTER, check_setups
from random_experts import SHAPES
from speed_parts import Timed, calibrate, time_job
from training import Bench, Setup

ON_EXPERTS: dict[str, object] = {"finetuning_type": "lora", "lora_target": "all,gate_proj,up_proj,down_proj,gate"}
SETUPS = {
    **{name: ENGINE_SETUPS[name] for name in ("fp32, stage 0", "bf16, stage 2", "fp16, stage 3")},
    "fp32, the auxiliary loss in three sweeps": Setup(
        "fp32", 3, "cpu", accumulation=3, keys={"moe_aux_loss_coef": 0.1}, environment=JITTER
    ),
    "bf16, QLoRA on the experts": Setup("bf16", 3, keys=ON_EXPERTS | {"quantization_bit": 4}),
}
TARGET_OF_EACH_CARD = 12_040  # What NeMo AutoModel publishes, in tokens per second.


def experts(bench: Bench) -> None:
    check_setups(bench, SHAPES["tiny"], SHAPES["tiny"].loss, SETUPS)
    calibrate(bench)
    time_job(bench, Timed("4 layers of Qwen3-30B-A3B", 16, 4096, steps=6, shapes=SHAPES))


def experts_30b(bench: Bench) -> None:
    calibrate(bench)
    time_job(bench, Timed("Qwen3-30B-A3B", 128, 4096, steps=5, target=8 * TARGET_OF_EACH_CARD, shapes=SHAPES, ranks=8))
