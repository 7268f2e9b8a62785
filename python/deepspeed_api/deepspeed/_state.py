"""A module's parameters, and the engine's state behind them.

Below stage 3 a parameter is a view of the engine's weights for good. At stage 3 it is one while its bundle is held.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import nn

from . import _native
from ._building import Pieces, can_be_sharded
from ._edits import accept_edits, has_edits
from ._native import Array
from ._parameters import Home, Released, hide, home_of, link, shape_of, show
from ._units import bundle_names, find_units

_engines = itertools.count(1)
_GATHER_IT = "Change it under deepspeed.zero.GatheredParameters(parameter, modifier_rank=0)."


class Lender(Protocol):
    """Knows which call is running."""

    def gathers_on_use(self) -> bool: ...
    def is_in_call(self) -> bool: ...
    def lend(self, bundle: Bundle) -> None: ...


class Part(NamedTuple):
    """The elements of a parameter that lie in one group, or in this rank's share of it."""

    member: Member
    in_tensor: slice
    in_group: slice


@dataclasses.dataclass(eq=False)
class Bundle:
    index: int
    name: str
    trained: bool
    members: list[Member] = dataclasses.field(default_factory=list)
    holds: int = 0
    gathered: bool = False

    @property
    def weights(self) -> Array:
        return Array.MASTERS if self.trained else Array.FROZEN


class Member(Home):
    is_in_engine = True

    def __init__(self, state: State, parameter: nn.Parameter, name: str, bundle: Bundle) -> None:
        self.state = state
        self.parameter = parameter
        self.name = name
        self.bundle = bundle
        self.shape = shape_of(parameter)
        self.view: torch.Tensor = None  # Valid while the bundle is gathered.
        self.pins = 0  # While there are any, the parameter is a copy of its own.

    def gathers_on_use(self) -> bool:
        return self.state.lender.gathers_on_use()

    def use(self, parameter: nn.Parameter, operands: list[torch.Tensor]) -> None:
        self.state.lender.lend(self.bundle)

    def assign(self, parameter: nn.Parameter, values: torch.Tensor) -> None:
        raise RuntimeError(f"{self.name} is sharded. {_GATHER_IT}")

    def copy(self, parameter: nn.Parameter) -> nn.Parameter:
        raise RuntimeError(f"{self.name} is sharded. Copy the model under deepspeed.zero.GatheredParameters.")

    def pin(self, parameter: nn.Parameter, to_modify: bool) -> Callable[[int | None], None]:
        state = self.state
        if state.stage < 3:
            return lambda source: state.adopt([self]) if source is not None else None
        if self.gathers_on_use():  # The backward may need it again.
            state.lender.lend(self.bundle)
            if state.lender.is_in_call() and not to_modify:
                return lambda source: None
        if self.pins == 0:
            self.refuse_lost_edits()
            self.copy_weights()
        self.pins += 1
        return self._unpin

    def copy_weights(self) -> None:
        self.state.gather(self.bundle)
        with torch.inference_mode(False):
            show(self.parameter, self.view.clone())
        if self.bundle.holds == 0:
            self.state.let_go(self.bundle)

    def _unpin(self, source: int | None) -> None:
        values = self.parameter.data
        if source is not None:
            self.check_shape()
            _native.ops().settle("")
            values = values.to(self.view.device).contiguous()
            dist.broadcast(values.view(-1).view(torch.uint8), source)
            self.state.write(self.bundle.weights, {self: values}, only_changes=True)
            self.state.native.publish(self.bundle.index)
        self.pins -= 1
        if self.pins == 0 and self.bundle.holds > 0:
            self.state.gather(self.bundle)
            show(self.parameter, self.view)
        elif self.pins == 0:
            hide(self.parameter, self.state.empty)

    def has_changed(self) -> bool:
        """Since it was shown."""
        return has_edits(self.parameter) or self.parameter.data_ptr() != self.view.data_ptr()

    def has_lost_edits(self) -> bool:
        return isinstance(self.parameter, Released) and has_edits(self.parameter)

    def refuse_lost_edits(self) -> None:
        if self.has_lost_edits():
            accept_edits(self.parameter, is_empty=True)
            raise RuntimeError(f"{self.name} was changed in place while it was sharded, to no effect. {_GATHER_IT}")

    def check_shape(self) -> None:
        if self.parameter.shape != self.shape:
            raise RuntimeError(
                f"{self.name} had the shape {list(self.shape)}, and now has {list(self.parameter.shape)}. Resize it "
                "before deepspeed.initialize."
            )


def _compute_type(parameters: Collection[nn.Parameter], asked: torch.dtype | None) -> torch.dtype:
    types = {parameter.dtype for parameter in parameters}
    if asked is None and not types <= {torch.float32, torch.bfloat16, torch.float16}:
        raise _native.NotOffered(f"parameters of {types - {torch.float32}}", "Call model.float() first.")
    return asked or (types.pop() if len(types) == 1 else torch.float32)


