"""A checkpoint's weights as one state dictionary, without ranks or a model."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

from torch import nn

from . import _checkpoint_files as files
from . import _native


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: str | Path, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    folder = files.find_checkpoint(Path(checkpoint_dir), tag)
    if folder is None:
        raise FileNotFoundError(f"{checkpoint_dir} has no checkpoint {'with a file `latest`' if tag is None else tag}.")
    manifest = files.read_manifest(folder)
    files.verify(folder, manifest, [*manifest.state_files, manifest.script_files[0]])
    left_out = set(manifest.frozen if exclude_frozen_parameters else ())
    shapes = {name: shape for name, shape in manifest.shapes.items() if name not in left_out}
    flat = _native.ops().saved_masters(
        str(folder / manifest.folder),
        manifest.state_files,
        list(shapes),
        [math.prod(shape) for shape in shapes.values()],
    )
    weights = {name: values.view(shape) for (name, shape), values in zip(shapes.items(), flat, strict=True)}
    tied = {alias: weights[name] for alias, name in manifest.aliases.items() if name in weights}
    return {**weights, **tied, **files.read_script_state(folder / manifest.folder / manifest.script_files[0])["module"]}


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: str | Path,
    output_dir: str | Path,
    max_shard_size: str = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    from huggingface_hub import save_torch_state_dict

    weights = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    Path(output_dir).mkdir(parents=True, exist_ok=True)
    if safe_serialization:  # That format cannot tie tensors.
        seen: set[int] = set()
        for name, values in weights.items():
            weights[name] = values.clone() if id(values) in seen else values
            seen.add(id(values))
    save_torch_state_dict(weights, output_dir, max_shard_size=max_shard_size, safe_serialization=safe_serialization)


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: str | Path, tag: str | None = None
) -> nn.Module:
    model.cpu().load_state_dict(get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag), strict=False)
    return model


def main() -> None:
    """The command of the zero_to_fp32.py in a folder of checkpoints, with DeepSpeed's arguments."""
    parser = argparse.ArgumentParser(description="Writes a checkpoint's weights as a model's files, in fp32.")
    parser.add_argument("checkpoint_dir", help="the folder with the file `latest`")
    parser.add_argument("output_dir")
    parser.add_argument("--max_shard_size", default="5GB")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors")
    parser.add_argument("-t", "--tag", help="default: the one in `latest`")
    parser.add_argument("--exclude_frozen_parameters", action="store_true")
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**vars(parser.parse_args()))
    except (OSError, RuntimeError) as error:
        parser.exit(1, f"error: {error}\n")
