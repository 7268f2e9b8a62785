"""A run that is resumed is the run that was never stopped."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import checkpoints
import jobs
import oracle
import program
import tiny
from checkpoints import assert_identical, copy_until, state_of, steps_saved, weights_in
from embedding_jobs import EmbeddingJob, retrieval_rows
from program import only_error

FIXTURE = program.ROOT / "tests/fixtures/checkpoint-v1"
JITTER = {"SHARDFIT_STREAM_JITTER": "5"}

# 19 rows in steps of 4 make an epoch of 5 steps. Step 7 is in the second epoch, and in the middle of a logging window.
STOP = 7
KEYS = {"max_steps": 11, "save_strategy": "steps", "save_steps": STOP, "logging_steps": 2, "warmup_steps": 2}
LORA = {"finetuning_type": "lora", "lora_dropout": 0.2, "additional_target": "norm"}
OFFLOADED = "offloaded"


def job_on(assets, folder, ranks, stage, **keys):
    """Its own batch is 1 row a rank, so only four ranks make the run's step of 4 by themselves."""
    zero = None
    if stage == OFFLOADED:
        stage, zero, keys = 3, jobs.offload("nvme", folder, weights=True), {**keys, "placement": "exact"}
    return jobs.Job(assets, folder, ranks=ranks, stage=stage, zero=zero, per_device_train_batch_size=1, **KEYS, **keys)


@pytest.fixture(scope="module")
def whole_run(shardfit, assets, tmp_path_factory):
    """whole_run(ranks, stage, **keys) -> the Job, trained without a stop, once."""
    made = {}

    def get(*layout, **keys):
        name = repr((layout, keys))
        if name not in made:
            made[name] = job_on(assets, tmp_path_factory.mktemp("whole"), *layout, **keys)
            made[name].train()
        return made[name]

    return get


@pytest.fixture
def stopped(assets, whole_run, tmp_path):
    """stopped(**keys) -> a job on one rank, whose folder holds the four-rank run's checkpoint of step 7."""

    def get(**keys):
        job = job_on(assets, tmp_path, 1, None, **keys)
        copy_until(STOP, whole_run(4, 3, **keys).output, job.output)
        return job

    return get


@pytest.mark.parametrize(
    ("ranks", "stage", "keys"),
    [
        (4, 3, {}),
        (4, 3, LORA),
        (2, 2, {"bf16": True, "gradient_accumulation_steps": 2, "finetuning_type": "freeze"}),
        (2, 0, {"fp16": True, "gradient_accumulation_steps": 2}),
        (1, OFFLOADED, {"bf16": True, "gradient_accumulation_steps": 4}),
    ],
    ids=["full", "lora", "bf16-freeze", "fp16", "bf16-disk"],
)
def test_on_the_same_layout_a_resumed_run_is_bit_identical(assets, whole_run, tmp_path, ranks, stage, keys):
    whole = whole_run(ranks, stage, **keys)
    job = job_on(assets, tmp_path, ranks, stage, **keys)
    copy_until(STOP, whole.output, job.output)
    assert f"after step {STOP} of 11" in job.train(env=JITTER).stderr

    assert_identical(weights_in(job.output), weights_in(whole.output))
    assert_identical(state_of(job.output / "checkpoint-11"), state_of(whole.output / "checkpoint-11"))
    for field in ("loss", "grad_norm", "learning_rate", "epoch", "loss_scale", "train_loss", "total_flos"):
        assert job.logged(field) == whole.logged(field)
    assert [line["current_steps"] for line in job.log_lines()] == [line["current_steps"] for line in whole.log_lines()]
    states = [checkpoints.manifest_of(run.output / "checkpoint-11")["state"] for run in (job, whole)]
    assert states[0] == states[1]


