"""Rows that are too long for the memory go through the layers in tiles, and train as they would whole."""

import json
import random

import pytest

import jobs
import oracle
import program
import tiny_experts
import tiny_families
from test_families import Job

pytestmark = pytest.mark.usefixtures("shardfit")

MIB = 2**20
TILE = 1024


@pytest.fixture
def long_job(assets, tmp_path_factory, monkeypatch):
    """long_job(family, ...) -> Job, whose steps have a row of over two tiles and a short one."""
    monkeypatch.setattr(oracle, "load", tiny_families.load)

    def make(family, ranks=1, **keys):
        folder = tmp_path_factory.mktemp("inputs")
        if family in tiny_experts.CONFIGS:
            tiny_experts.make_model(family, max_position_embeddings=4096).save_pretrained(folder)
        else:
            gpt2, others = (
                {"n_positions": 4096, "n_layer": 2},
                {"max_position_embeddings": 4096, "num_hidden_layers": 2},
            )
            tiny_families.save_model(tiny_families.CONFIGS[family] | (gpt2 if family == "gpt2" else others), folder)
        tiny_families.save_tokenizer(assets.tokenizer, family, folder)
        words = random.Random(1).choices(["the", "ship", "left", "port", "before", "dawn"], k=3000)
        rows = [{"instruction": "Go on.", "input": "", "output": " ".join(words[:count])} for count in (3000, 20)]
        (folder / "rows.json").write_text(json.dumps(rows))
        (folder / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.json"}}))
        usual = {"model_name_or_path": str(folder), "dataset_dir": str(folder), "dataset": "rows", "template": "chatml"}
        usual |= {"cutoff_len": 2 * TILE + 70, "max_steps": 2, "per_device_train_batch_size": 2 // ranks}
        return Job(assets, tmp_path_factory.mktemp("job"), ranks=ranks, **(usual | keys))

    return make


def with_little_memory(job):
    """The flags. A plan that does not fit shows the least that would."""
    return "--device-memory", job.plan("--device-memory", MIB)["ranks"][0]["device_bytes"] + 4096


@pytest.mark.parametrize(("family", "ranks"), [("gemma3", 1), ("gpt2", 1), ("qwen2", 2)])
def test_tiles_train_as_transformers_does_within_the_plan(long_job, family, ranks):
    job = long_job(family, ranks, stage=3)
    job.train(*with_little_memory(job))
    assert job.read("plan.json")["tile_tokens"] == TILE
    job.assert_matches_oracle()
    results = job.read("train_results.json")
    assert all(a <= b for a, b in zip(results["measured_peak_bytes"], results["planned_peak_bytes"], strict=True))


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3", {"finetuning_type": "lora", "lora_dropout": 0.1}),
        ("qwen3_5_moe_text", {"moe_aux_loss_coef": 0.1}),
        ("gpt_oss", {}),
        ("qwen3_moe", {"finetuning_type": "lora", "lora_target": "q_proj,gate_proj,up_proj,down_proj"}),
    ],
)
def test_tiles_give_what_whole_rows_do_with_adapters_experts_and_deltanet(long_job, family, keys):
    tiled, whole = (long_job(family, **keys) for _ in range(2))
    tiled.train(*with_little_memory(tiled))
    whole.train("--placement", "exact")
    assert [job.read("plan.json")["tile_tokens"] for job in (tiled, whole)] == [TILE, 0]
    assert tiled.logged("loss") == pytest.approx(whole.logged("loss"), rel=jobs.LOSS_TOLERANCE)
    assert tiled.logged("grad_norm") == pytest.approx(whole.logged("grad_norm"), rel=jobs.NORM_TOLERANCE)


def test_a_resumed_run_keeps_its_tiles_and_in_the_same_memory_its_bits(long_job):
    job = long_job("qwen2", save_strategy="steps", save_steps=1)
    little = with_little_memory(job)
    job.train(*little)
    first = job.output
    resume = ("--resume_from_checkpoint", first / "checkpoint-1")
    job.output = job.folder / "roomy"
    job.train("--output_dir", job.output, *resume)
    assert job.read("plan.json")["tile_tokens"] == TILE
    job.output = job.folder / "resumed"
    job.train("--output_dir", job.output, *resume, *little)
    assert (job.output / "model.safetensors").read_bytes() == (first / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "flags",
    [
        "--gpus 1xH100 --host-memory 320GiB",
        "--gpus 1x4090 --host-memory 48GiB cutoff_len=160000 finetuning_type=lora quantization_bit=4",
    ],
)
def test_the_example_plans_on_one_card(flags):
    planned = program.plan("examples/long_rows/job.yaml", *flags.split(), cwd=program.ROOT)
    assert planned["fits"]
    assert 0 < planned["tile_tokens"] <= 16384
