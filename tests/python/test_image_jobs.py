"""Images together with the other features of a job. The yardsticks are those of test_towers.py."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.nn.functional import logsigmoid
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification, BitsAndBytesConfig

import jobs
import oracle
import program
import tiny_vision
from test_towers import (  # noqa: F401
    JITTER,
    ROWS,
    UNFROZEN,
    arguments_of,
    assert_follows,
    assert_matches_transformers,
    image_job,
    inputs,
    log_probabilities,
    mean_loss,
    preview,
    train_with_transformers,
)

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("shardfit")


def base_of(job):
    return tiny_vision.load(job.keys["model_name_or_path"])


def lines_of(job):
    """With whole paths."""
    data = Path(job.keys["dataset_dir"])
    lines = json.loads((data / "rows.json").read_text())
    return [line | {"images": [str(data / file) for file in line["images"]]} for line in lines]


def use_rows(job, rows, **keys):
    (job.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job.set(dataset=str(job.folder / "rows.jsonl"), **keys)


def as_chat(line, **fields):
    return {"query": line["instruction"], "response": line["good"], "images": line["images"], **fields}


def run_as_swift(job, command, *flags):
    """Full tuning, for one step on all rows. Returns the saved folder."""
    flags += ("--model", job.keys["model_name_or_path"], "--dataset", job.keys["dataset"], "--output_dir", job.output)
    usual = "--tuner_type full --torch_dtype float32 --max_steps 1 --add_version false --device cpu --warmup_ratio 0"
    usual += f" --per_device_train_batch_size {len(ROWS)} --logging_steps 1 --learning_rate 0.01"
    program.run(command, *usual.split(), *flags, env=jobs.ENVIRONMENT)
    return job.output / "checkpoint-1"


def assert_logs(job, losses, norms):
    """A reward is a difference of long sums, each with fp32's rounding."""
    assert job.logged("loss") == pytest.approx(losses, rel=1e-5)
    assert job.logged("grad_norm") == pytest.approx(norms, rel=1e-4)


# ---- Ways to read the rows


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_packed_rows_keep_their_own_images_and_positions(image_job, family):
    job = image_job(family, 2, packing=True, cutoff_len=256, per_device_train_batch_size=8, max_steps=1, **UNFROZEN)
    assert " packs to train on" in job.train().stderr
    job.set(packing=False)
    assert_matches_transformers(job)


def test_streamed_rows_keep_their_images(image_job):
    job = image_job("qwen2_5_vl", streaming=True, per_device_train_batch_size=len(ROWS), max_steps=1, **UNFROZEN)
    job.train()
    job.set(streaming=False)
    assert_matches_transformers(job)


def test_images_that_only_the_evaluation_has_are_seen_in_the_run_and_after_it(image_job):
    job = image_job("qwen3_vl")
    rows = preview(job)
    use_rows(job, map(as_chat, lines_of(job)))
    (job.folder / "text.jsonl").write_text(json.dumps({"query": "ba ba", "response": "ko ko"}) + "\n")
    job.set(eval_dataset=job.keys["dataset"], dataset=str(job.folder / "text.jsonl"), do_eval=True, max_steps=1)
    job.set(finetuning_type="lora", learning_rate=0.05)
    job.train()
    expected = mean_loss(PeftModel.from_pretrained(base_of(job), job.output), job, rows).item()
    assert job.read("eval_results.json")["eval_loss"] == pytest.approx(expected, rel=jobs.LOSS_TOLERANCE)

    keys = {key: job.keys[key] for key in ("eval_dataset", "do_eval", "finetuning_type")}
    alone = image_job("qwen3_vl", 2, do_train=False, dataset=None, adapter_name_or_path=str(job.output), **keys)
    alone.train()
    assert alone.read("eval_results.json")["eval_loss"] == pytest.approx(expected, rel=jobs.LOSS_TOLERANCE)


