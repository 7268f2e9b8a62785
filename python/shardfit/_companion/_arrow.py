"""Parquet and Arrow tables as JSON Lines, a few rows at a time."""

import base64
import datetime
import decimal
import json
import os
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from . import InputError

_BATCH_ROWS = 128
_BUFFER = 1 << 20  # Bytes of each column. Without a buffer, a whole row group is read at once.
_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())


def _spelled(value: object) -> str:
    """What JSON has no type for."""
    if isinstance(value, decimal.Decimal):
        return f"{value:f}"
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


_encode = json.JSONEncoder(ensure_ascii=False, default=_spelled).encode


def _is_coded(kind: Any) -> bool:
    """Whether it has bytes or JSON text, at any depth."""
    if pa.types.is_dictionary(kind):
        return _is_coded(kind.value_type)
    if isinstance(kind, pa.JsonType) or kind in _BINARY or pa.types.is_fixed_size_binary(kind):
        return True
    return any(_is_coded(kind.field(i).type) for i in range(kind.num_fields))


def _from_bytes(value: bytes, name: str) -> Any:
    """Some writers do not mark their text as such. Anything else takes an image's form, which cannot pass for text."""
    if name != "bytes" and b"\0" not in value:
        try:
            return value.decode()
        except UnicodeDecodeError:
            pass
    text = base64.b64encode(value).decode()
    return text if name == "bytes" else {"bytes": text}


def _decoded(value: Any, kind: Any, name: str = "") -> Any:
    """The datasets library stores values of mixed shapes, such as messages with tool calls, as JSON text."""
    if isinstance(value, bytes):
        return _from_bytes(value, name)
    if value is None or not _is_coded(kind):
        return value
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type, field.name) for field in kind}
    if pa.types.is_map(kind):
        return {
            key.decode(errors="replace") if isinstance(key, bytes) else key: _decoded(item, kind.item_type)
            for key, item in value.items()
        }
    return [_decoded(item, kind.value_type) for item in value]


def _values(column: Any) -> list[Any]:
    if pa.types.is_float32(column.type):  # 0.1 is not to become 0.10000000149.
        column = column.cast(pa.string()).cast(pa.float64())
    try:
        values: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    except OverflowError:  # A date beyond Python's, as databases write for "never".
        values = column.cast(pa.string()).to_pylist()
    return [_decoded(value, column.type) for value in values] if _is_coded(column.type) else values


def _streams(file: IO[bytes]) -> Iterator[Any]:
    """The library stops without a word where a killed writer left off, and at the end of the first of joined files."""
    while file.read(1):
        file.seek(-1, os.SEEK_CUR)
        yield from pa.ipc.open_stream(file)
        file.seek(-len(_STREAM_END), os.SEEK_CUR)
        if file.read(len(_STREAM_END)) != _STREAM_END:
            raise EOFError("its end mark is missing")


def _batches(file: IO[bytes], start: bytes) -> Iterator[Any]:
    if start.startswith(b"PAR1"):
        from pyarrow import parquet

        table = parquet.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False, arrow_extensions_enabled=True)
        for group in range(table.num_row_groups):  # One reader of all groups holds on to what it has passed.
            yield from table.iter_batches(_BATCH_ROWS, [group], use_threads=False)
    elif start.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from _streams(file)


def lines_of_table(file: IO[bytes], name: str, start: bytes, fields: list[str]) -> Iterator[str]:
    for batch in _batches(file, start):
        names = batch.schema.names
        for column in names:
            if names.count(column) > 1 and column.casefold() in map(str.casefold, fields):
                raise InputError(f'{name}: two columns are named "{column}". Rename one.')
        for first in range(0, batch.num_rows, _BATCH_ROWS):
            for row in zip(*map(_values, batch.slice(first, _BATCH_ROWS).columns), strict=True):
                yield _encode(dict(zip(names, row, strict=True)))
