"""DeepSpeed's tree of modules, as one table. A name that is not in it is refused, with an error that names it."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from typing import Any

import torch

from . import _building, _engine, _optimizers, _parameters, _schedules, _units, _utilities, _zero_to_fp32
from ._native import NotOffered


def _from(module: types.ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _without_effect(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), _utilities.without_effect)


def refused(path: str, feature: str) -> type:
    """A script may import it, derive from it or test for it. Only a call fails."""

    def refuse(*arguments: Any, **options: Any) -> None:
        raise NotOffered(f"{feature} ({path})")

    return type(path.rpartition(".")[2], (), {"__new__": refuse})


def _estimators(stage: int) -> dict[str, Any]:
    names = [f"estimate_zero{stage}_model_states_mem_needs{end}" for end in ("", "_all_live", "_all_cold")]
    return {name: _utilities.from_shardfit(name) for name in names}


_ZERO = {
    **_from(_building, "Init GatheredParameters"),
    **_from(_parameters, "ZeroParamStatus"),
    **_without_effect("register_external_parameter unregister_external_parameter"),  # Any use gathers a parameter.
}
_PARTITION_PARAMETERS = {
    **_ZERO,
    **_from(_utilities, "get_accelerator"),
    "is_zero_param": lambda parameter: hasattr(parameter, "ds_id"),
    # transformers patches these. No constructor of tensors is replaced here.
    "zero_wrapper_for_fp_tensor_constructor": lambda function, *_, **__: function,
    "_orig_torch_arange": torch.arange,
}
_CHECKPOINTING = {
    **dict.fromkeys(("checkpoint", "non_reentrant_checkpoint"), _utilities.checkpoint),
    **_without_effect("configure reset is_configured"),
}
_LOGGING = _from(_utilities, "logger log_dist")
_ADAM = _from(_optimizers, "FusedAdam DeepSpeedCPUAdam")

_TABLE: dict[str, dict[str, Any]] = {
    "accelerator": _from(_utilities, "get_accelerator"),
    "accelerator.real_accelerator": _from(_utilities, "get_accelerator"),
    "checkpoint.utils": _from(_utilities, "clone_tensors_for_torch_save"),
    "checkpointing": _CHECKPOINTING,
    "compression.helper": _from(_utilities, "recursive_getattr recursive_setattr"),  # DeepSpeed-Chat's LoRA.
    "launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": ".deepspeed_env"},
    "ops.adagrad": _from(_optimizers, "DeepSpeedCPUAdagrad"),
    "ops.adam": _ADAM,
    "ops.adam.cpu_adam": _ADAM,
    "ops.adam.fused_adam": _ADAM,
    "ops.lion": dict.fromkeys(("FusedLion", "DeepSpeedCPULion"), _optimizers.FusedLion),
    "ops.op_builder": dict.fromkeys(("CPUAdamBuilder", "FusedAdamBuilder"), _utilities.OpBuilder),
    "runtime": _from(_engine, "ZeROOptimizer"),
    "runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "runtime.base_optimizer": dict.fromkeys(("DeepSpeedOptimizer", "ZeROOptimizer"), _engine.ZeROOptimizer),
    "runtime.dataloader": _from(_utilities, "DeepSpeedDataLoader RepeatingLoader"),
    "runtime.engine": _from(_engine, "DeepSpeedEngine"),
    "runtime.lr_schedules": _from(_schedules, " ".join(["VALID_LR_SCHEDULES", *_schedules.VALID_LR_SCHEDULES])),
    "runtime.utils": _from(_utilities, "see_memory_usage"),
    "runtime.zero": _ZERO,
    "runtime.zero.config": _from(_utilities, "ZeroStageEnum"),
    "runtime.zero.partition_parameters": _PARTITION_PARAMETERS,
    "runtime.zero.stage3": _estimators(3),
    "runtime.zero.stage_1_and_2": _estimators(2),
    "utils": {
        **_LOGGING,
        **_from(_utilities, "RepeatingLoader safe_get_full_fp32_param safe_set_full_fp32_param safe_get_full_grad"),
        **_from(_utilities, "safe_get_full_optimizer_state safe_set_full_optimizer_state"),
        **_from(
            _units, "set_z3_leaf_modules unset_z3_leaf_modules get_z3_leaf_modules z3_leaf_module set_z3_leaf_module"
        ),
        "is_initialized": torch.distributed.is_initialized,
    },
    "utils.logging": _LOGGING,
    "utils.zero_to_fp32": _from(
        _zero_to_fp32,
        "get_fp32_state_dict_from_zero_checkpoint convert_zero_checkpoint_to_fp32_state_dict "
        "load_state_dict_from_zero_checkpoint main",
    ),
    "zero": _ZERO,
    "zero.partition_parameters": _PARTITION_PARAMETERS,
}

# Scripts import these at the top, and use them only behind a flag.
_REFUSED_PACKAGES = {
    "compression": "compression",
    "inference": "inference kernels",
    "module_inject": "tensor parallelism and inference kernels",
    "moe": "expert parallelism",
    "ops.lamb": "the LAMB optimizer",
    "ops.sparse_attention": "sparse attention",
    "pipe": "pipeline parallelism",
    "profiling": "the profiler",
    "runtime.data_pipeline": "curriculum learning and token dropping",
    "runtime.fp16": "fp16 optimizers outside an engine",
    "runtime.pipe": "pipeline parallelism",
    "runtime.sequence_parallel": "sequence parallelism",
    "sequence": "sequence parallelism",
}
_REFUSED_SUBMODULES = {"layer", "utils", "module", "engine", "compress", "helper", "flops_profiler", "topology"}


def _refused_feature(path: str) -> str | None:
    return next((feature for name, feature in _REFUSED_PACKAGES.items() if f"{path}.".startswith(f"{name}.")), None)


def _exists(path: str) -> bool:
    return any(f"{name}.".startswith(f"{path}.") for name in _TABLE) or _refused_feature(path) is not None


def attribute(module: str, name: str) -> Any:
    """For what a module does not have yet. DeepSpeed has imported all of its own, so they need no import statement."""
    path = f"{module}.{name}".removeprefix("deepspeed.")
    if name.startswith("__"):
        raise AttributeError(name)
    feature = _refused_feature(module.removeprefix("deepspeed."))
    if feature is not None and name not in _REFUSED_SUBMODULES:
        setattr(sys.modules[module], name, refused(f"deepspeed.{path}", feature))
        return getattr(sys.modules[module], name)
    if _exists(path):
        return importlib.import_module(f"deepspeed.{path}")
    raise AttributeError(str(NotOffered(f"deepspeed.{path}")))


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The last on sys.meta_path, so it is asked only for what is no file."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not fullname.startswith("deepspeed."):
            return None
        if not _exists(fullname.removeprefix("deepspeed.")):
            raise ModuleNotFoundError(str(NotOffered(fullname)))
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module).update(_TABLE.get(module.__name__.removeprefix("deepspeed."), {}))
        vars(module)["__getattr__"] = lambda name: attribute(module.__name__, name)
