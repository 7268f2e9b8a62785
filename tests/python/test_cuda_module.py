"""The real CUDA module over the stand-in. No kernel computes, so this checks control flow, calls, waits and memory."""

import contextlib
import itertools
import json
import math
import re
import socket
import struct
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import embedding_jobs
import jobs
import preference_jobs
import program
import stand_in
import tiny_families
from preference_oracle import Method

pytestmark = pytest.mark.skipif(**stand_in.NOT_BUILT)

MIB, GIB = 2**20, 2**30
STEPS = 3
THE_ONE_WAIT = "cudaEventSynchronize in main"
EXACT = ("--placement", "exact")
LORA = {"finetuning_type": "lora", "lora_target": "all"}
NARROW_GRADIENTS = {"data_types": {"grad_accum_dtype": "bf16"}}
FP16 = {"fp16": True, "deepspeed": {"fp16": {"enabled": True}}}


def shape(model_type, hidden, mlp, layers, heads, kv_heads, vocabulary, tied):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocabulary}
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return AutoConfig.for_model(model_type, **sizes, **heads, tie_word_embeddings=tied, max_position_embeddings=8192)


def hollow_model(config, assets, folder):
    """Its weights are a hole in the file: zeros that take no disk."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    header, end = {}, 0
    for name, weight in model.named_parameters():
        begin, end = end, end + 2 * weight.numel()
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    config.save_pretrained(folder)
    assets.tokenizer.save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return str(folder)


@pytest.fixture
def ledgers(tmp_path):
    """Each call gives a new folder for the stand-in."""
    numbers = itertools.count()
    return lambda: tmp_path / f"ledgers-{next(numbers)}"


@pytest.fixture
def on_cards(ledgers):
    """on_cards(ranks, *arguments, env={}, **settings of the stand-in) -> the finished process, with its `cards`."""

    def run(ranks, *arguments, env=None, check=True, **settings):
        folder = ledgers()
        variables = {**jobs.ENVIRONMENT, **stand_in.environment(folder, ranks, **settings), **(env or {})}
        variables["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = 1  # As in NVIDIA's containers.
        result = program.run(*arguments, env=variables, check=check, cwd=program.ROOT)
        result.cards = stand_in.cards(folder)
        return result

    return run


def assert_sound(cards, output, steps=STEPS):
    """`steps` is None for a job that has other reasons to wait."""
    plan = json.loads((output / "plan.json").read_text())
    assert len(cards) == len(plan["ranks"])
    for card, rank in zip(cards, plan["ranks"], strict=True):
        assert card.peak <= rank["device_bytes"]
        assert card.total.other["refused allocations"] == card.total.other["products that may round early"] == 0
        assert steps is None or [step.wait for step in card.steps()] == [THE_ONE_WAIT] * steps
        assert not any(step.other["collectives without priority"] for step in card.steps())
    return plan


def train_demo(on_cards, assets, tmp_path, ranks, *flags, **settings):
    model = hollow_model(shape("llama", 576, 1536, 30, 9, 3, 49152, tied=True), assets, tmp_path / "smollm2")
    job = ["examples/demo/job.yaml", "--model_name_or_path", model, "--output_dir", tmp_path / "output"]
    return on_cards(ranks, "train", *job, *flags, **settings).cards


def test_the_demo_job_runs_to_its_end_with_one_wait_in_a_step(on_cards, assets, tmp_path):
    cards = train_demo(on_cards, assets, tmp_path, 2)
    assert_sound(cards, tmp_path / "output", steps=12)
    assert (tmp_path / "output/model.safetensors").stat().st_size > 2 * 134e6


def test_a_planted_wait_fails_that_test(on_cards, assets, tmp_path):
    cards = train_demo(on_cards, assets, tmp_path, 1, "--max_steps", 2, preload=[stand_in.PLANTED_WAIT])
    assert_sound(cards, tmp_path / "output", steps=None)
    with pytest.raises(AssertionError, match="cudaStreamSynchronize in compute"):
        assert_sound(cards, tmp_path / "output", steps=2)


def test_reported_waits_are_those_that_the_stand_in_counts(on_cards, make_job):
    """From the build folder. gpu-check's tests have the installed module, which is loaded in another way."""
    counts = []
    for steps in (1, 3):
        job = make_job(max_steps=steps)
        result = on_cards(1, "train", job.file, env={"SHARDFIT_REPORT_WAITS": 1}, preload=[stand_in.PLANTED_WAIT])
        waits = [stretch.wait for stretch in result.cards[0].stretches]
        assert result.stderr.count("called a synchronizing") == waits.count("cudaStreamSynchronize in compute") > steps
        counts.append((result.stderr.count("The host waits for the GPU"), waits.count(THE_ONE_WAIT)))
    assert [after - before for before, after in zip(*counts, strict=True)] == [2, 2]


