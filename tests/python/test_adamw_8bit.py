"""8-bit AdamW, against bitsandbytes'; and the plan's offer of it and of QLoRA."""

import functools
import json
import os

import bitsandbytes
import pytest
import torch
from safetensors.torch import load_file

import jobs
import oracle
import program
from checkpoints import assert_identical, copy_until, weights_in

JITTER = {"SHARDFIT_STREAM_JITTER": "7"}
KEYS = {"optim": "adamw_8bit", "save_strategy": "steps", "save_steps": 3, "max_steps": 5}
UP = "model.layers.1.mlp.up_proj.weight"

pytestmark = pytest.mark.usefixtures("shardfit")


@functools.cache
def bitsandbytes_run(recipe):
    """Also returns the optimizer's state by tensor. As under the Trainer, the embedding has fp32 moments."""
    model = oracle.load(recipe.model)
    decayed = oracle.decayed_names(model)

    def optimizer(kind, embedding):
        groups = [
            {"params": [weight], "weight_decay": recipe.weight_decay * (name in decayed)}
            for name, weight in model.named_parameters()
            if ("embed" in name) == embedding
        ]
        return kind(groups, betas=recipe.betas, eps=recipe.epsilon)

    optimizers = [optimizer(bitsandbytes.optim.AdamW8bit, False), optimizer(bitsandbytes.optim.AdamW32bit, True)]
    outcome = oracle.Outcome([], [], [oracle.weights_of(model)], 0)
    for rate, rows in zip(recipe.rates, oracle.batches(recipe.rows, recipe.rows_per_step), strict=False):
        loss = oracle.mean_loss(model, rows)
        loss.backward()
        outcome.losses.append(loss.item())
        outcome.grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.max_grad_norm).item())
        for each in optimizers:
            for group in each.param_groups:
                group["lr"] = rate
            each.step()
            each.zero_grad()
    outcome.weights.append(oracle.weights_of(model))
    return outcome, {name: optimizers[0].state.get(weight) for name, weight in model.named_parameters()}


def distance(found, expected):
    """As a share of how far the weights have moved."""
    ours, start, end = (torch.cat([w[name].flatten() for name in found]) for w in (found, *expected.weights))
    return ((ours - end).norm() / (end - start).norm()).item()


def saved_state(checkpoint):
    return {k: v for file in sorted(checkpoint.glob("shardfit/state-*")) for k, v in load_file(file).items()}


def test_it_follows_bitsandbytes_for_100_steps(make_job):
    job = make_job(optim="paged_adamw_8bit", max_steps=100, learning_rate=5e-4, per_device_train_batch_size=2)
    job.train()
    expected, _ = bitsandbytes_run(job.recipe())
    assert job.logged("loss") == pytest.approx(expected.losses, rel=1e-3)
    assert job.logged("grad_norm") == pytest.approx(expected.grad_norms, rel=1e-2)
    assert distance(job.weights(), expected) < 0.01


@pytest.mark.parametrize(
    ("stage", "ranks", "offload", "ratio"),
    [(None, 1, None, None), (0, 2, "cpu", 0.4), (1, 3, None, None), (2, 2, "nvme", 0.7), (3, 3, "cpu", 0.5)],
)
def test_the_layout_does_not_change_the_result(make_job, tmp_path, stage, ranks, offload, ratio):
    zero = offload and jobs.offload(offload, tmp_path if offload == "nvme" else None, ratio=ratio)
    job = make_job(stage=stage, ranks=ranks, zero=zero, **KEYS, **({"placement": "exact"} if offload else {}))
    job.train(env=JITTER)
    expected, state = bitsandbytes_run(job.recipe())
    assert job.logged("loss") == pytest.approx(expected.losses, rel=jobs.LOSS_TOLERANCE)
    assert distance(job.weights(), expected) < 1e-3  # A rounding may tip a few codes.
    assert distance(job.expected().weights[-1], expected) > 3e-3  # fp32 moments would not pass.

    saved = saved_state(job.output / "checkpoint-5")
    pieces = sorted((int(name.split("@")[1]), name) for name in saved if name.startswith(f"moment_codes/{UP}@"))
    theirs = torch.stack([state[UP]["state1"].flatten(), state[UP]["state2"].flatten()], 1)
    assert (torch.cat([saved[name] for _, name in pieces]) == theirs).float().mean() > 0.99
    wide = {name.split("/")[1].split("@")[0] for name in saved if name.startswith("first_moments/")}
    assert wide == {name for name, own in state.items() if own is None or own["state1"].dtype == torch.float32}


