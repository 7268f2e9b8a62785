"""Reads a checkpoint from src/checkpoint/README.md alone, and stops runs as a user would."""

import collections
import json
import shutil
import time

import torch
from safetensors.torch import load_file


def manifest_of(checkpoint):
    return json.loads((checkpoint / "shardfit/manifest.json").read_text())


def state_of(checkpoint):
    """{array: {tensor: its elements, flat}}. The pieces must neither overlap nor leave a gap."""
    pieces = collections.defaultdict(dict)
    for file in manifest_of(checkpoint)["files"]:
        for name, values in load_file(checkpoint / file["name"]).items() if file["role"] == "state" else ():
            whole, first = name.rsplit("@", 1)
            assert int(first) not in pieces[whole]
            pieces[whole][int(first)] = values
    state = collections.defaultdict(dict)
    for whole, parts in pieces.items():
        array, tensor = whole.split("/", 1)
        state[array][tensor] = torch.empty(0)
        for first in sorted(parts):
            assert first == len(state[array][tensor])
            state[array][tensor] = torch.cat([state[array][tensor], parts[first]])
    return dict(state)


def weights_in(folder):
    """As stored, of a model or an adapter."""
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def steps_saved(output):
    """Fails on a checkpoint that is left half written or half removed."""
    return sorted(int(folder.name.removeprefix("checkpoint-")) for folder in output.glob("*checkpoint-*"))


def copy_until(step, source, target):
    """Leaves `target` as the run in `source` would have been if it had died after saving that step."""
    for saved in steps_saved(source):
        if saved <= step:
            shutil.copytree(source / f"checkpoint-{saved}", target / f"checkpoint-{saved}")


def snapshot(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)
