"""Loads shardfit's engine, whose side is src/engine/binding/library.cc."""

from __future__ import annotations

import ctypes
import enum
import functools
import os
import sys
from pathlib import Path
from typing import Any

import torch

BLOCK = 2048  # The borders between tiers are multiples of this many elements.


class Kind(enum.IntEnum):
    """What is placed in the tiers."""

    MASTERS = 0
    FROZEN = 1
    GRADIENTS = 2
    MOMENTS = 3


class Array(enum.IntEnum):
    """What is read and written."""

    MASTERS = 0
    FROZEN = 1
    GRADIENTS = 2
    FIRST_MOMENTS = 3
    SECOND_MOMENTS = 4


class NotOffered(NotImplementedError):
    """A part of DeepSpeed that shardfit does not have."""

    def __init__(self, what: str, remedy: str = "Leave it out, or run the script under DeepSpeed itself.") -> None:
        super().__init__(f"shardfit's stand-in for DeepSpeed does not offer {what}. {remedy}")


def on_gpu() -> bool:
    return os.environ.get("DS_ACCELERATOR") != "cpu" and torch.cuda.is_available()


def device() -> torch.device:
    if not on_gpu():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


@functools.cache
def ops() -> Any:
    # Not resolved: in a build folder this package is a link.
    module = Path(__file__).parents[2] / ("libshardfit_cuda.so" if on_gpu() else "libshardfit_engine.so")
    remedy = (
        f"Install shardfit and its torch into the environment of {sys.executable}, or build shardfit for that torch."
    )
    try:
        library = ctypes.CDLL(str(module))
    except OSError as error:
        raise ImportError(f"cannot load shardfit's engine with torch {torch.__version__}: {error}. {remedy}") from None
    release = "{}.{}.".format(*divmod(library.shardfit_torch_release(), 100))
    if not torch.__version__.startswith(release):
        raise ImportError(f"shardfit's engine needs torch {release}*, but this is {torch.__version__}. {remedy}")
    library.shardfit_register_library()
    return torch.ops.shardfit


def classes() -> Any:
    ops()
    return torch.classes.shardfit


def tell(message: str, *, on_any_rank: bool = False) -> None:
    """In one write, so that the lines of different ranks do not mix."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else int(os.environ.get("RANK", 0))
    if rank == 0 or on_any_rank:
        sys.stderr.write(message + "\n")
        sys.stderr.flush()


@functools.cache
def tell_once(message: str) -> None:
    tell(message)