def _registered_tensors(root: nn.Module) -> dict[str, Any]:
    """What DeepSpeed saves at stage 3. A module's own state_dict() may leave out what its caller then expects to find
    in the model, where it is empty: TRL's value head does so with the adapters."""
    return {
        f"{prefix}.{name}" if prefix else name: tensor
        for prefix, module in root.named_modules(remove_duplicate=False)
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


class State:
    """Making one is a collective, which takes rank 0's values. They reach the engine in fill()."""

    # The engine sets these.
    lender: Lender
    make_room_for_training: Callable[[], None]
    engine: Any

    def __init__(
        self,
        module: nn.Module,
        optimized: list[nn.Parameter],
        stage: int,
        dtype: torch.dtype | None,
        offload_folder: Path | None,
    ) -> None:
        self.stage = stage
        self.dissolved = False
        self.removals: list[Any] = []  # Of all hooks.
        names = self._names_of(module, optimized)
        self.dtype = _compute_type(names, dtype)
        self.empty = torch.empty(0, dtype=self.dtype, device=_native.device())
        self.units = find_units(module)

        number = next(_engines)
        trained = {parameter for parameter in optimized if parameter.requires_grad}
        bundles: dict[tuple[str, bool], Bundle] = {}
        for parameter, unit in bundle_names(self.units, names).items():
            label = (
                unit + ("" if parameter in trained else " (frozen)") + (f" of engine {number}" if number > 1 else "")
            )
            bundle = bundles.setdefault((unit, parameter in trained), Bundle(len(bundles), label, parameter in trained))
            bundle.members.append(Member(self, parameter, names[parameter], bundle))
        self.bundles = list(bundles.values())
        self.members = [member for bundle in self.bundles for member in bundle.members]
        self.trained = [member for member in self.members if member.bundle.trained]
        self.member_of = {member.parameter: member for member in self.members}

        described = str([(member.name, member.shape, member.bundle.name) for member in self.members])
        _native.ops().settle(
            f"initializes {len(self.members)} parameters, {len(self.trained)} of them trained, at stage {stage} in "
            f"{self.dtype} (names and shapes: {hashlib.sha256(described.encode()).hexdigest()[:8]})"
        )
        self._tell_of_lost_edits()
        for member in self.members:
            if isinstance(earlier := home_of(member.parameter), Member):
                earlier.state.dissolve()
            if not isinstance(home_of(member.parameter), Pieces):
                Pieces.cut(member.parameter, member.parameter.data, 0, self.dtype)
        _native.ops().return_free_memory()
        self.native = _native.classes().State(
            [bundle.name for bundle in self.bundles],
            [int(bundle.trained) for bundle in self.bundles],
            [len(bundle.members) for bundle in self.bundles],
            [member.name for member in self.members],
            [member.shape.numel() for member in self.members],
            stage,
            self.dtype,
            str(offload_folder or ""),
        )

    def _tell_of_lost_edits(self) -> None:
        """No error: transformers initialises again what it has loaded, and counts on that having no effect."""
        if lost := [member.name for member in self.members if member.has_lost_edits()]:
            others = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
            _native.tell(f"warning: after zero.Init, a change to {lost[0]}{others} had no effect. {_GATHER_IT}")

    def _names_of(self, module: nn.Module, optimized: list[nn.Parameter]) -> dict[nn.Parameter, str]:
        names = {parameter: name for name, parameter in module.named_parameters()}
        for index, parameter in enumerate(optimized):
            if parameter not in names and self.stage == 3:
                raise _native.NotOffered("parameters outside the model at stage 3", "Register them in a module of it.")
            name = names.setdefault(parameter, f"(the optimizer's parameter {index})")
            if parameter.requires_grad and not can_be_sharded(parameter) and parameter.numel() > 0:
                kind = "meta" if parameter.is_meta else f"{type(parameter).__name__} of {parameter.dtype}"
                raise _native.NotOffered(f"training of {name}, a tensor of the kind {kind}", "Freeze it.")
        return {parameter: name for parameter, name in names.items() if can_be_sharded(parameter)}

    def fill(self) -> None:
        """Once the weights have their place."""
        for member, flat in zip(self.members, self.native.parameters(), strict=True):
            member.view = flat.view(member.shape).data
        for bundle in self.bundles:
            for member in bundle.members:
                pieces = home_of(member.parameter)
                assert isinstance(pieces, Pieces)
                self.write(bundle.weights, {member: pieces.whole()})
                member.parameter.ds_tensor = self.empty.clone()  # ms-swift moves it to the host.
                hide(member.parameter, self.empty)
                link(member.parameter, member, owns=False, sharded=True)
            self.native.publish(bundle.index)
            if self.stage < 3:
                self.hold(bundle)
                for member in bundle.members:
                    link(member.parameter, member, owns=False, sharded=False)
            _native.ops().settle("")
        _native.ops().return_free_memory()

    def dissolve(self) -> None:
        """Gives the parameters up, for another engine to take."""
        self.dissolved = True
        for removal in self.removals:
            removal.remove()
        for member in self.members:
            if self.stage < 3:
                del member.parameter._shardfit
            else:
                Pieces.cut(member.parameter, self.read(member.bundle.weights, member), None, self.dtype)
        del self.native

    def gather(self, bundle: Bundle) -> None:
        if not bundle.gathered:
            self.native.hold(bundle.index)
            bundle.gathered = True

    def let_go(self, bundle: Bundle) -> None:
        if bundle.gathered:
            self.native.release(bundle.index)
            bundle.gathered = False

    def hold(self, bundle: Bundle) -> bool:
        """Returns whether that took the engine, as it does unless the bundle is held or pinned already."""
        needed = [member for member in bundle.members if member.pins == 0] if bundle.holds == 0 else []
        for member in needed:
            member.refuse_lost_edits()
        if needed:
            self.gather(bundle)
        bundle.holds += 1
        for member in needed:
            show(member.parameter, member.view)
        return bool(needed)

    def release(self, bundle: Bundle) -> None:
        """Each rank keeps its share of what a forward has changed, such as a momentum encoder."""
        bundle.holds -= 1
        if bundle.holds > 0:
            return
        shown = [member for member in bundle.members if member.pins == 0]
        changes = {member: member.parameter.data for member in shown if member.has_changed()}
        for member in changes:
            member.check_shape()
        if changes:
            self.write(bundle.weights, changes, only_changes=True)
        for member in shown:
            hide(member.parameter, self.empty)
        self.let_go(bundle)
        if changes:
            self.native.publish(bundle.index)

    def parts(self, bundle: Bundle, *, whole_groups: bool = False) -> dict[int, list[Part]]:
        """By group."""
        parts: dict[int, list[Part]] = {}
        numbers = iter(self.native.parts(bundle.index, whole_groups))
        for group, index, first, place, count in zip(*[numbers] * 5, strict=True):
            part = Part(self.members[index], slice(first, first + count), slice(place, place + count))
            parts.setdefault(group, []).append(part)
        return parts

    def read(self, array: Array, member: Member) -> torch.Tensor:
        """A collective."""
        pieces = [
            self.native.whole(array, group)[part.in_group]
            for group, parts in self.parts(member.bundle, whole_groups=True).items()
            for part in parts
            if part.member is member
        ]
        return torch.cat(pieces).view(member.shape)

    def write(self, array: Array, values: dict[Member, torch.Tensor], *, only_changes: bool = False) -> None:
        """This rank's share of parameters of one bundle. With `only_changes`, a master that rounds to its new value
        keeps its precision."""
        for group, parts in self.parts(next(iter(values)).bundle).items():
            written = [part for part in parts if part.member in values]
            if not written:
                continue
            share = self.native.share(array, group)
            for part in written:
                old, new = share[part.in_group], values[part.member].reshape(-1)[part.in_tensor].to(share.device)
                old.copy_(torch.where(old.to(new.dtype) == new, old, new) if only_changes else new)
            self.native.set_share(array, group, share)

    def adopt(self, members: list[Member]) -> None:
        """Below stage 3: takes over what the script has made of parameters of one bundle on this rank."""
        for member in members:
            if member.parameter.data_ptr() != member.view.data_ptr():
                member.check_shape()
                member.view.copy_(member.parameter.data)
                member.parameter.data = member.view
            accept_edits(member.parameter)
        if members[0].bundle.trained and self.dtype != torch.float32:
            self.write(Array.MASTERS, {member: member.view for member in members}, only_changes=True)

    def adopt_changes(self) -> None:
        for bundle in self.bundles:
            if self.stage == 3:
                for member in bundle.members:
                    member.refuse_lost_edits()
            elif changed := [member for member in bundle.members if member.has_changed()]:
                self.adopt(changed)

    def show_new_weights(self) -> None:
        """In the copies that GatheredParameters has out."""
        for member in self.members:
            if member.pins > 0:
                member.copy_weights()

    def whole_state_dict(self, module: nn.Module, without_frozen: bool) -> dict[str, Any] | None:
        """A collective. Rank 0 gets it, in host memory and in the type that the module computes in."""
        copies = {}
        for bundle in self.bundles:
            wanted = [member for member in bundle.members if member.parameter.requires_grad or not without_frozen]
            if wanted:
                self.hold(bundle)
                if dist.get_rank() == 0:
                    copies.update(
                        {id(member.parameter): member.parameter.data.to("cpu", copy=True) for member in wanted}
                    )
                self.release(bundle)
        if dist.get_rank() != 0:
            return None
        entries: dict[str, Any] = _registered_tensors(module) if self.stage == 3 else module.state_dict(keep_vars=True)
        for key, value in list(entries.items()):
            if without_frozen and isinstance(value, nn.Parameter) and not value.requires_grad:
                del entries[key]
            elif isinstance(value, torch.Tensor):
                entries[key] = copies[id(value)] if id(value) in copies else value.detach().to("cpu", copy=True)
        return entries
