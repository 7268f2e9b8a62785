"""The Python package."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import oracle
import program
import shardfit as package

# What DeepSpeed 0.20 prints on Python 3.11 for tied_module(), 4 GPUs and 2 nodes.
DEEPSPEED_TABLE = """\
Estimated memory needed for params, optim states and gradients for a:
HW: Setup with 2 nodes, 4 GPUs per node.
SW: Model with 288M total params, 204M largest layer params.
  per CPU  |  per GPU |   Options
    3.63GB |   0.76GB | offload_param=OffloadDeviceEnum.cpu, offload_optimizer=OffloadDeviceEnum.cpu, zero_init=1
    6.45GB |   0.76GB | offload_param=OffloadDeviceEnum.cpu, offload_optimizer=OffloadDeviceEnum.cpu, zero_init=0
    3.23GB |   0.83GB | offload_param=none, offload_optimizer=OffloadDeviceEnum.cpu, zero_init=1
    6.45GB |   0.83GB | offload_param=none, offload_optimizer=OffloadDeviceEnum.cpu, zero_init=0
    4.58GB |   1.37GB | offload_param=none, offload_optimizer=none, zero_init=1
    6.45GB |   1.37GB | offload_param=none, offload_optimizer=none, zero_init=0
"""

# Run by a Python that has DeepSpeed. Prints how many cases were compared.
COMPARISON = """
import contextlib, inspect, io, random, shardfit, torch
from deepspeed.runtime.zero import stage3, stage_1_and_2

