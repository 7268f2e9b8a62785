"""The service that writes a model as GGUF, for llama.cpp and Ollama. src/run/gguf_export.h is its client."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as _Type

from . import InputError, RunError
from ._gguf_models import Floats, Model
from ._gguf_qwen3_5 import DeltaNetModel
from ._gguf_vocabulary import Vocabulary
from ._modelfile import modelfile

_CHUNK = 1 << 22  # Elements that are widened at a time.
_STORED = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_ONE_EXPERT = re.compile(r"(.*)\.\w+\.experts\.(\d+)\.(\w+)\.weight")
_ALL_EXPERTS = re.compile(r"(.*)\.mlp\.experts\.(gate_up|down)_proj")
_MIXTRALS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


@dataclass(frozen=True)
class _Stored:
    file: str
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]

    def rows(self, order: np.ndarray) -> Floats:
        rows = np.memmap(self.file, self.dtype, "r", self.offset, self.shape)[order]
        wide: Floats = (rows.astype(np.uint32) << 16).view(np.float32) if rows.dtype == np.uint16 else rows
        return wide.astype(np.float32, copy=False)

    def matrices(self, cuts: int) -> list["_Stored"]:
        """Of a stack of matrices, each of which is cut into so many."""
        shape = (self.shape[1] // cuts, self.shape[2])
        size = math.prod(shape) * self.dtype.itemsize
        return [replace(self, offset=self.offset + i * size, shape=shape) for i in range(self.shape[0] * cuts)]


@dataclass(frozen=True)
class _Tensor:
    shape: tuple[int, ...]
    parts: list[_Stored]  # One, or one for each expert.


def _stored_in(file: str) -> dict[str, _Stored]:
    """safetensors' own reader gives numpy no bfloat16."""
    with Path(file).open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    return {
        name: _Stored(file, np.dtype(_STORED[at["dtype"]]), start + at["data_offsets"][0], tuple(at["shape"]))
        for name, at in header.items()
    }


def _tensors_in(files: list[str]) -> dict[str, _Tensor]:
    """llama.cpp has one stack for each of the three matrices of a layer's experts."""
    tensors: dict[str, _Tensor] = {}
    stacks: dict[tuple[str, str], dict[int, _Stored]] = defaultdict(dict)
    for name, stored in (item for file in files for item in _stored_in(file).items()):
        if one := _ONE_EXPERT.fullmatch(name):
            stacks[one[1], _MIXTRALS.get(one[3], one[3])][int(one[2])] = stored
        elif fused := _ALL_EXPERTS.fullmatch(name):
            kinds = fused[2].split("_")
            for index, matrix in enumerate(stored.matrices(len(kinds))):
                stacks[fused[1], f"{kinds[index % len(kinds)]}_proj"][index] = matrix
        elif name.endswith(".conv1d.weight"):  # Without its axis of one input channel.
            flat = replace(stored, shape=(stored.shape[0], stored.shape[-1]))
            tensors[name] = _Tensor(flat.shape, [flat])
        else:
            tensors[name] = _Tensor(stored.shape, [stored])
    for (layer, kind), matrices in stacks.items():
        parts = [matrices[index] for index in sorted(matrices)]
        tensors[f"{layer}.mlp.experts.{kind}.weight"] = _Tensor((len(parts), *parts[0].shape), parts)
    return tensors


def _type_for(name: str, shape: tuple[int, ...], wanted: _Type) -> _Type:
    if len(shape) == 1 or "ffn_gate_inp" in name or "ssm_conv1d" in name:  # Routers and convolutions too.
        return _Type.F32
    return wanted if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] == 0 else _Type.F16


def _encoded(model: Model, name: str, tensor: _Tensor, kind: _Type) -> np.ndarray:
    parts = []
    for stored in tensor.parts:
        order = model.row_order(name, stored.shape[0])
        for rows in np.array_split(order, min(len(order), -(-math.prod(stored.shape) // _CHUNK))):
            values = model.adjusted(name, stored.rows(rows))
            if kind == _Type.F16 and np.abs(values).max() > np.finfo(np.float16).max:
                raise InputError(f"{name} has a value too large for f16. Export with gguf=bf16.")
            parts.append(gguf.quantize(values, kind))
    return np.concatenate(parts)


def _model_in(folder: Path) -> Model:
    file = folder / "config.json"
    config = json.loads(file.read_bytes())
    if not config["model_type"].startswith("qwen3_5"):
        return Model(file, config)
    text_type = config["model_type"].removesuffix("_text") + "_text"
    return DeltaNetModel(file, config.get("text_config", config) | {"model_type": text_type})


def check(model_folder: str, tokenizer_folder: str) -> None:
    Vocabulary(Path(tokenizer_folder), _model_in(Path(model_folder)).word_cutter)


def convert(folder: str, weight_files: list[str], file: str, name: str, kind: str) -> str:
    """Writes `file`, which is to be called `name`, a tensor at a time. Returns its Modelfile."""
    model, wanted = _model_in(Path(folder)), _Type[kind.upper()]
    tensors = {new: value for key, value in _tensors_in(weight_files).items() if (new := model.name_of(key))}
    types = {key: _type_for(key, tensor.shape, wanted) for key, tensor in tensors.items()}
    made = model.made_tensors()
    size = tensors["token_embd.weight"].shape[0]

    writer = gguf.GGUFWriter(file, model.architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{wanted.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    model.write(writer)
    Vocabulary(Path(folder), model.word_cutter).write(writer, size)
    for key, values in made.items():
        writer.add_tensor_info(key, values.shape, values.dtype, values.nbytes)
    for key, tensor in tensors.items():
        block, block_bytes = gguf.GGML_QUANT_SIZES[types[key]]
        length = math.prod(tensor.shape) // block * block_bytes
        writer.add_tensor_info(key, tensor.shape, np.dtype(np.float32), length, types[key])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in made.values():
            writer.write_tensor_data(values)
        for key, tensor in tensors.items():
            writer.write_tensor_data(_encoded(model, key, tensor, types[key]))
        writer.close()
    except OSError as error:
        raise RunError(f"{folder}: cannot write {name}: {error}. Check the folder's free space.") from None
    return _modelfile_of(Path(folder), name)


def _modelfile_of(folder: Path, name: str) -> str:
    special = gguf.SpecialVocab(folder)
    added = {
        token["id"]: token["content"] for token in json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    }
    variables = {f"{role}_token": added.get(index, "") for role, index in special.special_token_ids.items()}
    source = special.chat_template
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
    added_bos = variables.get("bos_token", "") if special.add_special_token.get("bos") else ""
    generation = folder / "generation_config.json"
    ends = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
    stops = [added[index] for index in (ends if isinstance(ends, list) else [ends]) if index in added]
    return modelfile(name, source, variables, added_bos, stops)
