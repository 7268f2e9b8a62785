"""Jobs that would go wrong quietly are warned of or refused, and the advice works when it is followed."""

import json
import shutil

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

import jobs
import program
import tiny
import tiny_families
from program import only_error

pytestmark = pytest.mark.usefixtures("shardfit")

ONE_CARD = ("--gpus", "1xA100-80GB")
LLAMA_7B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def run(*args, **options):
    return program.run(*args, env=jobs.ENVIRONMENT, **options)


def plan(*args):
    return program.plan(*args, env=jobs.ENVIRONMENT)


def refusal(*args):
    result = run(*args, check=False)
    assert result.returncode == 2, result.stderr
    return only_error(result)


def warnings_in(planned):
    return "\n".join(planned["warnings"])


def write_json(file, value):
    file.write_text(json.dumps(value))
    return file


@pytest.fixture
def config_alone(tmp_path):
    (tmp_path / "model").mkdir()
    return write_json(tmp_path / "model/config.json", LLAMA_7B).parent


@pytest.fixture(scope="module")
def lora_run(assets, tmp_path_factory):
    """Has added the tokens <a> and <b>, which its rows use."""
    folder = tmp_path_factory.mktemp("lora")
    rows = write_json(folder / "rows.json", [{"instruction": "ba <a>", "output": "ko <b>"}] * 6)
    keys = {"add_tokens": "<a>,<b>", "dataset": str(rows), "max_steps": 1}
    job = jobs.Job(assets, folder, finetuning_type="lora", **keys)
    job.train()
    return job


def test_a_schedule_that_ends_before_the_run_is_warned_of(make_job):
    def job_with(total):
        rates = {"warmup_max_lr": "auto", "warmup_num_steps": 2, "total_num_steps": total}
        deepspeed = {"scheduler": {"type": "WarmupDecayLR", "params": rates}}
        return make_job(stage=0, deepspeed=deepspeed, max_steps=-1, max_samples=12, num_train_epochs=3)

    job = job_with(3)
    for text in (warnings_in(job.plan()), job.train().stderr):
        assert all(words in text for words in ("zero.json:", "total_num_steps is 3", "has 6 steps", '"auto"'))
    assert job.logged("learning_rate")[-1] == 0
    for total in (6, "auto"):
        assert "total_num_steps" not in warnings_in(job_with(total).plan())
    # Without rows, nobody knows the number of steps.
    assert "total_num_steps" not in warnings_in(job.plan("dataset=null"))


def test_infonce_without_any_negative_is_refused(assets, tmp_path):
    writer = tiny.Writer(1)
    rows = [{"query": writer.text(2, 6), "response": writer.text(4, 9)} for _ in range(4)]
    job = ["sft", "--model", assets.model("qwen2"), "--template", "qwen", "--output_dir", tmp_path / "output"]
    job += ["--task_type", "embedding", "--loss_type", "infonce", "--max_steps", 1, "--device", "cpu"]
    job += ["--dataset", write_json(tmp_path / "pairs.json", rows), "--gradient_accumulation_steps", 2]

    unbatched = ("--per_device_train_batch_size", 2, "--infonce_use_batch", "false")
    whole_step_of_one = ("--infonce_whole_step", "true", "--gradient_accumulation_steps", 1)
    for flags in ((), unbatched, whole_step_of_one):
        message = refusal(*job, *flags)
        assert all(w in message for w in ("--per_device_train_batch_size", "hard negatives", "--infonce_whole_step"))
    assert not (tmp_path / "output").exists()
    assert "no anchor has a negative" in warnings_in(plan(*job))

    hard = write_json(tmp_path / "hard.json", [*rows[1:], {**rows[0], "rejected_response": [writer.text(4, 9)]}])
    for flags in (("--per_device_train_batch_size", 2), ("--nproc", 2), ("--dataset", hard)):
        assert "negative" not in warnings_in(plan(*job, *flags))
    run(*job, "--infonce_whole_step", "true")
    (results,) = tmp_path.glob("output/*/train_results.json")
    assert json.loads(results.read_text())["train_loss"] > 0


