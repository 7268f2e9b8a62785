"""fp16 under a loss scale, and what becomes of a step that is not finite."""

import collections
import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import embedding_jobs
import jobs
import oracle
import tiny
from program import only_error

JITTER = {"SHARDFIT_STREAM_JITTER": "1"}

# fp16 has three bits more than bf16, so these are a quarter of what jobs.py allows that.
LOSS_TOLERANCE = 5e-4
NORM_TOLERANCE = 8e-3
WEIGHT_TOLERANCE = 0.025  # Of the way that the weights have moved.


def in_fp16(make_job, model="llama", *, stage=2, scale=None, **keys):
    """`scale` adds to DeepSpeed's fp16 block."""
    return make_job(model, stage=stage, fp16=True, deepspeed={"fp16": {"enabled": "auto", **(scale or {})}}, **keys)


def steps_of(job):
    """The log's entry for each step, by its number."""
    history = job.read("trainer_state.json")["log_history"]
    return {entry["step"]: entry for entry in history if "loss" in entry or "skipped" in entry}


def skipped_steps(job):
    """Which have no loss and no norm, in either log."""
    entries = {step: entry for step, entry in steps_of(job).items() if entry.get("skipped")}
    lines = [line for line in job.log_lines() if line["current_steps"] in entries]
    assert {line["current_steps"] for line in lines} == entries.keys()
    for record in (*entries.values(), *lines):
        assert record.get("loss") is None and record.get("grad_norm") is None, record
    return sorted(entries)


def train_skipping(recipe, skipped):
    """oracle.train, where a skipped step uses up its rows but not its learning rate."""
    model = oracle.load(recipe.model)
    groups = [{"params": w, "weight_decay": recipe.weight_decay * (w.ndim > 1)} for w in model.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=recipe.betas, eps=recipe.epsilon)
    outcome = oracle.Outcome([], [], [oracle.weights_of(model)], 0)
    rates = iter(recipe.rates)
    for step, rows in zip(range(len(recipe.rates)), oracle.batches(recipe.rows, recipe.rows_per_step), strict=False):
        if step + 1 in skipped:
            continue
        loss = oracle.mean_loss(model, rows)
        loss.backward()
        outcome.losses.append(loss.item())
        outcome.grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.max_grad_norm).item())
        rate = next(rates)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    outcome.weights.append(oracle.weights_of(model))
    return outcome


def numbers(job, field):
    return [entry[field] for entry in steps_of(job).values() if not entry.get("skipped")]


def assert_tracks(job, losses, norms):
    assert numbers(job, "loss") == pytest.approx(losses, rel=LOSS_TOLERANCE)
    assert numbers(job, "grad_norm") == pytest.approx(norms, rel=NORM_TOLERANCE)


def assert_tracks_fp32(job):
    expected = train_skipping(job.recipe(), skipped_steps(job))
    assert_tracks(job, expected.losses, expected.grad_norms)
    found, before, after = (
        torch.nn.utils.parameters_to_vector(weights.values()) for weights in (job.weights(), *expected.weights)
    )
    assert (found - after).norm() < WEIGHT_TOLERANCE * (after - before).norm()


def edit_weights(folder, edit):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def stopped(job, **options):
    """The message of a run that must fail."""
    result = job.train(check=False, **options)
    assert result.returncode == 1, result.stderr
    assert not any(job.output.glob("**/*.safetensors"))
    return only_error(result)


# ---- fp16


@pytest.mark.parametrize(
    ("stage", "ranks", "offload", "env"),
    [(0, 1, False, {}), (2, 2, False, {"SHARDFIT_PORTABLE_OPS": "1"}), (3, 3, True, JITTER)],
)
def test_fp16_finds_its_scale_and_then_tracks_fp32(make_job, stage, ranks, offload, env):
    scale = {"initial_scale_power": 22, "hysteresis": 2}
    zero = jobs.offload("cpu", weights=True) if offload else None
    job = in_fp16(make_job, stage=stage, ranks=ranks, zero=zero, scale=scale, max_steps=9, max_samples=18)
    job.train("--placement", "exact", env=env)

    skipped = skipped_steps(job)
    assert skipped[:4] == [1, 2, 3, 4] and len(skipped) < 8  # More than three in a row, and the run goes on.
    halvings = [max(0, sum(earlier < step for earlier in skipped) - 1) for step in range(1, 10)]
    assert [entry["loss_scale"] for entry in steps_of(job).values()] == [2 ** (22 - n) for n in halvings]
    assert numbers(job, "learning_rate") == pytest.approx(job.recipe().rates[: 9 - len(skipped)])
    assert_tracks_fp32(job)


