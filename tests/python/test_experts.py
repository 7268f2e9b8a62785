"""Mixtures of experts, against transformers and peft."""

import functools
import json
import random
import shutil

import bitsandbytes.functional as bnb
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import checkpoints
import jobs
import oracle
import program
import stand_in
import tiny
import tiny_experts
from preference_jobs import PreferenceJob
from preference_oracle import Method
from program import only_error
from test_chat import generate, turns
from test_cuda_module import assert_sound, ledgers, on_cards  # noqa: F401
from test_families import Job
from test_long_rows import TILE, with_little_memory
from test_lora import assert_same_logits, export, tensors_of
from test_numerics import stopped
from tiny_experts import CONFIGS, load, tensors_in, trained_weights

pytestmark = pytest.mark.usefixtures("shardfit")

JITTER = {"SHARDFIT_STREAM_JITTER": "4"}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
RECOMPUTED = {"placement": "exact", "disable_gradient_checkpointing": False}
KEPT = {"placement": "exact", "disable_gradient_checkpointing": True}


@pytest.fixture(autouse=True)
def _oracle_knows_experts(monkeypatch):
    monkeypatch.setattr(oracle, "load", load)


@pytest.fixture(scope="module")
def model_of(assets, tmp_path_factory):
    """model_of(family, fused=False, lopsided=False) -> its folder"""

    @functools.cache
    def make(family, fused=False, lopsided=False):
        folder = tmp_path_factory.mktemp("model")
        model = tiny_experts.make_model(family)
        for name, weight in model.state_dict().items() if lopsided else ():
            if name.endswith("router.bias"):  # Two experts of one group get every token, and the rest none.
                weight[:2] = 12
        model.save_pretrained(folder, save_original_format=not fused)
        assets.tokenizer.save_pretrained(folder)
        return folder

    return make


@pytest.fixture
def job_on(assets, tmp_path_factory):
    def make(model, **keys):
        keys = {"model_name_or_path": str(model), "template": "chatml", "max_steps": 3, "report_to": "none", **keys}
        return Job(assets, tmp_path_factory.mktemp("job"), **keys)

    return make


def assert_matches(job, model, saved, router_loss=0.0):
    expected, figures = tiny_experts.train(model, job.recipe(), router_loss)
    jobs.assert_same_outcome(job.logged("loss"), job.logged("grad_norm"), trained_weights(saved), expected)
    for name in figures[0]:
        assert job.logged(name) == pytest.approx([step[name] for step in figures], rel=1e-5), name


# ---- Full tuning


def texts_of_lengths(assets, folder, lengths):
    """The keys of a job whose one step has rows of so many tokens."""
    words = [word for word in assets.tokenizer.batch_decode([[i] for i in range(300, 900)]) if word[1:].isalpha()]
    words = [word for word in words if word[0] == " " and len(assets.tokenizer.encode(word)) == 1]
    draw = random.Random(1)
    rows = [{"text": "".join(draw.choices(words, k=length - 1))} for length in lengths]
    (folder / "texts.json").write_text(json.dumps(rows))
    (folder / "dataset_info.json").write_text(
        json.dumps({"texts": {"file_name": "texts.json", "columns": {"prompt": "text"}}})
    )
    return {"dataset_dir": str(folder), "dataset": "texts", "packing": False, "per_device_train_batch_size": len(rows)}


@pytest.mark.parametrize(
    ("family", "fused"),
    [*((family, False) for family in CONFIGS), ("qwen3_moe", True), ("qwen3_5_moe_text", True), ("mixtral", True)],
)
def test_every_gradient_of_packed_rows_is_that_of_the_rows_apart(assets, model_of, job_on, tmp_path, family, fused):
    lengths = [2, 63, 64, 65, 300]  # The shortest that has a target.
    folder = model_of(family, fused)
    job = job_on(folder, **texts_of_lengths(assets, tmp_path, lengths), max_steps=1, max_grad_norm=0)
    job.set(stage="pt", adam_beta1=0, save_strategy="steps", save_steps=1)  # The first moment is then the gradient.
    job.train()

    assert [len(ids) for ids, _ in job.rows()] == lengths
    model = load(folder)
    loss, _ = tiny_experts.step_loss(model, job.rows())
    loss.backward()
    assert job.logged("loss") == pytest.approx([loss.item()], rel=jobs.LOSS_TOLERANCE)
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained(tmp_path / "gradients", save_original_format=not fused)
    stored = tensors_in(tmp_path / "gradients")
    found = checkpoints.state_of(job.output / "checkpoint-1")["first_moments"]
    assert found.keys() == {name for name in stored if "e_score" not in name}
    for name, gradient in found.items():
        assert (gradient - stored[name].flatten()).abs().max() <= 1e-5 * stored[name].abs().max(), name
    assert tensors_in(job.output).keys() == tensors_in(folder).keys()


