"""Writes rows of tokens as the datasets library's save_to_disk does, for `tokenized_path`."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa

from . import RunError

_FILE = "data-00000-of-00001.arrow"
_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "attention_mask": pa.list_(pa.int8()), "labels": pa.list_(pa.int64())}
)

_writers: dict[str, Any] = {}  # By the folder of a split.


def add(folder: str, ids: list[list[int]], labels: list[list[int]], images: list[list[str]] | None = None) -> None:
    schema = _SCHEMA.append(pa.field("images", pa.list_(pa.string()))) if images else _SCHEMA
    columns = [ids, [[1] * len(row) for row in ids], labels, *([images] if images else [])]
    try:
        if folder not in _writers:
            Path(folder).mkdir(parents=True)
            _writers[folder] = pa.ipc.new_stream(f"{folder}/{_FILE}", schema)
        _writers[folder].write_batch(pa.record_batch(columns, schema=schema))
    except OSError as error:
        raise RunError(f"{folder}: cannot write the tokens: {error}.") from None


def finish(folder: str, fingerprint: str) -> None:
    """`folder` holds the splits that were added to."""
    unformatted: dict[str, Any] = {"_format_columns": None, "_format_kwargs": {}, "_format_type": None, "_split": None}
    for split, writer in _writers.items():
        writer.close()
        state = {"_data_files": [{"filename": _FILE}], "_fingerprint": f"{fingerprint}-{Path(split).name}"}
        Path(split, "state.json").write_text(json.dumps({**state, **unformatted, "_output_all_columns": False}))
        Path(split, "dataset_info.json").write_text("{}")
    Path(folder, "dataset_dict.json").write_text(json.dumps({"splits": [Path(split).name for split in _writers]}))
