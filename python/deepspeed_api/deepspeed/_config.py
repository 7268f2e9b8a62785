"""The DeepSpeed configuration. The engine's reader checks its keys, and this module the values that it uses."""

from __future__ import annotations

import base64
import binascii
import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any

import torch

from . import _native

_TYPES = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16, "float16": torch.float16}
# Keys that a job passes over, but a script does not.
_USED_HERE = (
    *("gather_16bit", "gather_fp16", "auto_cast", "dataloader_drop_last", "leaf_module", "steps_per_print"),
    "managed_gradient_accumulation",
)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    is_json = value is None or isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else str(value)


def _text_or_path(source: Any) -> tuple[str, bool]:
    if isinstance(source, dict):
        return json.dumps(_plain(source)), False
    if not isinstance(source, (str, os.PathLike)):
        raise ValueError(f"the DeepSpeed configuration must be a dictionary or a path, but is {source!r}.")
    text = os.fspath(source)
    with contextlib.suppress(ValueError, binascii.Error):
        text = decoded if (decoded := base64.urlsafe_b64decode(text).decode()).startswith("{") else text
    return text, not text.lstrip().startswith("{")


class Config:
    def __init__(self, source: Any) -> None:
        try:
            read = json.loads(_native.ops().read_config(*_text_or_path(source)))
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        self.values: dict[str, Any] = source if isinstance(source, dict) else read["config"]
        self._warnings: list[str] = read["warnings"]
        self._without_effect = [key for key in read["without_effect"] if not any(used in key for used in _USED_HERE)]

        zero = self.values.get("zero_optimization")
        self.stage = int(zero) if isinstance(zero, bool) else self.whole("zero_optimization.stage", 0, most=3)
        self.fp16 = self.flag("fp16.enabled")
        self.bf16 = self.flag("bf16.enabled") or self.flag("bfloat16.enabled")
        if self.fp16 and self.bf16:
            raise ValueError("the DeepSpeed configuration enables both fp16 and bf16. Turn one of them off.")
        self.dtype = torch.float16 if self.fp16 else torch.bfloat16 if self.bf16 else None
        self.autocast = None
        if self.flag("torch_autocast.enabled"):
            name = str(self.get("torch_autocast.dtype", "bfloat16")).removeprefix("torch.")
            self.autocast = _TYPES.get(name) or self._refuse("torch_autocast.dtype", "bfloat16 or float16")
        self.clipping = self.number("gradient_clipping", 1.0)
        self.gathers_on_save = any(
            self.flag(f"zero_optimization.{key}_weights_on_model_save")
            for key in ("stage3_gather_16bit", "gather_16bit", "stage3_gather_fp16")
        )
        for key in ("tensor_parallel.autotp_size", "sequence_parallel_size"):
            if self.whole(key, 1) > 1:
                raise _native.NotOffered(f"tensor or sequence parallelism ({key})", "Remove it, and use stage 3.")
        if str(self.get("gradient_allreduce_op", "mean")).lower() != "mean":
            raise _native.NotOffered("a gradient_allreduce_op other than mean")

    def tell_of_unused_keys(self) -> None:
        for warning in self._warnings:
            _native.tell_once(f"warning: {warning}")
        unused = self._without_effect + [
            key
            for key in ("zero_hpz_partition_size", "mics_shard_size")
            if self.get(f"zero_optimization.{key}", 1) not in (1, -1)
        ]
        if unused:
            _native.tell_once(f"note: these keys of the DeepSpeed configuration have no effect: {', '.join(unused)}.")

    def get(self, path: str, absent: Any = None) -> Any:
        """As in DeepSpeed, "auto" that no caller has filled in means the default."""
        value: Any = self.values
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return absent if value is None or (isinstance(value, str) and value == "auto") else value

    def _refuse(self, path: str, expected: str) -> Any:
        raise ValueError(f"the DeepSpeed configuration: {path}: expected {expected}, but found {self.get(path)!r}.")

    def flag(self, path: str, absent: bool = False) -> bool:
        word = str(self.get(path, absent)).lower()
        return word in ("true", "1") if word in ("true", "1", "false", "0") else self._refuse(path, "true or false")

    def number(self, path: str, absent: float) -> float:
        with contextlib.suppress(TypeError, ValueError):
            if (value := float(self.get(path, absent))) >= 0:
                return value
        return float(self._refuse(path, "a number that is not negative"))

    def whole(self, path: str, absent: int, least: int = 0, most: int = 2**53) -> int:
        if self.get(path) is None:
            return absent
        value = self.number(path, absent)
        if not (least <= value <= most and value.is_integer()):
            self._refuse(path, f"a whole number from {least}" + (f" to {most}" if most < 2**53 else ""))
        return int(value)

    def batch(self, ranks: int) -> tuple[int, int]:
        """The micro-batch and the gradient accumulation steps."""
        total = self.whole("train_batch_size", 0, least=1)
        micro = self.whole("train_micro_batch_size_per_gpu", 0, least=1)
        steps = self.whole("gradient_accumulation_steps", 0, least=1)
        if not total and not micro:
            raise ValueError(
                "the DeepSpeed configuration needs train_batch_size or train_micro_batch_size_per_gpu. Only a trainer "
                'fills in "auto".'
            )
        steps = steps or (max(total // (micro * ranks), 1) if total and micro else 1)
        micro = micro or max(total // (steps * ranks), 1)
        if total and total != micro * steps * ranks:
            raise ValueError(
                f"the DeepSpeed configuration: train_batch_size is {total}, but train_micro_batch_size_per_gpu x "
                f"gradient_accumulation_steps x ranks is {micro} x {steps} x {ranks}. Change one of them."
            )
        return micro, steps

    def offload_folder(self) -> Path | None:
        blocks = [f"zero_optimization.offload_{what}" for what in ("optimizer", "param")]
        named = [self.get(f"{block}.nvme_path") for block in blocks if self.get(f"{block}.device") == "nvme"]
        return next((Path(folder) for folder in [os.environ.get("SHARDFIT_OFFLOAD_DIR"), *named] if folder), None)
