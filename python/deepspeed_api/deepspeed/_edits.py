"""Tells whether a script has changed a parameter in place.

torch counts such changes in `_version`, but not those through `.data`, which is how scripts clip, prune and average
weights. Comparing the values instead would read every weight in every step. So `.data` gives a tensor that shares its
count with a witness. Autograd never sees that count. Only a change that passes torch by, through NumPy, is missed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

_DATA = vars(torch._C.TensorBase)["data"]


class _Witness:
    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.empty(0, device="cpu")
        self.accepted = 0

    def count(self, parameter: nn.Parameter) -> int:
        with torch._C.DisableTorchFunctionSubclass():
            return int(parameter._version + self.tensor._version)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _data_of(parameter: nn.Parameter) -> torch.Tensor:
    values = _DATA.__get__(parameter)
    witness = vars(parameter).get("_shardfit_edits")
    if witness is None or values.is_inference() or not torch._has_compatible_shallow_copy_type(witness.tensor, values):
        return values
    alias = witness.tensor.detach()
    alias.data = values
    return alias


def accept_edits(parameter: nn.Parameter) -> None:
    """Those so far. The first call begins to watch the parameter."""
    if (witness := vars(parameter).get("_shardfit_edits")) is None:
        witness = vars(parameter)["_shardfit_edits"] = _Witness()
        # On the class itself, since torch and its users take any subclass for a tensor of another kind.
        nn.Parameter.data = property(_data_of, _DATA.__set__)
    witness.accepted = witness.count(parameter)


def has_edits(parameter: nn.Parameter) -> bool:
    witness: _Witness = vars(parameter)["_shardfit_edits"]
    return witness.count(parameter) != witness.accepted
