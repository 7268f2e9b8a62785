"""Parameters whose values lie elsewhere.

While a sharded parameter is not gathered it is empty, as in DeepSpeed, and of the class `Released`. Where all ranks are
known to run the same code, any use of it gathers it. So it does not matter how a module came by it.
"""

from __future__ import annotations

import abc
import enum
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ._edits import accept_edits, note_edit, note_use

_ids = itertools.count()
_DS_ATTRIBUTES = ("ds_id", "ds_shape", "ds_numel", "ds_status", "ds_tensor", "ds_persist", "ds_active_sub_modules")

_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_ABOUT_SHAPE = {"shape", "ndim", "nbytes", "size", "dim", "ndimension", "numel", "nelement", "stride", "__len__"}
_WITHOUT_VALUES = {
    *(
        "is_floating_point",
        "is_complex",
        "is_contiguous",
        "element_size",
        "get_device",
        "requires_grad_",
        "retain_grad",
    ),
    *("register_hook", "register_post_accumulate_grad_hook", "__repr__", "__format__", "__dir__", "__reduce_ex__"),
    *("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "_has_compatible_shallow_copy_type"),
    *("data_ptr", "untyped_storage", "storage_offset", "_is_view", "__set__", "__delete__"),
}


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class Home(abc.ABC):
    """Where one parameter's values are."""

    shape: torch.Size
    is_in_engine = False

    @abc.abstractmethod
    def gathers_on_use(self) -> bool: ...

    @abc.abstractmethod
    def use(self, parameter: nn.Parameter, operands: list[torch.Tensor]) -> None:
        """Gathers it for an operation on `operands`."""

    @abc.abstractmethod
    def assign(self, parameter: nn.Parameter, values: torch.Tensor) -> None:
        """For `parameter.data = values`."""

    @abc.abstractmethod
    def copy(self, parameter: nn.Parameter) -> nn.Parameter: ...

    @abc.abstractmethod
    def pin(self, parameter: nn.Parameter, to_modify: bool) -> Callable[[int | None], None]:
        """For GatheredParameters. The result ends that, given the rank whose changes are to be kept."""


class _Link:
    """A parameter must not keep its engine alive: that would be a cycle through autograd, which is never collected."""

    def __init__(self, home: Home, owns: bool) -> None:
        self.home = weakref.ref(home)
        self.owned = home if owns else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def link(parameter: nn.Parameter, home: Home, *, owns: bool, sharded: bool) -> None:
    attributes = vars(parameter)
    attributes["_shardfit"] = _Link(home, owns)
    if not sharded:
        for name in _DS_ATTRIBUTES:
            attributes.pop(name, None)
        return
    attributes.setdefault("ds_id", next(_ids))
    attributes.update(ds_shape=home.shape, ds_numel=home.shape.numel(), ds_persist=False, ds_active_sub_modules=set())


def home_of(tensor: Any) -> Home | None:
    found = getattr(tensor, "_shardfit", None)
    return found.home() if isinstance(found, _Link) else None


def shape_of(parameter: nn.Parameter) -> torch.Size:
    return parameter.ds_shape if hasattr(parameter, "ds_shape") else parameter.shape


def show(parameter: nn.Parameter, values: torch.Tensor) -> None:
    parameter.__class__ = nn.Parameter
    parameter.data = values
    parameter.ds_status = ZeroParamStatus.AVAILABLE
    accept_edits(parameter)


def hide(parameter: nn.Parameter, empty: torch.Tensor) -> None:
    parameter.__class__ = nn.Parameter
    parameter.data = empty
    parameter.ds_status = ZeroParamStatus.NOT_AVAILABLE
    accept_edits(parameter, is_empty=True)
    parameter.__class__ = Released


def tensors_in(value: Any, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """Within any container or object, but not within a module."""
    if isinstance(value, torch.Tensor):
        yield value
        return
    if value is None or isinstance(value, (str, bytes, int, float, type, nn.Module, type(torch))):
        return
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, dict):
        items = list(value.values())
    else:
        items = list(value) if isinstance(value, (list, tuple, set, frozenset)) else []
    if type(value) not in (dict, list, tuple):
        items += getattr(value, "__dict__", {}).values()
        slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
        items += (getattr(value, name, None) for name in slots)
    for item in items:
        yield from tensors_in(item, seen)


def _is_computed(parameter: nn.Parameter, values: torch.Tensor) -> bool:
    """Whether `parameter.data = values` is meant to change it, and not only its type or device."""
    with torch._C.DisableTorchFunctionSubclass():
        is_alike = values.dtype == parameter.dtype and values.device == parameter.device
        return is_alike and not torch._C._is_alias_of(values, parameter)


class Released(nn.Parameter):
    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        home = home_of(self)
        if home is None:
            raise RuntimeError("this parameter's engine is gone, and its values with it.")
        return memo.setdefault(id(self), home.copy(self))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        owner = getattr(getattr(function, "__self__", None), "__name__", "")
        needs_values = name not in _WITHOUT_VALUES and name not in _ABOUT_SHAPE
        if name == "__get__":
            name, needs_values = owner, owner in _VALUE_PROPERTIES
        home = home_of(args[0]) if args and isinstance(args[0], Released) else None

        if home is not None and name == "__set__" and owner == "data":
            if args[1].numel() > 0:
                return home.assign(*args)
            if home.is_in_engine and _is_computed(*args):  # As it builds a model, transformers pads biases by nothing.
                note_edit(args[0])
        if home is not None and name in _ABOUT_SHAPE and home.gathers_on_use():
            return function(torch.empty(home.shape, dtype=args[0].dtype, device="meta"), *args[1:], **kwargs)
        if needs_values:
            operands = list(tensors_in((args, kwargs)))
            for operand in operands:
                its_home = home_of(operand) if isinstance(operand, Released) else None
                if its_home is not None and its_home.gathers_on_use():
                    its_home.use(operand, operands)
            if not any(isinstance(operand, Released) for operand in operands):
                result = function(*args, **kwargs)
                # Parameter(released) has taken it for a subclass, and wants back what it now is.
                is_wrapped = sys._getframe(1).f_code is nn.Parameter.__new__.__code__
                return nn.Parameter(result) if is_wrapped else result
            if home is not None and name == "detach":
                return args[0].data
            for operand in operands:
                if isinstance(operand, Released) and name != "data":
                    note_use(operand)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
