"""Embedding training computes what autograd does, within its plan and evenly, and leaves a model that others load."""

import json
import random
import re
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import Qwen2Config, Qwen2Model

import embedding_oracle
import jobs
import tiny
from embedding_jobs import (
    BATCH,
    EmbeddingJob,
    as_messages,
    as_query_and_response,
    infonce_options,
    pair_rows,
    retrieval_rows,
    write_rows,
)
from embedding_oracle import Objective, Row
from program import SHARED, needs_shared, only_error

ROWS = retrieval_rows(12)
BINARY_PAIRS = pair_rows(12, (1, 0))
GRADED_PAIRS = pair_rows(12, (0.1, 0.9, 0.5, 0.7, -0.2))
CACHING = pytest.mark.parametrize("cached", [False, True], ids=["uncached", "cached"])


@pytest.fixture
def make_job(shardfit, assets, tmp_path_factory):
    return lambda *args, **keys: EmbeddingJob(assets, tmp_path_factory.mktemp("job"), *args, **keys)


@pytest.fixture(scope="module")
def slim_model(assets, tmp_path_factory):
    """A Qwen2 that is quick on many tokens. Like the model of the embedding case, it has no head and no prefix."""
    folder = tmp_path_factory.mktemp("slim")
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    torch.manual_seed(0)
    Qwen2Model(Qwen2Config(vocab_size=tiny.VOCABULARY, num_hidden_layers=2, **shape)).save_pretrained(folder)
    assets.tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def adapter(assets, tmp_path_factory):
    """Its B is not zero, so that A has a gradient from the first step on."""
    folder = tmp_path_factory.mktemp("adapter")
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(embedding_oracle.load(assets.model("qwen2")), config).save_pretrained(folder)
    return folder


# ---- The loss and its gradient


@CACHING
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_infonce_has_the_true_gradient_on_any_number_of_ranks(make_job, ranks, cached):
    job = make_job(ROWS, ranks=ranks)
    job.train_with_caching(cached)
    job.assert_matches_oracle()


EVERY_TERM = {"include_qq": True, "include_dd": True, "mask_fake_negative": True, "fake_neg_margin": 0.02}
OPTIONS = {
    "temperature": (ROWS, Objective(temperature=0.03)),
    "own_negatives": (ROWS, Objective(use_batch=False, **EVERY_TERM)),
    "whole_step": (ROWS, Objective(whole_step=True)),
    "hard_negatives": (retrieval_rows(12, fewest_negatives=2), Objective(hard_negatives=2)),
    "masked": (ROWS, Objective(mask_fake_negative=True)),
    "qq": (ROWS, Objective(include_qq=True)),
    "dd": (ROWS, Objective(include_dd=True)),
    "every_term": (ROWS, Objective(**EVERY_TERM)),
    "mrl": (ROWS, Objective(mrl_dims=((16, 0.5), (64, 1.0), (4096, 1.0)))),
    "cosine_similarity": (GRADED_PAIRS, Objective("cosine_similarity", mrl_dims=((32, 1.0), (64, 2.0)))),
    "contrastive": (BINARY_PAIRS, Objective("contrastive")),
    "online_contrastive": (BINARY_PAIRS, Objective("online_contrastive")),
}


@CACHING
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_gives_the_result_of_autograd(make_job, name, cached):
    ranks = (1, 2, 4, 1, 2)[(list(OPTIONS).index(name) + cached) % 5]
    job = make_job(*OPTIONS[name], ranks=ranks)
    job.train_with_caching(cached)
    job.assert_matches_oracle()


def test_the_variables_and_the_old_row_form_of_ms_swift_are_read(make_job):
    objective = Objective(temperature=0.05, hard_negatives=1, **EVERY_TERM)
    job = make_job(retrieval_rows(12, fewest_negatives=1), form=as_query_and_response)
    job.train(env={f"INFONCE_{key.upper()}": value for key, value in infonce_options(objective).items()})
    job.assert_matches_oracle(objective)


@pytest.mark.parametrize(
    ("stage", "ranks", "device", "weights"),
    [(1, 2, None, False), (2, 2, "cpu", False), (3, 4, None, False), (3, 2, "cpu", True), (3, 1, "nvme", True)],
)
def test_stages_and_tiers_change_nothing(make_job, tmp_path, stage, ranks, device, weights):
    offload = jobs.offload(device, tmp_path if device == "nvme" else None, weights=weights) if device else {}
    job = make_job(ROWS, ranks=ranks, zero={"stage": stage, **offload})
    job.train("--placement", "exact", env={"SHARDFIT_STREAM_JITTER": stage + ranks})
    job.assert_matches_oracle()
    plan = job.read("plan.json")
    assert (plan["stage"], plan["offloaded_fraction"] > 0) == (stage, device is not None)


