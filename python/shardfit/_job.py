"""A job as the words of a command line."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias, get_args

from ._errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]
Command: TypeAlias = Literal["train", "sft", "pt", "rlhf"]


def _text(value: object) -> str:
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, Mapping):
        return json.dumps(dict(value), default=os.fspath)
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _words(command: Command, key: str, value: object) -> list[str]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return [f"--{key}={_text(value)}"]
    items = [_text(item) for item in value]
    if key == "report_to":
        items = items or ["none"]
    # ms-swift and the Trainer take a list as several words, LLaMA-Factory and shardfit's own keys with commas.
    if items and (key == "report_to" or (command != "train" and key != "device_memory")):
        return [f"--{key}", *items]
    if any("," in item for item in items):
        raise InputError(f"an item of {key} has a comma, which would split it. Give this list in a job file.")
    return [f"--{key}={','.join(items)}"]


def job_words(job: PathLike | None, command: Command, settings: Mapping[str, object]) -> list[str]:
    if command not in get_args(Command):
        raise InputError(f"command is {command!r}. Choose one of {', '.join(map(repr, get_args(Command)))}.")
    if isinstance(job, Mapping):
        raise TypeError("job is the path of a file. Pass a dictionary of settings as **settings.")
    words = [command] if job is None else [command, os.fspath(job)]
    return words + [word for key, value in settings.items() for word in _words(command, key, value)]
