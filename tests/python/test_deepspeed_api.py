"""The stand-in for DeepSpeed under real scripts. Those of deepspeed_scripts/ check many things in each launch."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import program
import stand_in

SCRIPTS = Path(__file__).parent / "deepspeed_scripts"
CASES = program.SHARED / "cases/scripts"
ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}


def run(*words, ranks=2, env=None, device="cpu", **options):
    flags = ["--device", device, "--nproc", ranks]
    return program.run("run", *flags, *words, env=ENVIRONMENT | (env or {}), timeout=600, **options)


def assert_checks_pass(name, root, ranks, pattern="", **options):
    """The last of engine_checks.py breaks the engine on purpose, so the status says nothing."""
    (root / name).mkdir()
    result = run(SCRIPTS / f"{name}.py", root / name, pattern, ranks=ranks, check=False, **options)
    assert "all checks have run" in result.stderr, result.stderr
    for rank in range(ranks):
        outcomes = json.loads((root / name / f"outcomes-{rank}.json").read_text())
        failures = [f"{check}: {failure}" for check, failure in outcomes.items() if failure]
        assert outcomes and not failures, "\n".join(failures)


def test_the_engine_gives_the_results_of_pytorch_and_resumes_on_other_ranks(tmp_path):
    assert_checks_pass("engine_checks", tmp_path, ranks=2)
    assert_checks_pass("resume_checks", tmp_path, ranks=3, env={"SHARDFIT_SHARED_MEMORY": "0"})

    saved = tmp_path / "engine_checks/stage3"
    env = os.environ | {"PYTHONPATH": str(program.ROOT / "python"), "SHARDFIT_PROGRAM": str(program.PROGRAM)}
    command = [sys.executable, "zero_to_fp32.py", ".", "whole", "--safe_serialization"]
    subprocess.run(command, cwd=saved, env=env, check=True)
    torch.testing.assert_close(load_file(saved / "whole/model.safetensors"), torch.load(saved / "pytorch_model.bin"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_wait_is_missing(tmp_path, ranks):
    pattern = r"placement|trap\[(Tied|CalledTwice)|optimizer\[sgd"
    assert_checks_pass("engine_checks", tmp_path, ranks, pattern, env={"SHARDFIT_STREAM_JITTER": "1"})


def test_real_trainers_follow_their_curves_under_deepspeed(tmp_path):
    run(SCRIPTS / "callers.py", tmp_path)
    curves = json.loads((tmp_path / "curves.json").read_text())
    recorded = json.loads((SCRIPTS / "callers.json").read_text())
    assert curves == {name: pytest.approx(curve, rel=1e-4, abs=1e-5) for name, curve in recorded.items()}


@program.needs_shared
@pytest.mark.parametrize(
    ("script", "tier"),
    [
        ("own_loop", None),
        ("own_loop", "host"),
        ("own_loop", "disk"),
        ("hf_trainer", None),
        ("hf_trainer", "host"),
        ("hf_trainer", "disk"),
    ],
)
def test_the_cases_give_the_recorded_losses(script, tier, tmp_path):
    flags = ["--offload", tier, "--offload-dir", tmp_path] if tier else []
    run(*flags, CASES / f"{script}.py", tmp_path / "losses.json")
    recorded = json.loads((CASES / f"{script}.losses.json").read_text())
    assert json.loads((tmp_path / "losses.json").read_text()) == pytest.approx(recorded, abs=1e-5)


def test_building_a_model_takes_little_more_than_a_ranks_share():
    ranks = [line.split() for line in run(SCRIPTS / "large_model.py", ranks=4).stdout.splitlines()]
    assert len(ranks) == 4
    assert all(int(size) > 1e9 and float(share) <= 0.4 for size, share in ranks), ranks


@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_a_killed_trainer_resumes_on_other_ranks(kills, tmp_path):
    env = os.environ | ENVIRONMENT | {"PYTHONPATH": str(program.ROOT / "python"), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, SCRIPTS / "killed_trainer.py", tmp_path, str(kills)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) < 1e-5, result.stdout


def test_the_example_learns_and_goes_on_under_torchrun(tmp_path):
    example = program.ROOT / "examples/deepspeed/reverse.py"
    first = run(example, cwd=tmp_path)
    assert first.stderr.count("activations (estimate)") == 1
    torchrun = (*program.TORCHRUN, "--nproc-per-node", "1", "--no-python")
    second = program.run("run", example, "--steps", 40, launcher=torchrun, cwd=tmp_path, env=ENVIRONMENT)
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (.*)", first.stdout + second.stdout)]
    assert len(losses) == 40 and losses[20] < losses[0] / 2 and losses[-1] < 0.1


def test_no_thread_of_gloo_outlives_the_script(tmp_path):
    """One that still holds a tensor as Python shuts down would abort a rank whose script has succeeded."""
    script = tmp_path / "ends.py"
    script.write_text(
        "import multiprocessing.util, pathlib, deepspeed, torch\n"
        "def count():\n"
        "    names = [file.read_text() for file in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "    print(sum('gloo_runloop' in name for name in names))\n"
        "engine = deepspeed.initialize(model=torch.nn.Linear(2, 2), config={'train_batch_size': 1})[0]\n"
        "torch.distributed.all_reduce(torch.ones(2), group=engine.data_parallel_group)\n"
        "count()\n"
        "multiprocessing.util.Finalize(None, count, exitpriority=-2)\n"
    )
    running, left = map(int, run(script, ranks=1).stdout.split())
    assert running > 0 and left == 0


def test_a_rank_that_leaves_early_is_named(tmp_path):
    script = tmp_path / "leaves.py"
    script.write_text(
        "import deepspeed, torch\n"
        "config = {'train_batch_size': 2, 'zero_optimization': {'stage': 3}}\n"
        "engine = deepspeed.initialize(model=torch.nn.Linear(2, 2), config=config)[0]\n"
        "if engine.global_rank == 0:\n"
        "    engine(torch.ones(2))\n"
    )
    result = run(script, check=False)
    assert result.returncode == 1
    assert re.search(r"rank 1\b.* has ended", result.stderr), result.stderr


@pytest.mark.skipif(**stand_in.NOT_BUILT)
@pytest.mark.parametrize("cards", [1, 2])
def test_the_cuda_module_serves_a_script(cards, tmp_path):
    """No kernel computes, so this shows only that calls, streams and memory keep CUDA's rules."""
    env = stand_in.environment(tmp_path / "ledgers", cards)
    run("--offload-dir", tmp_path, SCRIPTS / "on_cuda.py", ranks=cards, device="cuda", env=env)
    for card in stand_in.cards(tmp_path / "ledgers"):
        assert card.total.calls["AdamW"] and card.total.calls["product"]
