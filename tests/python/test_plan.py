"""`plan` and `estimate` on jobs like those that users report, for hardware that is only described."""

import csv
import itertools
import json
import re

import pytest

import program
from program import ROOT, SHARED, needs_shared

pytestmark = pytest.mark.usefixtures("shardfit")

CASES = ROOT / "tests/fixtures/plans"
MIB, GIB = 2**20, 2**30
FAMILIES = {
    "chatglm",
    "gemma2",
    "gemma3_text",
    "ernie4_5",
    "glm",
    "glm4",
    "gpt2",
    "llama",
    "minicpm",
    "mistral",
    "phi3",
    "qwen",
    "qwen2",
    "qwen3",
}
UNEQUAL_CARDS = ("chatglm6b.yaml", "--gpus", "15GiB,15GiB,15GiB,12GiB")


def plan(*args):
    return program.plan(*args, cwd=CASES, env={"HF_HUB_OFFLINE": 1})


def assert_fits(planned, *, offloading):
    assert planned["fits"]
    assert (planned["offloaded_fraction"] > 0) == offloading
    for rank in planned["ranks"]:
        assert rank["device_bytes"] <= rank["device_budget_bytes"]
        assert not offloading or rank["device_bytes"] >= 0.95 * rank["device_budget_bytes"]


def test_70b_fits_eight_h200_with_nothing_offloaded():
    planned = plan("llama70b.yaml", "--gpus", "8xH200")
    assert_fits(planned, offloading=False)
    assert (planned["stage"], planned["parameters"]) == (3, 70_553_706_496)
    assert [rank["device_budget_bytes"] for rank in planned["ranks"]] == [int(139.7 * 1024) * MIB] * 8
    assert min(rank["device_bytes"] for rank in planned["ranks"]) > 14 * planned["parameters"] / 8


def test_70b_on_eight_h100_offloads_only_the_shortfall():
    planned = plan("llama70b.yaml", "--gpus", "8xH100-80GB")
    assert_fits(planned, offloading=True)
    assert planned["offloaded_fraction"] < 0.5
    assert max(rank["device_bytes"] for rank in planned["ranks"]) <= 79.18 * GIB
    assert planned["host_bytes"] >= 14 * planned["parameters"] - 8 * 79.18 * GIB


def test_7b_offloads_nothing_although_its_file_allows_it():
    assert_fits(plan("qwen7b.yaml", "--gpus", "8xA100-80GB"), offloading=False)


@pytest.mark.parametrize("precision", ["--bf16", "--fp16 --deepspeed zero3_fp16.json"])
def test_1_8b_offloads_nothing(precision):
    assert_fits(plan("qwen1_8b.yaml", *precision.split(), "--gpus", "1xA100-80GB"), offloading=False)


def test_chatglm_fits_four_unequal_cards():
    planned = plan(*UNEQUAL_CARDS, "--host-memory", "128GiB")
    assert_fits(planned, offloading=True)
    assert [rank["device_budget_bytes"] / GIB for rank in planned["ranks"]] == [15, 15, 15, 12]
    assert planned["host_bytes"] <= 128 * GIB


def test_chatglm_is_refused_with_the_shortfall_when_the_host_is_small(shardfit):
    planned = plan(*UNEQUAL_CARDS, "--host-memory", "16GiB")
    assert not planned["fits"]
    assert planned["alternatives"]

    result = shardfit("plan", *UNEQUAL_CARDS, "--host-memory", "16GiB", cwd=CASES, check=False)
    assert result.returncode == 3
    printed = " ".join(result.stdout.split())
    assert f"Host memory is {(planned['host_bytes'] - 16 * GIB) / GIB:.2f} GiB short" in printed
    assert all(shortfall in printed for shortfall in planned["shortfalls"])
    assert "optimizer" in planned["shortfalls"][0]
    assert all(alternative in result.stdout for alternative in planned["alternatives"])


@pytest.mark.parametrize("job", [("llama70b.yaml", "--gpus", "8xH100-80GB"), UNEQUAL_CARDS], ids=["70b", "chatglm"])
def test_the_reserve_stays_under_3_gib(job):
    planned = plan(*job)
    for index, rank in enumerate(planned["ranks"]):
        held = [buffer for buffer in planned["buffers"] if index in buffer["ranks"] and buffer["tier"] == "device"]
        assert sum(buffer["bytes"] for buffer in held) == rank["device_bytes"]
        assert 0 < sum(buffer["bytes"] for buffer in held if buffer["category"] == "reserve") < 3 * GIB