# Ranks, stage, tier, and the job's keys. Each stage meets each tier that it allows, and each type.
PLACEMENTS = {
    "1 rank, stage 0, fp32": (1, 0, None, {}),
    "1 rank, stage 1, host, fp16": (1, 1, "cpu", FP16),
    "1 rank, stage 2, disk, bf16 gradients": (1, 2, "nvme", {"bf16": True, "deepspeed": NARROW_GRADIENTS}),
    "1 rank, stage 3, host, LoRA": (1, 3, "cpu", {"bf16": True, **LORA, "lora_dropout": 0.1}),
    "2 ranks, stage 0, bf16, LoRA": (2, 0, None, {"bf16": True, **LORA}),
    "2 ranks, stage 1, fp32": (2, 1, None, {}),
    "2 ranks, stage 1, disk, bf16": (2, 1, "nvme", {"bf16": True}),
    "2 ranks, stage 2, fp16": (2, 2, None, FP16),
    "2 ranks, stage 2, host, bf16 gradients": (2, 2, "cpu", {"bf16": True, "deepspeed": NARROW_GRADIENTS}),
    "2 ranks, stage 3, disk, fp32": (2, 3, "nvme", {}),
    "2 ranks, stage 3, host, fp16": (2, 3, "cpu", FP16),
    "1 rank, stage 0, bf16, QLoRA": (1, 0, None, {"bf16": True, **LORA, "quantization_bit": 4}),
    "2 ranks, stage 3, disk, QLoRA": (2, 3, "nvme", {**LORA, "quantization_bit": 4}),
    "2 ranks, stage 2, 8-bit AdamW": (2, 2, None, {"bf16": True, "optim": "adamw_8bit"}),
    "1 rank, stage 3, host, 8-bit AdamW": (1, 3, "cpu", {"bf16": True, "optim": "adamw_8bit"}),
}


@pytest.mark.parametrize("name", PLACEMENTS)
def test_every_stage_and_tier(on_cards, make_job, tmp_path, name):
    ranks, stage, tier, keys = PLACEMENTS[name]
    zero = tier and jobs.offload(tier, tmp_path if tier == "nvme" else None, weights=stage == 3)
    job = make_job("qwen2", ranks=ranks, stage=stage, zero=zero, max_steps=STEPS, **keys)
    cards = on_cards(ranks, "train", job.file, *EXACT).cards
    plan = assert_sound(cards, job.output)
    assert (plan["stage"], plan["offloaded_fraction"] > 0, plan["disk_bytes"] > 0) == (
        stage,
        bool(tier),
        tier == "nvme",
    )
    moved = cards[0].steps()[-1].bytes
    assert (moved["to host"] > plan["trainable_parameters"] / ranks) == bool(tier)
    assert any(name.endswith("among 2") for name in moved) == (ranks == 2)


def free_memory():
    return 1024 * int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1])


