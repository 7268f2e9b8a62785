"""Every model family and weight format trains as transformers does, or as its own code does."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

import jobs
import oracle
import program
import tiny
import tiny_families
from program import SHARED, needs_shared

pytestmark = pytest.mark.usefixtures("shardfit")


def previewed(*job, **options):
    lines = program.run("preview", *job, "--rows", 100, "--json", **options).stdout.splitlines()
    return tuple((tuple(row["input_ids"]), tuple(row["labels"])) for row in map(json.loads, lines))


class Job(jobs.Job):
    """The templates have tests of their own, so the oracle takes its rows from `preview`."""

    def rows(self):
        return previewed(self.file)


@pytest.fixture(autouse=True)
def _oracle_knows_every_family(monkeypatch):
    monkeypatch.setattr(oracle, "load", tiny_families.load)


@pytest.fixture(scope="module")
def family_job(assets, tmp_path_factory):
    """family_job(family, ranks=1, stage=None, ...) -> Job"""

    @functools.cache
    def model(family):
        folder = tmp_path_factory.mktemp("model")
        tiny_families.save_model(tiny_families.CONFIGS[family], folder)
        tiny_families.save_tokenizer(assets.tokenizer, family, folder)
        return str(folder)

    def make(family, **keys):
        template = "chatglm6b" if family == "chatglm" else "chatml"
        keys = {"model_name_or_path": model(family), "template": template, "max_steps": 3, **keys}
        return Job(assets, tmp_path_factory.mktemp("job"), **keys)

    return make


def train(job, *, recompute):
    job.set(disable_gradient_checkpointing=not recompute)
    job.train("--placement", "exact")
    assert (job.read("plan.json")["ranks"][0]["recomputed_layers"] > 0) == recompute


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tensor_names(folder):
    return set(load_file(folder / "model.safetensors"))


@pytest.mark.parametrize("ranks", [1, 2], ids=["1 rank", "2 ranks, stage 3, recomputed"])
@pytest.mark.parametrize("family", tiny_families.CONFIGS)
def test_a_family_trains_as_its_own_code_does(family_job, family, ranks):
    job = family_job(family, ranks=ranks, stage=3 if ranks > 1 else None)
    train(job, recompute=ranks > 1)
    job.assert_matches_oracle()


@pytest.mark.parametrize(("family", "norms_decay"), [("qwen", True), ("gpt2", False), ("chatglm2", False)])
def test_weight_decay_follows_the_rule_of_the_trainer(family_job, family, norms_decay):
    job = family_job(family, weight_decay=20)
    job.train()
    job.assert_matches_oracle()
    model = oracle.load(job.keys["model_name_or_path"])
    vectors = {name for name, weight in model.named_parameters() if weight.ndim == 1}
    assert bool(vectors.intersection(oracle.decayed_names(model))) == norms_decay


def test_the_rows_reach_past_the_window_and_lie_on_both_sides_of_the_original_context(family_job):
    lengths = [len(ids) for ids, _ in family_job("phi3").rows()]
    assert tiny_families.WINDOW < min(lengths) <= tiny_families.ORIGINAL_POSITIONS < max(lengths)


RELATIVES = {
    "qwen": (
        {"model_type": "qwen2", "num_key_value_heads": 4, "rope_theta": 500, "rms_norm_eps": 1e-6},
        "transformer.wte=model.embed_tokens transformer.ln_f=model.norm transformer.h=model.layers "
        "ln_1=input_layernorm ln_2=post_attention_layernorm attn.c_attn=QKV attn.c_proj=self_attn.o_proj "
        "w2=gate_proj w1=up_proj c_proj=down_proj",
    ),
    "chatglm2": (
        {"model_type": "glm", "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-5, "pad_token_id": None},
        "transformer.embedding.word_embeddings=model.embed_tokens transformer.output_layer=lm_head "
        "transformer.encoder=model final_layernorm=norm self_attention.query_key_value=QKV "
        "self_attention.dense=self_attn.o_proj dense_h_to_4h=gate_up_proj dense_4h_to_h=down_proj",
    ),
}


@pytest.mark.parametrize("family", RELATIVES)
def test_a_rewritten_model_equals_its_relative_in_transformers(tmp_path, family):
    keys, renames = RELATIVES[family]
    tiny_families.save_model(tiny_families.CONFIGS[family], tmp_path)
    rewritten = tiny_families.load(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 88, "num_hidden_layers": 3, "num_attention_heads": 4}
    relative = AutoModelForCausalLM.from_config(AutoConfig.for_model(vocab_size=tiny.VOCABULARY, **sizes, **keys))
    weights = {}
    for name, weight in rewritten.named_parameters():
        for rename in renames.split():
            name = name.replace(*rename.split("="))
        if "QKV" in name:
            parts = weight.split([64, 16 * keys["num_key_value_heads"], 16 * keys["num_key_value_heads"]])
            weights |= {name.replace("QKV", f"self_attn.{x}_proj"): part for x, part in zip("qkv", parts, strict=True)}
        else:
            weights[name] = weight
    relative.load_state_dict(weights)
    ids = torch.arange(0, 1500, 30)[None]
    torch.testing.assert_close(rewritten(ids, use_cache=False).logits, relative(ids).logits)


@pytest.mark.parametrize("family", ["gemma3", "granite", "gpt2", "chatglm"])
def test_bf16_tracks_fp32(family_job, family):
    job = family_job(family, ranks=2, stage=3, bf16=True, max_steps=5)
    job.train()
    job.assert_tracks_oracle()


def test_dropout_does_not_depend_on_ranks_or_recomputation(family_job):
    kept = family_job("gpt2")
    without = kept.expected()
    folder = kept.own_copy("model_name_or_path")
    change_config(folder, attn_pdrop=0.1, embd_pdrop=0.1, resid_pdrop=0.1)
    spread = family_job("gpt2", ranks=2, stage=3, model_name_or_path=str(folder))
    train(kept, recompute=False)
    train(spread, recompute=True)
    expected = oracle.Outcome(kept.logged("loss"), kept.logged("grad_norm"), [kept.weights()], 0)
    jobs.assert_same_outcome(spread.logged("loss"), spread.logged("grad_norm"), spread.weights(), expected)
    assert expected.grad_norms != pytest.approx(without.grad_norms, rel=0.01)


@pytest.mark.parametrize("key", ["attn_pdrop", "embd_pdrop", "resid_pdrop"])
def test_each_dropout_acts(family_job, key):
    job = family_job("gpt2", max_steps=1)
    without = job.expected()
    change_config(job.own_copy("model_name_or_path"), **{key: 0.5})
    job.train()
    assert job.logged("grad_norm") != pytest.approx(without.grad_norms, rel=100 * jobs.NORM_TOLERANCE)


def test_a_model_stored_without_its_prefix_is_saved_so(family_job):
    job = family_job("gpt2")
    expected = job.expected()
    folder = job.own_copy("model_name_or_path")
    stored = load_file(folder / "model.safetensors")
    tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in stored.items()}
    buffers = {"h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    save_file(tensors | buffers, folder / "model.safetensors", metadata={"format": "pt"})
    job.train()
    assert tensor_names(job.output) == set(tensors)
    jobs.assert_same_outcome(job.logged("loss"), job.logged("grad_norm"), job.weights(), expected)


def test_a_model_that_leaves_its_type_to_its_code_is_known_by_its_class(family_job):
    job = family_job("minicpm")
    expected = job.plan()
    names = {"architectures": ["MiniCPMForCausalLM"], "auto_map": {"AutoConfig": "configuration_minicpm.MiniCPMConfig"}}
    change_config(job.own_copy("model_name_or_path"), model_type=None, **names)
    assert job.plan()["parameters"] == expected["parameters"]


def test_rows_are_cut_where_dynamic_scaling_would_set_in(family_job):
    job = family_job("mistral")
    change_config(job.own_copy("model_name_or_path"), max_position_embeddings=48)
    assert "`cutoff_len` is lowered" in job.train().stderr
    assert max(len(ids) for ids, _ in job.rows()) == 48
    job.assert_matches_oracle()


def save_shards(model, folder):
    model.save_pretrained(folder)
    tiny.pickle_weights(folder, shards=3)


def save_views(model, folder):
    """All tensors view one storage, and the head is the embedding."""
    weights = dict(model.named_parameters())
    parts = torch.nn.utils.parameters_to_vector(weights.values()).detach().split([w.numel() for w in weights.values()])
    views = {name: part.view_as(weight) for (name, weight), part in zip(weights.items(), parts, strict=True)}
    torch.save(views | {"lm_head.weight": views["model.embed_tokens.weight"]}, folder / "pytorch_model.bin")


def save_parameters(model, folder):
    torch.save(model.state_dict(keep_vars=True), folder / "pytorch_model.bin", pickle_protocol=4)


def pickled_job(family_job, save):
    """(job, what its safetensors would have given)."""
    job = family_job("qwen3")
    expected = job.expected()
    model = AutoModelForCausalLM.from_pretrained(job.keys["model_name_or_path"])
    folder = job.own_copy("model_name_or_path")
    (folder / "model.safetensors").unlink()
    save(model, folder)
    return job, expected


@pytest.mark.parametrize("save", [save_shards, save_views, save_parameters])
def test_pickled_weights_train_as_safetensors_do(family_job, save):
    job, expected = pickled_job(family_job, save)
    job.train()
    jobs.assert_same_outcome(job.logged("loss"), job.logged("grad_norm"), job.weights(), expected)


@pytest.mark.parametrize("words", ["before 1.6", "not contiguous"])
def test_a_pickle_that_cannot_be_read_in_place_is_refused_with_the_remedy(family_job, words):
    def save(model, folder):
        tensors = {name: tensor.t().contiguous().t() for name, tensor in model.state_dict().items()}
        torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=words != "before 1.6")

    result = pickled_job(family_job, save)[0].train(check=False)
    assert result.returncode == 2
    assert words in program.only_error(result) and "torch.save" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny_families.CONFIGS)
def test_a_family_trains_in_fp16_and_its_diagnosis_blames_no_sound_tensor(family_job, family):
    job = family_job(family, ranks=2, stage=3, max_steps=6, fp16=True, deepspeed={"fp16": {"loss_scale": 1024}})
    name = min(name for name in tensor_names(Path(job.keys["model_name_or_path"])) if ".0.mlp." in name)
    # The fourth step has a single row, so one rank has none.
    fault = {"SHARDFIT_INFINITE_GRADIENT": f"{name},1,2,4"}
    result = job.train("--placement", "exact", env=fault, check=False)
    assert f"the gradient of {name} in layer 0, on rank 1," in program.only_error(result)
    expected = job.expected()
    first = job.read("trainer_state.json")["log_history"][0]
    assert first["loss"] == pytest.approx(expected.losses[0], rel=5e-4)
    assert first["grad_norm"] == pytest.approx(expected.grad_norms[0], rel=8e-3)


def test_the_real_distilgpt2_trains(family_job):
    keys = {"do_eval": True, "max_samples": 8, "val_size": 0.25, "learning_rate": 1e-4, "max_steps": 2}
    job = family_job("gpt2", model_name_or_path="distilbert/distilgpt2", template="default", **keys)
    job.train(env={"HF_HUB_OFFLINE": None}, timeout=600)
    held_out = oracle.split(job.rows(), keys["val_size"])[1]
    with torch.no_grad():
        after = oracle.mean_loss(oracle.load(job.output), held_out).item()
        before = oracle.mean_loss(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), held_out).item()
    assert job.read("eval_results.json")["eval_loss"] == pytest.approx(after, rel=jobs.LOSS_TOLERANCE)
    assert after < before


# ---- The jobs of real users, each on a tiny model made from its own config


TOKENIZERS = SHARED / "corpus/tokenizers"
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "inner_hidden_size": 48,
    "num_hidden_layers": 2,
    "num_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "kv_channels": 16,
}


def llama_tokenizer(assets, folder):
    assets.tokenizer.save_pretrained(folder)  # The corpus has none of Llama 3; this one has its special tokens.


def qwen2_tokenizer(_, folder):
    shutil.copyfile(TOKENIZERS / "qwen/qwen2.5.tokenizer_config.json", folder / "tokenizer_config.json")
    added = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    specials = [added[key]["content"] for key in sorted(added)]
    converter = TikTokenConverter(str(TOKENIZERS / "qwen/qwen.tiktoken"), QWEN_PATTERN, False, specials)
    converter.converted().save(str(folder / "tokenizer.json"))


def qwen_tokenizer(_, folder):
    shutil.copyfile(TOKENIZERS / "qwen/qwen.tiktoken", folder / "qwen.tiktoken")


def chatglm_tokenizer(_, folder):
    for path in (TOKENIZERS / "chatglm-6b").iterdir():
        shutil.copyfile(path, folder / path.name)


ZERO3_FP16 = "--fp16 --deepspeed zero3_fp16.deepspeed.json"

# The job with its flags, its model and tokenizer, ranks, rows a step, val_size, and its precision.
CASES = {
    "70B": ("llama70b.yaml", "DeepSeek-R1-Distill-Llama-70B", llama_tokenizer, 2, 2, 0.1, "bf16"),
    "7B": ("qwen7b.yaml", "Qwen2.5-7B", qwen2_tokenizer, 2, 32, 0, "bf16"),
    "ChatGLM": ("chatglm6b.yaml", "chatglm-6b", chatglm_tokenizer, 4, 4, 0, "fp16"),
    "1.8B-bf16": ("qwen1_8b.args --bf16", "Qwen-1_8B", qwen_tokenizer, 1, 8, 0.1, "bf16"),
    "1.8B-fp16": (f"qwen1_8b.args {ZERO3_FP16}", "Qwen-1_8B", qwen_tokenizer, 1, 8, 0.1, "fp16"),
}


@needs_shared
@pytest.mark.parametrize("case", CASES)
def test_the_job_of_a_real_user_trains(assets, tmp_path, monkeypatch, case):
    command, name, save_tokenizer, ranks, rows_per_step, val_size, precision = CASES[case]
    file, *flags = command.split()
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    model, output = tmp_path / "model", tmp_path / "output"
    model.mkdir()
    config = json.loads((SHARED / "corpus/models" / name / "config.json").read_text())
    tiny_families.save_model({key: SMALL.get(key, value) for key, value in config.items()}, model)
    save_tokenizer(assets, model)
    job = [file] if file.endswith(".yaml") else [*(SHARED / "cases" / file).read_text().split(), *flags]
    job += ["--model_name_or_path", model, "--output_dir", output]
    job += ["--max_samples", 3, "--max_steps", 3, "--logging_steps", 1]  # DeepSpeed warms up from two steps at 0.
    options = {"cwd": SHARED / "cases", "env": jobs.ENVIRONMENT}
    program.run("train", *job, "--device", "cpu", "--nproc", ranks, **options)

    rows = next(oracle.batches(oracle.split(previewed(*job, **options), val_size)[0], rows_per_step))
    before, after = oracle.load(model), oracle.load(output)
    with torch.no_grad():
        loss = oracle.mean_loss(before, rows).item()
    history = jobs.parse_json((output / "trainer_state.json").read_text())["log_history"]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    assert len(losses) == 3
    assert losses[0] == pytest.approx(loss, rel=0.002 if precision == "bf16" else 0.0005)
    assert history[0].get("loss_scale") == (65536 if precision == "fp16" else None)
    assert tensor_names(output) == tensor_names(model)
    pairs = zip(before.parameters(), after.parameters(), strict=True)
    assert any(not torch.equal(old.bfloat16(), new.bfloat16()) for old, new in pairs)


@needs_shared
def test_phis_saved_tokenizer_ends_a_turn_as_the_training_rows_did(tmp_path):
    model, output = tmp_path / "model", tmp_path / "output"
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tiny_families.save_model({"model_type": "phi3", **sizes}, model)
    for path in (TOKENIZERS / "phi-3-mini").iterdir():
        shutil.copyfile(path, model / path.name)
    job = ["--model_name_or_path", model, "--dataset", SHARED / "corpus/data/identity.json", "--template", "phi"]
    job += ["--do_train", "--finetuning_type", "full", "--max_samples", 1, "--output_dir", output, "--device", "cpu"]
    program.run("train", *job, env=jobs.ENVIRONMENT)

    ending = AutoTokenizer.from_pretrained(output).encode("<|end|>\n", add_special_tokens=False)
    assert len(ending) > 1
    assert previewed(*job)[0][0][-len(ending) :] == tuple(ending)
