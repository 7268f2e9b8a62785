"""DeepSpeed's interface on shardfit's engine. See docs/deepspeed.md.

This package is never installed under its name: `shardfit run` and `shardfit.replace_deepspeed()` put it on the path. It
needs only torch, since the script's Python may be another than shardfit's.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from . import _modules, comm
from ._engine import DeepSpeedEngine, ZeROOptimizer
from ._native import NotOffered
from ._utilities import add_config_arguments, get_accelerator, log_dist, logger
from .comm import init_distributed

__version__ = "0.20.4+shardfit"
__version_major__, __version_minor__, __version_patch__ = 0, 20, 4
__all__ = [
    "DeepSpeedEngine",
    "ZeROOptimizer",
    "add_config_arguments",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "log_dist",
    "logger",
]

dist = comm
init_inference = _modules.refused("deepspeed.init_inference", "inference kernels")
InferenceEngine = _modules.refused("deepspeed.InferenceEngine", "inference kernels")
tp_model_init = _modules.refused("deepspeed.tp_model_init", "tensor parallelism")
PipelineModule = _modules.refused("deepspeed.PipelineModule", "pipeline parallelism")
PipelineEngine = _modules.refused("deepspeed.PipelineEngine", "pipeline parallelism")
DeepSpeedHybridEngine = _modules.refused("deepspeed.DeepSpeedHybridEngine", "the hybrid engine")

sys.meta_path.append(_modules.Finder())


def __getattr__(name: str) -> Any:
    return _modules.attribute(__name__, name)


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """Returns the engine, its optimizer, a loader of `training_data` and the scheduler. The last three may be None."""
    if mpu is not None or mesh_param is not None:
        raise NotOffered("model or sequence parallelism (mpu, mesh_param)", "Leave it out, and use stage 3.")
    if not isinstance(model, nn.Module):
        raise ValueError(f"deepspeed.initialize needs a torch.nn.Module as `model`, but has {type(model).__name__}.")
    in_args = [
        args.get(name) if isinstance(args, dict) else getattr(args, name, None)
        for name in ("deepspeed_config", "deepscale_config")
    ]
    given = [source for source in (config, config_params, *in_args) if source is not None]
    if not given or any(source != given[0] for source in given):
        raise ValueError("deepspeed.initialize needs one configuration: either `config`, or args.deepspeed_config.")

    init_distributed(distributed_port=distributed_port)
    module = model.module if isinstance(model, DeepSpeedEngine) else model
    engine = DeepSpeedEngine(module, given[0], optimizer, model_parameters, training_data, lr_scheduler, collate_fn)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler
