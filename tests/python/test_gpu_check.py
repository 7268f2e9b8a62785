"""The folder of `make gpu-check`, on the CPU, and the loop that it trusts."""

import importlib
import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import program

SOURCE = program.ROOT / "bench/gpu_check"
BUILD = program.ROOT / "build"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not (BUILD / "tests/cpp/ops_test").exists():
        pytest.skip("the op tests are not built")
    packed = tmp_path_factory.mktemp("packed")
    subprocess.run([sys.executable, SOURCE / "pack.py", BUILD, packed / "first"], check=True)
    return (packed / "first").rename(packed / "moved")


def check(folder, out, *flags):
    command = [sys.executable, folder / "check.py", "--device", "cpu", "--out", out, *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    return result, {entry["check"]: entry for entry in json.loads((out / "results.json").read_text())}


@pytest.mark.parametrize("name", ["tiny", "small"])
def test_the_plain_loop_gives_the_loss_of_transformers(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SOURCE)
    random_qwen, torch_loop = map(importlib.import_module, ("random_qwen", "torch_loop"))
    shape = random_qwen.SHAPES[name]
    random_qwen.write_model(shape, tmp_path / name)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)
    weights = {key: values.float() for key, values in random_qwen.random_weights(shape)}
    ids = torch.randint(shape.vocabulary, (2, 40), generator=torch.Generator().manual_seed(1))
    labels = ids.masked_fill(torch.arange(40) < 7, torch_loop.NO_LABEL)
    with torch.no_grad():
        expected = model(input_ids=ids, labels=labels).loss.item()
    assert torch_loop.plain_loss(shape, weights, ids, labels).item() == pytest.approx(expected, rel=1e-6)


def test_the_moved_folder_checks_the_engine_and_leaves_only_logs(folder, tmp_path):
    result, checks = check(folder, tmp_path, "--only", "engine")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [name for name, entry in checks.items() if entry["verdict"] != "ok"] == ["no hidden wait in a step"]
    assert {path.suffix for path in tmp_path.iterdir()} == {".log", ".json"}


def test_what_there_is_no_time_for_fails(folder, tmp_path):
    result, checks = check(folder, tmp_path, "--minutes", "0")
    assert result.returncode == 1
    assert {entry["verdict"] for entry in checks.values()} == {"FAILED"}


@pytest.mark.slow
def test_the_other_parts_pass(folder, tmp_path):
    result, checks = check(folder, tmp_path, "--only", "ops", "speed")
    assert result.returncode == 0, result.stdout + result.stderr
    assert checks["small: the loop"]["tokens_per_second"] > 0
