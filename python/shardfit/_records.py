"""From the program's JSON to dataclasses."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

Record = TypeVar("Record")


def from_json(kind: type[Record], values: Mapping[str, Any], **converted: object) -> Record:
    """Takes only the fields that `kind` has, so that the program may print more."""
    merged = {**values, **converted}
    return kind(**{field.name: merged[field.name] for field in fields(kind)})  # type: ignore[arg-type]
