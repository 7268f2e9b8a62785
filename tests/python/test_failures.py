"""Bad input and diverging runs end with the right status, one clear message and no model."""

import json
import math
import os
import shlex

import pytest

import tiny
from program import only_error

# Each of these damages a job, and returns what the message must mention.


def missing_job_file(job):
    job.file.unlink()
    return ["job.yaml"]


def missing_deepspeed_file(job):
    (job.folder / "zero.json").unlink()
    return ["zero.json"]


def missing_data_file(job):
    (job.own_copy("dataset_dir") / "short.json").unlink()
    return ["short.json"]


def missing_weight_file(job):
    (job.own_copy("model_name_or_path") / "model.safetensors").unlink()
    return ["safetensors"]


def broken_yaml(job):
    job.file.write_text("stage: sft\ndataset: short: long\n")
    return ["job.yaml:2"]


def broken_deepspeed_json(job):
    (job.folder / "zero.json").write_text('{\n"zero_optimization": {"stage" 3}\n}\n')
    return ["zero.json:2"]


def broken_data_json(job):
    file = job.own_copy("dataset_dir") / "short.json"
    file.write_bytes(file.read_bytes().rstrip(b"]}\n "))
    return ["short.json"]


def misspelt_key(job):
    job.set(learning_rte=1e-4)
    return ["job.yaml", "learning_rte", "learning_rate"]


def unknown_model_type(job):
    file = job.own_copy("model_name_or_path") / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "model_type": "mystery"}))
    return ["config.json", "mystery"]


def truncated_weight_file(job):
    file = job.own_copy("model_name_or_path") / "model.safetensors"
    os.truncate(file, file.stat().st_size - 1000)
    return ["model.safetensors"]


def nan_weight(job):
    """Only one of several ranks reads it."""
    name = "model.layers.2.mlp.down_proj.weight"
    tiny.overwrite_weight(job.own_copy("model_name_or_path"), name, (-1, -1), math.nan)
    return [name]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    "damage",
    [
        missing_job_file,
        missing_deepspeed_file,
        missing_data_file,
        missing_weight_file,
        broken_yaml,
        broken_deepspeed_json,
        broken_data_json,
        misspelt_key,
        unknown_model_type,
        truncated_weight_file,
        nan_weight,
    ],
)
def test_bad_input_is_refused_with_one_message(make_job, damage, ranks):
    job = make_job(ranks=ranks, stage=3)
    mentions = damage(job)
    result = job.train(check=False)
    assert result.returncode == 2, result.stderr
    message = only_error(result)
    assert all(mention in message for mention in mentions), message
    assert not job.has_model()


def test_bad_input_is_reported_once_under_torchrun_too(make_job):
    job = make_job(ranks=2, stage=3)
    misspelt_key(job)
    result = job.train_under_torchrun(check=False)
    assert result.returncode != 0
    assert "learning_rte" in only_error(result)


@pytest.mark.parametrize(("stage", "ranks"), [(None, 1), (3, 2)])
def test_an_overflowing_loss_is_never_logged_as_a_number_and_ends_the_run(make_job, stage, ranks):
    job = make_job(ranks=ranks, stage=stage)
    tiny.overwrite_weight(job.own_copy("model_name_or_path"), "model.norm.weight", ..., 3e38)
    result = job.train(check=False)
    assert result.returncode == 1, result.stderr
    assert "finite" in only_error(result)
    assert not job.has_model()

    lines = job.log_lines()
    assert [line["current_steps"] for line in lines if line.get("skipped")] == [1, 2, 3]
    assert "the final norm's output" in lines[-1]["failed"]
    assert not any(isinstance(line.get(field), int | float) for line in lines for field in ("loss", "grad_norm"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_that_does_not_fit_is_refused_before_any_weight_is_read(make_job, ranks):
    job = make_job(ranks=ranks, stage=3)
    nan_weight(job)  # Reading the weights would end with status 2.
    limits = ("--device-memory", "1MiB", "--host-memory", "1MiB")
    result = job.train(*limits, check=False)
    assert result.returncode == 3, result.stderr
    assert "--device-memory" in result.stderr + result.stdout
    assert not job.has_model()

    plan = job.plan(*limits)
    assert not plan["fits"]
    assert plan["alternatives"]
    for alternative in plan["alternatives"]:
        assert job.plan(*limits, *shlex.split(alternative))["fits"], alternative