def test_the_scale_doubles_after_a_window_of_good_steps(make_job):
    job = in_fp16(make_job, scale={"initial_scale_power": 8, "loss_scale_window": 2}, max_steps=6)
    job.train()
    assert numbers(job, "loss_scale") == [256, 256, 256, 512, 512, 1024]
    assert_tracks_fp32(job)


def test_no_step_overflows_at_a_scale_that_transformers_in_fp16_can_take(make_job):
    recipe = make_job().recipe()
    model = oracle.load(recipe.model).half()
    loss = oracle.mean_loss(model, next(oracle.batches(recipe.rows, recipe.rows_per_step)))

    def is_safe(power):
        gradients = torch.autograd.grad(loss * 2**power, list(model.parameters()), retain_graph=True)
        return all(gradient.isfinite().all() for gradient in gradients)

    power = next(filter(is_safe, range(21, 0, -1)))
    assert power < 21
    job = in_fp16(make_job, scale={"loss_scale": 2**power}, max_steps=1)
    job.train()
    assert numbers(job, "loss_scale") == [2**power]
    assert_tracks_fp32(job)


@pytest.mark.parametrize(
    "keys",
    [
        {"finetuning_type": "lora", "lora_dropout": 0.1, "model": "qwen2", "stage": 3, "ranks": 2, "max_steps": 3},
        # Enough targets for the step's own factor on the scale.
        {"dataset": "long,long,long,long", "gradient_accumulation_steps": 4, "max_steps": 2},
    ],
    ids=["lora", "large step"],
)
def test_fp16_tracks_the_same_job_in_fp32(make_job, keys):
    wide, narrow = make_job(**keys), make_job(fp16=True, **keys)
    wide.train()
    narrow.train()
    assert numbers(narrow, "loss_scale") == [65536] * keys["max_steps"]
    assert "loss_scale" not in steps_of(wide)[1]
    assert_tracks(narrow, wide.logged("loss"), wide.logged("grad_norm"))


def test_an_embedding_model_in_fp16_tracks_fp32(shardfit, assets, tmp_path):
    job = embedding_jobs.EmbeddingJob(assets, tmp_path, embedding_jobs.retrieval_rows(12), ranks=2)
    job.flags |= {"torch_dtype": "float16", "deepspeed": json.dumps({"fp16": {"initial_scale_power": 10}})}
    job.train()
    expected = job.expected()
    assert numbers(job, "loss_scale") == [1024] * 3
    # The temperature of 0.1 makes the rounding of a similarity ten times larger.
    assert numbers(job, "loss") == pytest.approx(expected.losses, rel=10 * LOSS_TOLERANCE)
    assert numbers(job, "grad_norm") == pytest.approx(expected.grad_norms, rel=NORM_TOLERANCE)


def test_a_run_that_ends_before_its_scale_is_found_says_so(make_job):
    job = in_fp16(make_job, scale={"initial_scale_power": 32}, max_steps=4)
    message = stopped(job)
    assert "the gradient of the logits" in message and "initial_scale_power" in message
    assert skipped_steps(job) == [1, 2, 3, 4]


# ---- Weights as they load


@pytest.mark.parametrize(
    ("model", "value", "keys", "words"),
    [
        ("llama", math.nan, {}, "is NaN"),
        ("qwen2", -math.inf, {"finetuning_type": "lora", "bf16": True}, "is infinite"),
        ("llama", -65520, {"fp16": True}, "is -65520, which is too large for fp16. Train in bf16"),
        ("qwen2", 65536, {"finetuning_type": "lora", "fp16": True}, "is 65536, which is too large for fp16"),
    ],
)
def test_a_weight_that_cannot_be_computed_with_is_refused_by_name(make_job, model, value, keys, words):
    job = make_job(model, stage=3, ranks=2, **keys)
    name = "model.layers.2.mlp.down_proj.weight"
    tiny.overwrite_weight(job.own_copy("model_name_or_path"), name, (60, 5), value)
    result = job.train(check=False)
    assert result.returncode == 2
    assert f"model.safetensors: element {60 * 172 + 5:,} of the tensor {name} {words}" in only_error(result)


def test_the_largest_weight_that_rounds_to_a_finite_fp16_is_taken(make_job):
    job = make_job("llama", fp16=True, max_steps=1)
    folder = job.own_copy("model_name_or_path")
    tiny.overwrite_weight(folder, "model.layers.0.mlp.up_proj.weight", 0, 0)
    tiny.overwrite_weight(folder, "model.layers.0.mlp.gate_proj.weight", 0, 0)
    tiny.overwrite_weight(folder, "model.layers.0.mlp.down_proj.weight", (0, 0), 65519)
    job.set(finetuning_type="freeze")  # The backward ends before that layer.
    job.train()
    assert skipped_steps(job) == []


