"""Other people's job files plan with only their paths replaced, or are refused for a feature that changes the maths."""

import json
import re

import pytest

import program
from program import SHARED, needs_shared

pytestmark = [needs_shared, pytest.mark.usefixtures("shardfit")]

CORPUS = SHARED / "corpus"
MODEL = CORPUS / "models/Qwen2.5-0.5B"
ONE_CARD = ("--gpus", "1xA100-80GB")
OFFLINE = {"HF_HUB_OFFLINE": 1}

# The stage that each file plans with, or the features that its refusal names.
DEEPSPEED = {
    "accelerate_z1_torch_adam": 1,
    "alpaca_z3_offload": 3,
    "axolotl_z1_compile": 1,
    "axolotl_z3_bf16_offload_all": 3,
    "chinesellama_z2_fp16": 2,
    "cosyvoice_z2_no_auto": 2,
    "deepspeed_z0_activation_checkpointing": 0,
    "deepspeed_z2_cpu_offload_legacy": 2,
    "dolly_z3_v100": 3,
    "dsexamples_lamb_sparse_attention": ("Lamb", "sparse_attention"),
    "dsexamples_z3_nvme_aio": 3,
    "flagembedding_z1_bf16_extra_keys": 1,
    "gpt2xl_z2_cpu_offload_legacy": 2,
    "internvl_z3_offload": 3,
    "llamafactory_z0": 0,
    "llamafactory_z2_autotp": 2,
    "llamafactory_z3_offload": 3,
    "llavanext_z3_zeropp": ("zero_quantized_weights", "zero_quantized_gradients"),
    "megatron_z1_fp32_accum": 1,
    "openassistant_z3_linear_warmup": 3,
    "swift_z2": 2,
    "xtuner_z2_offload": 2,
}

# The LoRA rank (0: full tuning), the stage (None: the planner's choice), and a template that only a fork has.
LLAMAFACTORY = {
    "critiquefinetuning-qwen-math-7b-full": (0, 3, None),
    "fengzhuozhang-llama2-full-pretrain": (0, 3, None),
    "lazyllm-lora-all-keys": (8, None, None),
    "llamafactory-0.7.1-llama3-lora-sft": (8, None, None),
    "llamafactory-0.8.3-llama3-full-sft-ds3": (0, 3, None),
    "llamafactory-0.9.5-qwen3-lora-pretrain": (8, None, None),
    "minicpm-full": (0, 2, "cpm3"),
    "okeeper-qwen3-lora": (64, None, None),
    "openthoughts-openthinker-7b-full": (0, 3, "qwen25"),
    "r2egym-14b-verifier-lora": (64, 3, None),
    "skythought-qwen2-full": (0, 3, "qwen25"),
    "tokenskip-qwen-3b-lora": (8, None, None),
}


def plan(*args, cwd=None):
    return program.plan(*args, cwd=cwd, env=OFFLINE)


def refusal(*args):
    result = program.run("plan", *args, check=False, env=OFFLINE)
    assert result.returncode == 2, result.stderr
    return program.only_error(result)


def adapter_size(model, rank, targets="all"):
    config = json.loads((model / "config.json").read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    query_and_value = 2 * hidden + (hidden + keys)
    sides = query_and_value if targets == "q_proj,v_proj" else 2 * query_and_value + 3 * (hidden + inner)
    return rank * sides * config["num_hidden_layers"]


def test_every_file_has_a_verdict():
    assert {path.stem for path in (CORPUS / "deepspeed").glob("*.json")} == set(DEEPSPEED)
    assert {path.stem for path in (CORPUS / "llamafactory").glob("*.yaml")} == set(LLAMAFACTORY)


@pytest.mark.parametrize(("name", "verdict"), DEEPSPEED.items(), ids=DEEPSPEED)
def test_deepspeed_file(name, verdict):
    job = ("--model_name_or_path", MODEL, "--finetuning_type", "full", *ONE_CARD)
    job += ("--deepspeed", CORPUS / f"deepspeed/{name}.json")
    if isinstance(verdict, int):
        planned = plan(*job)
        assert (planned["fits"], planned["stage"]) == (True, verdict)
    else:
        message = refusal(*job)
        assert f"{len(verdict)} problems" in message
        assert all(feature in message for feature in verdict)


def keys_of(name):
    return dict(re.findall(r"^(\w+): *(\S+)", (CORPUS / f"llamafactory/{name}.yaml").read_text(), re.MULTILINE))


def with_our_paths(name, model):
    keys = keys_of(name)
    job = [CORPUS / f"llamafactory/{name}.yaml", f"model_name_or_path={model}", f"dataset_dir={CORPUS / 'data'}"]
    job.append("dataset=c4_demo" if keys["stage"] == "pt" else "dataset=identity")
    if keys.get("deepspeed") == "train/zero3_offload.json":  # The others name LLaMA-Factory's examples.
        job.append(f"deepspeed={CORPUS / 'deepspeed/llamafactory_z3_offload.json'}")
    return [*job, "--gpus", "8xA100-80GB"]


@pytest.mark.parametrize("name", LLAMAFACTORY)
def test_llamafactory_file_from_a_config_alone(name):
    """Without a tokenizer no template is applied, so a fork's is no obstacle either."""
    rank, stage, _ = LLAMAFACTORY[name]
    planned = plan(*with_our_paths(name, MODEL))
    assert planned["fits"]
    assert stage in (None, planned["stage"])
    trained = adapter_size(MODEL, rank, keys_of(name)["lora_target"]) if rank else planned["parameters"]
    assert planned["trainable_parameters"] == trained


@pytest.mark.parametrize("name", LLAMAFACTORY)
def test_llamafactory_file_with_a_tokenizer_and_rows(name, assets):
    job = with_our_paths(name, assets.model("llama"))
    if fork_template := LLAMAFACTORY[name][2]:
        assert fork_template in refusal(*job)
        job.append("template=chatml")  # Nothing else stands in the way.
    assert plan(*job)["fits"]


def test_the_embedding_case_plans_with_its_own_flags():
    flags = (SHARED / "cases/embedding.args").read_text().split()
    planned = plan("sft", *flags, "--gpus", "4x24GiB", cwd=SHARED / "cases")
    assert (planned["fits"], planned["stage"], len(planned["ranks"])) == (True, 2, 4)
    assert planned["trainable_parameters"] == planned["parameters"]


def test_the_lora_and_embedding_benchmarks_plan():
    model = CORPUS / "models/SmolLM2-135M-Instruct"
    lora = plan("lora.yaml", f"model_name_or_path={model}", *ONE_CARD, cwd=SHARED / "bench")
    assert (lora["fits"], lora["stage"], lora["trainable_parameters"]) == (True, 3, adapter_size(model, 8))
    embedding = plan("sft", *(SHARED / "bench/embedding.args").read_text().split(), "--model", model, *ONE_CARD)
    assert (embedding["fits"], embedding["stage"]) == (True, 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_saved_on_windows_plan_the_same(encoding, tmp_path):
    files = {"job.yaml": "llamafactory/r2egym-14b-verifier-lora.yaml", "ds.json": "deepspeed/alpaca_z3_offload.json"}
    plans = []
    for options in ({"encoding": "utf-8"}, {"encoding": encoding, "newline": "\r\n"}):
        for name, source in files.items():
            (tmp_path / name).write_text((CORPUS / source).read_text(), **options)
        job = ("job.yaml", "deepspeed=ds.json", f"model_name_or_path={MODEL}", "dataset=null", *ONE_CARD)
        plans.append(plan(*job, cwd=tmp_path))
    assert plans[0] == plans[1]