@pytest.mark.parametrize("family", CONFIGS)
def test_a_family_trains_as_transformers_does_when_sharded_and_recomputed(model_of, job_on, family):
    job = job_on(model_of(family), ranks=2, stage=3, **RECOMPUTED)
    job.train(env=JITTER)
    assert job.read("plan.json")["ranks"][0]["recomputed_layers"] == 3
    job.assert_matches_oracle()


@pytest.mark.parametrize(
    ("stage", "ranks", "tier", "keys"),
    [(None, 1, None, KEPT), (1, 3, None, RECOMPUTED), (2, 2, "cpu", KEPT), (3, 2, "nvme", RECOMPUTED)],
)
def test_the_worst_routing_gives_the_same_curve_within_the_plan(model_of, job_on, tmp_path, stage, ranks, tier, keys):
    zero = tier and jobs.offload(tier, tmp_path if tier == "nvme" else None, weights=stage == 3)
    job = job_on(model_of("gpt_oss", lopsided=True), stage=stage, ranks=ranks, zero=zero, max_steps=4, **keys)
    job.train(env=JITTER)  # The fourth step has one row, so some ranks have none.
    job.assert_matches_oracle()
    assert job.logged("expert_imbalance") == [4] * 4
    assert job.logged("idle_experts") == [0.75] * 4
    results = job.read("train_results.json")
    for measured, planned in zip(results["measured_peak_bytes"], results["planned_peak_bytes"], strict=True):
        assert measured <= planned


@pytest.mark.parametrize("family", ["glm4_moe", "gpt_oss"])
def test_bf16_tracks_fp32(model_of, job_on, family):
    """Only in the loss: rounding flips some picks, in transformers too."""
    job = job_on(model_of(family), bf16=True)
    job.train()
    assert job.logged("loss") == pytest.approx(job.expected().losses, rel=0.003)
    before, after = tensors_in(model_of(family)), tensors_in(job.output)
    assert all(torch.equal(before[name], after[name]) for name in before if "e_score" in name)


def test_tiles_of_a_long_row_are_routed_each_by_itself(assets, model_of, job_on, tmp_path):
    keys = texts_of_lengths(assets, tmp_path, [2 * TILE + 70, 20]) | {"cutoff_len": 3 * TILE, "max_steps": 1}
    job = job_on(model_of("qwen3_moe"), **keys, moe_aux_loss_coef=0.5)
    job.set(stage="pt")
    job.train(*with_little_memory(job))
    assert job.read("plan.json")["tile_tokens"] == TILE
    assert_matches(job, load(model_of("qwen3_moe")), load(job.output), router_loss=0.5)


