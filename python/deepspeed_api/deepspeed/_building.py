"""zero.Init, and parameters that have no engine yet.

Tying, freezing and adapters come after a model is built, so its bundles are not known until `initialize`. Until then
each rank keeps an equal piece of every parameter in host memory.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from . import _native, comm
from ._config import Config
from ._parameters import Home, Released, hide, home_of, link, shape_of, show

_MAPPED_BYTES = 1 << 18

_contexts: list[Init] = []
_whole: dict[nn.Parameter, nn.Module | None] = {}  # Under zero.Init: still to be cut, and the module that made it.


def can_be_sharded(parameter: nn.Parameter) -> bool:
    """Other classes, such as bitsandbytes', carry state of their own."""
    plain = type(parameter) in (nn.Parameter, Released) and parameter.layout == torch.strided
    return plain and parameter.is_floating_point() and not parameter.is_meta and shape_of(parameter).numel() > 0


def _host_tensor(size: int, dtype: torch.dtype) -> torch.Tensor:
    """Outside malloc's heap, where it would pin the holes that whole parameters leave."""
    if size * dtype.itemsize < _MAPPED_BYTES:
        return torch.empty(size, dtype=dtype, device="cpu")
    pages = mmap.mmap(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=dtype)


def _kept(values: torch.Tensor) -> torch.Tensor:
    return _host_tensor(len(values), values.dtype).copy_(values)


