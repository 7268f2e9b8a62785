"""What protects a supervised run's work, where one feature meets another."""

import json
import re
import shutil

import pytest

import program
import tiny
from mock_uploads import Repository
from preference_jobs import PreferenceJob
from preference_oracle import Method
from program import only_error
from test_upload import hub  # noqa: F401


@pytest.fixture
def preference_job(shardfit, assets, tmp_path_factory):
    return lambda loss="sigmoid", **keys: PreferenceJob(assets, tmp_path_factory.mktemp("job"), Method(loss), **keys)


def test_pruning_spares_a_checkpoint_from_before_kto_diverged(preference_job):
    keys = {"max_steps": 24, "per_device_train_batch_size": 1, "save_strategy": "steps", "save_steps": 2, "ranks": 2}
    keys |= {"save_total_limit": 1, "gradient_accumulation_steps": 1}
    sound = preference_job("kto", **keys)
    assert "diverged" not in sound.train().stderr
    assert len(list(sound.output.glob("checkpoint-*"))) == 1

    ruined = preference_job("kto", learning_rate=3, lr_scheduler_type="constant_with_warmup", warmup_steps=80, **keys)
    assert "the cross-entropy of the desirable answers has climbed" in ruined.train().stderr
    assert max(entry["loss"] for entry in ruined.entries()) <= 1
    kept, last = sorted(int(folder.name.split("-")[1]) for folder in ruined.output.glob("checkpoint-*"))
    assert kept <= 12 and last == 24


@pytest.mark.parametrize("key", ["ref_model", "ref_model_adapters"])
def test_a_finished_run_is_not_passed_off_as_that_of_another_reference(preference_job, make_job, tmp_path, key):
    tuning = {"finetuning_type": "full" if key == "ref_model" else "lora", "max_steps": 1}
    first, other = make_job(**tuning), make_job(seed=7, **tuning)  # Both folders have the same name.
    first.train()
    other.train()
    job = preference_job(save_strategy="steps", **tuning, **{key: str(first.output)})
    job.train()
    assert "other weights than the run's reference" in only_error(job.train(f"{key}={other.output}", check=False))
    moved = shutil.copytree(first.output, tmp_path / "moved")
    assert "No step is left" in job.train(f"{key}={moved}").stderr


def test_the_base_models_answers_and_loss_never_pass_for_a_runs(make_job):
    job = make_job(max_steps=1, val_size=2, do_predict=True, max_new_tokens=2, save_strategy="steps")
    job.train()
    answers = job.output / "generated_predictions.jsonl"
    before = answers.read_text()
    assert f"Name {job.output} as the model" in only_error(job.train("do_train=false", check=False))
    assert answers.read_text() == before
    job.train("do_train=false", f"model_name_or_path={job.output}")

    (job.output / "model.safetensors").unlink()  # As in a run that was stopped.
    evaluate, checkpoint = ("do_train=false", "do_predict=false", "do_eval=true"), job.output / "checkpoint-1"
    assert f"Name {checkpoint} as the model" in only_error(job.train(*evaluate, check=False))
    job.train(*evaluate, f"model_name_or_path={checkpoint}")


@pytest.mark.parametrize("trained", ["tokens", "texts"])
def test_a_held_out_row_is_not_trained_on_in_its_other_form(make_job, tmp_path, trained):
    writer = tiny.Writer(9)
    texts = [{"instruction": writer.text(3, 6), "output": writer.text(3, 6)} for _ in range(8)]
    (tmp_path / "all.json").write_text(json.dumps(texts))
    job = make_job(max_steps=1, dataset=str(tmp_path / "all.json"))
    printed = program.run(*job.arguments("preview", "--json", "--rows", 8)).stdout
    tokens = [{key: json.loads(line)[key] for key in ("input_ids", "labels")} for line in printed.splitlines()]
    train, held_out = (tokens, texts) if trained == "tokens" else (texts, tokens)
    (tmp_path / "train.json").write_text(json.dumps(train[:6]))
    (tmp_path / "held_out.json").write_text(json.dumps(held_out[4:]))
    job.set(dataset=str(tmp_path / "train.json"), eval_dataset=str(tmp_path / "held_out.json"), do_eval=True)
    assert re.search("4 rows to train on.* 4 held out", job.train().stderr)


def test_the_disk_check_counts_the_output_layer_that_a_reward_model_carries(preference_job):
    job = preference_job("rm", model="biased", finetuning_type="freeze", save_strategy="steps", save_steps=1)
    refusal = only_error(job.train("max_steps=1000000000000", check=False))
    job.train("max_steps=1")
    saved = sum(file.stat().st_size for file in (job.output / "checkpoint-1").rglob("*") if file.is_file())
    assert float(re.search(r"of ([\d.]+) MiB to save", refusal)[1]) == pytest.approx(saved / 2**20, abs=0.1)


@pytest.mark.parametrize("variable", ["WANDB_API_KEY", "SWANLAB_API_KEY", "MLFLOW_TRACKING_TOKEN"])
def test_no_message_repeats_a_trackers_key(make_job, variable):
    message = only_error(make_job().train("seed=madeUpKey123", env={variable: "madeUpKey123"}, check=False))
    assert "***" in message and "madeUpKey123" not in message


def test_an_adapter_is_not_uploaded_over_its_base(make_job, assets, hub, tmp_path):  # noqa: F811
    base = shutil.copytree(assets.model("llama"), tmp_path / "models--some-team--base/snapshots" / ("5e" * 20))
    job = make_job(max_steps=1, model_name_or_path=str(base), push_to_hub=True, hub_model_id="some-team/base")
    assert "the model that it is trained on" in only_error(job.train("finetuning_type=lora", env=hub.env, check=False))
    assert not job.output.exists()
    job.train(env=hub.env)
    assert "model.safetensors" in hub.repositories["some-team/base"].files


def test_an_upload_leaves_nothing_of_an_earlier_model_to_be_served(make_job, hub):  # noqa: F811
    earlier = {"model-q8_0.gguf", "Modelfile", "value_head.safetensors", "shardfit_base_adapters.json", "modules.json"}
    files = dict.fromkeys([*earlier, "mine.gguf", "chat_template.jinja"], b"old")
    hub.repositories["some-team/m"] = Repository(private=True, files=files)
    make_job(max_steps=1, push_to_hub=True, hub_model_id="some-team/m").train(env=hub.env)
    assert not earlier & set(files)
    assert [name for name, content in files.items() if content == b"old"] == ["mine.gguf"]


def test_export_with_a_training_file_never_gives_the_untrained_model(make_job, tmp_path):
    job = make_job(max_steps=1)
    job.train()
    swift = tmp_path / "swift.yaml"
    swift.write_text(f"model: {job.keys['model_name_or_path']}\ndataset: rows.jsonl\noutput_dir: {job.output}\n")
    target = f"export_dir={tmp_path / 'exported'}"
    for file in (job.file, swift):
        assert f"`shardfit export {job.output} " in only_error(program.run("export", file, target, check=False))
    program.run("export", job.output, target)
    program.run("export", job.file, target, "exist_ok=true", f"model_name_or_path={job.keys['model_name_or_path']}")
    job.set(model_name_or_path=str(job.output))
    program.run("export", job.file, target, "exist_ok=true")
