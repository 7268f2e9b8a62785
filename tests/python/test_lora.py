"""LoRA and freezing, against peft and a plain loop."""

import functools
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import jobs
import oracle
import tiny
from program import only_error

LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
PROBE = torch.arange(5, 1400, 61)[None]
JITTER = {"SHARDFIT_STREAM_JITTER": "3"}

pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")


def trained_weights(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def loop(model, recipe, b_rate=1):
    """oracle.train for a model that has frozen weights."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    groups = [
        {"params": weight, "weight_decay": recipe.weight_decay * (weight.ndim > 1), "is_b": "lora_B" in name}
        for name, weight in weights.items()
    ]
    optimizer = torch.optim.AdamW(groups, betas=recipe.betas, eps=recipe.epsilon)
    outcome = oracle.Outcome([], [], [trained_weights(model)], 0)
    for rate, rows in zip(recipe.rates, oracle.batches(recipe.rows, recipe.rows_per_step), strict=False):
        loss = oracle.mean_loss(model, rows)
        loss.backward()
        outcome.losses.append(loss.item())
        outcome.grad_norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), recipe.max_grad_norm).item())
        for group in optimizer.param_groups:
            group["lr"] = rate * (b_rate if group["is_b"] else 1)
        optimizer.step()
        optimizer.zero_grad()
    outcome.weights.append(trained_weights(model))
    return outcome


def with_adapter(model, adapter):
    return peft.PeftModel.from_pretrained(oracle.load(model), adapter, is_trainable=True)


@functools.cache
def peft_run(recipe, adapter, b_rate):
    return loop(with_adapter(recipe.model, adapter), recipe, b_rate)


def assert_matches_peft(job, adapter):
    expected = peft_run(job.recipe(), adapter, job.keys.get("loraplus_lr_ratio", 1))
    saved = trained_weights(with_adapter(job.keys["model_name_or_path"], job.output))
    jobs.assert_same_outcome(job.logged("loss"), job.logged("grad_norm"), saved, expected)
    assert load_file(job.output / "adapter_model.safetensors").keys() == tensors_of(adapter).keys()
    assert job.read("plan.json")["trainable_parameters"] == sum(weight.numel() for weight in saved.values())


def tensors_of(adapter):
    return load_file(adapter / "adapter_model.safetensors")


@torch.no_grad()
def assert_same_logits(found, expected):
    torch.testing.assert_close(found.eval()(PROBE).logits, expected.eval()(PROBE).logits, rtol=0, atol=2e-5)


@pytest.fixture(scope="module")
def make_adapter(tmp_path_factory):
    """make_adapter(model folder, **LoraConfig): saved by peft, and as if trained a little, so that nothing is zero."""
    made = {}

    def make(model, seed=3, **settings):
        key = repr((model, seed, settings))
        if key not in made:
            torch.manual_seed(seed)
            config = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 10, "target_modules": LINEAR, **settings}
            tuned = peft.get_peft_model(oracle.load(model), peft.LoraConfig(**config))
            with torch.no_grad():
                for weight in filter(lambda weight: weight.requires_grad, tuned.parameters()):
                    weight += 0.02 * torch.randn_like(weight)
            made[key] = tmp_path_factory.mktemp("adapter")
            tuned.save_pretrained(made[key])
        return made[key]

    return make


@pytest.fixture(scope="module")
def gpt2(assets, tmp_path_factory):
    """As the real one: matrices stored [in, out], and no "transformer." in the names."""
    folder = tmp_path_factory.mktemp("gpt2")
    torch.manual_seed(5)
    dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
    config = GPT2Config(vocab_size=tiny.VOCABULARY, n_embd=48, n_layer=2, n_head=4, initializer_range=0.08, **dropout)
    AutoModelForCausalLM.from_config(config).transformer.save_pretrained(folder)
    assets.tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def resume(make_job, make_adapter):
    """resume(LoraConfig's settings, **make_job's) -> (a job that starts from such an adapter, the adapter)."""

    def make(settings=None, model="llama", **keys):
        job = make_job(model, finetuning_type="lora", **keys)
        adapter = make_adapter(job.keys["model_name_or_path"], **(settings or {}))
        job.set(adapter_name_or_path=str(adapter))
        return job, adapter

    return make


def export(shardfit, adapter, folder, *flags):
    shardfit("export", "--adapter_name_or_path", adapter, "--export_dir", folder, *flags, env=jobs.ENVIRONMENT)
    return folder


@pytest.mark.parametrize(("stage", "ranks"), [(None, 1), (0, 2), (1, 3), (2, 2), (3, 3)])
def test_lora_matches_peft_step_for_step(resume, stage, ranks):
    job, adapter = resume(stage=stage, ranks=ranks)
    job.train()
    assert_matches_peft(job, adapter)


@pytest.mark.parametrize(("tier", "stage", "ranks"), [("cpu", 2, 2), ("cpu", 3, 1), ("nvme", 3, 2)])
def test_offloaded_lora_matches_peft_whatever_the_streams_timing(resume, tmp_path, tier, stage, ranks):
    zero = jobs.offload(tier, tmp_path if tier == "nvme" else None, weights=stage == 3)
    job, adapter = resume(stage=stage, ranks=ranks, zero=zero)
    job.train("--placement", "exact", env=JITTER)
    assert job.read("plan.json")["offloaded_fraction"] > (0.9 if stage == 3 else 0)
    assert_matches_peft(job, adapter)


def test_a_bf16_base_is_held_as_stored_and_computed_in_fp32(resume):
    job, adapter = resume(model="qwen2", stage=3, ranks=2)
    job.train()
    assert_matches_peft(job, adapter)
    plan = job.read("plan.json")
    held = sum(b["bytes"] * len(b["ranks"]) for b in plan["buffers"] if b["category"] == "weights")
    assert held < 3 * plan["parameters"]


def test_lora_in_bf16_tracks_peft(resume):
    job, adapter = resume(model="qwen2", stage=2, ranks=2, bf16=True)
    job.train()
    expected = peft_run(job.recipe(), adapter, 1)
    assert job.logged("loss") == pytest.approx(expected.losses, rel=0.002)
    assert job.logged("grad_norm") == pytest.approx(expected.grad_norms, rel=0.03)


def test_rslora_loraplus_and_ranks_for_single_modules(resume):
    patterns = {"rank_pattern": {"v_proj": 7, r"layers\.1\.mlp\.up_proj": 1}, "alpha_pattern": {"o_proj": 3}}
    targets = {"target_modules": ["v_proj", "o_proj", "up_proj"], "layers_to_transform": [1, 3]}
    job, adapter = resume({"use_rslora": True, **patterns, **targets}, "biased", stage=2, ranks=2, loraplus_lr_ratio=4)
    job.train()
    assert_matches_peft(job, adapter)


@pytest.mark.parametrize("whole", [["embed_tokens", "lm_head"], ["lm_head", "norm"], ["embed_tokens", "layers.2.mlp"]])
def test_modules_trained_whole_part_a_tied_matrix_as_in_peft(shardfit, resume, tmp_path, whole):
    job, adapter = resume({"modules_to_save": whole}, stage=3, ranks=2)
    job.train()
    assert_matches_peft(job, adapter)
    merged = oracle.load(export(shardfit, job.output, tmp_path / "merged"))
    assert_same_logits(merged, with_adapter(job.keys["model_name_or_path"], job.output))


def test_peft_loads_every_module_that_an_ending_named(make_job):
    job = make_job(finetuning_type="lora", additional_target="norm", max_steps=1)
    job.train()
    saved = tensors_of(job.output)
    assert sum("norm" in name for name in saved) == 2 * tiny.CONFIGS["llama"].num_hidden_layers + 1
    loaded = peft.get_peft_model_state_dict(with_adapter(job.keys["model_name_or_path"], job.output))
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)

    # Older releases of PEFT, and of shardfit, wrote the ending alone.
    config = job.read("adapter_config.json") | {"modules_to_save": ["norm"]}
    (job.output / "adapter_config.json").write_text(json.dumps(config))
    again = make_job(finetuning_type="lora", adapter_name_or_path=str(job.output))
    assert again.plan()["trainable_parameters"] == sum(tensor.numel() for tensor in saved.values())


def test_gpt2s_transposed_matrices_train_and_merge(shardfit, resume, gpt2, tmp_path):
    settings = {"target_modules": ["c_attn", "mlp.c_proj", "c_fc"], "fan_in_fan_out": True}
    job, adapter = resume(settings, stage=3, ranks=2, model_name_or_path=str(gpt2))
    job.train()
    assert_matches_peft(job, adapter)
    merged = export(shardfit, job.output, tmp_path / "merged")
    assert_same_logits(oracle.load(merged), with_adapter(gpt2, job.output))
    assert load_file(merged / "model.safetensors").keys() == load_file(gpt2 / "model.safetensors").keys()


def test_a_fresh_adapter_starts_as_pefts_does_and_has_the_jobs_settings(make_job, tmp_path):
    keys = {"finetuning_type": "lora", "lora_rank": 16, "lora_alpha": 6, "use_rslora": True}
    job = make_job(**keys, lora_target="q_proj,down_proj", additional_target="lm_head", max_steps=1, warmup_steps=1)
    job.train()  # The first step's rate is zero.
    start = shutil.copytree(job.output, tmp_path / "start")
    config = peft.LoraConfig.from_pretrained(start)
    assert (config.r, config.lora_alpha, config.use_rslora) == (16, 6, True)
    assert (config.target_modules, config.modules_to_save) == ({"q_proj", "down_proj"}, ["lm_head"])
    assert_same_logits(with_adapter(job.keys["model_name_or_path"], start), oracle.load(job.keys["model_name_or_path"]))
    uniform = [a.flatten() * a.shape[1] ** 0.5 for name, a in tensors_of(start).items() if "lora_A" in name]
    assert not torch.equal(uniform[0], uniform[2])
    assert torch.cat(uniform).abs().max() <= 1 + 1e-6
    assert torch.cat(uniform).std().item() == pytest.approx(3**-0.5, rel=0.02)

    job.set(max_steps=5, warmup_steps=0, overwrite_output_dir=True)
    job.train()
    assert_matches_peft(job, start)


def test_dropout_does_not_depend_on_ranks_or_recomputation(make_job):
    keys = {"finetuning_type": "lora", "lora_dropout": 0.3}
    kept = make_job(**keys, disable_gradient_checkpointing=True)
    recomputed = make_job(**keys, ranks=2, stage=3)
    without = make_job(finetuning_type="lora")
    for job in (kept, recomputed, without):
        job.train("--placement", "exact")
    assert [job.read("plan.json")["ranks"][0]["recomputed_layers"] > 0 for job in (kept, recomputed)] == [False, True]
    assert recomputed.logged("loss") == pytest.approx(kept.logged("loss"), rel=jobs.LOSS_TOLERANCE)
    jobs.assert_same_weights(tensors_of(recomputed.output), tensors_of(kept.output))
    assert kept.logged("grad_norm") != pytest.approx(without.logged("grad_norm"), rel=0.01)


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_several_adapters_merge_in_order_into_shards_of_any_type(shardfit, assets, make_adapter, tmp_path):
    base = assets.model("qwen2")
    adapters = [make_adapter(str(base)), make_adapter(str(base), 4, target_modules=["v_proj"], modules_to_save=["mlp"])]
    expected = oracle.load(base)
    for adapter in adapters:
        expected = peft.PeftModel.from_pretrained(expected, adapter).merge_and_unload()
    both = ",".join(map(str, adapters))
    wide = export(shardfit, both, tmp_path / "wide", "--infer_dtype", "float32", "--export_size", "0.0005")
    assert len(list(wide.glob("model-*.safetensors"))) > 2
    assert_same_logits(oracle.load(wide), expected)
    assert AutoTokenizer.from_pretrained(wide).get_vocab() == assets.tokenizer.get_vocab()

    exact = oracle.weights_of(oracle.load(wide))
    for name, dtype in [("auto", torch.bfloat16), ("float16", torch.float16)]:
        found = load_file(export(shardfit, both, tmp_path / name, "--infer_dtype", name) / "model.safetensors")
        torch.testing.assert_close(found, {key: value.to(dtype) for key, value in exact.items()}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keys", "trained"),
    [
        ({"stage": 3, "ranks": 2}, (".2.", ".3.")),
        (
            {"freeze_trainable_layers": -1, "freeze_trainable_modules": "mlp", "freeze_extra_modules": "norm,lm_head"},
            (".0.mlp", "norm", "lm_head"),
        ),
    ],
)
def test_freeze_tuning_matches_a_plain_loop(make_job, keys, trained):
    job = make_job("qwen2", finetuning_type="freeze", **keys)
    job.train()
    model = oracle.load(job.keys["model_name_or_path"])
    for name, weight in model.named_parameters():
        weight.requires_grad = any(part in name for part in trained)
    expected = loop(model, job.recipe())
    expected.weights.append(oracle.weights_of(model))
    jobs.assert_same_outcome(job.logged("loss"), job.logged("grad_norm"), job.weights(), expected)


@pytest.mark.parametrize(
    "keys", [{"finetuning_type": "full"}, {}, {"additional_target": "norm"}, {"finetuning_type": "freeze"}]
)
def test_added_tokens_reach_the_saved_tokenizer_and_model(shardfit, assets, make_job, tmp_path, keys):
    new = [f"<new{i}>" for i in range(20)]
    data = tmp_path / "rows.json"
    data.write_text(json.dumps([{"instruction": f"ba {token}", "output": f"ko {token}"} for token in new]))
    tokens = {"add_tokens": ",".join(new[:15]), "add_special_tokens": ",".join(new[15:])}
    evaluation = {"dataset": str(data), "eval_dataset": str(data), "do_eval": True}
    job = make_job(**{"finetuning_type": "lora", **keys}, **tokens, **evaluation, stage=3, ranks=2)
    job.train()

    is_lora = job.keys["finetuning_type"] == "lora"
    folder = export(shardfit, job.output, tmp_path / "merged") if is_lora else job.output
    model, tokenizer = oracle.load(folder), AutoTokenizer.from_pretrained(folder)
    assert tokenizer.convert_tokens_to_ids(new) == list(range(tiny.TOKENIZER_SIZE, tiny.TOKENIZER_SIZE + 20))
    assert model.config.vocab_size == 1536
    rows = [oracle.encode(tokenizer, "chatml", (None, [(f"ba {token}", f"ko {token}")]), 99) for token in new]
    loss = oracle.mean_loss(model, rows).item()
    assert job.read("eval_results.json")["eval_loss"] == pytest.approx(loss, rel=jobs.LOSS_TOLERANCE)
    last_rows = model.get_input_embeddings().weight[tiny.VOCABULARY : tiny.TOKENIZER_SIZE + 20]
    assert len(last_rows.unique(dim=0)) == len(last_rows)  # They started alike.
    if is_lora:
        base = oracle.load(assets.model("llama"))
        base.resize_token_embeddings(1536, mean_resizing=False)
        assert_same_logits(model, peft.PeftModel.from_pretrained(base, job.output))


def test_tokens_that_an_adapter_could_not_learn_are_refused(make_job):
    first = make_job(finetuning_type="lora", max_steps=1)
    first.train()
    adapter = first.output
    first.set(adapter_name_or_path=str(adapter), output_dir=str(first.folder / "second"), add_tokens="<a>")
    assert "embed_tokens is frozen" in only_error(first.train(check=False))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"lora_target": "q_proj,W_pack"}, ["W_pack", ", ".join(LINEAR)]),
        ({"lora_target": "lm_head"}, ["lm_head", "additional_target"]),
        ({"additional_target": "embed_token"}, ['Did you mean "embed_tokens"']),
        ({"additional_target": "q_proj"}, ["k_proj", "together"]),
        ({"finetuning_type": "freeze", "freeze_trainable_modules": "attn"}, ["attn", "self_attn"]),
    ],
)
def test_modules_that_cannot_be_tuned_are_refused_by_name(make_job, keys, words):
    result = make_job(**{"finetuning_type": "lora", **keys}).train(check=False)
    assert result.returncode == 2
    assert all(word in only_error(result) for word in words), result.stderr


def test_an_adapter_that_cannot_be_used_is_refused_by_name(shardfit, assets, resume, tmp_path):
    job, adapter = resume()

    def refusal(*flags, tensors=None, **config):
        copy = shutil.copytree(adapter, tmp_path / "copy", dirs_exist_ok=True)
        file = copy / "adapter_config.json"
        file.write_text(json.dumps({**json.loads(file.read_text()), **config}))
        save_file(tensors or tensors_of(adapter), copy / "adapter_model.safetensors")
        result = job.train(f"adapter_name_or_path={copy}", *flags, check=False)
        assert result.returncode == 2
        return only_error(result)

    assert "DoRA" in refusal(use_dora=True)
    assert "has shape [4, 64]" in refusal(r=5)
    assert "not a valid regular expression" in refusal(rank_pattern={"(": 2})
    assert "lacks" in refusal(tensors={name: a for name, a in tensors_of(adapter).items() if "lora_A" in name})
    stray = {"base_model.model.model.layers.9.mlp.up_proj.lora_A.weight": torch.zeros(4, 64)}
    assert "layers.9" in refusal(tensors={**tensors_of(adapter), **stray})
    assert not job.output.exists()

    broken = {name: tensor * float("nan") for name, tensor in tensors_of(adapter).items()}
    save_file(broken, tmp_path / "copy/adapter_model.safetensors")
    result = shardfit("export", "--adapters", tmp_path / "copy", check=False)
    assert "not finite" in only_error(result)
    assert not list(tmp_path.glob("copy-merged/*"))


def test_a_run_cannot_replace_the_adapter_that_it_starts_from(resume):
    job, adapter = resume()
    inside = shutil.copytree(adapter, job.output / "checkpoint-2")
    result = job.train(f"adapter_name_or_path={inside}", "overwrite_output_dir=true", check=False)
    assert result.returncode == 2
    assert "could replace" in only_error(result)
