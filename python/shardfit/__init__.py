"""Fine-tunes Hugging Face language models with ZeRO sharding and offload.

Each function runs the shardfit program in a process of its own, so a run's memory, ranks and failures never touch the
interpreter, and torch is not imported.
"""

from importlib import metadata

from ._deepspeed import replace_deepspeed
from ._errors import DoesNotFitError, InputError, RunError, ShardfitError
from ._estimate import (
    DeepSpeedNeed,
    Estimate,
    Need,
    estimate,
    estimate_zero2_model_states_mem_needs,
    estimate_zero2_model_states_mem_needs_all_cold,
    estimate_zero2_model_states_mem_needs_all_live,
    estimate_zero3_model_states_mem_needs,
    estimate_zero3_model_states_mem_needs_all_cold,
    estimate_zero3_model_states_mem_needs_all_live,
)
from ._plan import Buffer, Plan, RankPlan, plan
from ._train import LogEntry, TrainResult, train

try:
    __version__ = metadata.version("shardfit")
except metadata.PackageNotFoundError:  # Imported from a checkout.
    __version__ = "0+unknown"

__all__ = [
    "Buffer",
    "DeepSpeedNeed",
    "DoesNotFitError",
    "Estimate",
    "InputError",
    "LogEntry",
    "Need",
    "Plan",
    "RankPlan",
    "RunError",
    "ShardfitError",
    "TrainResult",
    "__version__",
    "estimate",
    "estimate_zero2_model_states_mem_needs",
    "estimate_zero2_model_states_mem_needs_all_cold",
    "estimate_zero2_model_states_mem_needs_all_live",
    "estimate_zero3_model_states_mem_needs",
    "estimate_zero3_model_states_mem_needs_all_cold",
    "estimate_zero3_model_states_mem_needs_all_live",
    "plan",
    "replace_deepspeed",
    "train",
]