def test_only_a_model_that_guesses_is_called_untrained(make_job):
    first = make_job(max_steps=20, max_samples=6)
    assert (
        f"looks like an untrained model's: guessing among 1,501 tokens gives {math.log(1501):.2f}"
        in first.train().stderr
    )
    assert "untrained" not in make_job(max_steps=1, max_samples=6, model_name_or_path=str(first.output)).train().stderr


# ---- Forward overflows


def overflow_in_one_row(job, size):
    """One token alone has a first hidden dimension, and layer 2 multiplies that by `size` twice. Returns its row."""
    rows = job.rows()
    counts = collections.Counter(token for ids, _ in rows for token in ids)
    row, token = next((n, token) for n, (ids, _) in enumerate(rows) for token in ids if n > 2 and counts[token] == 1)

    def edit(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                tensor[0] = 0
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][token, 0] = 1
        tensors["model.layers.2.post_attention_layernorm.weight"][0] = size
        tensors["model.layers.2.mlp.up_proj.weight"][:, 0] = size

    edit_weights(job.own_copy("model_name_or_path"), edit)
    job.set(finetuning_type="freeze", freeze_trainable_layers=1)  # Which keeps the zeros up to that layer.
    return row


def origin(row):
    return f"short.json:{2 + 5 * row}"  # A row takes five lines.


@pytest.mark.parametrize(("precision", "size", "ranks"), [("fp16", 1e3, 3), ("bf16", 1e20, 2), ("fp32", 1e20, 1)])
def test_a_forward_overflow_is_traced_to_its_tensor_and_row(make_job, precision, size, ranks):
    flags = {} if precision == "fp32" else {precision: True}
    job = make_job(stage=3, ranks=ranks, max_samples=6, logging_steps=5, **flags)
    row = overflow_in_one_row(job, size)
    message = stopped(job, env=JITTER)
    assert "3 steps in a row" in message
    assert re.search(r"first infinity is in the MLP's first projection of layer 2, on rank \d, ", message), message
    assert re.findall(r"short\.json:\d+", message) == [origin(row)]
    assert "forward overflow" in message and ("Use bf16" in message) == (precision == "fp16")
    assert skipped_steps(job) == [1, 2, 3]
    assert {entry.get("loss_scale") for entry in steps_of(job).values()} == {65536 if precision == "fp16" else None}


def test_the_row_is_found_among_many_sweeps_in_the_least_memory(make_job):
    job = make_job(stage=3, ranks=2, fp16=True, per_device_train_batch_size=10)
    row = overflow_in_one_row(job, 1e3)
    least = max(rank["device_bytes"] for rank in job.plan("--device-memory", "1MiB")["ranks"])
    job.set(device_memory=least)
    message = stopped(job, env=JITTER)
    assert job.read("plan.json")["sweeps"] > 2
    assert "first projection of layer 2" in message and re.findall(r"short\.json:\d+", message) == [origin(row)]


def test_one_bad_row_costs_its_steps_and_no_mean_hides_them(make_job):
    job = make_job(stage=2, ranks=2, max_samples=18, max_steps=6, logging_steps=3, fp16=True)
    bad = job.rows()[overflow_in_one_row(job, 1e3)]
    job.train()
    batches = oracle.batches(job.rows(), jobs.ROWS_PER_STEP)
    assert skipped_steps(job) == [step for step in range(1, 7) if bad in next(batches)]
    assert all(6 < loss < 9 for loss in numbers(job, "loss"))


def test_a_weight_that_training_drives_out_of_fp16_is_named(make_job):
    job = make_job(fp16=True, learning_rate=1e5, weight_decay=0, lr_scheduler_type="constant", finetuning_type="freeze")
    message = stopped(job)
    assert re.search(r"the weight model\.layers\.2\.\S+ in layer 2", message) and "learning_rate" in message, message
    assert skipped_steps(job) == [2, 3, 4]


def test_an_embedding_models_overflow_is_traced_too(shardfit, assets, make_job, tmp_path):
    model = make_job("qwen2").own_copy("model_name_or_path")
    tiny.overwrite_weight(model, "model.layers.1.self_attn.v_proj.weight", ..., 60000)
    rows = embedding_jobs.retrieval_rows(12)
    message = stopped(embedding_jobs.EmbeddingJob(assets, tmp_path, rows, ranks=2, model=model, torch_dtype="float16"))
    assert "the query, key and value projection of layer 1, on ranks 0, 1, with the rows " in message
    assert "rows.jsonl:" in message and "forward overflow" in message


# ---- Backward overflows


