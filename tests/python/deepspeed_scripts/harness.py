"""Runs many checks in one launch of the ranks, since importing torch takes longer than most of them.

    shardfit run --nproc 2 SCRIPT FOLDER [PATTERN]

Each rank writes FOLDER/outcomes-RANK.json: for each check null, or why it failed.
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import os
import re
import sys
import traceback
from pathlib import Path
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist

CHECKS = {}


def check(**choices):
    """Registers a function once for each combination of its arguments."""

    def register(function):
        for values in itertools.product(*choices.values()):
            label = "-".join(str(getattr(value, "__name__", value)) for value in values)
            arguments = dict(zip(choices, values, strict=True))
            CHECKS[f"{function.__name__}[{label}]"] = functools.partial(function, **arguments)
        return function

    return register


def folder():
    return Path(os.environ["CHECK_FOLDER"])


def variables(**values):
    return mock.patch.dict(os.environ, {f"SHARDFIT_{name.upper()}": str(value) for name, value in values.items()})


@contextlib.contextmanager
def raises(kind, pattern):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), f"{pattern!r} is not in: {error}"
    else:
        raise AssertionError(f"no {kind.__name__} with {pattern!r}")


def told():
    return contextlib.redirect_stderr(io.StringIO())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--local_rank")
    arguments = parser.parse_args()
    os.environ["CHECK_FOLDER"] = arguments.folder
    deepspeed.init_distributed()
    outcomes = {}
    for name, function in CHECKS.items():
        if not re.search(arguments.pattern, name):
            continue
        print(name, file=sys.stderr) if dist.get_rank() == 0 else None
        torch.manual_seed(0)
        try:
            function()
            outcomes[name] = None
        except Exception:
            outcomes[name] = traceback.format_exc()
            print(f"FAILED {name}\n{outcomes[name]}", file=sys.stderr)
        (folder() / f"outcomes-{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    print("all checks have run", file=sys.stderr)