def test_several_passes_go_through_each_group_of_experts(assets, model_of, job_on, tmp_path):
    job = job_on(model_of("glm4_moe"), **texts_of_lengths(assets, tmp_path, [700, 600, 500, 400]), max_steps=1)
    job.set(stage="pt")
    least, most = (job.plan(*flags)["ranks"][0]["device_bytes"] for flags in (["--device-memory", "1MiB"], []))
    for budget in range(most, least, (least - most) // 32):
        plan = job.plan("--device-memory", budget)
        if plan["fits"] and plan["pass_tokens"] < plan["sweep_tokens"]:
            break
    else:
        pytest.fail("no budget gives a sweep of several passes")
    job.train("--device-memory", budget)
    job.assert_matches_oracle()


def test_dpo_follows_autograd_with_sinks_and_experts(assets, model_of, tmp_path):
    job = PreferenceJob(assets, tmp_path, Method(), model=model_of("gpt_oss"), max_steps=2)
    job.train()
    job.assert_follows(load(model_of("gpt_oss")))


def test_an_overflow_in_a_router_is_traced_to_it(model_of, job_on):
    job = job_on(model_of("qwen3_moe"))
    folder = job.own_copy("model_name_or_path")
    tiny.overwrite_weight(folder, "model.layers.2.mlp.gate.weight", 3, 3e38)
    assert "the router's logits of layer 2" in stopped(job)


def test_mxfp4_experts_are_trained_as_transformers_decodes_them_and_saved_whole(model_of, job_on, tmp_path):
    packed, decoded = (shutil.copytree(model_of("gpt_oss"), tmp_path / name) for name in ("packed", "decoded"))
    tiny_experts.replace_tensors(decoded, tiny_experts.pack_as_mxfp4(packed))
    job = job_on(packed, ranks=3, stage=3)
    job.train()
    assert_matches(job, load(decoded), load(job.output))
    assert "quantization_config" not in job.read("config.json")


def test_glms_layer_for_speculative_decoding_is_copied_through(model_of, job_on):
    job = job_on(model_of("glm4_moe"), max_steps=1)
    folder = job.own_copy("model_name_or_path")
    extra = {"model.layers.3.eh_proj.weight": torch.randn(4, 8)}
    tiny_experts.replace_tensors(folder, tensors_in(folder) | extra)
    job.train()
    assert all(torch.equal(tensors_in(job.output)[name], tensor) for name, tensor in extra.items())


def changed_in(result, folder):
    before, after = (dict(load(each).named_parameters()) for each in (folder, result))
    return [name for name in before if not torch.equal(before[name], after[name])]


@pytest.mark.parametrize(("family", "modules", "start"), [("qwen3_moe", "all", ""), ("mixtral", "mlp", "mlp.")])
def test_freeze_tuning_does_not_take_an_experts_number_for_a_layers(model_of, job_on, family, modules, start):
    folder = model_of(family)
    job = job_on(folder, finetuning_type="freeze", freeze_trainable_layers=1, freeze_trainable_modules=modules)
    job.train()
    names = [name for name, _ in load(folder).named_parameters()]
    assert changed_in(job.output, folder) == [name for name in names if name.startswith(f"model.layers.2.{start}")]


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_ratio_to_freeze_that_ends_among_the_experts_leaves_their_stack_whole(model_of, tmp_path, family):
    folder, rows = model_of(family), tmp_path / "rows.jsonl"
    sizes = {name: weight.numel() for name, weight in load(folder).named_parameters()}
    names = list(sizes)
    first = names.index(f"model.layers.2.{STACKS[0]}")
    ratio = (sum(sizes[name] for name in names[:first]) + 0.6 * sizes[names[first]]) / sum(sizes.values())
    rows.write_text(json.dumps({"query": "ba ba", "response": "ko ko"}) + "\n")
    flags = "--template chatml --device cpu --max_steps 1 --add_version false --report_to none --tuner_type full"
    flags += f" --torch_dtype float32 --learning_rate 0.01 --warmup_ratio 0 --freeze_parameters_ratio {ratio}"
    output = tmp_path / "output"
    program.run(
        "sft", "--model", folder, "--dataset", rows, "--output_dir", output, *flags.split(), env=jobs.ENVIRONMENT
    )
    assert changed_in(output / "checkpoint-1", folder) == names[first:]


# ---- The auxiliary loss


@pytest.mark.parametrize(
    ("family", "ranks", "stage", "batch"), [("qwen3_moe", 1, None, 6), ("qwen3_moe", 2, 3, 1), ("mixtral", 3, 2, 1)]
)
def test_the_auxiliary_loss_is_that_of_the_whole_step(model_of, job_on, family, ranks, stage, batch):
    batches = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 6 // (ranks * batch)}
    job = job_on(
        model_of(family), ranks=ranks, stage=stage, moe_aux_loss_coef=0.5, max_steps=4, **batches, **RECOMPUTED
    )
    job.train(env=JITTER)
    assert job.read("plan.json")["sweeps"] == batches["gradient_accumulation_steps"]
    assert_matches(job, load(model_of(family)), load(job.output), router_loss=0.5)


def test_the_auxiliary_loss_follows_fp16s_loss_scale(model_of, job_on):
    job = job_on(model_of("mixtral"), moe_aux_loss_coef=5, max_steps=1, fp16=True, stage=2)
    zero = json.loads((job.folder / "zero.json").read_text())
    (job.folder / "zero.json").write_text(json.dumps(zero | {"fp16": {"enabled": True, "loss_scale": 256}}))
    job.train()
    expected, _ = tiny_experts.train(load(model_of("mixtral")), job.recipe(), 5)
    assert expected.grad_norms[0] > 1.5 * job.expected().grad_norms[0]
    assert job.logged("grad_norm") == pytest.approx(expected.grad_norms, rel=0.03)


def test_a_config_that_asks_for_the_auxiliary_loss_gets_it_unless_the_job_says_otherwise(model_of, job_on):
    job = job_on(model_of("mixtral"), max_steps=1, overwrite_output_dir=True)
    tiny_experts.change_config(job.own_copy("model_name_or_path"), output_router_logits=True, router_aux_loss_coef=0.2)
    assert "output_router_logits" in job.train().stderr
    [with_it], [auxiliary] = job.logged("loss"), job.logged("aux_loss")
    job.set(moe_aux_loss_coef=0)
    job.train()
    assert job.logged("loss") == pytest.approx([with_it - 0.2 * auxiliary])
    assert not job.logged("aux_loss")


# ---- LoRA


def with_adapter(model, adapter):
    return peft.PeftModel.from_pretrained(load(model), adapter, is_trainable=True)


def save_adapter(model, folder, **settings):
    torch.manual_seed(3)
    tuned = peft.get_peft_model(load(model), peft.LoraConfig(task_type="CAUSAL_LM", r=3, lora_alpha=10, **settings))
    for weight in filter(lambda weight: weight.requires_grad, tuned.parameters()):
        weight.data += 0.02 * torch.randn_like(weight)
    tuned.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "settings", "keys"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}, {"ranks": 2, "stage": 3, **RECOMPUTED}),
        ("qwen2_moe", {"target_modules": "all-linear"}, KEPT),
        ("glm4_moe", {"target_modules": "all-linear"}, RECOMPUTED),
        ("mixtral", {"target_modules": ["q_proj", "gate"], "target_parameters": STACKS[1:]}, KEPT),
        ("mixtral", {"target_modules": [], "target_parameters": STACKS[:1]}, KEPT),
        ("qwen3_5_moe_text", {"target_modules": "all-linear", "target_parameters": STACKS}, RECOMPUTED),
        ("gpt_oss", {"target_modules": ["v_proj"], "target_parameters": STACKS}, {"ranks": 3, "stage": 2}),
    ],
)
def test_lora_matches_peft_and_so_does_the_merged_model(shardfit, model_of, job_on, tmp_path, family, settings, keys):
    model = model_of(family)
    adapter = save_adapter(model, tmp_path / "adapter", **settings)
    job = job_on(model, finetuning_type="lora", adapter_name_or_path=str(adapter), **keys)
    job.train()
    assert tensors_of(job.output).keys() == tensors_of(adapter).keys()
    assert_matches(job, with_adapter(model, adapter), with_adapter(model, job.output))
    merged = export(shardfit, job.output, tmp_path / "merged")
    assert tensors_in(merged).keys() == tensors_in(model).keys()
    assert_same_logits(load(merged), with_adapter(model, job.output))