def _piece_of(values: torch.Tensor, rank: int) -> torch.Tensor:
    size = -(-values.numel() // dist.get_world_size())
    piece = values.reshape(-1)[rank * size : (rank + 1) * size]
    return piece if len(piece) == size else nn.functional.pad(piece, (0, size - len(piece)))


class Pieces(Home):
    """The parameter's own type is the true one. A piece may be more precise."""

    def __init__(self, parameter: nn.Parameter, shape: torch.Size, piece: torch.Tensor, dtype: torch.dtype) -> None:
        self.shape = shape
        self._piece = piece
        self._pins = 0
        link(parameter, self, owns=True, sharded=True)
        parameter.ds_tensor = piece
        parameter.grad = None
        hide(parameter, torch.empty(0, dtype=dtype, device=_native.device()))

    @classmethod
    def cut(cls, parameter: nn.Parameter, values: torch.Tensor, source: int | None, dtype: torch.dtype) -> Pieces:
        """A collective, unless `source` is None: all ranks then have the same values."""
        with torch.inference_mode(False):
            ranks = dist.get_world_size()
            if source is not None and ranks > 1 and not _native.on_gpu():  # Only the source reads the whole.
                piece = _host_tensor(-(-values.numel() // ranks), values.dtype)
                own = values.cpu().contiguous() if dist.get_rank() == source else None
                pieces = None if own is None else [_piece_of(own, rank).view(torch.uint8) for rank in range(ranks)]
                dist.scatter(piece.view(torch.uint8), pieces, source)
                return cls(parameter, values.shape, piece, dtype)
            if source is not None and ranks > 1:  # To scatter, NCCL would take buffers for every pair of ranks.
                values = values.to(_native.device()).contiguous()
                dist.broadcast(values, source)
            return cls(parameter, values.shape, _kept(_piece_of(values, dist.get_rank())), dtype)

    def whole(self) -> torch.Tensor:
        """A collective."""
        with torch.inference_mode(False):
            piece = self._piece.to(_native.device())
            whole = piece.new_empty(len(piece) * dist.get_world_size())
            dist.all_gather_into_tensor(whole.view(torch.uint8), piece.view(torch.uint8))
            # Not a view, whose base would count as another user of the storage.
            return whole[: self.shape.numel()].view(self.shape).data

    def gathers_on_use(self) -> bool:
        return bool(_contexts)

    def use(self, parameter: nn.Parameter, operands: list[torch.Tensor]) -> None:
        cut_whole_parameters(lambda other: any(other is operand for operand in operands))
        show(parameter, self.whole().to(parameter.dtype))
        _whole[parameter] = None

    def assign(self, parameter: nn.Parameter, values: torch.Tensor) -> None:
        Pieces.cut(parameter, values.detach(), 0 if _contexts else None, values.dtype)

    def copy(self, parameter: nn.Parameter) -> nn.Parameter:
        twin = nn.Parameter(torch.empty(0), parameter.requires_grad)
        Pieces(twin, self.shape, self._piece, parameter.dtype)  # A piece is replaced, and never written to.
        return twin

    def pin(self, parameter: nn.Parameter, to_modify: bool) -> Callable[[int | None], None]:
        if self._pins == 0:
            show(parameter, self.whole().to(parameter.dtype))
        self._pins += 1

        def unpin(source: int | None) -> None:
            self._pins -= 1
            values = parameter.data
            if source is not None and self._pins > 0:
                dist.broadcast(values, source)
                self._piece = _kept(_piece_of(values, dist.get_rank()))
            elif source is not None:
                Pieces.cut(parameter, values, source, values.dtype)
            elif self._pins == 0:
                hide(parameter, values.new_empty(0))

        return unpin


def _has_views(parameter: nn.Parameter) -> bool:
    storage = parameter.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # The parameter, and `storage`.


def cut_whole_parameters(spare: Callable[[nn.Parameter], bool] | None = None) -> None:
    """With `spare`, also leaves those that the script holds a view of, and may yet write to."""
    ready = [parameter for parameter in _whole if spare is None or not spare(parameter)]
    if spare is not None and ready:  # A view may linger on one rank only, in a collective that has just ended.
        viewed = torch.tensor(
            [_has_views(parameter) for parameter in ready], dtype=torch.int32, device=_native.device()
        )
        dist.all_reduce(viewed)
        ready = [parameter for parameter, ranks in zip(ready, viewed.tolist(), strict=True) if ranks == 0]
    for parameter in ready:
        is_new = _whole.pop(parameter) is not None
        if not isinstance(parameter, Released):
            dtype = (_contexts[-1].dtype if is_new else None) or parameter.dtype
            Pieces.cut(parameter, parameter.data.to(dtype), 0, dtype)
    if sum(shape_of(parameter).numel() for parameter in ready) >= _MAPPED_BYTES:
        _native.ops().return_free_memory()


def _on_registration(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    if parameter is None or home_of(parameter) is not None or not can_be_sharded(parameter):
        return
    cut_whole_parameters(lambda other: other is parameter or _whole[other] is module)
    _whole[parameter] = module


class Init(contextlib.ContextDecorator):
    """Shards each module's parameters as soon as the next module is begun, with rank 0's values.

    They take the type that the configuration or `dtype` gives. Without either they keep their own.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        **options: Any,
    ) -> None:
        self.enabled = enabled
        if not enabled:
            return
        for name, value in {"mpu": mpu, **options}.items():
            if value and name != "param_swapper":
                raise _native.NotOffered(f"zero.Init({name}=...)")
        comm.init_distributed()
        if data_parallel_group is not None and dist.get_world_size(data_parallel_group) != dist.get_world_size():
            raise _native.NotOffered("a data_parallel_group of only some ranks")
        source = config_dict_or_path if config_dict_or_path is not None else config
        self.dtype = dtype or (None if source is None else Config(source).dtype or torch.float32)
        self._undo = contextlib.ExitStack()
        if module is not None:
            with self:
                for parameter in module.parameters():
                    _on_registration(module, "", parameter)

    def __enter__(self) -> Init:
        if self.enabled:
            _contexts.append(self)
            self._undo.enter_context(nn.modules.module.register_module_parameter_registration_hook(_on_registration))
            # A parameter is also made by copying one, as nn.TransformerEncoder does.
            self._undo.enter_context(nn.modules.module.register_module_module_registration_hook(_on_adoption))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self.enabled:
            return
        try:
            if kind is None:
                cut_whole_parameters()
        finally:
            _whole.clear()
            _contexts.pop()
            self._undo.close()


def _on_adoption(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    for parameter in [] if child is None else child.parameters():
        if parameter not in _whole and home_of(parameter) is None and can_be_sharded(parameter):
            _whole[parameter] = child
    cut_whole_parameters(lambda other: _whole[other] is parent)


class GatheredParameters:
    """Makes sharded parameters whole on all ranks. Changes are kept only with `modifier_rank`, and are that rank's.

    Their values are then copies, which stay valid for whoever keeps them.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        given = [] if not enabled or params is None else [params] if isinstance(params, torch.Tensor) else params
        self._given = list({id(parameter): parameter for parameter in given if parameter is not None}.values())
        self._source = modifier_rank
        self._unpins: list[Callable[[int | None], None]] = []

    def __enter__(self) -> None:
        if self._given and _contexts:
            cut_whole_parameters()
        homes = [(parameter, home) for parameter in self._given if (home := home_of(parameter)) is not None]
        # A caller may pass a set, whose order differs from rank to rank.
        homes.sort(key=lambda pair: getattr(pair[0], "ds_id", -1))
        self._unpins = [home.pin(parameter, self._source is not None) for parameter, home in homes]

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        unpins, self._unpins = self._unpins, []
        for unpin in unpins:
            unpin(self._source if kind is None else None)