def test_a_run_saves_when_a_scheduler_ends_all_its_processes(image_job):
    job = image_job("qwen2_5_vl", max_steps=200)
    use_rows(job, [as_chat(line) for line in lines_of(job)] * 4)
    log = job.output / "trainer_log.jsonl"

    def wait_for_steps(count):
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= count):
            time.sleep(0.02)

    with program.started(*job.arguments("train"), env=jobs.ENVIRONMENT) as process:
        wait_for_steps(1)
        children = Path(f"/proc/{process.pid}/task").glob("*/children")
        (decoder,) = (int(child) for file in children for child in file.read_text().split())
        os.kill(decoder, signal.SIGTERM)  # Some steps before the others, so that the outcome hangs on no race.
        wait_for_steps(log.read_text().count("\n") + 4)
        assert process.poll() is None, process.stderr.read()
        os.killpg(process.pid, signal.SIGTERM)
        assert program.finished(process).returncode == 128 + signal.SIGTERM
    assert list(job.output.glob("checkpoint-*/model.safetensors"))


# ---- What is trained


@pytest.mark.parametrize(
    ("family", "first", "has_images"),
    [
        ("qwen2_5_vl", "blocks.1.attn.qkv.weight", True),
        ("qwen3_vl", "layers.1.mlp.down_proj.weight", False),
        ("gemma3", "layers.1.layer_norm2.weight", True),
        ("gemma3", "mm_soft_emb_norm.weight", True),
    ],
)
def test_the_frozen_share_counts_the_tower_in_transformers_order(image_job, family, first, has_images):
    job = image_job(family)
    use_rows(job, [as_chat(line) for line in lines_of(job) if has_images or not line["images"]])
    before = dict(base_of(job).named_parameters())
    names = list(before)
    cut = next(at for at, name in enumerate(names) if name.endswith(first))
    ratio = (sum(before[name].numel() for name in names[:cut]) + 5) / sum(map(torch.numel, before.values()))
    flags = ["--freeze_parameters_ratio", ratio, "--freeze_vit", False, "--freeze_aligner", False]
    flags += [] if has_images else ["--freeze_parameters", "model.visual"]
    after = dict(tiny_vision.load(run_as_swift(job, "sft", *flags)).named_parameters())
    changed = [name for name in names if not torch.equal(before[name], after[name])]
    assert changed == names[cut:]


@pytest.mark.parametrize(("family", "module"), [("qwen3_vl", "visual.merger"), ("gemma3", "multi_modal_projector")])
def test_peft_and_export_take_a_merger_that_is_trained_whole_beside_an_adapter(image_job, tmp_path, family, module):
    job = image_job(family, finetuning_type="lora", additional_target=module, do_eval=True, eval_dataset="rows")
    job.set(learning_rate=0.02)
    job.train()
    assert any(module in name for name in load_file(job.output / "adapter_model.safetensors"))
    program.run("export", "--adapter_name_or_path", job.output, "--export_dir", tmp_path, env=jobs.ENVIRONMENT)
    for model in (PeftModel.from_pretrained(base_of(job), job.output), tiny_vision.load(tmp_path)):
        expected = mean_loss(model, job, preview(job)).item()
        assert job.read("eval_results.json")["eval_loss"] == pytest.approx(expected, rel=jobs.LOSS_TOLERANCE)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_qlora_of_the_tower_is_pefts_on_bitsandbytes(image_job, inputs, tmp_path, family):
    base = inputs(family)[0]
    torch.manual_seed(1)
    config = LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(tiny_vision.load(base), config).save_pretrained(tmp_path)
    job = image_job(family, finetuning_type="lora", quantization_bit=4, adapter_name_or_path=str(tmp_path), max_steps=2)
    job.train()
    packing = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="float32"
    )
    packed = AutoModelForImageTextToText.from_pretrained(
        base, dtype=torch.float32, device_map="cpu", quantization_config=packing
    )
    assert_follows(job, PeftModel.from_pretrained(packed, tmp_path, is_trainable=True).train())


# ---- Preferences


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_dpo_with_other_images_for_the_rejected_answer_matches_autograd(image_job, family):
    job = image_job(family, pref_beta=0.1, max_steps=2, **UNFROZEN)
    lines = lines_of(job)
    other = lines[4]["images"]
    pairs = [
        as_chat(line, rejected_response=line["bad"], rejected_images=line["images"][:-1] + other * bool(line["images"]))
        for line in lines
    ]
    use_rows(job, pairs, stage="dpo")
    job.train()
    reference = base_of(job).requires_grad_(False)

    def margin(model, row):
        chosen, rejected = (log_probabilities(model, job, row, side).sum() for side in ("chosen_", "rejected_"))
        return chosen - rejected

    def loss_of(model, _, rows):
        return -logsigmoid(0.1 * torch.stack([margin(model, row) - margin(reference, row) for row in rows])).mean()

    assert_logs(job, *train_with_transformers(base_of(job), job, loss_of))


