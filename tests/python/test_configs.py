"""config.json means what it means to transformers, in the keys of version 4 and of version 5."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
import program
import tiny_families

pytestmark = pytest.mark.usefixtures("shardfit")

YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 300.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6}
ORIGINAL = "original_max_position_embeddings"

# The family in tiny_families.CONFIGS, whose keys are those of version 4, and what replaces them. None removes a key.
VARIANTS = {
    **{f"{family} as version 4 saved it": (family, {}) for family in ("llama", "phi3", "glm", "gemma3")},
    "the top level's original context wins in yarn": ("llama", {"rope_scaling": YARN | {ORIGINAL: 512}, ORIGINAL: 32}),
    "and in llama3": ("qwen3", {"rope_parameters": LLAMA3 | {ORIGINAL: 512}, ORIGINAL: 32}),
    "but not by layer type": (
        "gemma3",
        {"rope_scaling": None, "rope_parameters": {"full_attention": YARN | {ORIGINAL: 512}}, ORIGINAL: 32},
    ),
    "yarn with a null factor": ("llama", {"rope_scaling": YARN | {"factor": None, ORIGINAL: 64}}),
    "longrope's own factor": ("phi3", {"rope_scaling": None, "rope_parameters": LONGROPE | {"factor": 300.0}}),
    "phi3's default original context wins": ("phi3", {"rope_scaling": LONGROPE | {ORIGINAL: 8}, ORIGINAL: None}),
    "a share inside rope_parameters": (
        "glm",
        {"partial_rotary_factor": 0.5, "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25}},
    ),
    "gpt2 with the names of llama": ("gpt2", {"num_attention_heads": 2}),
}


@pytest.fixture(autouse=True)
def _oracle_knows_every_family(monkeypatch):
    monkeypatch.setattr(oracle, "load", tiny_families.load)


@pytest.fixture
def job_with(make_job, assets, tmp_path):
    """job_with(family, changes) -> a job of one step, on a config that transformers has not rewritten."""

    def make(family, changes, **keys):
        tiny_families.save_model(tiny_families.CONFIGS[family], tmp_path)
        assets.tokenizer.save_pretrained(tmp_path)
        config = tiny_families.CONFIGS[family] | {"torch_dtype": "float32"} | changes
        (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))
        return make_job(model_name_or_path=str(tmp_path), **{"max_steps": 1, **keys})

    return make


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_config_trains_as_in_transformers(job_with, variant):
    job = job_with(*VARIANTS[variant])
    job.train()
    job.assert_matches_oracle()


def test_a_model_that_attends_both_ways_is_planned_but_neither_trained_nor_run(job_with, tmp_path):
    job = job_with("qwen3", {"is_causal": False})
    assert job.plan()["fits"]
    (tmp_path / "texts.txt").write_text("ba do\n")
    embed = ("embed", tmp_path, "--input", tmp_path / "texts.txt", "--output", job.folder / "vectors.npy")
    for words in (job.arguments("train"), embed, ("chat", tmp_path, "--template", "chatml")):
        result = program.run(*words, check=False)
        assert result.returncode == 2 and "is_causal" in program.only_error(result)


@pytest.mark.parametrize("distinct", [False, True], ids=["a copy", "another last element"])
def test_the_stored_head_of_a_tied_model_counts_if_it_differs(job_with, tmp_path, distinct):
    job = job_with("qwen3", {}, max_steps=2)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += distinct
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    job.train()
    job.assert_matches_oracle()
    assert job.read("config.json")["tie_word_embeddings"] == (not distinct)
    saved = oracle.load(job.output)
    assert torch.equal(saved.lm_head.weight, saved.model.embed_tokens.weight) == (not distinct)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_run_that_began_tied_resumes_so_beside_a_stored_head(job_with, tmp_path, method):
    job = job_with("qwen3", {}, finetuning_type=method, max_steps=3, save_strategy="steps", save_steps=2)
    job.train()
    losses = job.logged("loss")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    job.set(resume_from_checkpoint=str(job.output / "checkpoint-2"), output_dir=str(job.folder / "second"))
    job.output = job.folder / "second"
    assert job.train().stderr.count("with the embedding as its head") == 1
    assert job.logged("loss") == losses
