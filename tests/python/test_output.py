"""What a run leaves behind is what transformers and LLaMA-Factory's users expect."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import GenerationConfig

import jobs
import oracle
import tiny
from program import only_error


@pytest.mark.parametrize(("model", "stage", "ranks"), [("llama", 3, 2), ("qwen2", 2, 3), ("biased", None, 1)])
def test_transformers_computes_the_reported_evaluation_loss(make_job, model, stage, ranks):
    job = make_job(model, ranks=ranks, stage=stage, val_size=0.2, eval_strategy="steps", eval_steps=2)
    job.train()
    job.assert_matches_oracle()

    held_out = oracle.split(job.rows(), 0.2)[1]
    saved = oracle.load(job.output)
    with torch.no_grad():
        final_loss = oracle.mean_loss(saved, held_out).item()
        saved.load_state_dict(job.expected().weights[2], strict=False)
        early_loss = oracle.mean_loss(saved, held_out).item()
    assert job.read("eval_results.json")["eval_loss"] == pytest.approx(final_loss, rel=jobs.LOSS_TOLERANCE)
    assert job.logged("eval_loss")[0] == pytest.approx(early_loss, rel=jobs.LOSS_TOLERANCE)


@pytest.mark.parametrize(("model", "stop"), [("qwen2", "<|im_end|>"), ("biased", "<|eot_id|>")])
def test_the_saved_model_is_prompted_and_stops_as_it_was_trained(assets, make_job, model, stop):
    job = make_job(model, dataset="chats", max_steps=1)
    job.train()

    tokenizer = tiny.load_tokenizer(job.output)
    for (system, turns), (ids, labels) in zip(assets.conversations["chats"], job.rows(), strict=True):
        messages = [{"role": "system", "content": system}] if system else []
        for question, answer in turns:
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        last_answer = max(position for position, label in enumerate(labels) if label == oracle.NO_LABEL) + 1
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)
        assert prompt == tokenizer.decode(ids[:last_answer])
        assert tokenizer.apply_chat_template(messages, tokenize=False) == tokenizer.decode(ids)
        assert tokenizer.encode(turns[0][1]) == assets.tokenizer.encode(turns[0][1])

    stop_ids = GenerationConfig.from_pretrained(job.output).eos_token_id
    assert tokenizer.eos_token == stop
    assert tokenizer.eos_token_id in (stop_ids if isinstance(stop_ids, list) else [stop_ids])
    assert tokenizer.pad_token is not None


@pytest.mark.parametrize(("model", "dtype"), [("qwen2", "float32"), ("llama", "bfloat16")])
def test_the_model_is_saved_in_the_compute_type_whatever_it_came_in(make_job, model, dtype):
    job = make_job(model, bf16=dtype == "bfloat16", max_steps=1)
    job.train()
    stored = {tensor.dtype for file in job.output.glob("*.safetensors") for tensor in load_file(file).values()}
    assert stored == {getattr(torch, dtype)}
    config = job.read("config.json")
    assert {config[key] for key in ("dtype", "torch_dtype") if key in config} == {dtype}


def test_the_logs_and_results_describe_the_run(make_job):
    job = make_job(ranks=2, stage=3)
    job.train()
    losses = job.expected().losses

    steps = [line for line in job.log_lines() if "loss" in line]
    assert [(line["current_steps"], line["total_steps"]) for line in steps] == [(step, 5) for step in range(1, 6)]
    assert [line["loss"] for line in steps] == pytest.approx(losses, abs=1e-4)
    assert job.read("trainer_state.json")["global_step"] == 5

    results = job.read("train_results.json")
    assert results["train_loss"] == pytest.approx(sum(losses) / 5, rel=jobs.LOSS_TOLERANCE)
    assert results["train_runtime"] > 0
    assert len(results["planned_peak_bytes"]) == len(results["measured_peak_bytes"]) == 2
    assert min(results["measured_peak_bytes"]) > 0

    saved, printed = job.read("plan.json"), job.plan()
    assert saved["parameters"] == sum(weight.numel() for weight in job.weights().values())
    assert [rank["device_bytes"] for rank in saved["ranks"]] == [rank["device_bytes"] for rank in printed["ranks"]]


def test_the_newest_checkpoints_are_kept_and_hold_the_weights_of_their_step(make_job):
    job = make_job(ranks=2, stage=3, save_strategy="steps", save_steps=2, save_total_limit=2)
    job.train()
    job.assert_matches_oracle()
    assert sorted(folder.name for folder in job.output.glob("*checkpoint*")) == ["checkpoint-4", "checkpoint-5"]
    for step in (4, 5):
        jobs.assert_same_weights(job.weights(f"checkpoint-{step}"), job.expected().weights[step])
        assert job.read(f"checkpoint-{step}/trainer_state.json")["global_step"] == step


def test_a_saved_model_is_replaced_only_on_request(make_job):
    job = make_job(ranks=2, stage=3, max_steps=1)
    job.train()
    before = {file.name: file.read_bytes() for file in job.output.iterdir()}

    job.set(max_steps=5)
    refused = job.train(check=False)
    assert refused.returncode == 2
    assert "overwrite_output_dir" in only_error(refused)
    assert {file.name: file.read_bytes() for file in job.output.iterdir()} == before

    job.train("overwrite_output_dir=true")
    job.assert_matches_oracle()
