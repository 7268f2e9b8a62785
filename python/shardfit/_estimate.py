"""Memory from a model's size alone: shardfit's figures, and DeepSpeed's functions under their own names."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from ._job import PathLike
from ._program import run
from ._records import from_json

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Need:
    offloaded: str  # In words.
    host_bytes: int  # Of one node.
    device_bytes: int  # Of one GPU.


@dataclass(frozen=True)
class DeepSpeedNeed:
    """A row of DeepSpeed's table, which leaves out activations, buffers and the CUDA context."""

    offload_param: bool
    offload_optimizer: bool
    zero_init: bool
    host_bytes: int
    device_bytes: int


@dataclass(frozen=True)
class Estimate:
    """Prints as `shardfit estimate` does."""

    stage: int
    parameters: int
    largest_layer_parameters: int
    shardfit: list[Need]
    deepspeed: list[DeepSpeedNeed]
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


def _estimate(*words: str, **options: float) -> Estimate:
    flags = [f"--{name}={value}" for name, value in options.items()]
    values = json.loads(run(["estimate", *words, *flags, "--json"]).stdout)
    return from_json(
        Estimate,
        values,
        shardfit=[from_json(Need, need) for need in values["shardfit"]],
        deepspeed=[from_json(DeepSpeedNeed, need) for need in values["deepspeed"]],
        text=values["text"].rstrip("\n"),
    )


def estimate(model: PathLike, *, num_gpus_per_node: int = 1, num_nodes: int = 1, stage: Literal[2, 3] = 3) -> Estimate:
    """What full tuning needs, for a model's folder or Hugging Face id. Reads only its config.json."""
    return _estimate(os.fspath(model), num_gpus_per_node=num_gpus_per_node, num_nodes=num_nodes, stage=stage)


def _cold(stage: int, total: float, largest: float, gpus: int, nodes: int, factor: float) -> Estimate:
    return _estimate(
        stage=stage,
        total_params=total,
        largest_layer_params=largest,
        num_gpus_per_node=gpus,
        num_nodes=nodes,
        additional_buffer_factor=factor,
    )


def _print(table: Estimate) -> None:
    # DeepSpeed formats an enum here, which Python 3.11 changed.
    print(table.text if sys.version_info >= (3, 11) else table.text.replace("OffloadDeviceEnum.cpu", "cpu "))


def _total_params(model: torch.nn.Module) -> int:
    """Parameters at one address count once. On the meta device, where all have address 0, each counts."""
    return int(sum({p.data_ptr() or id(p): p.numel() for p in model.parameters()}.values()))


def estimate_zero2_model_states_mem_needs(
    total_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    additional_buffer_factor: float = 1.5,
) -> tuple[int, int]:
    """DeepSpeed's bytes for each node and for each GPU at stage 2."""
    table = _cold(2, total_params, 0, num_gpus_per_node, num_nodes, additional_buffer_factor)
    need = next(need for need in table.deepspeed if need.offload_optimizer == bool(cpu_offload))
    return need.host_bytes, need.device_bytes


def estimate_zero2_model_states_mem_needs_all_cold(
    total_params: float, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """Prints DeepSpeed's table for stage 2, from a count of parameters."""
    _print(_cold(2, total_params, 0, num_gpus_per_node, num_nodes, additional_buffer_factor))


def estimate_zero2_model_states_mem_needs_all_live(
    model: torch.nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """Prints DeepSpeed's table for stage 2, for any module."""
    _print(_cold(2, _total_params(model), 0, num_gpus_per_node, num_nodes, additional_buffer_factor))


def estimate_zero3_model_states_mem_needs(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    cpu_offload: bool = True,
    cpu_offload_params: bool = True,
    zero_init: bool = True,
    additional_buffer_factor: float = 1.5,
) -> tuple[int, int, int]:
    """DeepSpeed's bytes for each node, for each GPU, and for the largest layer at stage 3."""
    table = _cold(3, total_params, largest_layer_params, num_gpus_per_node, num_nodes, additional_buffer_factor)
    wanted = (bool(cpu_offload), bool(cpu_offload and cpu_offload_params), bool(zero_init))
    need = next(
        need for need in table.deepspeed if (need.offload_optimizer, need.offload_param, need.zero_init) == wanted
    )
    return need.host_bytes, need.device_bytes, 4 * table.largest_layer_parameters


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    """Prints DeepSpeed's table for stage 3, from counts of parameters."""
    _print(_cold(3, total_params, largest_layer_params, num_gpus_per_node, num_nodes, additional_buffer_factor))


def estimate_zero3_model_states_mem_needs_all_live(
    model: torch.nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    """Prints DeepSpeed's table for stage 3, for any module."""
    largest = max(sum(p.numel() for p in module.parameters(recurse=False)) for module in model.modules())
    _print(_cold(3, _total_params(model), largest, num_gpus_per_node, num_nodes, additional_buffer_factor))
