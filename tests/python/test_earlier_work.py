"""What a job starts from, and what it finds in its folder, is known by its content and not by its name."""

import shutil

import pytest

from checkpoints import snapshot, wait_until
from small_job import ENDLESS, SmallJob

LORA = ("finetuning_type=lora", "lora_rank=2", "max_steps=2")


@pytest.fixture
def job(shardfit, tmp_path):
    return SmallJob(tmp_path / "job")


def test_a_file_that_was_replaced_in_a_version_1_checkpoint_is_kept(job):
    shutil.copytree(job.folder / "full", job.output)
    job.put("checkpoint-4/model.safetensors", "quantised")
    job.train("overwrite_output_dir=true", "max_steps=1")
    assert not (job.output / "checkpoint-4").exists()
    assert list(snapshot(job.output / "set-aside").values()) == [b"quantised"]


def test_another_runs_checkpoint_as_the_model_is_another_job(job):
    job.train("max_steps=2")
    job.train("max_steps=2", "output_dir=other", "learning_rate=0.05")
    before = snapshot(job.output)
    refusal = job.train("max_steps=2", "model_name_or_path=other/checkpoint-2", status=2)
    assert "model_name_or_path is other/checkpoint-2" in refusal
    assert snapshot(job.output) == before


def test_the_adapter_to_start_from_is_known_by_its_weights(job):
    job.train(*LORA, "output_dir=a/sft")
    job.train(*LORA, "output_dir=b/sft", "learning_rate=0.05")
    job.train(*LORA, "adapter_name_or_path=a/sft")
    assert "adapter_name_or_path is b/sft, which has other" in job.train(*LORA, "adapter_name_or_path=b/sft", status=2)
    (job.folder / "a/sft").rename(job.folder / "moved")
    assert "No step is left" in job.train(*LORA, "adapter_name_or_path=moved")


def test_the_card_has_no_lora_setting_that_the_starting_adapter_overrode(job):
    job.train(*LORA, "output_dir=first")
    keys = ("finetuning_type=lora", "max_steps=2", "adapter_name_or_path=first", "lora_rank=64")
    job.train(*keys, "lora_dropout=0.5")
    card = job.read("README.md")
    assert 'adapter_name_or_path: ["first"]' in card
    assert "lora_rank" not in card
    assert "lora_dropout" not in card
    assert "No step is left" in job.train(*keys, "lora_dropout=0.25")


def test_writing_packing_into_a_pretraining_job_is_a_change(job):
    keys = ("stage=pt", "cutoff_len=4", "max_steps=2")
    job.train(*keys)
    assert "packing" in job.train(*keys, "packing=true", status=2).split("has changed: ")[1]


def test_predictions_do_not_outlast_their_model(job):
    job.train("max_steps=1", "do_predict=true", "val_size=2", "max_new_tokens=2")
    assert len(list(job.output.glob("*predict*"))) == 2
    job.train("max_steps=2", "overwrite_output_dir=true")
    assert not list(job.output.glob("*predict*"))


def test_a_job_is_told_that_its_model_is_not_the_last_runs(job):
    next_stage = ("model_name_or_path=out", "output_dir=next", "overwrite_output_dir=true", "max_steps=1")
    job.train("max_steps=1")
    assert "an earlier run's" not in job.train(*next_stage)
    job.put(".whole-model/config.json")
    assert "a save was cut short" in job.train(*next_stage, status=2)
    shutil.rmtree(job.output / ".whole-model")

    with job.started("overwrite_output_dir=true", *ENDLESS) as process:
        wait_until(lambda: 5 in job.losses(), process)
        process.kill()
    assert "an earlier run's result" in job.train(*next_stage)
