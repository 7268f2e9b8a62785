"""Sharding inside groups of ranks, and replicating across them, is a placement: the curve does not change."""

import json

import pytest

import jobs
from checkpoints import assert_identical, copy_until, state_of, weights_in
from embedding_jobs import EmbeddingJob, retrieval_rows
from program import only_error
from test_launchers import nodes, train_together
from test_offload import device_budget_range

PAIRS = {"zero_hpz_partition_size": 2}
JITTER = "SHARDFIT_STREAM_JITTER"
EXACT = ("--placement", "exact")
STEPS = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 4}
SAVED = {"save_strategy": "steps", "save_steps": 2}


def in_pairs(make_job, *model, zero=None, **keys):
    """Four ranks as two replicas of two shards."""
    return make_job(*model, ranks=4, stage=3, zero=PAIRS | (zero or {}), **STEPS | keys)


def train_in_pairs(job, *flags, seed, **variables):
    """Also shows that the replicas did meet."""
    trace = job.folder / "trace.json"
    job.train(*flags, "--trace", trace, env={JITTER: seed, **variables})
    events = json.loads(trace.read_text())
    counts = {sum(event["name"] == "all-reduce" and event["pid"] == rank for event in events) for rank in range(4)}
    assert len(counts) == 1 and counts.pop() > 0


@pytest.mark.parametrize(
    ("model", "device", "shared_memory"), [("llama", None, 1), ("qwen2", "cpu", 0), ("llama", "nvme", 1)]
)
def test_two_replicas_of_two_shards_match_the_oracle(make_job, tmp_path, model, device, shared_memory):
    zero = device and jobs.offload(device, tmp_path if device == "nvme" else None, weights=True)
    job = in_pairs(make_job, model, zero=zero)
    train_in_pairs(job, *EXACT, seed=3, SHARDFIT_SHARED_MEMORY=shared_memory)
    job.assert_matches_oracle()


def test_two_nodes_shard_inside_and_replicate_across(make_job):
    train_together(in_pairs(make_job), nodes(2, 2, ["127.0.0.1"] * 2))


def test_replicas_with_unlike_memory_keep_the_same_bits(make_job):
    """Each replica saves a part of the state and all load the whole, so one that had drifted would resume otherwise."""
    keys = {"bf16": True, "deepspeed": {"data_types": {"grad_accum_dtype": "bf16"}}, **SAVED}
    whole, resumed = (in_pairs(make_job, "deep", **keys) for _ in range(2))
    least, resident = device_budget_range(whole)
    scant = least + (resident - least) // 16  # Nearly all of that rank's state leaves, whichever way it is sharded.
    budgets = ("--device-memory", f"{2 * resident},{scant},{2 * resident},{2 * resident}")
    train_in_pairs(whole, *budgets, seed=7)
    plan = whole.read("plan.json")
    assert plan["sweeps"] > 1 and 0 < plan["offloaded_fraction"] < 1
    whole.assert_tracks_oracle()

    copy_until(2, whole.output, resumed.output)
    assert "after step 2" in resumed.train(*budgets, env={JITTER: 8}).stderr
    assert_identical(state_of(resumed.output / "checkpoint-4"), state_of(whole.output / "checkpoint-4"))


def test_lora_and_its_evaluation_are_those_of_the_plain_layout_and_resume_in_it(make_job):
    keys = {"finetuning_type": "lora", "lora_dropout": 0.1, "val_size": 3, "eval_strategy": "steps", "eval_steps": 2}
    whole = in_pairs(make_job, **keys, **SAVED)
    train_in_pairs(whole, seed=9)
    plain = make_job(ranks=2, stage=3, **STEPS | {"per_device_train_batch_size": 2}, **keys, **SAVED)
    copy_until(2, whole.output, plain.output)
    assert "after step 2" in plain.train().stderr
    for field in ("loss", "grad_norm", "eval_loss"):
        assert whole.logged(field)
        assert plain.logged(field) == pytest.approx(whole.logged(field), rel=jobs.NORM_TOLERANCE)
    jobs.assert_same_weights(weights_in(plain.output), weights_in(whole.output))


def test_an_overflow_in_the_second_replica_is_skipped_by_all_and_traced(make_job):
    poisoned = "model.layers.1.self_attn.o_proj.weight"
    job = in_pairs(make_job, fp16=True, deepspeed={"fp16": {"enabled": True, "loss_scale": 128}}, max_steps=9)
    result = job.train(env={"SHARDFIT_INFINITE_GRADIENT": f"{poisoned},3,2,9"}, check=False)
    assert f"the gradient of {poisoned} in layer 1, on rank 3, " in only_error(result)
    assert "up to step 4" in only_error(result)


@pytest.mark.slow
def test_an_embedding_model_draws_its_negatives_from_all_replicas(shardfit, assets, tmp_path):
    job = EmbeddingJob(assets, tmp_path, retrieval_rows(16), ranks=4, zero={"stage": 3, **PAIRS})
    job.train(env={JITTER: 11})
    job.assert_matches_oracle()
