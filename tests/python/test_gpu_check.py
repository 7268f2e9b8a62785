"""The folder of `make gpu-check`, on the CPU and over the stand-in, and the loop that it trusts."""

import importlib
import json
import os
import subprocess
import sys
import tarfile

import pytest
import torch
from transformers import AutoModelForCausalLM

import program
import stand_in

SOURCE = program.ROOT / "bench/gpu_check"
BUILD = program.ROOT / "build"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not all((BUILD / "tests/cpp" / name).exists() for name in ("ops_test", "op_times")):
        pytest.skip("the op tests and the op timer are not built")
    packed = tmp_path_factory.mktemp("packed")
    subprocess.run([sys.executable, SOURCE / "pack.py", BUILD, packed / "first"], check=True)
    return (packed / "first").rename(packed / "moved")


def check(folder, cwd, *flags, env=None):
    """Returns the process and its checks by part and name. All that it may leave is one archive."""
    cwd.mkdir(exist_ok=True)
    command = [sys.executable, folder / "check.py", "--tiny", *([] if env else ["--device", "cpu"]), *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, cwd=cwd, env=os.environ | (env or {}))
    (left,) = cwd.iterdir()
    with tarfile.open(left) as archive:
        files = {entry.name.split("/")[-1]: archive.extractfile(entry).read() for entry in archive if entry.isfile()}
    assert files["summary.txt"].decode() == result.stdout, result.stderr
    entries = json.loads(files["results.json"])
    assert all(entry["summary"].split()[-1].rstrip(")") in files for entry in entries if entry["verdict"] == "FAILED")
    return result, {(entry["part"], entry["check"]): entry for entry in entries}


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


@pytest.mark.parametrize("module", ["random_hybrid", "random_experts"])
def test_the_plain_form_of_another_family_gives_the_loss_of_transformers(module, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SOURCE)
    random_qwen, family = map(importlib.import_module, ("random_qwen", module))
    shape = family.SHAPES["tiny"]
    random_qwen.write_model(shape, tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    weights = {key: values.float() for key, values in random_qwen.random_weights(shape)}
    ids = torch.randint(shape.vocabulary, (2, 70), generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        expected = model(input_ids=ids, labels=ids).loss.item()
    assert shape.loss(weights, ids, ids).item() == pytest.approx(expected, rel=1e-6)


def test_the_moved_folder_checks_and_times_a_deltanet(folder, tmp_path):
    result, checks = check(folder, tmp_path, "--only", "deltanet")
    assert result.returncode == 0, result.stdout + result.stderr
    assert {entry["verdict"] for entry in checks.values()} == {"ok"}
    assert sum("errors" in entry for entry in checks.values()) == 5
    assert checks["deltanet", "Qwen3.5-2B, 32 x 4,096 tokens (tiny)"]["tokens_per_second"] > 0


def test_the_moved_folder_checks_and_times_a_vision_tower(folder, tmp_path):
    result, checks = check(folder, tmp_path, "--only", "vision")
    assert result.returncode == 0, result.stdout + result.stderr
    assert {entry["verdict"] for entry in checks.values()} == {"ok"}
    assert sum("errors" in entry for entry in checks.values()) == 5
    assert checks["vision", "LoRA of tiny on 2 photos a step"]["tokens_per_second"] > 0


def test_the_moved_folder_checks_and_times_experts(folder, tmp_path):
    result, checks = check(folder, tmp_path, "--only", "experts", "experts-30b")
    assert result.returncode == 0, result.stdout + result.stderr
    assert {entry["verdict"] for entry in checks.values()} == {"ok"}
    assert sum("errors" in entry for entry in checks.values()) == 5
    assert checks["experts-30b", "Qwen3-30B-A3B, 128 x 4,096 tokens (tiny)"]["tokens_per_second"] > 0


def test_the_moved_folder_checks_the_engine_and_times_a_job_and_the_ops(folder, tmp_path):
    result, checks = check(folder, tmp_path, "--only", "engine", "deepspeed", "preferences", "lora", "op-times")
    assert result.returncode == 0, result.stdout + result.stderr
    assert {entry["verdict"] for entry in checks.values()} == {"ok"}
    job = checks["lora", "7B, 32 x 4,096 tokens (tiny)"]
    assert job["tokens_per_second"] * job["step_seconds"] == pytest.approx(4 * 64, rel=0.02)
    assert min(job["mfu"], job["planned_seconds"], job["measured_peak_bytes"]) > 0
    timed = checks["op-times", "small, 256 tokens at a time"]
    ops = {op["op"]: op for op in timed["ops"]}
    assert ops["activate"]["bound"] == pytest.approx(3 * 256 * 688 * 4 / timed["bytes_per_second"])
    assert ops["mlp out, forward"]["bound"] >= 0.999 * 2 * 256 * 688 * 256 / timed["flop_per_second"]


def test_what_there_is_no_time_for_fails_and_the_next_part_is_tried(folder, tmp_path):
    result, checks = check(folder, tmp_path, "--minutes", "0", "--only", "ops", "llmq", "small-steps")
    assert result.returncode == 1
    assert {entry["verdict"] for entry in checks.values()} == {"FAILED"}
    assert {part for part, _ in checks} == {"ops", "llmq", "small-steps"}


@pytest.mark.skipif(**stand_in.NOT_BUILT)
def test_over_the_stand_in_a_step_waits_once_and_the_ops_are_timed(folder, tmp_path):
    env = stand_in.environment(tmp_path / "ledgers")
    result, checks = check(folder, tmp_path / "run", "--only", "waits", "op-times", env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [(entry["aten_waits"], entry["own_waits"]) for entry in checks.values() if "own_waits" in entry] == [
        (0, 1)
    ] * 3
    assert any(
        card.total.calls["ActivateBackward"] and card.total.calls["AdamW"]
        for card in stand_in.cards(tmp_path / "ledgers")
    )


@pytest.mark.skipif(**stand_in.NOT_BUILT)
def test_a_planted_wait_fails_the_check(folder, tmp_path):
    env = stand_in.environment(tmp_path / "ledgers", preload=[stand_in.PLANTED_WAIT])
    result, checks = check(folder, tmp_path / "run", "--only", "waits", env=env)
    assert result.returncode == 1
    for entry in checks.values():
        assert entry["aten_waits"] >= 1
        assert entry["summary"].startswith("a step may wait only for its loss and norm")


@pytest.mark.slow
def test_the_dense_families_are_checked(folder, tmp_path):
    result, checks = check(folder, tmp_path, "--only", "families")
    assert result.returncode == 0, result.stdout + result.stderr
    assert sum("errors" in entry for entry in checks.values()) == 16


@pytest.mark.slow
def test_the_other_parts_pass(folder, tmp_path):
    result, checks = check(folder, tmp_path, "--only", "ops", "long-rows", "llmq", "llmq-7b", "small-steps")
    assert result.returncode == 0, result.stdout + result.stderr
    assert checks["small-steps", "the same in a transformers loop"]["tokens_per_second"] > 0