@pytest.mark.parametrize(
    ("ranks", "stage", "keys"),
    [(3, 2, {}), (1, OFFLOADED, {}), (2, 0, {}), (3, 1, LORA), (1, OFFLOADED, LORA)],
    ids=["3-stage2", "1-disk", "2-stage0", "lora-3-stage1", "lora-1-disk"],
)
def test_four_ranks_resume_on_any_layout_to_rounding(assets, whole_run, tmp_path, ranks, stage, keys):
    whole = whole_run(4, 3, **keys)
    job = job_on(assets, tmp_path, ranks, stage, **keys)
    printed = job.train(f"resume_from_checkpoint={whole.output}/checkpoint-{STOP}/", env=JITTER).stderr
    assert "keeps its checkpoint's 4 samples a step" in printed
    assert job.logged("loss") == pytest.approx(whole.logged("loss"), rel=jobs.LOSS_TOLERANCE)
    jobs.assert_same_weights(weights_in(job.output), weights_in(whole.output))
    if not keys:
        jobs.assert_same_weights(job.weights(), whole.expected().weights[-1])


def test_an_embedding_run_resumes_with_the_same_negatives(shardfit, assets, tmp_path_factory):
    def embedding_job(ranks, stage):
        folder = tmp_path_factory.mktemp("embedding")
        flags = {"max_steps": 5, "save_steps": 3, "per_device_train_batch_size": 1}
        # Four ranks leave out 2 of the 14 rows, as ms-swift does, and an epoch has 2 steps.
        return EmbeddingJob(assets, folder, retrieval_rows(14), ranks=ranks, zero={"stage": stage}, **flags)

    whole = embedding_job(4, 3)
    whole.train()
    for ranks, stage, check in [
        (4, 3, assert_identical),
        (3, 2, jobs.assert_same_weights),
        (1, 1, jobs.assert_same_weights),
    ]:
        job = embedding_job(ranks, stage)
        job.train("--resume_from_checkpoint", whole.output / "checkpoint-3")
        check(job.weights(), whole.weights())
        assert job.logged("loss") == pytest.approx(whole.logged("loss"), rel=jobs.LOSS_TOLERANCE)


def test_a_checkpoint_holds_torchs_moments_and_loads_in_transformers(whole_run):
    whole = whole_run(4, 3)
    recipe, checkpoint = whole.recipe(), whole.output / f"checkpoint-{STOP}"
    history = whole.expected().weights
    jobs.assert_same_weights(whole.weights(checkpoint.name), history[STOP])

    model = oracle.load(recipe.model)
    optimizer = torch.optim.AdamW(model.parameters(), betas=recipe.betas)
    for weights, rows in zip(history[:STOP], oracle.batches(recipe.rows, recipe.rows_per_step), strict=False):
        model.load_state_dict(weights, strict=False)
        optimizer.zero_grad()
        oracle.mean_loss(model, rows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.max_grad_norm)
        optimizer.step()
    state = state_of(checkpoint)
    assert set(state) == {"first_moments", "second_moments"}  # The model's file holds the masters.
    for array, key in [("first_moments", "exp_avg"), ("second_moments", "exp_avg_sq")]:
        for name, weight in model.named_parameters():
            expected = optimizer.state[weight][key].flatten().float()
            assert (state[array][name] - expected).norm() < 1e-3 * expected.norm()


def test_a_lora_checkpoint_holds_only_what_is_trained_and_loads_in_peft(whole_run):
    whole = whole_run(4, 3, **LORA)
    checkpoint = whole.output / f"checkpoint-{STOP}"
    base = AutoModelForCausalLM.from_pretrained(whole.keys["model_name_or_path"])
    model = peft.PeftModel.from_pretrained(base, checkpoint, is_trainable=True)
    assert_identical(peft.get_peft_model_state_dict(model), weights_in(checkpoint))
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    assert sum(values.numel() for values in state_of(checkpoint)["first_moments"].values()) == trained