@pytest.mark.parametrize(("family", "fused"), [("qwen3_moe", False), ("gpt_oss", True)])
def test_qlora_is_lora_on_what_bitsandbytes_makes_of_all_but_the_router(model_of, job_on, tmp_path, family, fused):
    model = model_of(family, fused)
    adapter = save_adapter(model, tmp_path / "adapter", target_modules=["q_proj"], target_parameters=STACKS)
    rounded = shutil.copytree(model, tmp_path / "rounded")
    tensors = tensors_in(model)
    for name in [name for name in tensors if name.endswith(("_proj", "_proj.weight"))]:
        tensors[name] = bnb.dequantize_4bit(
            *bnb.quantize_4bit(tensors[name].flatten(0, -2), blocksize=64, quant_type="nf4")
        ).view_as(tensors[name])
    tiny_experts.replace_tensors(rounded, tensors)
    job = job_on(model, ranks=2, stage=3, finetuning_type="lora", adapter_name_or_path=str(adapter))
    job.set(quantization_bit=4, double_quantization=False)
    job.train()
    assert_matches(job, with_adapter(rounded, adapter), with_adapter(rounded, job.output))


def shapes_in(adapter):
    return {name: tensor.shape for name, tensor in tensors_of(adapter).items()}


@pytest.mark.parametrize(
    ("family", "targets", "settings"),
    [
        ("glm4_moe", "q_proj,gate_proj,up_proj,down_proj", {}),
        ("qwen2_moe", "q_proj,gate_proj,up_proj,down_proj", {}),
        ("mixtral", "w1,w2,w3,gate", {}),
        ("qwen3_5_moe_text", "gate_proj,up_proj,down_proj", {}),
        ("qwen3_5_moe_text", "all", {"target_modules": "all-linear"}),
        ("gpt_oss", "gate_up_proj,down_proj,o_proj", {"target_modules": ["o_proj"], "target_parameters": STACKS}),
    ],
)
def test_targets_mean_what_they_mean_to_peft(model_of, job_on, tmp_path, family, targets, settings):
    job = job_on(model_of(family), finetuning_type="lora", lora_target=targets, lora_rank=3, lora_alpha=10, max_steps=1)
    job.train()
    theirs = save_adapter(model_of(family), tmp_path, **({"target_modules": targets.split(",")} | settings))
    assert shapes_in(job.output) == shapes_in(theirs)
    shutil.copy(theirs / "adapter_model.safetensors", job.output)
    assert_same_logits(with_adapter(model_of(family), job.output), with_adapter(model_of(family), theirs))


