"""However a job is sharded, split and launched, it computes what a plain transformers and AdamW loop computes."""

import itertools
import json
import math

import pytest

import jobs
from program import SHARED, needs_shared


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("model", ["llama", "qwen2"])
def test_every_stage_and_rank_count_gives_the_plain_result(make_job, model, stage, ranks):
    job = make_job(model, ranks=ranks, stage=stage)
    job.train()
    job.assert_matches_oracle()
    assert job.read("plan.json")["stage"] == stage


@pytest.mark.parametrize(("stage", "ranks"), [(None, 1), (None, 2), (3, 3)])
def test_biases_scaled_rotary_and_sharded_files_give_the_plain_result(make_job, stage, ranks):
    job = make_job("biased", ranks=ranks, stage=stage)
    job.train()
    job.assert_matches_oracle()


@pytest.mark.parametrize(("ranks", "accumulation"), [(1, 6), (2, 3), (3, 2)])
def test_the_batch_split_changes_nothing(make_job, ranks, accumulation):
    job = make_job(ranks=ranks, stage=3, per_device_train_batch_size=1, gradient_accumulation_steps=accumulation)
    job.train()
    job.assert_matches_oracle()


def sweeps_of_first_step(trace):
    """How often rank 0's forward reached the head."""
    events = [event for event in json.loads(trace.read_text()) if event["ph"] == "X"]
    tasks = sorted((e for e in events if e["pid"] == 0 and e["args"]["step"] == 1), key=lambda event: event["ts"])
    ways = (task["name"] for task in tasks if task["name"] in ("head", "head backward"))
    return sum(way == "head" for way, _ in itertools.groupby(ways))


@pytest.mark.parametrize("recompute", [True, False], ids=["recomputed", "kept"])
@pytest.mark.parametrize(
    ("model", "stage", "ranks", "rows"),
    [("llama", 0, 2, 1), ("qwen2", 1, 3, 1), ("biased", 2, 2, 1), ("llama", 3, 2, 1), ("qwen2", 3, 1, 2)],
)
def test_several_sweeps_and_recomputation_change_nothing(make_job, model, stage, ranks, rows, recompute):
    job = make_job(
        model,
        ranks=ranks,
        stage=stage,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=jobs.ROWS_PER_STEP // ranks // rows,
        disable_gradient_checkpointing=not recompute,
    )
    job.train("--placement", "exact", "--trace", job.folder / "trace.json")
    job.assert_matches_oracle()
    assert sweeps_of_first_step(job.folder / "trace.json") >= min(3, job.keys["gradient_accumulation_steps"])


@pytest.mark.parametrize("stage", [2, 3])
def test_a_sweep_of_several_passes_gives_the_plain_result(make_job, stage):
    job = make_job(ranks=2, stage=stage, dataset="long", max_steps=2)
    job.train("--trace", job.folder / "trace.json")
    job.assert_matches_oracle()
    tokens_of_a_step = min(job.read("train_results.json")["rank_tokens"]) / 2
    assert tokens_of_a_step / sweeps_of_first_step(job.folder / "trace.json") > job.read("plan.json")["pass_tokens"]


@pytest.mark.parametrize("stage", [1, 3])
def test_a_rank_that_never_gets_a_row_still_does_its_share(make_job, stage):
    job = make_job(ranks=3, stage=stage, max_samples=1, max_steps=2)  # Ranks take turns, so one is left over.
    job.train()
    job.assert_matches_oracle()
    assert 0 in job.read("train_results.json")["rank_tokens"]


def test_cut_conversations_from_two_data_sets_give_the_plain_result(make_job):
    job = make_job("qwen2", ranks=2, stage=3, dataset="chats,short", cutoff_len=128)
    job.train()
    job.assert_matches_oracle()


def test_clipping_can_be_switched_off(make_job):
    job = make_job(ranks=2, stage=2, max_grad_norm=0.0)
    job.train()
    job.assert_matches_oracle()


@pytest.mark.parametrize(("model", "stage", "ranks"), [("llama", 3, 2), ("biased", 0, 1), ("qwen2", 2, 2)])
def test_the_portable_ops_give_the_plain_result(make_job, model, stage, ranks):
    job = make_job(model, ranks=ranks, stage=stage)
    job.train(env={"SHARDFIT_PORTABLE_OPS": 1})
    job.assert_matches_oracle()