@pytest.mark.parametrize(
    ("job", "start"),
    [
        (["llama70b.yaml", "--gpus", "8xH200"], 140 * GIB),
        (["qwen7b.yaml", "deepspeed=zero3", "--bf16", "--gpus", "2xA100-80GB"], 64 * GIB),
        (
            ["llama135m.yaml", "--device", "cpu", "--nproc", 2, "--host-memory", "4GiB"],
            1600 * MIB,
        ),
    ],
    ids=["70b", "7b", "135m"],
)
def test_one_percent_less_memory_offloads_at_most_three_points_more(job, start):
    plans = [plan(*job, "--device-memory", int(start * 0.99**step)) for step in range(70)]
    fractions = [planned["offloaded_fraction"] for planned in plans]
    assert fractions[0] == 0
    assert fractions[-1] > 0.25
    assert max(after - before for before, after in itertools.pairwise(fractions)) <= 0.03
    for planned in plans:
        assert_fits(planned, offloading=planned["offloaded_fraction"] > 0)


def test_an_offloading_file_trades_state_for_activations_where_that_saves_over_five_percent():
    cards = ("--gpus", "2xA100-80GB", "--device-memory", "64GiB", "--bf16")
    allowed = plan("qwen7b.yaml", "deepspeed=zero3_offload", "gradient_accumulation_steps=16", *cards)
    forbidden = plan("qwen7b.yaml", "deepspeed=zero3", "gradient_accumulation_steps=16", *cards)
    assert_fits(allowed, offloading=True)
    assert_fits(forbidden, offloading=False)
    assert allowed["step_seconds"] < 0.95 * forbidden["step_seconds"]
    assert allowed["gradient_dtype"] == forbidden["gradient_dtype"]


def test_lora_on_several_nodes_gathers_its_weights_inside_each():
    job = ("llama70b.yaml", "finetuning_type=lora", "--gpus", "8xH100", "--nodes", 4)
    planned = plan(*job)
    assert (planned["shard_ranks"], planned["replicas"]) == (8, 4)
    assert planned["step_seconds"] < plan(*job, "zero_hpz_partition_size=32")["step_seconds"]


def estimate(shardfit, model, *flags):
    """The rows of DeepSpeed's table, as (per CPU, per GPU)."""
    printed = shardfit("estimate", CASES / model, *flags).stdout
    return re.findall(r"^\s*(\d+\.\d\d)GB \|\s*(\d+\.\d\d)GB \|", printed, re.MULTILINE)


def test_estimate_prints_the_twelve_figures_that_deepspeed_printed_for_chatglm(shardfit):
    assert estimate(shardfit, "chatglm6b", "--num_gpus_per_node", 4, "--num_nodes", 1, "--stage", 3) == [
        ("155.23", "1.99"),
        ("155.23", "1.99"),
        ("137.98", "4.87"),
        ("137.98", "4.87"),
        ("11.95", "27.86"),
        ("137.98", "27.86"),
    ]


def test_estimate_follows_deepspeeds_formulas_for_stage_2(shardfit):
    count, per_node, gpus = 7_615_616_512, 8, 16
    rows = [(count * 4 * gpus * 1.5, 2 * count), (count * 4 * per_node * 1.5, 2 * count + 18 * count // gpus)]
    found = estimate(shardfit, "qwen7b", "--num_gpus_per_node", per_node, "--num_nodes", 2, "--stage", 2)
    assert found == [(f"{host / GIB:.2f}", f"{device / GIB:.2f}") for host, device in rows]


@needs_shared
def test_every_known_shape_is_planned_with_its_published_parameter_count():
    models = SHARED / "corpus/models"
    with (models / "SOURCES.tsv").open() as sources:
        rows = list(csv.DictReader(sources, delimiter="\t", quoting=csv.QUOTE_NONE))
    counts = {
        row["name"]: int(row["published_parameters"])
        for row in rows
        if row["published_parameters"].isdigit()
        and json.loads((models / row["name"] / "config.json").read_text())["model_type"] in FAMILIES
    }
    assert len(counts) >= 10
    job = ("qwen7b.yaml", "--gpus", "8xH200")
    assert {name: plan(*job, f"model_name_or_path={models / name}")["parameters"] for name in counts} == counts