def test_all_leaves_out_the_experts_and_the_router_also_when_peft_loads_it(model_of, job_on):
    job = job_on(model_of("glm4_moe"), finetuning_type="lora", lora_target="all", lora_dropout=0.1, max_steps=1)
    job.train()
    names = tensors_of(job.output).keys()
    assert any("shared_experts" in name for name in names)
    assert not any(".experts." in name or ".gate." in name for name in names)
    assert len(trained_weights(with_adapter(model_of("glm4_moe"), job.output))) == len(names)


def test_an_adapter_with_matrices_for_each_expert_is_merged_as_its_arithmetic_says(shardfit, model_of, tmp_path):
    """As peft saved them under transformers 4."""
    model = model_of("mixtral")
    torch.manual_seed(1)
    expected, pairs = tensors_in(model), {}
    for name, weight in expected.items():
        if ".experts." in name or name.endswith(".gate.weight"):
            a, b = torch.randn(2, weight.shape[1]), torch.randn(weight.shape[0], 2)
            module = "base_model.model." + name.removesuffix(".weight")
            pairs |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            weight += 0.25 * b @ a
    save_file(pairs, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 0.5, "base_model_name_or_path": str(model)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    torch.testing.assert_close(tensors_in(export(shardfit, tmp_path, tmp_path / "merged")), expected)


@pytest.mark.parametrize("keys", [{}, {"finetuning_type": "lora", "lora_target": "gate_proj,up_proj,down_proj"}])
def test_a_run_resumes_on_another_number_of_ranks(model_of, job_on, keys):
    keys = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "moe_aux_loss_coef": 0.1, **keys}
    whole = job_on(model_of("qwen3_moe"), **keys)
    whole.train()
    resumed = job_on(model_of("qwen3_moe"), ranks=2, stage=3, **keys)
    checkpoints.copy_until(2, whole.output, resumed.output)
    assert "checkpoint-2" in resumed.train().stderr
    assert resumed.logged("loss") == pytest.approx(whole.logged("loss"), rel=jobs.LOSS_TOLERANCE)
    jobs.assert_same_weights(checkpoints.weights_in(resumed.output), checkpoints.weights_in(whole.output))


def test_ms_swifts_keys_reach_the_experts_and_the_router(assets, model_of, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"query": "ba ba", "response": "ko ko"}) + "\n")
    flags = "--template chatml --device cpu --max_steps 1 --add_version false --report_to none --lora_dropout 0"
    flags += " --target_modules all-linear all-router --router_aux_loss_coef 0.1 --target_parameters " + STACKS[0]
    model, output = model_of("qwen3_moe"), tmp_path / "output"
    program.run(
        "sft", "--model", model, "--dataset", rows, "--output_dir", output, *flags.split(), env=jobs.ENVIRONMENT
    )
    [adapter] = output.glob("checkpoint-*")
    assert json.loads((adapter / "adapter_config.json").read_text())["target_parameters"] == [
        STACKS[0],
        "mlp.gate.weight",
    ]
    assert len(trained_weights(with_adapter(model, adapter))) == len(load_file(adapter / "adapter_model.safetensors"))
    assert "aux_loss" in (output / "logging.jsonl").read_text()


# ---- Generation


