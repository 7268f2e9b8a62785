"""The service that writes a model as GGUF, for llama.cpp and Ollama. src/run/gguf_export.h is its client."""

import json
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as _Type

from . import InputError, RunError
from ._gguf_models import Floats, Model
from ._gguf_vocabulary import Vocabulary
from ._modelfile import modelfile

_CHUNK = 1 << 22  # Elements that are widened at a time.
_STORED = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}


@dataclass(frozen=True)
class _Tensor:
    stored: np.memmap

    def rows(self, order: np.ndarray) -> Floats:
        rows = self.stored[order]
        wide: Floats = (rows.astype(np.uint32) << 16).view(np.float32) if rows.dtype == np.uint16 else rows
        return wide.astype(np.float32, copy=False)


def _tensors_in(file: str) -> dict[str, _Tensor]:
    """safetensors' own reader gives numpy no bfloat16."""
    with Path(file).open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    return {
        name: _Tensor(np.memmap(file, _STORED[at["dtype"]], "r", start + at["data_offsets"][0], tuple(at["shape"])))
        for name, at in header.items()
    }


def _type_for(shape: tuple[int, ...], wanted: _Type) -> _Type:
    if len(shape) == 1:
        return _Type.F32
    return wanted if shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] == 0 else _Type.F16


def _encoded(model: Model, name: str, tensor: _Tensor, kind: _Type) -> np.ndarray:
    order = model.row_order(name, len(tensor.stored))
    parts = []
    for rows in np.array_split(order, min(len(order), -(-tensor.stored.size // _CHUNK))):
        values = tensor.rows(rows) + np.float32(model.offset(name))
        if kind == _Type.F16 and np.abs(values).max() > np.finfo(np.float16).max:
            raise InputError(f"{name} has a value too large for f16. Export with gguf=bf16.")
        parts.append(gguf.quantize(values, kind))
    return np.concatenate(parts)


def check(model_folder: str, tokenizer_folder: str) -> None:
    Model(Path(model_folder))
    Vocabulary(Path(tokenizer_folder))


def convert(folder: str, weight_files: list[str], file: str, name: str, kind: str) -> str:
    """Writes `file`, which is to be called `name`, a tensor at a time. Returns its Modelfile."""
    model, wanted = Model(Path(folder)), _Type[kind.upper()]
    tensors = {model.name_of(key): value for path in weight_files for key, value in _tensors_in(path).items()}
    made = model.made_tensors()
    size = len(tensors["token_embd.weight"].stored)

    writer = gguf.GGUFWriter(file, model.architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{wanted.name}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    model.write(writer)
    Vocabulary(Path(folder)).write(writer, size)
    for key, values in made.items():
        writer.add_tensor_info(key, values.shape, values.dtype, values.nbytes)
    for key, tensor in tensors.items():
        shape = tensor.stored.shape
        block, block_bytes = gguf.GGML_QUANT_SIZES[_type_for(shape, wanted)]
        length = tensor.stored.size // block * block_bytes
        writer.add_tensor_info(key, shape, np.dtype(np.float32), length, _type_for(shape, wanted))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in made.values():
            writer.write_tensor_data(values)
        for key in list(tensors):
            tensor = tensors.pop(key)  # Its pages are unmapped with it.
            writer.write_tensor_data(_encoded(model, key, tensor, _type_for(tensor.stored.shape, wanted)))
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
