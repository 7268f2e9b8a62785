"""Keeps what is not finite from the weights, and holds the loss scale. All ranks have the same sums to judge."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import nn

from . import _native, comm
from ._config import Config
from ._parameters import tensors_in
from ._reduction import Reducer
from ._state import Member

# One such step may be one bad sample. With this many in a row the weights are at fault, and skipping cannot help.
_MOST_FAILURES = 3


def _is_bad(value: Any) -> bool:
    """Minus infinity is how scores are masked."""
    floats = [tensor for tensor in tensors_in(value) if tensor.is_floating_point() and tensor.layout == torch.strided]
    return any(bool((tensor.isnan() | tensor.isposinf()).any()) for tensor in floats)


class _Probe:
    """Watches the step that would be the last, for the first module that goes wrong."""

    def __init__(self, root: nn.Module, reducer: Reducer) -> None:
        self.finding: tuple[int, str] | None = None  # The lower the number, the nearer to the cause.
        self._reducer = reducer
        self._hooks = [
            module.register_forward_hook(functools.partial(self._on_output, name or "the model"), prepend=True)
            for name, module in root.named_modules()
        ]
        reducer.observers.append(self._on_gradient)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._reducer.observers.remove(self._on_gradient)

    def _on_output(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if self.finding is None and _is_bad(output):
            end = "input" if _is_bad(inputs) else "output"
            self.finding = (0, f"the {end} of {name} ({type(module).__name__})")

    def _on_gradient(self, member: Member, gradient: torch.Tensor) -> None:
        if self.finding is None and not gradient.isfinite().all():
            self.finding = (1, f"the gradient of {member.name}, after a forward whose modules were all finite")


class Guard:
    def __init__(self, config: Config, root: nn.Module, reducer: Reducer) -> None:
        is_scaled = config.fp16 or config.autocast == torch.float16
        self.is_dynamic = is_scaled and config.number("fp16.loss_scale", 0) == 0
        self._scaler = _native.classes().LossScaler(
            config.number("fp16.loss_scale", 0) if is_scaled else 1.0,
            config.whole("fp16.initial_scale_power", 16, most=64),
            config.whole("fp16.loss_scale_window", 1000, least=1),
            config.whole("fp16.hysteresis", 2),
            config.flag("fp16.consecutive_hysteresis"),
            config.number("fp16.min_loss_scale", 1),
        )
        self._root = root
        self._reducer = reducer
        self._failures = 0  # Since the last update, and only those that a smaller scale would not have saved.
        self._probe: _Probe | None = None
        self._losses: list[torch.Tensor] = []  # Of this step. Reading one would wait for the device.

    @property
    def scale(self) -> float:
        return float(self._scaler.state()[0])

    def state(self) -> list[float]:
        return list(self._scaler.state())

    def restore(self, state: list[float]) -> None:
        self._scaler.restore(state)

    def note_loss(self, loss: torch.Tensor) -> None:
        self._losses.append(loss.detach().float().reshape(()))

    def take_bad_loss(self) -> bool:
        losses, self._losses = self._losses, []
        return bool(losses) and not torch.stack(losses).isfinite().all()

    def admits(self, norm: float, bad_loss: bool, step: int) -> bool:
        """Raises when skipping cannot help."""
        probe, self._probe = self._probe, None
        if probe is not None:
            probe.close()
        if math.isfinite(norm):
            self._failures = 0
            self._scaler.observe(False)
            return True

        if not bad_loss and self._scaler.can_shrink():
            _native.tell(f"note: step {step} is skipped: the gradient overflowed fp16 at loss scale {self.scale:.10g}.")
        else:
            _native.tell(f"warning: step {step} is skipped: the {'loss' if bad_loss else 'gradient'} is not finite.")
            self._failures += 1
        if not bad_loss:  # The scale plays no part in the forward.
            self._scaler.observe(True)
        if self._failures >= _MOST_FAILURES:
            raise FloatingPointError(self._explain(probe))
        if self._failures == _MOST_FAILURES - 1:
            self._probe = _Probe(self._root, self._reducer)
        return False

    def _explain(self, probe: _Probe | None) -> str:
        findings = [(*found, rank) for rank, found in enumerate(comm._from_all(probe and probe.finding)) if found]
        cause = "Each rank's own gradient is finite, but their sum is not."
        if findings:
            _, place, rank = min(findings, key=lambda finding: finding[0])
            cause = f"The first value that is not finite is {place}, on rank {rank}."
        return (
            f"{self._failures} steps in a row were not finite, so the run stops. None of them changed the weights. "
            f"{cause} Check the data, lower the learning rate, or use bf16 in place of fp16."
        )
