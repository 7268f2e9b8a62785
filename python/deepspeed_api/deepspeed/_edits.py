"""Tells whether a script has changed a parameter in place.

torch counts such changes in `_version`, but not those through `.data`, which is how scripts clip, prune and average
weights. Comparing the values instead would read every weight in every step. So `.data` gives a tensor that shares its
count with a witness. A change that torch does not count, through NumPy or by a collective, is missed.

While a parameter is sharded, only changes to its empty stand-in count. What the script has kept of the whole one is a
copy by then, and the script's own.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

_DATA = vars(torch._C.TensorBase)["data"]


class _Witness:
    """Serves one tensor at a time: autograd may have saved that, and would object to a change through another."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.empty(0, device="cpu")
        self._alias: weakref.ref[torch.Tensor] | None = None

    def is_free(self) -> bool:
        return self._alias is None or self._alias() is None

    def alias_of(self, values: torch.Tensor) -> torch.Tensor:
        alias = self.tensor.detach()
        alias.data = values
        self._alias = weakref.ref(alias)
        return alias


class _Watch:
    def __init__(self) -> None:
        self.of_whole = [_Witness()]
        self.of_empty = [_Witness()]
        self.witnesses = self.of_whole  # Those of the parameter as it is now.
        self.accepted: int | None = 0
        self.version: int | None = None  # The parameter's own count, which its earlier views share.

    def count(self) -> int:
        return sum(witness.tensor._version for witness in self.witnesses)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _watch_of(parameter: nn.Parameter) -> _Watch:
    watch: _Watch = vars(parameter)["_shardfit_edits"]
    return watch


def _version_of(parameter: nn.Parameter) -> int:
    with torch._C.DisableTorchFunctionSubclass():
        return int(parameter._version)


def _data_of(parameter: nn.Parameter) -> torch.Tensor:
    values = _DATA.__get__(parameter)
    watch: _Watch | None = vars(parameter).get("_shardfit_edits")
    if watch is None or values.is_inference():
        return values
    witness = next((each for each in watch.witnesses if each.is_free()), None)
    if witness is None:
        watch.witnesses.append(witness := _Witness())
    return witness.alias_of(values) if torch._has_compatible_shallow_copy_type(witness.tensor, values) else values


def accept_edits(parameter: nn.Parameter, *, is_empty: bool = False) -> None:
    """Those so far. The first call begins to watch the parameter."""
    if vars(parameter).get("_shardfit_edits") is None:
        vars(parameter)["_shardfit_edits"] = _Watch()
        # On the class itself, since torch and its users take any subclass for a tensor of another kind.
        nn.Parameter.data = property(_data_of, _DATA.__set__)
    watch = _watch_of(parameter)
    watch.witnesses = watch.of_empty if is_empty else watch.of_whole
    watch.accepted = watch.count()
    watch.version = None if is_empty else _version_of(parameter)


def note_use(parameter: nn.Parameter) -> None:
    """Before an operation on an empty parameter itself, which may change it or give a view of it."""
    if (watch := _watch_of(parameter)).version is None:
        watch.version = _version_of(parameter)


def note_edit(parameter: nn.Parameter) -> None:
    _watch_of(parameter).accepted = None


def has_edits(parameter: nn.Parameter) -> bool:
    watch = _watch_of(parameter)
    return watch.count() != watch.accepted or (watch.version is not None and watch.version != _version_of(parameter))
