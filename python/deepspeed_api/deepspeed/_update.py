"""The update of this rank's share, with the settings that the script's optimizer has at that moment.

AdamW is the engine's. Any other optimizer that treats each element by itself is run on flat pieces, with its state in
the engine's two arrays of moments. So it is sharded, offloaded and saved like AdamW's.
"""

from __future__ import annotations

import collections
import copy
import inspect
from typing import Any

import torch
from torch import nn

from . import _native
from ._native import Array
from ._state import Member, State

_MOMENTS = (Array.FIRST_MOMENTS, Array.SECOND_MOMENTS)
_IN_ENGINE = "in the engine"  # In a record, in place of a tensor like the parameter.

Group = dict[str, Any]
Record = dict[str, Any]  # What the optimizer keeps for one parameter.


def _is_adamw(optimizer: torch.optim.Optimizer) -> bool:
    return inspect.unwrap(type(optimizer).step) is inspect.unwrap(torch.optim.Adam.step) and all(
        not group["amsgrad"]
        and not group["maximize"]
        and (group["decoupled_weight_decay"] or not group["weight_decay"])
        for group in optimizer.param_groups
    )


def _run(
    optimizer: torch.optim.Optimizer, group: Group, values: torch.Tensor, gradient: torch.Tensor, kept: Record
) -> Record:
    """One step on `values`, in place, by a copy of the optimizer that knows no other parameter and has no hooks."""
    parameter = nn.Parameter(values)
    parameter.grad = gradient
    if not kept and isinstance(optimizer, torch.optim.Adagrad):  # Its constructor makes the state.
        kept = {"step": torch.tensor(0.0), "sum": torch.full_like(values, group["initial_accumulator_value"])}
    plain: Group = {key: False for key in ("fused", "foreach", "capturable") if key in group}
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), _optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    settings: Group = {**group, **plain, "params": [parameter]}
    twin.param_groups = [dict(settings)]
    twin.state = collections.defaultdict(dict, {parameter: kept})
    attributes = dict(vars(twin))
    type(optimizer).step(twin)

    lost = [key for key, value in twin.param_groups[0].items() if value is not settings.get(key)]
    lost += [key for key, value in vars(twin).items() if value is not attributes.get(key) and type(value) is not bool]
    lost += [str(key) for key in twin.state if key is not parameter]
    if lost:
        raise _native.NotOffered(
            f"the optimizer {type(optimizer).__name__}, which keeps {lost[0]!r} apart from its parameters",
            "Use one of torch.optim or of deepspeed.ops.",
        )
    return dict(twin.state[parameter])