@pytest.mark.parametrize(("family", "ranks"), [("qwen3_vl", 2), ("gemma3", 1)])
def test_kto_with_images_matches_autograd(image_job, family, ranks):
    job = image_job(family, ranks, stage=3, pref_beta=0.1, **UNFROZEN)
    use_rows(job, [as_chat(line, label=at != 2) for at, line in enumerate(lines_of(job))], stage="kto")
    job.train(env=JITTER)
    reference, rows = base_of(job).requires_grad_(False), preview(job)

    def mismatched(row):
        """Its prompt and images, and the answer of the row before."""
        prompt = row["labels"].count(oracle.NO_LABEL)
        answer = [label for label in rows[rows.index(row) - 1]["labels"] if label != oracle.NO_LABEL]
        return row | {key: row[key][:prompt] + answer for key in ("input_ids", "labels")}

    def ratios(model, some):
        return torch.stack(
            [(log_probabilities(model, job, r) - log_probabilities(reference, job, r)).sum() for r in some]
        )

    estimates = []

    def loss_of(model, _, some):
        estimates.append(ratios(model, map(mismatched, some)).mean().clamp(min=0).item())
        signs = torch.tensor([1 if row["label"] else -1 for row in some])
        return (1 - torch.sigmoid(0.1 * signs * (ratios(model, some) - estimates[-1]))).mean()

    assert_logs(job, *train_with_transformers(base_of(job), job, loss_of))
    assert max(estimates) > 0.01 and job.logged("kl") == pytest.approx(estimates, abs=1e-4)


def pair_loss(score, rows):
    return -logsigmoid(torch.stack([score(row, "chosen_") - score(row, "rejected_") for row in rows])).mean()


@pytest.mark.parametrize(("family", "ranks"), [("qwen2_5_vl", 2), ("gemma3", 1)])
def test_a_reward_model_with_images_matches_autograd(image_job, family, ranks):
    job = image_job(family, ranks, dataset="pairs", weight_decay=0, **UNFROZEN)
    start = job.own_copy("model_name_or_path")
    config = json.loads((start / "config.json").read_text())
    (start / "config.json").write_text(json.dumps(config | {"summary_dropout_prob": 0}))
    model = base_of(job).model
    model.head = torch.nn.Linear(48, 1)
    head = {f"v_head.summary.{name}": weight.detach() for name, weight in model.head.named_parameters()}
    save_file(head, start / "value_head.safetensors")
    job.set(stage="rm")
    job.train()

    def score(row, side):
        return model.head(model(**arguments_of(model, job, row, side)).last_hidden_state[0, -1])[0]

    assert_logs(job, *train_with_transformers(model, job, lambda _, __, rows: pair_loss(score, rows)))
    del model.head
    jobs.assert_same_weights(tiny_vision.load(job.output).model.state_dict(), model.state_dict())


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])  # transformers has no such class for the others.
def test_transformers_scores_images_as_a_reward_model_of_ms_swift_does(image_job, family):
    job = image_job(family)
    model = job.own_copy("model_name_or_path")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["pad_token_id"] = None  # As in the published ones.
    (model / "config.json").write_text(json.dumps(config))
    use_rows(job, [as_chat(line, rejected_response=line["bad"]) for line in lines_of(job)])
    flags = ["--rlhf_type", "rm", "--freeze_vit", False, "--val_dataset", job.keys["dataset"]]
    result = run_as_swift(job, "rlhf", *flags)
    tuned, info = AutoModelForSequenceClassification.from_pretrained(result, output_loading_info=True)
    assert not any(info.values()), info
    assert tuned.config.get_text_config().pad_token_id == tiny_vision.make_tokenizer(family).pad_token_id

    flags = ["rlhf", "--rlhf_type", "rm", "--model", model, "--dataset", job.keys["dataset"], "--json", "--rows", 99]
    rows = [json.loads(line) for line in program.run("preview", *flags).stdout.splitlines()]
    expected = pair_loss(lambda row, side: tuned(**arguments_of(tuned, job, row, side)).logits[0, 0], rows)
    assert job.read("eval_results.json")["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)
