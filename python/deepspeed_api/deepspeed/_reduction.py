"""From autograd's gradients to the engine's sums.

A parameter's gradient is taken as soon as autograd has it, so `.grad` stays None. A bundle is added as a whole, with
zeros for what is missing. When depends on what that costs:

- On one rank, and below stage 2, it is no collective: as soon as the bundle is complete.
- At stage 2 the same, but in a fixed order, so the ranks may compute whatever they like.
- At stage 3 it must keep its place among the gathers: when the backward of the bundle's call has ended.

What is left at the end of the backward follows then, on all ranks if on any.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

from . import _native
from ._parameters import Released, hide, show
from ._state import Bundle, Member, State


class Reducer:
    def __init__(self, state: State, factor: Callable[[], float]) -> None:
        """`factor` is for the gradients of the backward that is running."""
        self.observers: list[Callable[[Member, torch.Tensor], None]] = []
        self.used: set[Member] = set()  # By this rank, in this step.

        self._state = state
        self._factor = factor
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
        with torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(member.parameter).node
        if was_released:
            hide(member.parameter, self._state.empty)
        reducer, its_member = weakref.proxy(self), weakref.ref(member)
        self._state.removals.append(node.register_hook(functools.partial(Reducer._take, reducer, its_member)))
        if self._state.stage == 3:
            self._state.removals.append(node.register_prehook(functools.partial(Reducer._prepare, reducer, its_member)))
        return node

    def _give_shape(self, member: Member) -> bool:
        if not isinstance(member.parameter, Released):
            return False
        show(member.parameter, self._state.empty.new_empty(()).expand(member.shape))
        return True

    def _prepare(self, its_member: Callable[[], Member], gradients: object) -> None:
        self._give_shape(its_member())

    def _take(self, its_member: Callable[[], Member], *_: object) -> None:
        member = its_member()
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
        return any(flags)

    def abandon_backward(self) -> None:
        self._waiting.clear()
        self._arrived.clear()
        self._next = 0

    def forget_step(self) -> None:
        self.used.clear()
        self._state.native.forget_gradients()