def test_eight_ranks_of_one_node(on_cards, make_job):
    if free_memory() < 18.5 * GIB:
        pytest.skip("the plan sets 2 GiB of RAM aside for each rank's CUDA")
    job = make_job(ranks=8, stage=3, bf16=True, per_device_train_batch_size=1, max_steps=2)
    cards = on_cards(8, "train", job.file, *EXACT).cards
    plan = assert_sound(cards, job.output, steps=2)
    assert [card.index for card in cards] == list(range(8))
    assert cards[7].steps()[-1].bytes["reduce-scatter among 8"] >= 4 * plan["parameters"]


def test_eight_ranks_that_shard_within_each_of_four_nodes(make_job, ledgers):
    zero = {"zero_hpz_partition_size": 2}
    job = make_job(ranks=8, stage=3, zero=zero, bf16=True, per_device_train_batch_size=1, max_steps=2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    folder = ledgers()
    env = {**stand_in.environment(folder, 2), "NNODES": 4, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(program.started("train", job.file, *EXACT, env={**env, "NODE_RANK": node}))
            for node in range(4)
        ]
        for result in map(program.finished, nodes):
            assert result.returncode == 0, result.stderr
    cards = stand_in.cards(folder)
    plan = assert_sound(cards, job.output, steps=2)
    for card in cards:
        moved = card.steps()[-1].bytes
        assert card.total.other["communicators"] == 3
        assert moved["all-reduce among 4"] == pytest.approx(4 * plan["parameters"] / 2, rel=0.2)
        assert moved["reduce-scatter among 8"] == 0 < moved["reduce-scatter among 2"]


@pytest.mark.parametrize(
    ("family", "capability", "keys", "env"),
    [
        ("qwen3", 86, {"bf16": True}, {}),
        ("gemma2", 90, {"bf16": True}, {}),
        ("gpt2", 90, {"bf16": True}, {"SHARDFIT_FUSED_KERNELS": 0}),
        ("qwen3_5", 90, {"bf16": True}, {}),
        ("qwen3_5", 75, {"fp16": True}, {"SHARDFIT_FUSED_KERNELS": 0}),
        ("mistral", 75, {"fp16": True}, {}),
        ("granite", 90, {"bf16": True}, {}),
        ("ministral3", 90, {"bf16": True}, {}),
    ],
)
def test_other_families_and_cards(on_cards, make_job, assets, tmp_path, family, capability, keys, env):
    tiny_families.save_model(tiny_families.CONFIGS[family], tmp_path / family)
    tiny_families.save_tokenizer(assets.tokenizer, family, tmp_path / family)
    job = make_job(model_name_or_path=str(tmp_path / family), max_steps=STEPS, **keys)
    assert_sound(on_cards(1, "train", job.file, capability=capability, env=env).cards, job.output)


def test_a_run_evaluates_saves_and_resumes_on_another_number_of_cards(on_cards, make_job):
    keys = {"save_strategy": "steps", "save_steps": 2, "val_size": 4, "eval_strategy": "steps", "eval_steps": 2}
    job = make_job(ranks=2, stage=2, zero=jobs.offload("cpu", ratio=0.5), bf16=True, max_steps=4, **keys)
    assert_sound(on_cards(2, "train", job.file, *EXACT).cards, job.output, steps=None)
    job.set(resume_from_checkpoint=str(job.output / "checkpoint-2"), output_dir=str(job.folder / "resumed"))
    result = on_cards(1, "train", job.file)
    assert "after step 2 of 4" in result.stderr
    assert_sound(result.cards, job.folder / "resumed", steps=None)
    assert (job.folder / "resumed/checkpoint-4/model.safetensors").exists()


def test_an_embedding_job_waits_only_for_its_vectors_and_its_sums(on_cards, assets, tmp_path):
    rows = embedding_jobs.retrieval_rows(24)
    job = embedding_jobs.EmbeddingJob(assets, tmp_path, rows, ranks=2, zero={"stage": 3}, torch_dtype="bfloat16")
    cards = on_cards(2, *("cuda" if word == "cpu" else word for word in job.arguments())).cards
    assert_sound(cards, job.output)  # The thread that computes the loss waits for the vectors.
    assert cards[0].steps()[-1].bytes["to host"] > 8 * 2 * 64 * 4


@pytest.mark.parametrize("loss", ["simpo", "rm"])
def test_a_step_on_pairs_waits_only_for_its_sums(on_cards, assets, tmp_path, loss):
    keys = {"bf16": True, "pref_loss": "simpo"}
    job = preference_jobs.PreferenceJob(assets, tmp_path, Method(loss), ranks=2, zero={"stage": 3}, **keys)
    assert_sound(on_cards(2, *("cuda" if word == "cpu" else word for word in job.arguments())).cards, job.output)


def test_prediction_runs_on_a_card(on_cards, make_job):
    job = make_job(bf16=True, do_train=False, do_predict=True, predict_with_generate=True)
    job.set(eval_dataset="short", max_samples=2, max_new_tokens=3)
    (card,) = on_cards(1, "train", job.file).cards
    assert card.total.calls["product"] > 0
    assert len((job.output / "generated_predictions.jsonl").read_text().splitlines()) == 2


def test_the_start_up_check_ends_a_job_on_a_card_that_computes_nothing(on_cards, make_job):
    job = make_job(bf16=True)
    result = on_cards(1, "train", job.file, env={"SHARDFIT_OP_CHECK": None}, check=False)
    assert "does not compute as the CPU does" in program.only_error(result)
    assert not job.has_model()


@pytest.mark.parametrize(("ranks", "capability", "fused"), [(1, 75, 0), (2, 90, 1)])
def test_aten_accepts_every_call_that_doctor_makes(on_cards, ranks, capability, fused):
    """Its results are all wrong here. But no op, in any variant or type, may be refused."""
    env = {"SHARDFIT_FUSED_KERNELS": fused}
    result = on_cards(ranks, "doctor", "--json", capability=capability, env=env, check=False)
    assert result.stdout, result.stderr
    checks = json.loads(result.stdout)["ranks"][0]["checks"]
    failures = [check["detail"] for check in checks if check["verdict"] == "failed" and check["area"].endswith(" ops")]
    assert result.returncode == 1
    assert len(failures) > 40
    assert [text for text in failures if not text.startswith("result ")] == []


# ---- Memory


def test_a_host_arena_is_registered_in_pieces_that_no_copy_spans(on_cards, make_job, assets, tmp_path):
    model = hollow_model(shape("llama", 1024, 4096, 6, 8, 8, 2048, tied=True), assets, tmp_path / "model")
    job = make_job(stage=3, zero=jobs.offload("cpu", weights=True), model_name_or_path=model, max_steps=1)
    (card,) = on_cards(1, "train", job.file, *EXACT, registration_bytes=GIB + 1).cards
    plan = assert_sound([card], job.output, steps=1)
    pinned = sum(row["bytes"] for row in plan["buffers"] if row["tier"] == "host" and row["category"] != "reserve")
    assert card.total.other["registrations"] == math.ceil(pinned / GIB) > 1


def test_temporaries_of_growing_size_take_no_more_memory(on_cards, make_job, assets, tmp_path):
    """Each step has a longer row than the last, which is the worst order for an allocator that keeps its blocks."""
    rows = [{"instruction": "a", "output": "水火 " * (200 * step)} for step in range(1, 13)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.json"}}))
    config = shape("llama", 256, 256, 1, 64, 8, 2048, tied=True)
    config.head_dim = 128
    keys = {"dataset_dir": str(tmp_path), "dataset": "rows", "cutoff_len": 8192, "disable_shuffling": True}
    job = make_job(bf16=True, per_device_train_batch_size=1, max_steps=12, **keys)
    job.set(model_name_or_path=hollow_model(config, assets, tmp_path / "model"))
    (card,) = on_cards(1, "train", job.file).cards
    plan = assert_sound([card], job.output, steps=12)
    assert plan["longest_row"] > 4000
    peaks = [line["peak_bytes"] for line in job.log_lines() if "peak_bytes" in line]
    assert peaks[-1] - peaks[0] <= 4 * MIB


@pytest.fixture
def roomy_job(on_cards, make_job):
    """Returns a job of long rows, and the device memory that it takes if it may and that it needs at least."""

    def make(ranks):
        job = make_job("deep", ranks=ranks, dataset="long", max_steps=2)
        plans = (
            on_cards(ranks, "plan", job.file, "--json", *flags, check=False) for flags in ([], ["--device-memory", MIB])
        )
        most, least = (json.loads(result.stdout)["ranks"][0]["device_bytes"] for result in plans)
        assert most - least > 32 * MIB
        return job, most, least

    return make


def test_all_ranks_plan_again_if_nccl_takes_more_than_was_allowed(on_cards, roomy_job):
    job, most, _ = roomy_job(2)
    settings = {"card_bytes": most + 2 * GIB, "context_bytes": 768 * MIB, "communicator_bytes": 2832 * MIB}
    result = on_cards(2, "train", job.file, **settings)
    assert result.stderr.count("So the job is planned again") == 1
    plan = assert_sound(result.cards, job.output, steps=None)
    assert most + 2 * GIB >= plan["ranks"][0]["device_bytes"] > 3600 * MIB


def test_a_neighbour_that_comes_after_the_plan_shrinks_it(on_cards, roomy_job):
    job, most, least = roomy_job(1)
    left = (most + least) // 2
    result = on_cards(1, "train", job.file, card_bytes=8 * GIB, neighbour_bytes=8 * GIB - left)
    assert "another program has taken memory of rank 0's GPU" in result.stderr
    assert least <= job.read("plan.json")["ranks"][0]["device_bytes"] <= left


def test_a_neighbour_is_not_charged_to_the_job(on_cards, make_job):
    job = make_job(max_steps=1)
    result = on_cards(1, "train", job.file, "--device-memory", "2GiB", neighbour_bytes=40 * GIB)
    assert "planned again" not in result.stderr
    assert 0 < job.log_lines()[0]["peak_bytes"] <= 2 * GIB


def test_a_job_that_no_longer_fits_is_not_started(on_cards, make_job):
    job = make_job(ranks=2)
    result = on_cards(2, "train", job.file, card_bytes=4 * GIB, context_bytes=3 * GIB, check=False)
    assert result.returncode == 3
    assert "CUDA's libraries took 3.29 GiB of rank 0's GPU" in program.only_error(result)
    assert not any(card.steps() for card in result.cards)


# ---- Calls


def calls_of_a_step(job, folder):
    """The run is stopped before it saves gigabytes."""
    with program.started("train", job.file, env=stand_in.environment(folder)) as process:
        while not ((cards := stand_in.cards(folder)) and len(cards[0].steps()) >= 2):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.kill()
    return cards[0].steps()[1].calls.total()


def test_lora_makes_few_more_calls_than_full_tuning_on_a_7b_shape(make_job, assets, ledgers, tmp_path):
    """Every layer makes the same calls, so those of 28 follow from those of one and of two."""
    calls = {"full": [], "lora": []}
    for layers in (1, 2):
        config = shape("qwen2", 3584, 18944, layers, 28, 4, 152064, tied=False)
        model = hollow_model(config, assets, tmp_path / str(layers))
        for kind, found in calls.items():
            keys = {**LORA, "finetuning_type": kind, "bf16": True, "max_steps": 500, "model_name_or_path": model}
            found.append(calls_of_a_step(make_job(**keys), ledgers()))
    full, lora = (one + 27 * (two - one) for one, two in calls.values())
    print(f"calls in a step: {full} in full tuning, {lora} with LoRA")
    assert lora <= 1.3 * full
