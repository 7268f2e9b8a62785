"""A checkpoint on disk. docs/deepspeed.md has the layout.

A save writes a folder of a new name, and then replaces the manifest, which names that folder. So at any moment the tag
holds a whole checkpoint or none, and the script's own files beside it are left alone.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import json
import os
import pathlib
import pickle
import re
import shutil
import types
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from . import _native

MANIFEST = "shardfit.json"
_FORMAT, _VERSION = "shardfit checkpoint of a module", 1
_OWN_FOLDER = re.compile(r"shardfit-[0-9a-f]{12}")


@dataclasses.dataclass
class Manifest:
    folder: str
    state_files: list[str]  # Within that folder, by rank, as are the next.
    script_files: list[str]
    checksums: dict[str, str]
    shapes: dict[str, list[int]]  # Of the parameters that it holds.
    aliases: dict[str, str]  # Further names of tied ones.
    frozen: list[str]


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def commit(folder: Path, manifest: Manifest) -> None:
    for name in manifest.checksums:
        if not (folder / manifest.folder / name).is_file():
            raise RuntimeError(f"rank 0 cannot see {folder / manifest.folder / name}. Save where all nodes can.")
    for written in (folder / manifest.folder / "shardfit", folder / manifest.folder, folder, folder.parent):
        sync_folder(written)
    text = json.dumps({"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(manifest)})
    replace_file(folder / MANIFEST, lambda file: file.write(text.encode()))
    for other in folder.iterdir():
        if _OWN_FOLDER.fullmatch(other.name) and other.name != manifest.folder:
            shutil.rmtree(other, ignore_errors=True)


def find_checkpoint(root: Path, tag: object) -> Path | None:
    """None if nothing was ever saved there."""
    if tag is None and not (root / "latest").is_file():
        return None
    folder = root / (str(tag) if tag is not None else (root / "latest").read_text().strip())
    if (folder / MANIFEST).is_file():
        return folder
    if any(folder.glob("*_model_states.pt")):
        raise _native.NotOffered(
            f"the loading of DeepSpeed's own checkpoints, such as {folder}",
            "Convert it with the zero_to_fp32.py beside it, and load those weights into the model.",
        )
    if tag is None or any(_OWN_FOLDER.fullmatch(path.name) for path in folder.glob("shardfit-*")):
        raise FileNotFoundError(
            f"{folder} is missing, or its save was never completed. Resume from another checkpoint."
        )
    return None


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("format") != _FORMAT or fields.pop("version") > _VERSION:
            raise RuntimeError(f"{path} is of a later format. Resume with the shardfit that wrote it.")
        manifest = Manifest(**fields)
        if (
            not _OWN_FOLDER.fullmatch(manifest.folder)
            or {*manifest.state_files, *manifest.script_files} != manifest.checksums.keys()
        ):
            raise ValueError("its list of files is wrong")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RuntimeError(f"{path} is damaged ({error}). Resume from another checkpoint.") from None
    return manifest


def verify(folder: Path, manifest: Manifest, names: list[str]) -> None:
    for name in names:
        path = folder / manifest.folder / name
        if not path.is_file() or _native.ops().checksum(str(path)) != manifest.checksums[name]:
            raise RuntimeError(f"{path} is missing, or has changed since it was saved. Resume from another checkpoint.")


def _plain_data() -> Any:
    """What scripts keep in client_state, and what runs no code as it is loaded."""
    allowed: list[Any] = [argparse.Namespace, types.SimpleNamespace, pathlib.PosixPath, range]
    allowed += [collections.defaultdict, collections.deque, dict, list, int, float]
    with contextlib.suppress(ImportError):
        import numpy

        allowed += [numpy.ndarray, numpy.dtype, numpy.empty(0).__reduce__()[0], numpy.float64(0).__reduce__()[0]]
        allowed += [type(numpy.dtype(code)) for code in "?bBhHiIlLefd"]
    return torch.serialization.safe_globals(allowed)


_TRUST = "Allow them with torch.serialization.add_safe_globals, or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."


def write_script_state(path: Path, values: dict[str, Any]) -> None:
    replace_file(path, lambda file: torch.save(values, file))
    with _plain_data(), contextlib.suppress(pickle.UnpicklingError):
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            _native.tell_once(f"warning: checkpoints hold {', '.join(sorted(unsafe))}, which loading refuses. {_TRUST}")


def read_script_state(path: Path) -> dict[str, Any]:
    try:
        with _plain_data():
            return dict(torch.load(path, map_location="cpu"))
    except pickle.UnpicklingError as error:
        raise RuntimeError(f"{path} holds objects whose loading could run code. {_TRUST}") from error
