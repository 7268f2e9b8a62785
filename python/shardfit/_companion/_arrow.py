"""Parquet and Arrow tables as JSON Lines, a few rows at a time."""

import base64
import contextlib
import datetime
import json
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

_BATCH_ROWS = 128
_BUFFER = 1 << 20  # Bytes of each column. Without a buffer, a whole row group is read at once.


def _spelled(value: object) -> str:
    """What JSON has no type for. An image is {"bytes": base64, "path": ...}."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


_encode = json.JSONEncoder(ensure_ascii=False, default=_spelled).encode


def _has_json(kind: Any) -> bool:
    return isinstance(kind, pa.JsonType) or any(_has_json(kind.field(i).type) for i in range(kind.num_fields))


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """The datasets library stores values of mixed shapes, such as messages with tool calls, as JSON text."""
    if value is None or not _has_json(kind):
        return value
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {field.name: _with_json_parsed(value[field.name], field.type) for field in kind}
    if pa.types.is_map(kind):
        return {key: _with_json_parsed(item, kind.item_type) for key, item in value.items()}
    return [_with_json_parsed(item, kind.value_type) for item in value]


def _values(column: Any) -> list[Any]:
    if pa.types.is_float32(column.type):  # 0.1 is not to become 0.10000000149.
        column = column.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        with contextlib.suppress(pa.ArrowInvalid):  # Some writers do not mark their text as such.
            column = column.cast(pa.large_string())
    values: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    return [_with_json_parsed(value, column.type) for value in values] if _has_json(column.type) else values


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
        yield from pa.ipc.open_stream(file)


def lines_of_table(file: IO[bytes], start: bytes) -> Iterator[str]:
    for batch in _batches(file, start):
        names = batch.schema.names
        for first in range(0, batch.num_rows, _BATCH_ROWS):
            for row in zip(*map(_values, batch.slice(first, _BATCH_ROWS).columns), strict=True):
                yield _encode(dict(zip(names, row, strict=True)))