def test_export_with_a_training_file_asks_for_its_adapter(lora_run, tmp_path):
    export = ("export", lora_run.file, f"export_dir={tmp_path / 'merged'}")
    advice = f"adapter_name_or_path={lora_run.output}"
    assert advice in refusal(*export, "do_train=false")
    untrained = shutil.copy(lora_run.file, tmp_path / "untrained.yaml")
    untrained.write_text(untrained.read_text().replace(str(lora_run.output), "elsewhere"))
    assert "adapter_name_or_path=elsewhere" in refusal("export", untrained, export[2])
    assert not (tmp_path / "merged").exists()
    assert "Merged 1 adapter" in run(*export, advice).stderr


def test_a_second_export_names_the_key_that_allows_it(assets, tmp_path):
    export = ("export", "--model_name_or_path", assets.model("llama"), "--export_dir", tmp_path)
    run(*export)
    assert "set exist_ok: true" in refusal(*export)
    run(*export, "exist_ok=true")


def test_overwriting_leaves_one_result(make_job):
    def files():
        return {file.name for file in job.output.iterdir()}

    job = make_job(max_steps=1, overwrite_output_dir=True)
    assert "earlier run" not in job.train("add_tokens=<a>", "save_strategy=steps").stderr
    assert {"model.safetensors", "config.json", "added_tokens.json", "checkpoint-1"} <= files()

    assert "removes 1 checkpoint of an earlier run" in job.train("finetuning_type=lora").stderr
    assert {"adapter_model.safetensors", "adapter_config.json"} <= files()
    assert not {"model.safetensors", "config.json", "added_tokens.json", "checkpoint-1"} & files()

    job.train()
    assert {"model.safetensors", "config.json"} <= files()
    assert not {"adapter_model.safetensors", "adapter_config.json"} & files()


def test_an_adapter_leaves_files_that_are_no_result_alone(make_job):
    job = make_job(finetuning_type="lora", max_steps=1)
    job.output.mkdir()
    own = write_json(job.output / "config.json", {"mine": True})
    job.train()
    assert json.loads(own.read_text()) == {"mine": True}


@pytest.mark.parametrize("tokens", [None, "<b>,<a>"])
def test_training_on_from_an_adapter_keeps_its_tokens(lora_run, make_job, tokens):
    def previewed(job):
        return json.loads(run("preview", job.file, "--rows", 1, "--json").stdout)["input_ids"]

    keys = {"dataset": lora_run.keys["dataset"], "adapter_name_or_path": str(lora_run.output), "add_tokens": tokens}
    job = make_job(finetuning_type="lora", max_steps=1, **keys)
    job.train()
    ids = AutoTokenizer.from_pretrained(job.output).convert_tokens_to_ids(["<a>", "<b>"])
    assert ids == [tiny.TOKENIZER_SIZE, tiny.TOKENIZER_SIZE + 1]
    assert job.read("train_results.json")["train_tokens"] == lora_run.read("train_results.json")["train_tokens"]
    assert previewed(job) == previewed(lora_run)


def test_lm_head_names_a_head_that_is_called_otherwise(assets, make_job, tmp_path):
    tiny_families.save_model(tiny_families.CONFIGS["chatglm2"], tmp_path)
    tiny_families.save_tokenizer(assets.tokenizer, "chatglm2", tmp_path)
    job = make_job(model_name_or_path=str(tmp_path), finetuning_type="lora", add_tokens="<a>", max_steps=1)
    job.train()
    assert set(job.read("adapter_config.json")["modules_to_save"]) == {"word_embeddings", "output_layer"}
    assert any("output_layer" in name for name in load_file(job.output / "adapter_model.safetensors"))


def alternative(job, start):
    planned = plan(*job)
    (found,) = [text for text in planned["alternatives"] if text.startswith(start)]
    return found


def follow(advice, job, file=None):
    """Pastes the flags, and makes the edits of the DeepSpeed file."""
    flags, _, edits = advice.removesuffix(" in the DeepSpeed file").partition(", with ")
    if edits:
        write_json(file, json.loads(file.read_text()) | json.loads("{" + edits.replace(" and ", ",") + "}"))
    assert plan(*job, *flags.split())["fits"], advice


def short_of_host_memory(job):
    """By so little that any saving makes the job fit."""
    return (*job, "--host-memory", plan(*job, "--host-memory", "1GiB")["host_bytes"] - 2**20)


