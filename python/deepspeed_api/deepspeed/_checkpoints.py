"""Saving and loading an engine, on any number of ranks and at any stage. Both are collectives."""

from __future__ import annotations

import secrets
import shutil
import stat
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from . import _checkpoint_files as files
from . import _native, comm
from ._state import State

_CONVERTER = b'''#!/usr/bin/env python3
"""Writes a checkpoint's weights as a model's files: python zero_to_fp32.py . OUTPUT"""

import importlib

import shardfit

shardfit.replace_deepspeed()
importlib.import_module("deepspeed.utils.zero_to_fp32").main()
'''


def _other_entries(module: nn.Module, state: State, without_frozen: bool = False) -> dict[str, Any]:
    """Buffers, and whatever else of the module's state the engine does not hold."""
    return {
        key: value.detach() if isinstance(value, torch.Tensor) else value
        for key, value in module.state_dict(keep_vars=True).items()
        if not (isinstance(value, nn.Parameter) and (without_frozen or value in state.member_of))
    }


def save(
    module: nn.Module,
    state: State,
    root: Path,
    tag: str,
    script: dict[str, Any],
    save_latest: bool,
    without_frozen: bool,
) -> None:
    rank = dist.get_rank()
    number = _native.ops().sum(f"saves the checkpoint {tag}", [float(secrets.randbits(48) if rank == 0 else 0)])[0]
    folder = root / tag / f"shardfit-{int(number):012x}"
    script_file = f"script-{rank:05}.pt"
    state.adopt_changes()

    def write() -> tuple[tuple[str, str], tuple[str, str]]:
        (folder / "shardfit").mkdir(parents=True, exist_ok=True)
        name, checksum = state.native.save(str(folder), not without_frozen, bool(script["records"]))
        files.write_script_state(
            folder / script_file, {**script, "module": _other_entries(module, state, without_frozen)}
        )
        return (name, checksum), (script_file, _native.ops().checksum(str(folder / script_file)))

    try:
        written = comm._on_all_ranks(write)
    except Exception:
        shutil.rmtree(folder, ignore_errors=True)
        raise

    def commit() -> None:
        members = state.trained if without_frozen else state.members
        own = {member.parameter: member.name for member in members}
        named = module.named_parameters(remove_duplicate=False)
        manifest = files.Manifest(
            folder=folder.name,
            state_files=[name for (name, _), _ in written],
            script_files=[name for _, (name, _) in written],
            checksums=dict(file for pair in written for file in pair),
            shapes={member.name: list(member.shape) for member in members},
            aliases={name: own[parameter] for name, parameter in named if own.get(parameter, name) != name},
            frozen=[member.name for member in members if not member.bundle.trained],
        )
        files.commit(root / tag, manifest)
        if not (converter := root / "zero_to_fp32.py").exists():  # DeepSpeed's may be there, for its checkpoints.
            files.replace_file(converter, lambda file: file.write(_CONVERTER))
            converter.chmod(converter.stat().st_mode | stat.S_IXUSR)
        if save_latest:
            files.replace_file(root / "latest", lambda file: file.write(tag.encode()))

    comm._on_all_ranks(commit if rank == 0 else lambda: None)


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


class Checkpoint:
    """Opening one checks all of it, and changes nothing."""

    def __init__(self, folder: Path, module: nn.Module, state: State, strict: bool) -> None:
        self.folder = folder
        self._module = module
        self._state = state
        comm._on_all_ranks(lambda: self._open(strict))

    @staticmethod
    def find(root: Path, tag: object) -> Path | None:
        _native.ops().settle("loads a checkpoint")
        found: list[Path | None] = comm._on_all_ranks(lambda: files.find_checkpoint(root, tag))
        if None in found and any(found):
            raise RuntimeError(
                f"rank {found.index(None)} cannot see the checkpoint in {root}. Put it where all nodes can."
            )
        rank: int = dist.get_rank()
        return found[rank]

    def _open(self, strict: bool) -> None:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        manifest = self._manifest = files.read_manifest(self.folder)
        script_file = manifest.script_files[rank if len(manifest.script_files) == ranks else 0]
        files.verify(self.folder, manifest, [*manifest.state_files[rank::ranks], script_file])
        self.script = files.read_script_state(self.folder / manifest.folder / script_file)

        for member in self._state.members:
            if (shape := manifest.shapes.get(member.name, list(member.shape))) != list(member.shape):
                raise RuntimeError(
                    f"{self.folder}: {member.name} has the shape {shape}, but here {list(member.shape)}."
                )
        saved = {*manifest.shapes, *self.script["module"]}
        needed = {*(member.name for member in self._state.members), *_other_entries(self._module, self._state)}
        if (strict and saved != needed) or (saved and not saved & needed):
            lacks = f" It lacks {_some(needed - saved)}." if needed - saved else ""
            extra = f" The model has no {_some(saved - needed)}." if saved - needed else ""
            remedy = " To load the rest, pass load_module_strict=False." if saved & needed else ""
            raise RuntimeError(f"{self.folder} is not of this model.{lacks}{extra}{remedy}")

    def load(self, with_moments: bool) -> None:
        state, manifest = self._state, self._manifest
        state.adopt_changes()
        weights = [int(member.name in manifest.shapes) for member in state.members]
        moments = [
            int(with_moments and member.bundle.trained and member.name in self.script["records"])
            for member in state.members
        ]
        comm._on_all_ranks(
            lambda: state.native.load(str(self.folder / manifest.folder), manifest.state_files, weights, moments)
        )
        for bundle in state.bundles:
            state.native.publish(bundle.index)
        state.show_new_weights()
        _native.ops().settle("")
        self._module.load_state_dict(self.script["module"], strict=False)