@pytest.mark.parametrize(("ranks", "stage", "cached"), [(1, 0, False), (2, 3, True)])
def test_lora_gives_the_result_of_peft(make_job, adapter, ranks, stage, cached):
    job = make_job(ROWS, ranks=ranks, zero={"stage": stage}, tuner_type="lora", adapters=adapter, lora_dropout=0)
    job.train_with_caching(cached)
    job.assert_matches_oracle()


def test_a_replay_has_the_dropout_of_the_first_pass(make_job):
    def run(dropout, ranks, cached):
        job = make_job(ROWS, ranks=ranks, tuner_type="lora", lora_dropout=dropout)
        job.train_with_caching(cached)
        return job

    uncached = run(0.3, ranks=1, cached=False).outcome()
    run(0.3, ranks=2, cached=True).assert_outcome(uncached)
    assert run(0, ranks=1, cached=False).logged("grad_norm")[0] != pytest.approx(uncached.grad_norms[0], rel=0.001)


def test_a_checkpoint_without_head_or_prefix_trains_alike(make_job, assets, tmp_path):
    folder = shutil.copytree(assets.model("qwen2"), tmp_path / "bare")
    tensors = load_file(folder / "model.safetensors")
    bare = {name.removeprefix("model."): tensor.clone() for name, tensor in tensors.items() if "lm_head" not in name}
    save_file(bare, folder / "model.safetensors", metadata={"format": "pt"})
    job = make_job(ROWS, ranks=2, model=folder)
    job.train()
    job.assert_matches_oracle()
    assert load_file(job.result / "model.safetensors").keys() == bare.keys()


def test_an_untied_head_is_not_planned_for(make_job, assets):
    plan = make_job(ROWS).plan()
    decoder = embedding_oracle.load(assets.model("qwen2"))
    assert plan["parameters"] == plan["trainable_parameters"] == decoder.num_parameters()


# ---- Evaluation


@pytest.mark.parametrize(
    ("rows", "held_out", "objective", "ranks"),
    [
        (ROWS, retrieval_rows(30, seed=5), Objective(), 2),
        (ROWS, retrieval_rows(14, seed=6), Objective(use_batch=False), 1),
        (GRADED_PAIRS, pair_rows(22, (0.1, 0.9, 0.5, 0.7), seed=7), Objective("cosine_similarity"), 2),
    ],
    ids=["infonce", "own_negatives", "pairs"],
)
def test_evaluation_gives_the_metrics_of_the_whole_set(make_job, assets, tmp_path, rows, held_out, objective, ranks):
    file = write_rows(tmp_path / "held_out.jsonl", held_out)
    job = make_job(rows, objective, ranks=ranks, val_dataset=file, eval_strategy="steps", eval_steps=1, max_steps=1)
    job.train()
    decoder = embedding_oracle.load(job.result)
    expected = embedding_oracle.evaluate(decoder, assets.tokenizer, held_out, objective, BATCH)
    logged = job.history("eval_loss")[-1]
    assert {name: logged.get(name) for name in expected} == pytest.approx(expected, abs=1e-5)


# ---- Memory and balance


def uneven_rows(count):
    """0 to 15 negatives. Texts have 1 to 640 words, and most are short."""
    writer, chance = tiny.Writer(8), random.Random(8)

    def text():
        words = round(640 ** (chance.random() ** 2))
        return writer.text(words, words)

    return tuple(Row(tuple(text() for _ in range(2 + index % 16))) for index in range(count))


def assert_within_plan(results):
    for measured, planned in zip(results["measured_peak_bytes"], results["planned_peak_bytes"], strict=True):
        assert 0 < measured <= planned


@needs_shared
@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_the_embedding_case_runs_evenly_and_within_its_plan(shardfit, slim_model, tmp_path, tuner):
    words = (SHARED / "cases/embedding.args").read_text().split()
    words[words.index("--model") + 1] = slim_model
    words[words.index("--train_type") + 1] = tuner
    # The default system text would make even the shortest text long.
    data = write_rows(
        tmp_path / "rows.jsonl", uneven_rows(144), lambda row: {**as_query_and_response(row), "system": ""}
    )
    words += ["--dataset", data]
    rows = shardfit("preview", "sft", *words, "--rows", 144, "--json", env=jobs.ENVIRONMENT).stdout.splitlines()
    lengths = [len(ids) for row in rows for ids in json.loads(row)["input_ids"]]
    assert max(lengths) >= 50 * min(lengths)
    shardfit("sft", *words, "--nproc", 4, "--device", "cpu", cwd=tmp_path, env=jobs.ENVIRONMENT)

    (file,) = tmp_path.glob("output/*/v0-*/train_results.json")
    results = json.loads(file.read_text())
    assert_within_plan(results)
    peaks, tokens, busy = (results[key] for key in ("measured_peak_bytes", "rank_tokens", "rank_busy_seconds"))
    assert len(peaks) == len(tokens) == len(busy) == 4
    assert max(peaks) - min(peaks) < max(0.05 * min(peaks), 32 * 2**20)
    assert max(tokens) - min(tokens) < 0.05 * min(tokens)
    assert all(0 < seconds <= results["train_runtime"] for seconds in busy)


