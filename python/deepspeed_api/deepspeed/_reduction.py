"""From autograd's gradients to the engine's sums.

A parameter's gradient is taken as soon as autograd has it, which leaves `.grad` None. A bundle is added as a whole,
with zeros for what is missing. When depends on what that costs:

- On one rank, and below stage 2, it is no collective: as soon as the bundle is complete.
- At stage 2 the same, but in a fixed order, so the ranks may compute whatever they like.
- At stage 3 it must keep its place among the gathers: when the backward of the bundle's call has ended.

What is left at the end of the backward follows then, on all ranks if on any.

At stage 0 scripts read and clip `.grad` before the update, so for that time it is a view of the engine's mean.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from . import _native
from ._parameters import Released, hide, show
from ._state import Bundle, Member, State


def _call(method: str, reducer: Reducer, member: weakref.ref[Member], ignored: object) -> None:
    with contextlib.suppress(ReferenceError):  # Below stage 3 a part of a model can outlive its engine.
        getattr(reducer, method)(member())


def _average_gradient(parameter: torch.Tensor) -> None:
    """Of a parameter that the engine does not update. The script may have a second optimizer for it."""
    if (ranks := dist.get_world_size()) > 1:
        own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        parameter.grad = (own / ranks).contiguous()
        _native.ops().settle("")
        dist.all_reduce(parameter.grad)


class Reducer:
    def __init__(self, state: State, factor: Callable[[], float], is_boundary: Callable[[], bool]) -> None:
        """Both are about the backward that is running: the factor on its gradients, and whether an update follows."""
        self.is_averaged = False  # The engine holds the ranks' mean, and not this rank's term of their sum.
        self.observers: list[Callable[[Member, torch.Tensor], None]] = []
        self.used: set[Member] = set()  # By this rank, in this step.

        self._state = state
        self._factor = factor
        self._is_boundary = is_boundary
        self._shown: dict[Member, torch.Tensor] = {}  # As `.grad`.
        self._is_local = state.stage < 2 or dist.get_world_size() == 1
        self._bundles = [bundle for bundle in reversed(state.bundles) if bundle.trained]
        self._waiting: dict[Member, torch.Tensor] = {}
        self._arrived: collections.Counter[Bundle] = collections.Counter()  # In this backward.
        self._expected = {bundle: len(bundle.members) for bundle in self._bundles}  # As in the last one.
        self._order = self._bundles if state.stage == 2 and not self._is_local else []
        self._next = 0
        self._accumulators = [self._hook(member) for member in state.members if self._needs_hooks(member)]

    def _needs_hooks(self, member: Member) -> bool:
        return member.bundle.trained or (self._state.stage == 3 and member.parameter.requires_grad)

    def _hook(self, member: Member) -> object:
        """Autograd's node notes the parameter's shape as it is made, and lives only while someone holds it."""
        was_released = self._give_shape(member)
        if self._state.stage == 0:
            member.parameter.grad_dtype = None  # The mean is in fp32.
        with torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(member.parameter).node
        if was_released:
            hide(member.parameter, self._state.empty)
        both = weakref.proxy(self), weakref.ref(member)  # The garbage collector cannot see through a node.
        removals = self._state.removals
        removals.append(member.parameter.register_post_accumulate_grad_hook(functools.partial(_call, "_take", *both)))
        if self._state.stage in (0, 3):
            removals.append(node.register_prehook(functools.partial(_call, "_prepare", *both)))
        return node

    def _give_shape(self, member: Member) -> bool:
        if not isinstance(member.parameter, Released):
            return False
        show(member.parameter, self._state.empty.new_empty(()).expand(member.shape))
        return True

    def _prepare(self, member: Member) -> None:
        self.take_back_mean()
        self._give_shape(member)

    def _take(self, member: Member) -> None:
        gradient, member.parameter.grad = member.parameter.grad, None
        if member.bundle.holds == 0 and member.pins == 0:
            hide(member.parameter, self._state.empty)
        if gradient is None or not member.bundle.trained:
            return
        gradient = gradient.detach().to_dense()
        for observer in self.observers:
            observer(member, gradient)
        self.used.add(member)
        self._arrived[member.bundle] += 1
        self._waiting[member] = self._waiting[member] + gradient if member in self._waiting else gradient

        if self._is_local and self._is_complete(member.bundle):
            self._add(member.bundle)
        while self._next < len(self._order) and self._is_complete(self._order[self._next]):
            self._add(self._order[self._next])
            self._next += 1

    def _is_complete(self, bundle: Bundle) -> bool:
        return self._arrived[bundle] >= self._expected[bundle]

    def _add(self, bundle: Bundle) -> None:
        self._state.make_room_for_training()
        self.is_averaged = False
        gradients = [self._waiting.pop(member, None) for member in bundle.members]
        flat = [None if gradient is None else gradient.reshape(-1) for gradient in gradients]
        self._state.native.add_gradients(bundle.index, flat, self._factor())

    def call_ended(self, bundle: Bundle) -> None:
        if bundle.trained and not self._is_local:
            self._add(bundle)

    def has_begun(self) -> bool:
        return bool(self._arrived)

    def backward_ended(self) -> bool:
        """Returns whether any rank had a gradient."""
        for bundle in self._order[self._next :]:
            self._add(bundle)
        left = {member.bundle for member in self._waiting}
        flags = [float(flag) for bundle in self._bundles for flag in (bundle in left, self._arrived[bundle] > 0)]
        if not self._is_local and flags:
            flags = _native.ops().sum("ends its backward", flags)
        for bundle, is_left in zip(self._bundles, flags[::2], strict=True):
            if is_left:
                self._add(bundle)

        if any(flags):
            self._expected = {bundle: self._arrived[bundle] for bundle in self._bundles}
            if self._state.stage == 2 and not self._is_local:
                self._order = [bundle for bundle, arrived in zip(self._bundles, flags[1::2], strict=True) if arrived]
        self.abandon_backward()
        return any(flags) or not self._bundles

    def show_mean(self) -> None:
        """After a backward."""
        if self._state.stage > 0 or not self._bundles or not self._is_boundary():
            return
        state = self._state
        self.take_back_mean()
        state.make_room_for_training()
        others = [member.parameter for member in state.members if not member.bundle.trained]
        own = [*(member in self.used for member in state.trained), *(other.grad is not None for other in others)]
        users = _native.ops().sum("averages its gradients", list(map(float, own)))
        views = state.native.average_gradients()
        self.is_averaged = True
        if not views:
            _native.tell_once("warning: gradients are offloaded, so `.grad` is None. Use gradient_clipping to clip.")
        for member, count, view in zip(state.trained, users, views, strict=False):
            if count:
                self.used.add(member)
                member.parameter.grad = self._shown[member] = view.view(member.shape)
        for other, count in zip(others, users[len(state.trained) :], strict=True):
            if count:
                _average_gradient(other)

    def take_back_mean(self) -> None:
        """With what the script has made of it."""
        while self._shown:
            member, view = self._shown.popitem()
            if member.parameter.grad is None:
                view.zero_()
                self.used.discard(member)
            elif member.parameter.grad.data_ptr() != view.data_ptr():
                view.copy_(member.parameter.grad)
            member.parameter.grad = None

    def refuse_stray_gradients(self) -> None:
        for member in self._state.trained:
            if member.parameter.grad is not None:
                raise _native.NotOffered(f"a gradient that is set by hand ({member.name}.grad)", "Call backward.")

    def abandon_backward(self) -> None:
        self._waiting.clear()
        self._arrived.clear()
        self._next = 0

    def forget_step(self) -> None:
        self.take_back_mean()
        self.is_averaged = False
        self.used.clear()
        self._state.native.forget_gradients()
