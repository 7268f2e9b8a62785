"""The hooks that follow a module through its forward and backward, and at stage 3 gather what each call needs.

Autograd numbers its nodes as it makes them, and runs the newest first. So a call's backward begins with the node of one
of its outputs, and has ended once any older node runs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from . import _native
from ._parameters import tensors_in
from ._planning import Planner
from ._reduction import Reducer
from ._state import Bundle, State

_Need = tuple[str, tuple[int, ...]]  # Where in the step some bundles are gathered.


@dataclasses.dataclass(eq=False)
class _Call:
    module: nn.Module
    begin: int  # The number of the first node that it makes.
    bundles: list[Bundle] = dataclasses.field(default_factory=list)
    reduces: list[Bundle] = dataclasses.field(default_factory=list)  # Those that no earlier call has used.


class _Hook:
    """Does nothing in a copy of the model, and is not compiled."""

    def __init__(self, action: Callable[..., Any] | None = None) -> None:
        self._action = action and torch._disable_dynamo(functools.partial(action))

    def __call__(self, *arguments: Any) -> Any:
        return self._action(*arguments) if self._action else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


class Calls:
    def __init__(self, root: nn.Module, state: State, reducer: Reducer, planner: Planner) -> None:
        self._state = state
        self._reducer = reducer
        self._planner = planner
        self._stack: list[_Call] = []
        self._used: set[Bundle] = set()  # Since the outermost call began.
        self._has_gathered = False  # Likewise.
        self._awaits_backward = False
        self._loose: list[Bundle] = []  # Used outside any call, and held until the backward is over.
        self._open: dict[int, list[_Call]] = {}  # For each backward that is running: those of checkpoints nest.
        self._is_explicit = False
        self._last: _Need | None = None
        self._successors: dict[_Need | None, tuple[int, ...]] = {}

        state.lender = self
        reducer.observers.append(lambda member, gradient: self._on_gradient())
        self._needs = self._find_needs(root)
        before, after = _Hook(self._before), _Hook(self._after)
        for module in self._needs:
            state.removals.append(module.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
            state.removals.append(module.register_forward_hook(after, with_kwargs=True, always_call=True))

    def _find_needs(self, root: nn.Module) -> dict[nn.Module, list[Bundle]]:
        """Any module may be called by itself. Within its unit's call it finds everything gathered."""
        state = self._state
        inside = {inner for unit in state.units for inner in unit.modules()}
        needs: dict[nn.Module, list[Bundle]] = {}
        for module in root.modules():
            if module is not root and next(module.parameters(), None) is None:
                continue
            if state.stage < 3:
                if module in state.units or module not in inside:
                    needs[module] = []
                continue
            own = list(module.parameters(recurse=module in inside))
            if module is root:
                in_units = {parameter for unit in state.units for parameter in unit.parameters()}
                own += [parameter for parameter in root.parameters() if parameter not in in_units]
            bundles = {state.member_of[parameter].bundle for parameter in own if parameter in state.member_of}
            needs[module] = sorted(bundles, key=lambda bundle: bundle.index)
        return needs

    def _hold(self, bundles: list[Bundle], phase: str) -> None:
        """Then starts to gather what came next the last time."""
        gathered = tuple(bundle.index for bundle in bundles if self._state.hold(bundle))
        if not gathered:
            return
        self._has_gathered = True
        self._successors[self._last] = gathered
        self._last = (phase, gathered)
        self._state.native.prefetch(list(self._successors.get(self._last, ())))

    def _end_of_pass(self) -> None:
        self._successors.pop(self._last, None)
        self._last = None

    def _take(self, call: _Call, bundles: list[Bundle]) -> None:
        bundles = [bundle for bundle in bundles if not any(bundle in outer.bundles for outer in self._stack)]
        if not bundles:
            return
        self._hold(bundles, "recomputation" if _is_in_backward() else "forward")
        call.bundles += bundles
        if torch.is_grad_enabled():
            call.reduces += [bundle for bundle in bundles if bundle not in self._used]
            self._used.update(bundles)

    def is_in_call(self) -> bool:
        return bool(self._stack)

    def gathers_on_use(self) -> bool:
        return bool(self._stack or self._open or (self._awaits_backward and torch.is_grad_enabled()))

    def lend(self, bundle: Bundle) -> None:
        if self._stack:
            self._take(self._stack[-1], [bundle])
        elif bundle not in self._loose:
            self._state.hold(bundle)
            self._loose.append(bundle)

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._stack:
            self._used.clear()
            self._has_gathered = False
            if not _is_in_backward():
                if self._open:
                    self._abandon_backward()
                inputs = dict(enumerate(args)) | kwargs
                sizes = {key: sum(tensor.numel() for tensor in tensors_in(value)) for key, value in inputs.items()}
                form = (id(module), frozenset(key for key, size in sizes.items() if size))
                self._planner.before_forward(form, sum(sizes.values()))
        call = _Call(module, torch.autograd._get_sequence_nr())
        self._stack.append(call)
        self._take(call, self._needs.get(module, []))

    def _after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if not self._stack or self._stack[-1].module is not module:
            return None
        call = self._stack.pop()
        has_failed = output is None and sys.exc_info()[0] is not None
        try:
            self._planner.sample()
            if not has_failed and (call.bundles or not self._stack):
                self._keep_what_escapes(call, output)
                if torch.is_grad_enabled():
                    output = self._hook_backward(call, output, (args, kwargs))
        finally:
            for bundle in call.bundles:
                self._state.release(bundle)
        if not self._stack and not has_failed and not _is_in_backward():
            self._end_of_pass()
            if self._has_gathered:
                _native.ops().settle("ends its forward")
            self._planner.after_forward(self._awaits_backward)
        return output

    def _keep_what_escapes(self, call: _Call, output: Any) -> None:
        """An output that is a view of a weight needs it for longer."""
        for tensor in tensors_in(output) if call.bundles else ():
            for bundle in call.bundles:
                if any(torch._C._is_alias_of(tensor, member.view) for member in bundle.members):
                    self.lend(bundle)

    def _hook_backward(self, call: _Call, output: Any, inputs: Any) -> Any:
        # A result may also leave as an attribute, such as an auxiliary loss, or in a list that was passed in.
        stored = (
            [value for inner in call.module.modules() for value in vars(inner).values() if torch.is_tensor(value)]
            if call.bundles
            else []
        )
        nodes = self._nodes_of(call, (output, inputs, stored))
        if not nodes and call.bundles:  # It has passed its input on, which it need not have on other ranks.
            output = _pytree.tree_map_only(torch.Tensor, lambda x: x.view_as(x) if x.requires_grad else x, output)
            nodes = self._nodes_of(call, output)
        for number, node in nodes.items():
            node.register_prehook(functools.partial(Calls._enter, weakref.ref(self), call, number))
        self._awaits_backward |= bool(nodes)
        return output

    @staticmethod
    def _nodes_of(call: _Call, value: Any) -> dict[int, Any]:
        """A view's own node is dropped if the view is changed in place, so its base's counts too."""
        tensors = [tensor for found in tensors_in(value) for tensor in (found, found._base) if tensor is not None]
        nodes = {tensor.grad_fn._sequence_nr(): tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}
        end = torch.autograd._get_sequence_nr()
        return {number: node for number, node in nodes.items() if call.begin <= number < end}

    def _open_calls(self) -> list[_Call]:
        task = torch._C._current_graph_task_id()
        if task not in self._open:
            self._open[task] = []
            torch.autograd.Variable._execution_engine.queue_callback(functools.partial(self._task_ended, task))
        return self._open[task]

    def _on_gradient(self) -> None:
        self._open_calls()
        self._planner.sample()

    @staticmethod
    def _enter(reference: Callable[[], Calls | None], call: _Call, number: int, gradients: object) -> None:
        self = reference()
        if self is None or self._state.dissolved:
            raise RuntimeError("the engine that this loss came from is gone.")
        calls = self._open_calls()
        for ended in sorted((other for other in calls if other.begin > number), key=lambda other: -other.begin):
            calls.remove(ended)
            self._leave(ended)
        if call not in calls:
            self._hold(call.bundles, "backward")
            calls.append(call)
        if torch.is_grad_enabled():  # With create_graph, nodes outside any call save the weights.
            for bundle in call.bundles:
                self.lend(bundle)

    def _leave(self, call: _Call) -> None:
        for bundle in call.bundles:
            self._state.release(bundle)
        for bundle in call.reduces:
            if not any(bundle in other.bundles for calls in self._open.values() for other in calls):
                self._reducer.call_ended(bundle)

    def _task_ended(self, task: int) -> None:
        calls = self._open[task]
        while calls:
            self._leave(calls.pop())
        del self._open[task]
        # Below stage 3, one rank may take gradients for its own ends.
        if not self._open and not self._is_explicit and (self._state.stage == 3 or self._reducer.has_begun()):
            self._backward_ended()

    def _backward_ended(self) -> None:
        self._end_of_pass()
        if self._reducer.backward_ended():
            self.forget_forward()
        self._reducer.show_mean()
        _native.ops().settle("")

    def forget_forward(self) -> None:
        self._awaits_backward = False
        while self._loose:
            self._state.release(self._loose.pop())
        self._planner.after_backward()

    def _abandon_backward(self) -> None:
        for call in [call for calls in self._open.values() for call in calls]:
            for bundle in call.bundles:
                self._state.release(bundle)
        self._open.clear()
        self._last = None
        self._reducer.abandon_backward()

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Around a backward whose end is known, even if no hook fires on this rank."""
        self._is_explicit = True
        try:
            yield
        except BaseException:
            self._abandon_backward()
            raise
        finally:
            self._is_explicit = False
        self._backward_ended()