def _is_moment(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _names_of_moments(optimizer: torch.optim.Optimizer) -> list[str]:
    """Tries the optimizer on a matrix, and on two flat pieces of it."""
    if _is_adamw(optimizer):
        return ["exp_avg", "exp_avg_sq"]
    refusal = _native.NotOffered(
        f"the optimizer {type(optimizer).__name__} with these settings",
        "Use one that updates each element by itself and keeps at most two fp32 numbers for it, such as AdamW or SGD.",
    )
    start, *gradients = torch.randn(
        4, 64, 128, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32
    ).to(_native.device())
    for gradient in gradients:  # So that a norm of the first piece is far from the whole's.
        gradient[:8] /= 100
    names: set[str] = set()
    for group in optimizer.param_groups:
        matrix, flat = start.clone(), start.flatten().clone()
        for values, where in ((matrix, None), (flat[:1000], slice(1000)), (flat[1000:], slice(1000, None))):
            kept: Record = {}
            for gradient in gradients:
                own = gradient.clone() if where is None else gradient.flatten()[where].clone()
                try:
                    kept = _run(optimizer, {**group, "lr": 0.1}, values, own, kept)
                except _native.NotOffered:
                    raise
                except Exception as error:
                    raise refusal from error
            moments = {name: value for name, value in kept.items() if _is_moment(value)}
            if any(value.shape != values.shape or value.dtype != torch.float32 for value in moments.values()):
                raise refusal
            names.update(moments)
        if len(names) > len(_MOMENTS) or not torch.allclose(matrix.flatten(), flat, atol=1e-5):
            raise refusal
    return sorted(names)


class Updater:
    @staticmethod
    def check(optimizer: torch.optim.Optimizer) -> None:
        _names_of_moments(optimizer)

    def __init__(self, state: State, optimizer: torch.optim.Optimizer) -> None:
        self._state = state
        self._optimizer = optimizer
        self.arrays = dict(zip(_names_of_moments(optimizer), _MOMENTS, strict=False))
        self.records: dict[str, Record] = {}  # By the parameter's name. The same on all ranks.

        for member in state.trained:  # What the optimizer has done or loaded before.
            kept = optimizer.state.pop(member.parameter, {})
            if kept and kept.get("step", 1) > 0:
                state.make_room_for_training()
                self.records[member.name] = self._record_of(kept)
                for name in self.arrays.keys() & kept.keys():
                    state.write(self.arrays[name], {member: kept[name]})

    @staticmethod
    def _record_of(kept: Record) -> Record:
        return {name: _IN_ENGINE if _is_moment(value) else value for name, value in kept.items()}

    def restore(self, records: dict[str, Record], groups: list[Group]) -> None:
        """After a checkpoint's moments. A parameter that had none then starts afresh."""
        for member in self._state.trained:
            if member.name in self.records and member.name not in records:
                for array in self.arrays.values():
                    self._state.write(array, {member: torch.zeros(member.shape)})
        self.records = {member.name: records[member.name] for member in self._state.trained if member.name in records}
        for group, saved in zip(self._optimizer.param_groups, groups, strict=True):
            group.update(saved)

    def groups(self) -> dict[Member, Group]:
        groups = {}
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                member = self._state.member_of.get(parameter)
                if member is not None and member.bundle.trained:
                    groups[member] = group
                elif parameter.requires_grad and (member is not None or parameter.numel() > 0):
                    raise RuntimeError(
                        f"{member.name if member else 'a parameter'} is to be trained now, but was not when the engine "
                        "was made. Call deepspeed.initialize again; or let it require a gradient from the start, and "
                        "freeze it afterwards."
                    )
        return groups

    def apply(self, groups: dict[Member, Group], gradient_scale: float) -> None:
        """A collective. As in PyTorch, a parameter without a gradient stays as it is: `groups` leaves it out."""
        if _is_adamw(self._optimizer):
            self._apply_adamw(groups, gradient_scale)
        else:
            self._apply_in_pieces(groups, gradient_scale)
        self._optimizer._opt_called = True  # torch's schedulers look at this.
        self._state.show_new_weights()

    def _apply_adamw(self, groups: dict[Member, Group], gradient_scale: float) -> None:
        settings: list[float] = []
        for member in self._state.members:
            if (group := groups.get(member)) is None:
                settings += [0.0] * 6
                continue
            count = float(self.records.get(member.name, {}).get("step", 0)) + 1
            self.records[member.name] = {"step": count, **dict.fromkeys(self.arrays, _IN_ENGINE)}
            settings += map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"], count))
        self._state.native.update(settings, gradient_scale)

    def _step(
        self, member: Member, group: Group, values: torch.Tensor, gradient: torch.Tensor, moments: Record
    ) -> Record:
        record = copy.deepcopy(self.records.get(member.name, {}))
        if isinstance(self._optimizer, torch.optim.Adam) and record:
            record["step"] = torch.as_tensor(record["step"])
        kept = {name: moments[name] if value == _IN_ENGINE else value for name, value in record.items()}
        kept = _run(self._optimizer, group, values, gradient, kept)
        for name, value in kept.items():
            if _is_moment(value) and name not in moments:
                raise RuntimeError(f"the optimizer now keeps {name}, which it did not when the engine was made.")
            if _is_moment(value):
                moments[name].copy_(value)
        return self._record_of(kept)

    def _apply_in_pieces(self, groups: dict[Member, Group], gradient_scale: float) -> None:
        state, native = self._state, self._state.native
        for bundle in dict.fromkeys(member.bundle for member in groups):
            for index, parts in state.parts(bundle).items():
                masters, gradients = native.share(Array.MASTERS, index), native.share(Array.GRADIENTS, index)
                moments = {name: native.share(array, index) for name, array in self.arrays.items()}
                for member, _, where in (part for part in parts if part.member in groups):
                    own = {name: values[where] for name, values in moments.items()}
                    self._step(member, groups[member], masters[where], gradients[where] * gradient_scale, own)
                native.set_share(Array.MASTERS, index, masters)
                for name, array in self.arrays.items():
                    native.set_share(array, index, moments[name])
            native.publish(bundle.index)

        # Every rank counts every parameter's steps, whether or not it has a piece.
        for member, group in groups.items():
            values, gradient, *spare = torch.ones(4, 1, dtype=torch.float32, device=_native.device())
            self.records[member.name] = self._step(
                member, group, values, gradient, dict(zip(self.arrays, spare, strict=False))
            )