def test_ranks_started_by_torchrun_give_the_plain_result(make_job):
    job = make_job(ranks=2, stage=3)
    job.train_under_torchrun()
    job.assert_matches_oracle()


@pytest.mark.parametrize(
    ("model", "stage", "ranks", "gradients", "portable"),
    [
        ("llama", 0, 1, "fp32", False),
        ("qwen2", 1, 2, "fp32", False),
        ("llama", 2, 2, "bf16", False),
        ("biased", 3, 3, "fp32", False),
        ("llama", 3, 2, "bf16", False),
        ("qwen2", 3, 1, "bf16", True),
    ],
)
def test_bf16_tracks_fp32(make_job, model, stage, ranks, gradients, portable):
    job = make_job(
        model,
        ranks=ranks,
        stage=stage,
        deepspeed={"data_types": {"grad_accum_dtype": gradients}},
        bf16=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=jobs.ROWS_PER_STEP // ranks,
    )
    job.train("--placement", "exact", env={"SHARDFIT_PORTABLE_OPS": 1 if portable else None})
    job.assert_tracks_oracle()


SCHEDULES = [
    ("constant", {}),
    ("constant_with_warmup", {}),
    ("linear", {}),
    ("cosine", {}),
    ("cosine_with_restarts", {"num_cycles": 2}),
    ("cosine_with_min_lr", {"min_lr_rate": 0.2}),
    ("polynomial", {"power": 2.0, "lr_end": 1e-4}),
    ("inverse_sqrt", {}),
    ("warmup_stable_decay", {"num_stable_steps": 2, "num_decay_steps": 3, "min_lr_ratio": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), SCHEDULES, ids=[name for name, _ in SCHEDULES])
def test_schedules_follow_those_of_transformers(make_job, name, options):
    job = make_job(
        lr_scheduler_type=name, lr_scheduler_kwargs=options, warmup_steps=2, max_steps=8, per_device_train_batch_size=2
    )
    job.train()
    assert job.logged("learning_rate") == pytest.approx(job.recipe().rates, rel=1e-9, abs=1e-15)
    job.assert_matches_oracle()


# The shares of the peak rate that DeepSpeed applies with 4 steps of warm-up out of 8.
LOG_RAMP = [0, 0, 0.5, math.log(3, 4), 1]
DEEPSPEED_SCHEDULES = [
    ("WarmupLR", {"warmup_max_lr": "auto", "warmup_type": "linear"}, [0, 0, 0.25, 0.5, 0.75, 1, 1, 1]),
    ("WarmupDecayLR", {"warmup_max_lr": "auto", "total_num_steps": "auto"}, [*LOG_RAMP, 1, 0.75, 0.5]),
    (
        "WarmupCosineLR",
        {"total_num_steps": "auto", "cos_min_ratio": 0},
        [*LOG_RAMP, 0.5 + math.sqrt(2) / 4, 0.5, 0.5 - math.sqrt(2) / 4],
    ),
]


@pytest.mark.parametrize(("name", "options", "shares"), DEEPSPEED_SCHEDULES, ids=[s[0] for s in DEEPSPEED_SCHEDULES])
def test_deepspeed_optimizer_and_scheduler_blocks_are_followed(make_job, name, options, shares):
    blocks = {
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
        "scheduler": {"type": name, "params": {"warmup_num_steps": "auto", **options}},
    }
    job = make_job("qwen2", stage=2, deepspeed=blocks, warmup_steps=4, max_steps=8, per_device_train_batch_size=2)
    job.train()
    job.assert_matches_oracle(rates=tuple(job.keys["learning_rate"] * share for share in shares), decay_everything=True)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("name", ["mixed", "short", "accumulate"])
def test_a_pretrained_model_follows_the_curve_of_llamafactory_with_deepspeed(shardfit, tmp_path, name):
    bench = SHARED / "bench"
    shardfit("train", f"{name}.yaml", f"output_dir={tmp_path}", "--nproc", 2, "--device", "cpu", cwd=bench, timeout=900)
    curve = json.loads((bench / "curves.json").read_text())[name]
    steps = [
        entry for entry in json.loads((tmp_path / "trainer_state.json").read_text())["log_history"] if "loss" in entry
    ]
    assert [step["loss"] for step in steps] == pytest.approx(curve["loss"], rel=0.001)
    assert [step["grad_norm"] for step in steps] == pytest.approx(curve["grad_norm"], rel=0.01)
