"""A job's rope_scaling trains as transformers does with that scaling in config.json, and stays with the result."""

import json
import shutil

import pytest
import torch

import jobs
import oracle
import program
from program import only_error

pytestmark = pytest.mark.usefixtures("shardfit")

POSITIONS = 32
ORIGINAL = {"original_max_position_embeddings": POSITIONS}
PARAMETERS = {
    "linear": {},
    "dynamic": {},
    "yarn": ORIGINAL,
    "llama3": ORIGINAL | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def set_rotary(folder, positions, **scaling):
    config = {key: value for key, value in config_of(folder).items() if not key.startswith("rope_")}
    config |= {"max_position_embeddings": positions, "rope_theta": 500.0, "rope_scaling": scaling or None}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def short_job(make_job, kind, **keys):
    """A job that needs a factor of 4, and a copy of its model that has that scaling."""
    job = make_job(rope_scaling=kind, cutoff_len=3 * POSITIONS + 1, max_steps=2, **keys)
    base = set_rotary(job.own_copy("model_name_or_path"), POSITIONS)
    scaled = shutil.copytree(base, job.folder / "scaled")
    return job, set_rotary(scaled, 4 * POSITIONS, rope_type=kind, factor=4.0, **PARAMETERS[kind])


@pytest.mark.parametrize("kind", PARAMETERS)
def test_a_scaled_model_trains_as_in_transformers_and_is_saved_so(make_job, kind):
    job, scaled = short_job(make_job, kind)
    assert max(len(ids) for ids, _ in job.rows()) > POSITIONS
    job.train()
    job.keys["model_name_or_path"] = str(scaled)
    job.assert_matches_oracle()
    for key in ("max_position_embeddings", "rope_theta", "rope_scaling"):
        assert config_of(job.output)[key] == config_of(scaled)[key]


def test_an_adapter_brings_its_scaling_to_evaluation_and_export(shardfit, make_job, tmp_path):
    job, scaled = short_job(make_job, "yarn", finetuning_type="lora", val_size=0.2, do_eval=True)
    assert "PEFT does not read that" in job.train().stderr
    trained = job.read("eval_results.json")["eval_loss"]

    merged = tmp_path / "merged"
    shardfit("export", "--adapter_name_or_path", job.output, "--export_dir", merged)
    assert config_of(merged)["rope_scaling"] == config_of(scaled)["rope_scaling"]
    with torch.no_grad():
        expected = oracle.mean_loss(oracle.load(merged), oracle.split(job.rows(), 0.2)[1]).item()
    assert trained == pytest.approx(expected, rel=jobs.LOSS_TOLERANCE)

    job.set(rope_scaling=None, do_train=False, adapter_name_or_path=str(job.output), output_dir=str(tmp_path / "again"))
    job.train()
    again = json.loads((tmp_path / "again/eval_results.json").read_text())["eval_loss"]
    assert again == pytest.approx(expected, rel=jobs.LOSS_TOLERANCE)


def test_export_and_chat_take_the_file_that_was_trained_with(shardfit, make_job, tmp_path):
    job, scaled = short_job(make_job, "yarn", finetuning_type="lora")
    job.train()
    chat = shardfit("chat", job.file, "max_new_tokens=1", "device=cpu", "max_length=64", "max_model_len=100")
    assert "the model takes 128 tokens" in chat.stderr
    for name, flags in (("recorded", ["cutoff_len=40"]), ("foreign", [])):
        shardfit("export", job.file, f"adapter_name_or_path={job.output}", f"export_dir={tmp_path / name}", *flags)
        assert config_of(tmp_path / name)["rope_scaling"] == config_of(scaled)["rope_scaling"]
        (job.output / "shardfit_rope_scaling.json").unlink(missing_ok=True)


def test_a_new_adapter_does_not_inherit_the_scaling_of_the_one_it_replaces(make_job):
    job, _ = short_job(make_job, "yarn", finetuning_type="lora", overwrite_output_dir=True)
    job.train()
    job.train("rope_scaling=null")
    assert not (job.output / "shardfit_rope_scaling.json").exists()


def test_a_model_that_is_long_enough_keeps_its_own_scaling(make_job):
    job = make_job(rope_scaling="linear", max_steps=2, cutoff_len=128)
    set_rotary(job.own_copy("model_name_or_path"), 128, rope_type="yarn", factor=4.0, **ORIGINAL)
    assert "rope_scaling has no effect" in job.train().stderr
    job.assert_matches_oracle()


def test_a_run_does_not_resume_by_itself_with_another_scaling(make_job):
    job, _ = short_job(make_job, "yarn", save_strategy="steps", save_steps=1)
    job.train()
    assert "rope_scaling" in only_error(job.train("rope_scaling=linear", "max_steps=3", check=False))


SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 4, "vocab_size": 512, "max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("config", "flags", "note"),
    [
        ({}, ["yarn", "--max_model_len", 3000], '"factor":3.0,"original_max_position_embeddings":1024}, for 3,072'),
        ({}, ['{"type": "linear", "factor": 2.5}'], '"factor":2.5}, for 2,560'),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, ["linear", "--max_length", 2048], '"factor":8.0'),
        ({"model_type": "phi3", "pad_token_id": 0}, ["yarn", "--max_length", 2048], "this phi3 model takes none"),
    ],
)
def test_ms_swifts_forms(tmp_path, config, flags, note):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SIZES, **config}))
    result = program.run("plan", "sft", "--model", tmp_path, "--gpus", "T4", "--rope_scaling", *flags, check=False)
    assert note in result.stderr