def outcome(function, arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return function(*arguments), printed.getvalue()

def shape(function):
    return [(p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()]

random.seed(0)
cases = 0
for _ in range(30):
    width = random.randint(1, 2000)
    model = torch.nn.Sequential(torch.nn.Embedding(3000, width), torch.nn.LayerNorm(9), torch.nn.Linear(width, 3000))
    if random.random() < 0.5:
        model[2].weight = model[0].weight
    counts = [random.choice([random.randint(1, 10**12), 2851e6]), random.randint(1, 10**9)]
    cluster, margin = [random.randint(1, 8), random.randint(1, 40)], random.choice([1.5, 1, 1.1])
    flags = [random.random() < 0.5 for _ in range(3)]
    for module, stage, sizes, options in ((stage_1_and_2, 2, counts[:1], flags[:1]), (stage3, 3, counts, flags)):
        forms = {"_all_live": [model, *cluster], "_all_cold": sizes + cluster, "": sizes + cluster + options}
        for suffix, first in forms.items():
            name = f"estimate_zero{stage}_model_states_mem_needs{suffix}"
            ours, theirs = getattr(shardfit, name), getattr(module, name)
            assert shape(ours) == shape(theirs), name
            assert outcome(ours, [*first, margin]) == outcome(theirs, [*first, margin]), (name, first)
            cases += 1
print(cases)
"""


@pytest.fixture(autouse=True)
def this_program(monkeypatch):
    monkeypatch.setenv("SHARDFIT_PROGRAM", str(program.PROGRAM))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def tied_module():
    module = torch.nn.Sequential(
        torch.nn.Embedding(50_000, 4096), torch.nn.TransformerEncoderLayer(4096, 8), torch.nn.Linear(4096, 50_000)
    )
    module[2].weight = module[0].weight
    return module


def children():
    return Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()


def test_a_plan_is_the_commands(make_job):
    job = make_job(stage=3)
    plan = package.plan(job.file, gpus="2x24GiB", lora_target=["q_proj", "v_proj"], finetuning_type="lora", bf16=True)
    flags = [job.file, "gpus=2x24GiB", "lora_target=q_proj,v_proj", "finetuning_type=lora", "bf16=true"]
    assert plan.details == program.plan(*flags)
    assert f"{plan}\n" == program.run("plan", *flags).stdout
    assert plan.fits and plan.stage == 3 and plan.trainable_parameters < plan.parameters
    assert [rank.rank for rank in plan.ranks] == [0, 1]


def test_a_job_that_does_not_fit_has_a_plan_but_no_run(make_job):
    job = make_job()
    plan = package.plan(job.file, device="cpu", device_memory=["1MiB"], host_memory="1GiB")
    assert not plan.fits and plan.shortfalls
    with pytest.raises(package.DoesNotFitError, match="does not fit") as caught:
        package.train(job.file, device="cpu", device_memory="1MiB", host_memory="1GiB", quiet=True)
    assert str(plan) in caught.value.output


def test_training_calls_back_with_each_entry_of_the_log(make_job, capfd):
    job = make_job(ranks=2)
    entries = []
    zero = {"zero_optimization": {"stage": 3}, "train_batch_size": "auto"}
    result = package.train(**job.keys, deepspeed=zero, nproc=2, device="cpu", on_log=entries.append)
    assert result.output_dir == job.output
    assert entries == result.log_history == job.read("trainer_state.json")["log_history"]
    assert [entry["step"] for entry in entries if "loss" in entry] == [1, 2, 3, 4, 5]
    assert result.metrics["train_loss"] == job.read("train_results.json")["train_loss"]
    assert job.read("plan.json")["stage"] == 3
    assert "loss" in capfd.readouterr().err


def test_a_swift_job_names_its_version_folder(assets, tmp_path, capfd):
    rows = tmp_path / "a, b.jsonl"
    rows.write_text(json.dumps({"query": "hello", "response": "world"}))
    settings = {"model": assets.model("llama"), "template": "chatml", "dataset": [rows, rows], "max_steps": 1}
    capfd.readouterr()
    result = package.train(command="sft", **settings, output_dir=tmp_path, device="cpu", quiet=True)
    assert result.output_dir.parent == tmp_path
    assert (result.output_dir / "checkpoint-1/adapter_config.json").exists()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("exception", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_stops_the_run_with_a_checkpoint(make_job, exception, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores SIGINT.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    job = make_job(max_steps=1_000_000)
    before = children()

    def interrupt(entry):
        if exception is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        raise ZeroDivisionError

    with pytest.raises(exception):
        package.train(job.file, device="cpu", on_log=interrupt, quiet=True)
    assert children() == before
    assert len(list(job.output.glob("checkpoint-*/model.safetensors"))) == 1


def test_bad_input_is_raised_and_not_printed(make_job, capfd):
    job = make_job()
    capfd.readouterr()
    with pytest.raises(package.InputError, match='Did you mean "learning_rate"'):
        package.train(job.file, learnig_rate=1e-5)
    with pytest.raises(ValueError, match="'swift'"):
        package.plan(job.file, command="swift")
    with pytest.raises(package.InputError, match="comma"):
        package.plan(job.file, dataset=["a,b"])
    assert "error" not in capfd.readouterr().err


def test_a_killed_run_is_a_run_error(make_job):
    job = make_job(max_steps=1_000_000)
    before = set(children())

    def kill(entry):
        for pid in set(children()) - before:
            os.kill(int(pid), signal.SIGKILL)

    with pytest.raises(package.RunError, match="signal 9"):
        package.train(job.file, device="cpu", on_log=kill, quiet=True)


def test_an_estimate_from_a_config_agrees_with_one_from_the_module(assets, capsys):
    estimate = package.estimate(assets.model("llama"), num_gpus_per_node=2)
    model = oracle.load(assets.model("llama"))
    assert estimate.parameters == model.num_parameters()
    capsys.readouterr()
    package.estimate_zero3_model_states_mem_needs_all_live(model, 2)
    assert str(estimate).split()[:30] == capsys.readouterr().out.split()[:30]
    # In a tiny model, the buffers that offload takes outweigh the state.
    needs = package.estimate(program.ROOT / "examples/llama70b", num_gpus_per_node=8).shardfit
    assert needs[0].device_bytes < needs[1].device_bytes < needs[2].device_bytes


@pytest.mark.skipif(sys.version_info < (3, 11), reason="DeepSpeed's text differs on Python 3.10")
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_live_estimate_is_deepspeeds_text(device, capsys):
    with torch.device("meta"):
        module = tied_module()
    if device == "cpu":  # Addresses, but no pages.
        module.to_empty(device=device)
        module[2].weight = module[0].weight
    package.estimate_zero3_model_states_mem_needs_all_live(module, num_gpus_per_node=4, num_nodes=2)
    assert capsys.readouterr().out == DEEPSPEED_TABLE


@pytest.mark.skipif("PEER_ENV" not in os.environ, reason="PEER_ENV names no venv with DeepSpeed")
def test_all_six_estimators_equal_deepspeeds():
    python = Path(os.environ["PEER_ENV"]) / "bin/python"
    env = {**os.environ, "PYTHONPATH": str(program.ROOT / "python")}
    assert subprocess.check_output([python, "-c", COMPARISON], env=env, text=True).split()[-1] == "180"
