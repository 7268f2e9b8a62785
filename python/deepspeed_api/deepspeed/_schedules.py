"""DeepSpeed's learning-rate schedules. Their counter starts at -1, and rises after each update."""

from __future__ import annotations

import abc
import math
from typing import Any

import torch

from . import _native
from ._config import Config

VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]

PerGroup = float | list[float]


class _Schedule(abc.ABC):
    def __init__(self, optimizer: Any, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        self.step(last_batch_iteration)

    def _each(self, optimizer: Any, value: PerGroup | None) -> list[float]:
        groups = optimizer.param_groups
        values = [group["lr"] for group in groups] if value is None else value
        if not isinstance(values, (list, tuple)):
            return [float(values)] * len(groups)
        if len(values) != len(groups):
            raise ValueError(f"{type(self).__name__} has {len(values)} rates for {len(groups)} parameter groups.")
        return [float(rate) for rate in values]

    @abc.abstractmethod
    def get_lr(self) -> list[float]: ...

    def get_last_lr(self) -> list[float]:
        return self._last_lr

    def step(self, last_batch_iteration: int | None = None) -> None:
        self.last_batch_iteration: int = (
            self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        )
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, int]) -> None:
        self.step(sd["last_batch_iteration"])


class _Warmup(_Schedule):
    """The formulas are those of shardfit's own jobs."""

    def __init__(
        self, optimizer: Any, kind: str, shape: str, last: int, peaks: PerGroup | None, **numbers: PerGroup
    ) -> None:
        if shape not in ("log", "linear"):
            raise ValueError(f"{kind}: warmup_type is {shape!r}. Give log or linear.")
        self._kind, self._shape = kind, shape
        self._peaks = self._each(optimizer, peaks)
        self._numbers = {name: self._each(optimizer, value) for name, value in numbers.items()}
        super().__init__(optimizer, last)

    def get_lr(self) -> list[float]:
        rate, updates = _native.ops().scheduled_rate, self.last_batch_iteration + 1
        return [
            rate(
                self._kind,
                list(self._numbers),
                [each[i] for each in self._numbers.values()],
                self._shape,
                peak,
                updates,
            )
            for i, peak in enumerate(self._peaks)
        ]


class WarmupLR(_Warmup):
    def __init__(
        self,
        optimizer: Any,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        numbers = {"warmup_min_lr": warmup_min_lr, "warmup_num_steps": warmup_num_steps}
        super().__init__(optimizer, "WarmupLR", warmup_type, last_batch_iteration, warmup_max_lr, **numbers)


class WarmupDecayLR(_Warmup):
    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        numbers = {
            "warmup_min_lr": warmup_min_lr,
            "warmup_num_steps": warmup_num_steps,
            "total_num_steps": total_num_steps,
        }
        super().__init__(optimizer, "WarmupDecayLR", warmup_type, last_batch_iteration, warmup_max_lr, **numbers)


class WarmupCosineLR(_Warmup):
    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        numbers = {"warmup_min_ratio": warmup_min_ratio, "cos_min_ratio": cos_min_ratio}
        numbers |= {"warmup_num_steps": warmup_num_steps, "total_num_steps": total_num_steps}
        super().__init__(optimizer, "WarmupCosineLR", warmup_type, last_batch_iteration, None, **numbers)


class LRRangeTest(_Schedule):
    def __init__(
        self,
        optimizer: Any,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        self._lowest = self._each(optimizer, lr_range_test_min_lr)
        self._size, self._rate, self._stairs = lr_range_test_step_size, lr_range_test_step_rate, lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self._size
        return [
            rate * (1 + self._rate * (math.floor(intervals) if self._stairs else intervals)) for rate in self._lowest
        ]


class OneCycle(_Schedule):
    """The rate rises and falls once while Adam's first beta does the opposite, and then both decay."""

    def __init__(
        self,
        optimizer: Any,
        cycle_min_lr: float,
        cycle_max_lr: float,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: float = 0.8,
        cycle_max_mom: float = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        if cycle_first_stair_count or cycle_second_stair_count:
            raise _native.NotOffered("OneCycle with stairs")
        self._rise = cycle_first_step_size
        self._fall = cycle_first_step_size if cycle_second_step_size is None else cycle_second_step_size
        self._rates = (cycle_min_lr, cycle_max_lr, decay_lr_rate)
        self._momenta = (cycle_min_mom, cycle_max_mom, decay_mom_rate) if cycle_momentum else None
        self._decay_size = decay_step_size
        super().__init__(optimizer, last_batch_iteration)

    def _progress(self) -> tuple[float, float]:
        """The height within the cycle, from 0 to 1, and the intervals of decay after it."""
        done, length = self.last_batch_iteration + 1, self._rise + self._fall
        if done >= length:
            return 0, (done - length) / self._decay_size if self._decay_size else 0
        return done / self._rise if done <= self._rise else (length - done) / self._fall, 0

    def get_lr(self) -> list[float]:
        (low, high, decay), (height, intervals) = self._rates, self._progress()
        return [(low + (high - low) * height) / (1 + decay * intervals)] * len(self.optimizer.param_groups)

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        if self._momenta is None:
            return
        (low, high, decay), (height, intervals) = self._momenta, self._progress()
        beta = low if self.last_batch_iteration < 0 else (high - (high - low) * height) * (1 + decay * intervals)
        for group in self.optimizer.param_groups:
            if "betas" in group:
                group["betas"] = (beta, group["betas"][1])


def schedule_from(config: Config, optimizer: torch.optim.Optimizer) -> Any:
    name = config.get("scheduler.type")
    if name is None:
        return None
    kind = globals()[name] if name in VALID_LR_SCHEDULES else getattr(torch.optim.lr_scheduler, name, None)
    if not isinstance(kind, type):
        raise ValueError(
            f"the DeepSpeed configuration: there is no scheduler {name!r}. Give one of "
            f"{', '.join(VALID_LR_SCHEDULES)}, or a class of torch.optim.lr_scheduler."
        )
    given = config.get("scheduler.params", {})
    try:
        return kind(optimizer, **{key: value for key, value in given.items() if not key.startswith("_")})
    except (TypeError, ValueError) as error:
        raise ValueError(f"the DeepSpeed configuration: scheduler.params does not suit {name}: {error}") from None