def test_the_checkpoints_plan_is_kept_when_there_is_more_memory(make_job, tmp_path):
    keys = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    whole, job = make_job(**keys), make_job(**keys)
    whole.train("--device-memory", whole.plan("--device-memory", "1MiB")["ranks"][0]["device_bytes"] + (4 << 20))
    assert whole.read("plan.json")["sweep_tokens"] != job.plan()["sweep_tokens"]
    copy_until(2, whole.output, job.output)
    job.train()
    assert job.read("plan.json")["sweep_tokens"] == whole.read("plan.json")["sweep_tokens"]
    assert_identical(weights_in(job.output), weights_in(whole.output))


def test_changed_data_is_refused_by_name_unless_the_place_in_it_is_given_up(stopped):
    job = stopped()
    file = job.own_copy("dataset_dir") / "short.json"
    rows = json.loads(file.read_text())
    rows[3]["output"] += "!"
    file.write_text(json.dumps(rows))
    before = checkpoints.snapshot(job.output)
    refused = job.train(check=False)
    assert refused.returncode == 2
    assert "the rows of short.json differ" in only_error(refused)
    assert checkpoints.snapshot(job.output) == before

    job.train("ignore_data_skip=true", "logging_steps=1")
    assert job.logged("epoch")[-2] == pytest.approx(4 / 19)  # The job's own batch, from the start of an epoch.


@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_a_changed_model_is_refused_by_name(stopped, keys):
    job = stopped(**keys)
    model = job.own_copy("model_name_or_path")
    tiny.overwrite_weight(model, "model.layers.2.mlp.up_proj.weight", (5, 7), 0.125)
    assert "model.layers.2.mlp.up_proj.weight has other values" in only_error(job.train(check=False))

    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "rms_norm_eps": 0.5}))
    assert "rms_norm_eps was 1e-06 and is 0.5" in only_error(job.train(check=False))


def test_a_job_that_does_not_match_its_checkpoint_is_refused(stopped):
    job = stopped(**LORA)
    for key, words in [
        ("lora_rank=4", "lora_A.weight was [8,172] and is [4,172]"),
        ("lora_alpha=4", "scaled by 2 and is [64,8] scaled by 0.5"),
        ("max_steps=6", "past the end of this job"),
        (f"resume_from_checkpoint={job.output}/checkpoint-8", f"The latest is {job.output}/checkpoint-{STOP}"),
    ]:
        refused = job.train(key, check=False)
        assert refused.returncode == 2
        assert words in only_error(refused)


@pytest.mark.parametrize("keys", [{}, LORA], ids=["full", "lora"])
def test_another_trainers_checkpoint_is_a_start_from_its_weights(stopped, make_job, keys):
    job = stopped(**keys)
    checkpoint = job.output / f"checkpoint-{STOP}"
    shutil.rmtree(checkpoint / "shardfit")
    torch.save({}, checkpoint / "optimizer.pt")
    start = shutil.copytree(checkpoint, job.folder / "start")
    named = f"resume_from_checkpoint={checkpoint}"
    finished = shutil.copy(next(checkpoint.glob("*.safetensors")), job.output)
    assert "already holds a result" in only_error(job.train(named, check=False))
    Path(finished).unlink()
    assert "another trainer's checkpoint, so only its weights" in job.train(named).stderr
    assert (job.output / f"set-aside/checkpoint-{STOP}/optimizer.pt").exists()

    source = {"adapter_name_or_path" if keys else "model_name_or_path": str(start)}
    fresh = make_job(**{**KEYS, **keys, **source, "per_device_train_batch_size": 1})
    fresh.train()
    assert_identical(weights_in(job.output), weights_in(fresh.output))


def test_without_the_optimizer_the_step_and_the_schedule_still_go_on(make_job):
    whole, job = (make_job(save_strategy="steps", save_steps=2, save_only_model=True) for _ in range(2))
    whole.train()
    assert [file.name for file in (whole.output / "checkpoint-2/shardfit").iterdir()] == ["manifest.json"]
    copy_until(2, whole.output, job.output)
    assert "optimizer state starts again from zero" in job.train().stderr
    assert job.logged("learning_rate") == whole.logged("learning_rate")
    assert job.logged("loss")[:3] == whole.logged("loss")[:3]
    assert job.logged("loss")[3] != whole.logged("loss")[3]