@pytest.mark.parametrize(
    ("flags", "literals", "start"),
    [
        (("--torch_dtype", "float16"), {}, "--torch_dtype bfloat16"),
        (("--torch_dtype", "float16", "--fp16", "true"), {}, "--torch_dtype bfloat16"),
        ((), {"fp16": {"enabled": True}}, "--bf16"),
        (("--fp16", "true"), {"fp16": {"enabled": True}, "bf16": {"enabled": False}}, "--bf16"),
        ((), {"bf16": {"enabled": False}}, "--bf16"),
        (("--fp16", "true", "--grad_accum_dtype", "fp16"), {}, "--bf16"),
        (("--fp16", "true"), {"data_types": {"grad_accum_dtype": "fp16"}}, "--bf16"),
    ],
)
def test_the_advice_to_use_bf16_works_wherever_the_precision_was_set(config_alone, tmp_path, flags, literals, start):
    file = write_json(tmp_path / "zero.json", {"zero_optimization": {"stage": 3}, **literals})
    job = ("sft", "--model", config_alone, "--tuner_type", "full", "--gpus", "4xA10", "--deepspeed", file, *flags)
    job = short_of_host_memory(job)
    follow(alternative(job, start), job, file)


def test_the_note_on_bf16_gradients_can_be_followed(config_alone):
    job = ("sft", "--model", config_alone, "--tuner_type", "full", "--bf16", "true", "--deepspeed", "zero3")
    job += ("--gpus", "4x28GiB", "--max_length", 256)
    (note,) = [reason for reason in plan(*job)["reasons"] if "stored as bf16" in reason]
    flags = note[note.index("--") :].split()[:2]
    assert plan(*job, *flags)["gradient_dtype"] == "fp32"


def test_the_advice_to_add_gpus_frees_a_literal_batch_size(config_alone, tmp_path):
    file = write_json(tmp_path / "zero.json", {"zero_optimization": {"stage": 3}, "train_batch_size": 4})
    job = ("sft", "--model", config_alone, "--tuner_type", "full", "--bf16", "true", "--deepspeed", file)
    job += ("--gpus", "4xA10", "--host-memory", "24GiB")
    follow(alternative(job, "--gpus"), job, file)


@pytest.mark.parametrize(("preset", "better"), [("zero2", "zero3"), ("zero2_offload", "zero3_offload")])
def test_the_advice_to_raise_a_presets_stage_names_a_preset(config_alone, preset, better):
    job = ("sft", "--model", config_alone, "--tuner_type", "full", "--bf16", "true", "--deepspeed", preset)
    job += ("--gpus", "8x12GiB", "--host-memory", "120GiB")
    assert alternative(job, "--deepspeed") == f"--deepspeed {better}"
    follow(f"--deepspeed {better}", job)


@pytest.mark.parametrize("name", ["gone.jsonl", "org/rows#500", "unlisted", "on_the_hub", "moved"])
def test_plan_assumes_the_rows_of_data_that_is_elsewhere(assets, config_alone, tmp_path, monkeypatch, name):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    entries = {"on_the_hub": {"hf_hub_url": "org/rows"}, "moved": {"file_name": "gone.json"}}
    write_json(tmp_path / "dataset_info.json", entries)
    job = ("--dataset", name, "--dataset_dir", tmp_path, "--cutoff_len", 96, "--template", "chatml")
    bare, whole = (("--model_name_or_path", model) for model in (config_alone, assets.model("llama")))
    for flags in ((*bare, "--device", "cpu"), (*bare, *ONE_CARD), (*whole, *ONE_CARD)):
        planned = plan(*job, *flags)
        assert f'"{name}" is not on this machine' in warnings_in(planned)
        assert planned["longest_row"] == 96
    assert "not on this machine" not in refusal("plan", *job, *whole, "--device", "cpu")


def test_plan_still_refuses_data_that_is_malformed(assets, config_alone, tmp_path):
    broken = tmp_path / "broken.json"
    broken.write_text('[{"instruction": "ba", "output"')
    for model in (config_alone, assets.model("llama")):
        for names in (broken, f"gone.json,{broken}"):
            assert "broken.json" in refusal("plan", "--model_name_or_path", model, "--dataset", names, *ONE_CARD)
