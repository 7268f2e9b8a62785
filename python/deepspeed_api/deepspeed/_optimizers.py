"""DeepSpeed's optimizer classes, and those that its configuration names. All work without an engine too."""

from __future__ import annotations

from typing import Any

import torch

from . import _native
from ._config import Config


class FusedAdam(torch.optim.Adam):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if amsgrad or not bias_correction:
            raise _native.NotOffered("Adam with amsgrad" if amsgrad else "Adam without bias_correction")
        super().__init__(
            params, lr, (float(betas[0]), float(betas[1])), eps, weight_decay, decoupled_weight_decay=adam_w_mode
        )


class DeepSpeedCPUAdam(FusedAdam):
    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)


class DeepSpeedCPUAdagrad(torch.optim.Adagrad):
    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, eps=eps, weight_decay=weight_decay)


class FusedLion(torch.optim.Optimizer):
    def __init__(
        self, params: Any, lr: float = 1e-3, betas: Any = (0.9, 0.999), weight_decay: float = 0.0, **unused: Any
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                average = self.state[parameter].setdefault("exp_avg", torch.zeros_like(parameter))
                direction = average.lerp(parameter.grad, 1 - group["betas"][0]).sign_()
                parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                average.lerp_(parameter.grad, 1 - group["betas"][1])


def optimizer_from(config: Config, parameters: Any) -> torch.optim.Optimizer | None:
    name = config.get("optimizer.type")
    if name is None:
        return None
    options = {
        key: value
        for key, value in config.get("optimizer.params", {}).items()
        if config.get(f"optimizer.params.{key}") is not None and not key.startswith("_")
    }
    if "max_grad_norm" in options:
        raise ValueError("the DeepSpeed configuration: optimizer.params.max_grad_norm: use gradient_clipping instead.")
    for key in ("lr", "eps", "weight_decay"):
        if key in options:
            options[key] = config.number(f"optimizer.params.{key}", 0)

    kind = {"adam": FusedAdam, "adamw": FusedAdam, "adagrad": torch.optim.Adagrad, "lion": FusedLion}.get(name.lower())
    if kind is FusedAdam:
        options["adam_w_mode"] = name.lower() == "adamw" or options.get("adam_w_mode", True)
        if options.pop("torch_adam", False) and options["adam_w_mode"]:
            options.setdefault("weight_decay", 0.01)
        for key in ("fused", "foreach", "capturable", "fp32_optimizer_states"):
            options.pop(key, None)
    kind = kind or getattr(torch.optim, name, None)
    if not isinstance(kind, type):
        raise _native.NotOffered(f"the optimizer {name}", "Use AdamW, Adagrad, Lion or a class of torch.optim.")
    try:
        return kind(parameters, **options)
    except TypeError as error:
        raise ValueError(f"the DeepSpeed configuration: optimizer.params does not suit {name}: {error}") from None