def test_going_back_to_an_earlier_checkpoint_loses_no_later_one(whole_run, stopped):
    job = stopped()
    later = shutil.copytree(whole_run(4, 3).output / "checkpoint-11", job.output / "checkpoint-11")
    before = checkpoints.snapshot(later)
    job.train(f"resume_from_checkpoint={job.output}/checkpoint-{STOP}", "overwrite_output_dir=true", "max_steps=9")
    assert steps_saved(job.output) == [STOP, 9]
    assert checkpoints.snapshot(job.output / "set-aside/checkpoint-11") == before
    assert "No step is left" in job.train("max_steps=9").stderr


def test_early_stopping_the_best_model_and_the_plateau_survive_a_resume(make_job):
    keys = {"max_steps": 40, "learning_rate": 0.01, "val_size": 0.2, "eval_strategy": "steps", "eval_steps": 1}
    keys |= {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 1, "factor": 0.8}}
    keys |= {"save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True, "early_stopping_steps": 5}
    whole, job = make_job(ranks=2, stage=3, **keys), make_job(ranks=2, stage=3, save_total_limit=1, **keys)
    whole.train()
    losses = whole.logged("eval_loss")
    best = losses.index(min(losses)) + 1
    assert len(losses) == best + 5 < 40
    assert len(set(whole.logged("learning_rate"))) >= 3

    copy_until(best + 3, whole.output, job.output)
    job.train()
    assert steps_saved(job.output) == [best, best + 5]
    assert job.logged("learning_rate") == whole.logged("learning_rate")
    for run in (whole, job):
        assert_identical(weights_in(run.output), weights_in(whole.output / f"checkpoint-{best}"))
        assert run.read("eval_results.json")["eval_loss"] == min(losses)
        assert run.read("trainer_state.json")["best_model_checkpoint"] == str(run.output / f"checkpoint-{best}")


def train_fixture(output, *keys):
    program.run("train", "job.yaml", "--device", "cpu", f"output_dir={output}", *keys, cwd=FIXTURE)
    return output


def test_a_version_1_checkpoint_still_resumes(shardfit, tmp_path):
    resumed = train_fixture(tmp_path / "resumed", "resume_from_checkpoint=full/checkpoint-4")
    fresh = train_fixture(tmp_path / "fresh", "per_device_train_batch_size=4")
    assert steps_saved(resumed) == [8]
    jobs.assert_same_weights(weights_in(resumed), weights_in(fresh))


def test_a_version_1_bf16_adapter_still_gives_its_exact_masters(shardfit, tmp_path):
    keys = ["finetuning_type=lora", "lora_rank=2", "lora_target=q_proj,down_proj", "bf16=true", "learning_rate=0"]
    train_fixture(tmp_path, "resume_from_checkpoint=lora/checkpoint-4", *keys)
    masters = state_of(FIXTURE / "lora/checkpoint-4")["masters"]
    assert all(not torch.equal(values, values.bfloat16().float()) for values in masters.values())
    assert_identical(state_of(tmp_path / "checkpoint-8")["masters"], masters)


def test_the_short_soak(shardfit, tmp_path):
    command = [sys.executable, program.ROOT / "bench/soak.py", "--kills", "6", "--seed", "1", "--folder", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "Every restart resumed" in result.stdout


def test_a_run_whose_model_is_a_checkpoint_resumes_its_own_later_ones(assets, whole_run, tmp_path):
    whole = whole_run(4, 3)
    first = str(whole.output / f"checkpoint-{STOP}")
    job = job_on(assets, tmp_path, 1, 3, model_name_or_path=first, resume_from_checkpoint=first)
    job.train("--save_steps", 9)
    job.train("--resume_from_checkpoint", job.output / "checkpoint-9")
    jobs.assert_same_weights(job.weights(), whole.weights())