def test_a_run_resumes_to_the_bit_and_in_any_layout_or_width(make_job, tmp_path):
    whole = make_job(stage=2, ranks=2, bf16=True, **KEYS)
    whole.train()
    same = make_job(stage=2, ranks=2, bf16=True, **KEYS)
    copy_until(3, whole.output, same.output)
    same.train(env=JITTER)
    assert_identical(weights_in(same.output), weights_in(whole.output))
    assert_identical(saved_state(same.output / "checkpoint-5"), saved_state(whole.output / "checkpoint-5"))

    narrow = make_job(stage=3, ranks=3, **KEYS)
    narrow.train()
    expected, _ = bitsandbytes_run(narrow.recipe())
    on_disk = make_job(stage=3, zero=jobs.offload("nvme", tmp_path, weights=True), placement="exact", **KEYS)
    on_disk.train(f"resume_from_checkpoint={narrow.output}/checkpoint-3")
    assert distance(on_disk.weights(), expected) < 1e-3

    # The weights move by the moments before they are rounded, so the first step after a change of width is the same.
    widened = make_job(stage=1, ranks=2, **{**KEYS, "optim": "adamw_torch", "save_steps": 1})
    assert "optim was" in widened.train(f"resume_from_checkpoint={narrow.output}/checkpoint-3").stderr
    assert widened.logged("loss") == pytest.approx(narrow.logged("loss"), rel=jobs.LOSS_TOLERANCE)
    narrowed = make_job(**KEYS)
    narrowed.train(f"resume_from_checkpoint={widened.output}/checkpoint-4")
    assert distance(narrowed.weights(), expected) < 1e-3


def test_on_a_cpu_the_plan_counts_the_time_to_look_the_codes_up(make_job):
    wide, narrow = (make_job(optim=optim).plan() for optim in ("adamw_torch", "adamw_8bit"))
    elements = sum(buffer["bytes"] for buffer in narrow["buffers"] if buffer["name"] == "moment_codes") / 2
    assert narrow["step_seconds"] - wide["step_seconds"] > 1.5e-9 * elements / os.cpu_count() > 0


def described(folder, hidden, mlp, layers, heads, kv_heads, vocabulary, model_type="llama"):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    config = {"model_type": model_type, "torch_dtype": "bfloat16", "max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(config | sizes | attention | {"tie_word_embeddings": False}))
    return (f"model_name_or_path={folder}", "bf16=true", "cutoff_len=2048", "per_device_train_batch_size=1")


QWEN3_8B = (4096, 12288, 36, 32, 8, 151936, "qwen3")
QWEN2_7B = (3584, 18944, 28, 28, 4, 152064, "qwen2")


@pytest.mark.parametrize(
    ("shape", "keys", "card", "most_offloaded"),
    [
        (QWEN3_8B, ("quantization_bit=4",), "1x8GiB", 0.3),
        ((8192, 28672, 80, 64, 8, 128256), ("quantization_bit=4",), "1x48GiB", 0),
        (QWEN2_7B, ("finetuning_type=full", "optim=adamw_8bit"), "1xH100-80GB", 0),
    ],
)
def test_large_models_plan_on_one_card(tmp_path, shape, keys, card, most_offloaded):
    planned = program.plan(*described(tmp_path, *shape), *keys, "--gpus", card)
    assert planned["fits"] and planned["offloaded_fraction"] <= most_offloaded


def test_a_plan_that_offloads_offers_both_and_takes_neither(tmp_path):
    job = (*described(tmp_path, *QWEN2_7B), "finetuning_type=full", "--gpus", "1xH100-80GB")
    planned = program.plan(*job)
    assert planned["offloaded_fraction"] > 0 and not {"moment_codes", "unpacked"} & {
        b["name"] for b in planned["buffers"]
    }
    assert [saving["name"] for saving in planned["savings"]] == ["8-bit AdamW", "QLoRA"]
    for saving in planned["savings"]:
        assert saving["flags"] in planned["alternatives"]
        followed = program.plan(*job, *saving["flags"].split())
        assert followed["step_seconds"] == pytest.approx(saving["step_seconds"], rel=0.05)
        assert followed["step_seconds"] < planned["step_seconds"] and not followed["savings"]

    short = program.plan(*job, "--host-memory", "8GiB")
    assert not short["fits"] and "--optim adamw_8bit" in short["alternatives"]
