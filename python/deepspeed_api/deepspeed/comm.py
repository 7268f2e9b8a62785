"""deepspeed.comm, which is torch.distributed with a way to start it."""

from __future__ import annotations

import datetime
import functools
import multiprocessing.util
import os
import socket
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import _native

_T = TypeVar("_T")
_LOOPBACK = "127.0.0.1"
_stores: list[Any] = []  # The engine's connections outlive torch's process group.


def __getattr__(name: str) -> Any:
    aliases = {"allgather_fn": "all_gather_into_tensor", "reduce_scatter_fn": "reduce_scatter_tensor"}
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(dist, aliases.get(name, name))


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def _timeout() -> datetime.timedelta:
    return datetime.timedelta(minutes=int(os.environ.get("DEEPSPEED_TIMEOUT", 30)))


def _serve_on_loopback(port: int, timeout: datetime.timedelta) -> Any:
    """torch's own store would listen on all addresses."""
    listener = socket.create_server((_LOOPBACK, port))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        _LOOPBACK, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: datetime.timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Without a launcher the process is the only rank."""
    if dist.is_initialized():
        return
    if _native.on_gpu():
        torch.cuda.set_device(_native.device())
    backend = (dist_backend or "nccl") if _native.on_gpu() else "gloo"
    timeout = timeout or _timeout()
    if init_method is None and rank < 0 and "RANK" not in os.environ:
        for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"):
            if os.environ.get(name, "1") != "1":
                raise RuntimeError(f"{name} is set, but RANK is not. Let that launcher start `shardfit run SCRIPT`.")
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR=_LOOPBACK, MASTER_PORT="0")
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo")

    options: dict[str, Any] = {"init_method": init_method, "rank": rank, "world_size": world_size}
    meets_on_loopback = os.environ.get("MASTER_ADDR") in (_LOOPBACK, "localhost")
    if init_method is None and meets_on_loopback and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        rank = rank if rank >= 0 else int(os.environ["RANK"])
        port = int(os.environ.get("MASTER_PORT", distributed_port))
        store = _serve_on_loopback(port, timeout) if rank == 0 else dist.TCPStore(_LOOPBACK, port, timeout=timeout)
        options = {"store": store, "rank": rank, "world_size": max(world_size, 0) or int(os.environ["WORLD_SIZE"])}
    dist.init_process_group(backend, timeout=timeout, **options)
    if backend == "gloo":
        multiprocessing.util.Finalize(None, _end_process_group, exitpriority=-1)  # After _depart.


def _end_process_group() -> None:
    """Joins Gloo's threads. One that lets go of a tensor while Python shuts down aborts the process."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def _from_all(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _on_all_ranks(action: Callable[[], _T]) -> list[_T]:
    """The ranks' results. If it fails on any, it raises on all."""
    result, failure = None, None
    try:
        result = action()
    except Exception as error:
        failure = error
    outcomes = _from_all((result, failure and str(failure)))
    if failure is not None:
        raise failure
    for rank, (_, message) in enumerate(outcomes):
        if message is not None:
            raise RuntimeError(f"rank {rank}: {message}")
    return [result for result, _ in outcomes]


def _meeting_place(one_machine: bool) -> tuple[str, int]:
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        _stores.append(store)
        return store.host, store.port
    if not one_machine:
        raise _native.NotOffered("several nodes that meet through a file", "Set MASTER_ADDR and MASTER_PORT.")
    if dist.get_rank() == 0:
        _stores.append(_serve_on_loopback(0, _timeout()))
    return _LOOPBACK, _from_all(_stores[-1].port if dist.get_rank() == 0 else None)[0]


def _depart() -> None:
    if not hasattr(sys, "last_value"):  # After an uncaught exception the others are to stop.
        try:
            _native.ops().depart()
        except RuntimeError as error:
            _native.tell(f"error: {error}")
            os._exit(1)


@functools.cache
def _connect() -> int:
    """Connects the ranks' engines, once in a process. Returns the number of ranks on this machine."""
    init_distributed()
    if _native.on_gpu():
        torch.cuda.set_device(_native.device())
    rank, size = dist.get_rank(), dist.get_world_size()
    nodes = _from_all((socket.gethostname(), os.environ.get("GROUP_RANK", os.environ.get("CROSS_RANK"))))
    local_size = nodes.count(nodes[rank])
    local_rank = _native.device().index if _native.on_gpu() else nodes[:rank].count(nodes[rank])
    place = [rank, size, local_rank, local_size, list(dict.fromkeys(nodes)).index(nodes[rank])]
    address, port = _meeting_place(local_size == size) if size > 1 else (_LOOPBACK, 0)
    silence = int(os.environ.get("SHARDFIT_SILENCE_TIMEOUT", 600))
    _native.ops().connect(place, address, port, _native.device(), silence, int(_timeout().total_seconds()))
    multiprocessing.util.Finalize(None, _depart, exitpriority=0)  # Unlike atexit, also in a spawned process.
    return local_size
