"""The small helpers that scripts take from DeepSpeed."""

from __future__ import annotations

import argparse
import enum
import logging
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn
from torch.utils import _pytree

from . import _native
from ._native import Array
from ._parameters import home_of
from ._state import Member

logger = logging.getLogger("DeepSpeed")


def log_dist(message: str, ranks: list[int] | None = None, level: int = logging.INFO) -> None:
    if not dist.is_initialized() or -1 in (ranks or []) or dist.get_rank() in (ranks or []):
        logger.log(level, message)


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    for name in ("deepspeed", "deepscale"):
        group.add_argument(f"--{name}", action="store_true", help="For the script's own use.")
        group.add_argument(f"--{name}_config", help="The DeepSpeed configuration file.")
    return parser


class DeepSpeedDataLoader(torch.utils.data.DataLoader):
    """As DeepSpeed's, it shuffles alike in every epoch unless the script calls `data_sampler.set_epoch`."""

    @property
    def data_sampler(self) -> Any:
        return self.sampler


class RepeatingLoader:
    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)


def clone_tensors_for_torch_save(item: Any, device: Any = "cpu") -> Any:
    """Tied weights are parted, as in DeepSpeed."""
    return _pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), item)


def checkpoint(function: Callable[..., Any], *arguments: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *arguments, use_reentrant=False)


def without_effect(*arguments: Any, **options: Any) -> None:
    """For what only prepares DeepSpeed's own machinery."""


def recursive_getattr(model: nn.Module, module_name: str) -> Any:
    return operator.attrgetter(module_name)(model)


def recursive_setattr(model: nn.Module, module_name: str, module: Any) -> None:
    parent, _, name = module_name.rpartition(".")
    setattr(model.get_submodule(parent), name, module)


ZeroStageEnum = enum.IntEnum("ZeroStageEnum", "disabled optimizer_states gradients weights", start=0)


class OpBuilder:
    """Scripts compile DeepSpeed's optimizers ahead of time with this. Ours are compiled already."""

    def load(self, verbose: bool = True) -> None:
        pass

    def is_compatible(self, verbose: bool = False) -> bool:
        return True


def see_memory_usage(message: str, force: bool = False) -> None:
    if force:
        used = torch.cuda.memory_allocated() if _native.on_gpu() else _native.ops().heap_in_use()
        _native.tell(f"{message}: {_native.ops().format_bytes(used)} allocated")


def _member(parameter: nn.Parameter, *, trained: bool = False) -> Member | None:
    member = home_of(parameter)
    return member if isinstance(member, Member) and (member.bundle.trained or not trained) else None


def safe_get_full_fp32_param(param: nn.Parameter) -> torch.Tensor | None:
    """A collective, as are the other functions of this family."""
    if (member := _member(param)) is None:
        return None
    member.state.adopt_changes()
    return member.state.read(member.bundle.weights, member).float()


def safe_set_full_fp32_param(param: nn.Parameter, value: torch.Tensor) -> None:
    if (member := _member(param)) is not None:
        member.state.adopt_changes()  # The whole bundle is shown anew.
        member.state.write(member.bundle.weights, {member: value.detach().view(member.shape)})
        member.state.native.publish(member.bundle.index)
        member.state.show_new_weights()


def safe_get_full_grad(param: nn.Parameter) -> torch.Tensor | None:
    """The mean over the ranks so far in this step, without the loss scale."""
    if (member := _member(param, trained=True)) is None:
        return param.grad
    member.state.make_room_for_training()
    return member.state.read(Array.GRADIENTS, member) / (
        member.state.engine.optimizer.loss_scale * dist.get_world_size()
    )


def _moments(member: Member, key: str) -> Array:
    member.state.make_room_for_training()
    arrays: dict[str, Array] = member.state.engine._updater.arrays
    if key not in arrays:
        raise ValueError(f"the optimizer keeps {list(arrays)}, and no {key!r}.")
    return arrays[key]


def safe_get_full_optimizer_state(param: nn.Parameter, optim_state_key: str) -> torch.Tensor | None:
    member = _member(param, trained=True)
    return None if member is None else member.state.read(_moments(member, optim_state_key), member)


def safe_set_full_optimizer_state(param: nn.Parameter, value: torch.Tensor, optim_state_key: str) -> None:
    if (member := _member(param, trained=True)) is not None:
        member.state.write(_moments(member, optim_state_key), {member: value.detach().view(member.shape)})


_ON_A_CPU = types.SimpleNamespace(
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), without_effect),
    **dict.fromkeys(
        ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), lambda *_: 0
    ),
    device_count=lambda: 1,
    current_device=lambda: "cpu",
    is_bf16_supported=lambda: True,
    manual_seed=torch.manual_seed,
    manual_seed_all=torch.manual_seed,
    get_rng_state=lambda *_: torch.get_rng_state(),
    set_rng_state=lambda state, *_: torch.set_rng_state(state),
)


class _Accelerator:
    """torch.cuda, under DeepSpeed's names."""

    def __getattr__(self, name: str) -> Any:
        source = torch.cuda if _native.on_gpu() else _ON_A_CPU
        if not hasattr(source, name):
            raise AttributeError(str(_native.NotOffered(f"get_accelerator().{name}")))
        return getattr(source, name)

    def is_available(self) -> bool:
        return True

    def is_fp16_supported(self) -> bool:
        return True

    def device_name(self, device_index: int | str | None = None) -> str:
        return "cpu" if not _native.on_gpu() else "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device() if _native.on_gpu() else None)

    def communication_backend_name(self) -> str:
        return "nccl" if _native.on_gpu() else "gloo"

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.device.type == self.device_name())

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        return tensor.pin_memory() if _native.on_gpu() else tensor


def get_accelerator() -> _Accelerator:
    return _Accelerator()


def from_shardfit(name: str) -> Callable[..., Any]:
    """The estimators run the program, through its own package."""

    def call(*arguments: Any, **options: Any) -> Any:
        import shardfit

        return getattr(shardfit, name)(*arguments, **options)

    return call