def test_a_batch_32_times_as_large_runs_in_the_same_memory(make_job, slim_model):
    rows = retrieval_rows(256, seed=9)
    small, large = (
        make_job(rows, ranks=2, model=slim_model, per_device_train_batch_size=size, gradient_accumulation_steps=1)
        for size in (4, 128)
    )
    plan = small.plan()
    device, host = max(rank["device_bytes"] for rank in plan["ranks"]), plan["host_bytes"] + 2**20
    assert max(rank["device_bytes"] for rank in large.plan()["ranks"]) > device

    large.flags["max_steps"] = 1
    large.train("--device-memory", device, "--host-memory", host)
    large.assert_matches_oracle()
    results = large.read("train_results.json")
    assert_within_plan(results)
    assert sum(results["measured_peak_bytes"]) <= 2 * device + host
    assert large.read("plan.json")["sweeps"] > 1


# ---- Bad rows


def with_bad_lines(job):
    """Lines 3, 6 and 9 are bad."""
    lines = [as_messages(row) for row in job.rows]
    del lines[2]["positive_messages"]
    lines[5] = as_messages(Row(("An anchor.", "A positive.", "")))
    lines[8] = as_messages(Row(("An anchor.", "The same.", "Another.", "The same.")))
    write_rows(job.flags["dataset"], lines, form=dict)
    return job


def test_bad_rows_are_reported_by_line(make_job):
    printed = with_bad_lines(make_job(ROWS, max_steps=1)).train().stderr.splitlines()
    for line, cause in ((3, "no positive"), (6, "empty"), (9, "negative")):
        assert any(f"rows.jsonl:{line}" in text and cause in text for text in printed), printed


def test_a_strict_job_stops_at_a_bad_row(make_job):
    result = with_bad_lines(make_job(ROWS, strict=True)).train(check=False)
    assert result.returncode == 2
    assert "rows.jsonl:3" in only_error(result)


# ---- The result


def embed(shardfit, model, texts, folder, *flags):
    (folder / "texts.txt").write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")
    files = ("--input", folder / "texts.txt", "--output", folder / "vectors.npy")
    shardfit("embed", model, *files, "--device", "cpu", *flags, env=jobs.ENVIRONMENT)
    return np.load(folder / "vectors.npy")


# Some repeat. They have no digits, which transformers cuts as Qwen does in any `qwen2`, whatever tokenizer.json says.
TEXTS = [re.sub(r"\d", "ba", text) for row in retrieval_rows(6, seed=10) for text in row.texts]


def sentence_transformers_vectors(folder):
    from sentence_transformers import SentenceTransformer

    options = {"device": "cpu", "local_files_only": True, "model_kwargs": {"dtype": torch.float32}}
    return SentenceTransformer(str(folder), **options).encode(TEXTS)


def test_embed_and_sentence_transformers_give_the_vectors_that_were_trained(shardfit, make_job, assets, tmp_path):
    job = make_job(ROWS)
    job.train()
    with torch.no_grad():
        expected = embedding_oracle.embed(embedding_oracle.load(job.result), assets.tokenizer, TEXTS).numpy()
    for folder in (job.result, job.result.parent):  # A checkpoint, and its run's folder.
        np.testing.assert_allclose(embed(shardfit, folder, TEXTS, tmp_path), expected, atol=1e-5)
    np.testing.assert_allclose(sentence_transformers_vectors(job.result), expected, atol=1e-5)


def test_embed_and_sentence_transformers_apply_an_adapter(shardfit, make_job, assets, tmp_path):
    job = make_job(ROWS, tuner_type="lora")
    job.train()
    tuned = PeftModel.from_pretrained(embedding_oracle.load(assets.model("qwen2")), job.result)
    with torch.no_grad():
        expected = embedding_oracle.embed(tuned.base_model.model, assets.tokenizer, TEXTS).numpy()
    found = embed(
        shardfit, assets.model("qwen2"), TEXTS, tmp_path, "--adapters", job.result, "--torch_dtype", "float32"
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(sentence_transformers_vectors(job.result), expected, atol=1e-5)