@pytest.mark.parametrize(("precision", "size", "skipped"), [("fp16", 3e4, 6), ("fp32", 1e30, 3)])
def test_a_backward_overflow_counts_once_the_scale_is_at_its_minimum(make_job, precision, size, skipped):
    block = {"fp16": {"enabled": "auto", "initial_scale_power": 2}}
    job = make_job(stage=2, ranks=2, deepspeed=block, fp16=precision == "fp16", max_steps=10, max_samples=18)

    def edit(tensors):  # The MLP gives 0, but its gradient is large twice over.
        tensors["model.layers.1.mlp.up_proj.weight"].zero_()
        tensors["model.layers.1.mlp.gate_proj.weight"].mul_(size / 10)
        tensors["model.layers.1.mlp.down_proj.weight"].mul_(size)

    edit_weights(job.own_copy("model_name_or_path"), edit)
    message = stopped(job)
    assert "the gradient of the MLP's first projection of layer 1" in message and "backward overflow" in message
    assert ("loss scale of 1, which is its minimum" in message) == (precision == "fp16")
    assert skipped_steps(job) == list(range(1, skipped + 1))


POISONED = "model.layers.1.self_attn.o_proj.weight"


@pytest.mark.parametrize(("stage", "zero"), [(0, None), (1, None), (3, jobs.offload("cpu", weights=True))])
def test_all_ranks_skip_one_ranks_infinite_gradient_and_go_on(make_job, stage, zero):
    job = make_job(stage=stage, ranks=3, zero=zero, max_steps=6)
    job.train("--placement", "exact", env={"SHARDFIT_INFINITE_GRADIENT": f"{POISONED},2,2,3", **JITTER})
    assert skipped_steps(job) == [2, 3]
    expected = train_skipping(job.recipe(), [2, 3])
    jobs.assert_same_outcome(numbers(job, "loss"), numbers(job, "grad_norm"), job.weights(), expected)


def test_a_lasting_infinite_gradient_is_traced_to_its_tensor_and_rank(make_job):
    job = make_job(stage=3, ranks=3, bf16=True, max_steps=9, max_samples=18)
    message = stopped(job, env={"SHARDFIT_INFINITE_GRADIENT": f"{POISONED},1,3,9"})
    assert "3 steps in a row were not finite, up to step 5" in message
    assert f"the gradient of {POISONED} in layer 1, on rank 1, " in message and "backward overflow" in message
    batches = oracle.batches(range(18), jobs.ROWS_PER_STEP)
    fifth = [next(batches) for _ in range(5)][-1]
    assert set() < set(re.findall(r"short\.json:\d+", message)) < {origin(row) for row in fifth}
    assert skipped_steps(job) == [3, 4, 5]


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_rank_without_rows_is_not_blamed_for_what_its_buffers_held(make_job, rank):
    job = make_job(stage=3, ranks=3, max_steps=9, max_samples=1)
    message = stopped(job, env={"SHARDFIT_INFINITE_GRADIENT": f"{POISONED},{rank},3,9"})
    assert f"the gradient of {POISONED} in layer 1, on rank {rank}" in message


def test_a_step_that_is_not_finite_prunes_no_checkpoint(make_job):
    """Checkpoint 1 is the last after which the loss was seen to be steady, so it stays too."""
    job = make_job(max_steps=9, save_strategy="steps", save_steps=1, save_total_limit=1)
    assert job.train(env={"SHARDFIT_INFINITE_GRADIENT": f"{POISONED},0,3,9"}, check=False).returncode == 1
    assert sorted(path.name[-1] for path in job.output.glob("checkpoint-*")) == ["1", "2", "3", "4"]


# ---- Rows with nothing to learn


def test_rows_without_a_learned_token_are_counted_and_left_out(shardfit, assets, tmp_path):
    writer = tiny.Writer(5)
    rows = [{"query": writer.text(words, words), "response": writer.text(3, 3)} for words in (2, 90, 2, 90)]
    file = embedding_jobs.write_rows(tmp_path / "rows.jsonl", rows, dict)
    job = ["sft", "--model", assets.model("llama"), "--template", "chatml", "--dataset", file, "--device", "cpu"]
    job += ["--truncation_strategy", "right", "--max_steps", 1, "--output_dir", tmp_path / "output"]
    stderr = shardfit(*job, "--max_length", 64, env=jobs.ENVIRONMENT).stderr
    assert f"2 rows left out because `max_length` leaves no token of an answer ({file}:2, {file}:4)" in stderr
    result = shardfit(*job, "--max_length", 4, env=jobs.ENVIRONMENT, check=False)
    assert result.returncode == 2 and "no row can be used" in only_error(result)