@pytest.mark.parametrize("family", CONFIGS)
def test_chat_answers_as_transformers_does(model_of, tmp_path, family):
    adapter = save_adapter(model_of(family), tmp_path, target_modules=["q_proj"], target_parameters=STACKS)
    writer = tiny.Writer(3)
    flags = ["--template", "chatml", "--max_new_tokens", 8, "--repetition_penalty", 3]
    model = with_adapter(model_of(family), adapter).eval()
    for answer in turns(adapter, *flags, lines=[writer.text(2, 2), writer.text(40, 40)]):
        assert answer["output_ids"] == generate(model, answer["input_ids"], 8, 3.0)


# ---- GPUs


@pytest.mark.skipif(**stand_in.NOT_BUILT)
@pytest.mark.parametrize(
    ("family", "ranks", "keys"),
    [
        ("gpt_oss", 2, {"stage": 3, "moe_aux_loss_coef": 0.1}),
        (
            "glm4_moe",
            1,
            {"finetuning_type": "lora", "lora_target": "gate_proj,up_proj,down_proj", "quantization_bit": 4},
        ),
    ],
)
def test_a_step_on_a_card_waits_only_for_its_sums(model_of, job_on, on_cards, family, ranks, keys):  # noqa: F811
    job = job_on(model_of(family), ranks=ranks, bf16=True, **keys)
    cards = on_cards(ranks, "train", job.file).cards
    assert_sound(cards, job.output)
    assert all(card.steps()[-1].calls["GroupedProduct"] > 0 for card in cards)


def plan_30b(*flags):
    return program.plan("examples/qwen3_30b/job.yaml", *flags, cwd=program.ROOT, env=jobs.ENVIRONMENT)


def test_full_tuning_of_the_large_qwens_fits_one_node_with_nothing_offloaded():
    qwen3 = plan_30b("--gpus", "8xH100-80GB")
    qwen3_5 = plan_30b("--gpus", "8xH200", "model_name_or_path=tests/fixtures/plans/qwen3_5_35b")
    assert (qwen3["parameters"], qwen3_5["parameters"]) == (30_532_122_624, 34_660_610_688)
    for planned in (qwen3, qwen3_5):
        assert (planned["fits"], planned["offloaded_fraction"], planned["longest_row"]) == (True, 0, 4096)
    [ring] = [buffer["bytes"] for buffer in qwen3["buffers"] if buffer["name"] == "weight_ring"]
    assert ring < 2 * 128 * 3 * 768 * 2048  # Both slots together hold less than one layer's experts.


@pytest.mark.parametrize("targets", ["all", "all,gate_proj,up_proj,down_proj"])
def test_qlora_of_qwen3_30b_fits_24_gib(targets):
    planned = plan_30b("--gpus", "24GiB", "finetuning_type=lora", "quantization_bit=4", f"lora_target={targets}")
    assert planned["fits"]
    assert targets != "all" or planned["offloaded_fraction"] <= 0.2


# ---- Refusals


@pytest.mark.parametrize(
    ("family", "config", "keys", "words"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 8}, {}, "num_experts_per_tok is 8"),
        ("qwen3_moe", {"num_experts": 7, "num_local_experts": 5}, {}, "disagrees"),
        ("qwen3_moe", {"mlp_only_layers": []}, {}, "lack tensor model.layers.1.mlp."),
        ("mixtral", {"router_jitter_noise": 0.1}, {}, "router_jitter_noise"),
        ("mixtral", {"hidden_act": "gelu_new"}, {}, "hidden_act"),
        ("glm4_moe", {"n_group": 5}, {}, "n_group is 5"),
        ("glm4_moe", {}, {"moe_aux_loss_coef": 0.1}, "no auxiliary loss"),
        ("qwen3_moe", {}, {"finetuning_type": "lora", "lora_target": "up_proj"}, "up_proj but not gate_proj"),
        ("mixtral", {}, {"finetuning_type": "lora", "lora_target": "w2", "lora_dropout": 0.1}, "Set lora_dropout to 0"),
        ("mixtral", {}, {"finetuning_type": "lora", "additional_target": "experts"}, "experts cannot be trained whole"),
    ],
)
def test_what_cannot_work_is_refused_by_name(model_of, job_on, family, config, keys, words):
    job = job_on(model_of(family), **keys)
    tiny_experts.change_config(job.own_copy("model_name_or_path"), **config)
    assert words in only_error(job.train(check=False))
