"""Qwen3.5 against transformers, which takes one row at a time. test_families.py and test_chat.py cover it too."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import jobs
import oracle
import program
import tiny
import tiny_families
from program import SHARED, needs_shared
from test_chat import generate, turns
from test_families import Job, change_config, train
from test_long_rows import TILE, with_little_memory
from test_lora import assert_matches_peft, assert_same_logits, loop, trained_weights
from test_quantization import four_bit_base

pytestmark = pytest.mark.usefixtures("shardfit")

CONFIG = tiny_families.CONFIGS["qwen3_5"]
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 64}
LENGTHS = [1, 63, 64, 65, 300]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


def load(folder):
    whole = "vision_config" in AutoConfig.from_pretrained(folder).to_dict()
    kind = AutoModelForImageTextToText if whole else AutoModelForCausalLM
    model, info = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    return model


@pytest.fixture(autouse=True)
def _oracle_loads_the_whole_model(monkeypatch):
    monkeypatch.setattr(oracle, "load", load)


@pytest.fixture(scope="module")
def text_model(assets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    tiny_families.save_model(CONFIG, folder)
    assets.tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def published_model(assets, text_model, tmp_path_factory):
    """As on the hub: with a tower, layers for speculative decoding and heads of 256, in bf16 but for some vectors."""
    folder = tmp_path_factory.mktemp("published")
    text = json.loads(json.dumps(CONFIG)) | {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=TOWER | {"num_position_embeddings": 4})
    torch.manual_seed(7)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(0, 0.08)
    tiny_families.awaken_delta_nets(model)
    tensors = {name: weight.detach() for name, weight in model.named_parameters()} | {
        "mtp.fc.weight": torch.randn(64, 128)
    }
    wide = ("A_log", "linear_attn.norm.weight")
    tensors = {name: tensor if name.endswith(wide) else tensor.bfloat16() for name, tensor in tensors.items()}
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    assets.tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def make(assets, text_model, tmp_path_factory):
    def job(model=text_model, **keys):
        return Job(assets, tmp_path_factory.mktemp("job"), **{"model_name_or_path": str(model), "max_steps": 3, **keys})

    return job


def rows_of(lengths, folder):
    """The keys of a job whose every step has rows of just these lengths."""
    letters = "0123568#%&"  # The tokenizer joins none of these.
    draws = torch.Generator().manual_seed(1)
    texts = ["".join(letters[i] for i in torch.randint(len(letters), [n], generator=draws)) for n in lengths]
    (folder / "rows.json").write_text(json.dumps([{"instruction": text[:1], "output": text[1:]} for text in texts]))
    return {"dataset": str(folder / "rows.json"), "template": "empty", "cutoff_len": max(lengths)}


def stored(folder):
    return load_file(folder / "model.safetensors")


def test_packed_rows_have_the_loss_and_every_gradient_that_each_has_alone(make, text_model, tmp_path):
    # With no momentum and an epsilon that dwarfs the second moment, AdamW subtracts the gradient itself.
    plain = {"adam_beta1": 0.0, "adam_epsilon": 1e9, "learning_rate": 1e12, "weight_decay": 0, "max_grad_norm": 0}
    job = make(max_steps=1, **plain, **rows_of([*LENGTHS, 130], tmp_path))
    rows = job.rows()
    assert sorted(len(ids) for ids, _ in rows if len(ids) > 1) == [63, 64, 65, 130, 300]
    job.train()
    assert job.read("plan.json")["pass_tokens"] >= sum(LENGTHS)

    model = load(text_model)
    loss = oracle.mean_loss(model, [row for row in rows if len(row[0]) > 1])
    loss.backward()
    assert job.logged("loss") == pytest.approx([loss.item()], rel=1e-6)
    after = job.weights()
    for name, weight in model.named_parameters():
        found = (weight.detach() - after[name]) / 1e3
        assert (found - weight.grad).abs().max() < 1e-5 * weight.grad.abs().max(), name


PLACEMENTS = {
    "stage 1, kept": (2, 1, None, False),
    "stage 2 on the host, recomputed": (3, 2, "cpu", True),
    "stage 3 on the disk, kept": (2, 3, "nvme", False),
}


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_the_placement_changes_the_curve_by_rounding_only(make, tmp_path, placement):
    ranks, stage, tier, recompute = PLACEMENTS[placement]
    zero = tier and jobs.offload(tier, tmp_path if tier == "nvme" else None, weights=stage == 3)
    job = make(ranks=ranks, stage=stage, zero=zero, dataset="chats,long", cutoff_len=200)
    train(job, recompute=recompute)
    job.assert_matches_oracle()
    results = job.read("train_results.json")
    assert all(map(int.__le__, results["measured_peak_bytes"], results["planned_peak_bytes"]))


def test_a_long_row_in_tiles_keeps_its_state_from_tile_to_tile(make, tmp_path):
    job = make(stage=3, max_steps=2, per_device_train_batch_size=1, **rows_of([2 * TILE + 70], tmp_path))
    job.train(*with_little_memory(job))
    assert job.read("plan.json")["tile_tokens"] == TILE < len(job.rows()[0][0])
    job.assert_matches_oracle()


def test_a_run_resumes_on_other_ranks(make):
    whole = make(save_strategy="steps", save_steps=2)
    whole.train()
    resumed = make(ranks=2, stage=3, resume_from_checkpoint=str(whole.output / "checkpoint-2"))
    resumed.train()
    jobs.assert_same_weights(resumed.weights(), whole.weights())


def test_the_portable_form_trains_alike(make):
    job = make()
    job.train(env={"SHARDFIT_PORTABLE_OPS": "1"})
    job.assert_matches_oracle()


def test_bf16_tracks_fp32(make):
    job = make(bf16=True, max_steps=5)
    job.train()
    job.assert_tracks_oracle()


def test_the_diagnosis_names_the_tensor_within_a_delta_net(make):
    job = make()
    folder = job.own_copy("model_name_or_path")
    [name] = [name for name in stored(folder) if name.endswith("layers.1.linear_attn.A_log")]
    tiny.overwrite_weight(folder, name, 2, 100.0)  # Its exp is infinite, and the state's decay 0.
    error = program.only_error(job.train(check=False))
    assert "layer 1" in error and ("DeltaNet" in error or "delta rule" in error)


def test_the_published_layout_trains_and_keeps_what_training_does_not_use(make, published_model):
    job = make(published_model, ranks=2, stage=3)
    job.train()
    job.assert_matches_oracle()
    before, after = stored(published_model), stored(job.output)
    assert after.keys() == before.keys()
    unused = [name for name in before if name.startswith(("mtp.", "model.visual."))]
    assert "mtp.fc.weight" in unused and all(torch.equal(after[name], before[name]) for name in unused)


def test_the_vectors_that_were_fp32_are_saved_so_from_bf16(make, published_model):
    job = make(published_model, bf16=True, learning_rate=0, max_steps=1)
    job.train()
    before = stored(published_model)
    rounded = {name: tensor.bfloat16().to(tensor.dtype) for name, tensor in before.items()}
    torch.testing.assert_close(stored(job.output), rounded, rtol=0, atol=0)


def test_qlora_matches_peft_over_bitsandbytes(make, text_model, tmp_path):
    torch.manual_seed(3)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(load(text_model), config).save_pretrained(tmp_path)
    job = make(finetuning_type="lora", quantization_bit=4, adapter_name_or_path=str(tmp_path), ranks=2, stage=3)
    job.train()
    expected = loop(
        peft.PeftModel.from_pretrained(four_bit_base(text_model), tmp_path, is_trainable=True), job.recipe()
    )
    saved = trained_weights(peft.PeftModel.from_pretrained(load(text_model), job.output, is_trainable=True))
    jobs.assert_same_outcome(job.logged("loss"), job.logged("grad_norm"), saved, expected)


@pytest.mark.parametrize("targets", [ATTENTION + DELTA_NET + MLP, ["in_proj_z", "in_proj_a", "q_proj"]])
def test_lora_matches_peft_step_for_step(make, published_model, tmp_path, targets):
    torch.manual_seed(3)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(load(published_model), config).save_pretrained(tmp_path)
    job = make(published_model, finetuning_type="lora", adapter_name_or_path=str(tmp_path), ranks=2, stage=3)
    job.train()
    assert_matches_peft(job, tmp_path)


@pytest.mark.parametrize("layout", ["text_model", "published_model"])
def test_all_means_every_linear_layer_of_the_decoder_and_export_merges_them(make, request, tmp_path, layout):
    model = request.getfixturevalue(layout)
    job = make(model, finetuning_type="lora", lora_target="all", learning_rate=0.03)
    job.train()
    adapted = peft.PeftModel.from_pretrained(load(model), job.output)
    adapters = {name: weight for name, weight in adapted.named_parameters() if "lora_B" in name}
    assert sorted(name.split(".")[-4] for name in adapters) == sorted(ATTENTION + 3 * DELTA_NET + 4 * MLP)
    assert all(weight.any() for weight in adapters.values())

    flags = ["--model_name_or_path", model, "--adapter_name_or_path", job.output]
    program.run("export", *flags, "--export_dir", tmp_path / "wide", "--infer_dtype", "float32", env=jobs.ENVIRONMENT)
    assert_same_logits(load(tmp_path / "wide"), adapted)
    program.run("export", *flags, "--export_dir", tmp_path / "plain", env=jobs.ENVIRONMENT)
    before, after = stored(model), stored(tmp_path / "plain")
    assert {name: tensor.dtype for name, tensor in after.items()} == {name: t.dtype for name, t in before.items()}
    assert all(torch.equal(after[name], before[name]) for name in before if "proj" not in name)


def test_chat_starts_its_state_again_when_the_conversation_changes(text_model):
    writer = tiny.Writer(5)
    lines = [writer.text(80, 80), writer.text(3, 3), "clear", writer.text(4, 4)]
    answers = turns(text_model, "--template", "chatml", "--max_new_tokens", 9, "--repetition_penalty", 3, lines=lines)
    model = load(text_model)
    assert len(answers) == 3 and answers[2]["cached_tokens"] == 0
    for answer in answers:
        assert answer["output_ids"] == generate(model, answer["input_ids"], 9, 3.0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"linear_conv_kernel_dim": 5}, "a convolution of more than 4 tokens"),
        ({"linear_num_value_heads": 3}, "a multiple of linear_num_key_heads"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "its convolution"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"layer_types": ["linear_attention"]}, "lists 1 layer"),
        ({"layer_types": ["sliding_attention"] * 4}, "neither linear_attention nor full_attention"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(make, change, words):
    job = make()
    change_config(job.own_copy("model_name_or_path"), **change)
    assert words in program.only_error(job.train(check=False))


def test_the_example_plans_on_one_card():
    plan = program.plan("examples/qwen3_5/job.yaml", "--gpus", "1x4090", cwd=program.ROOT)
    assert plan["fits"] and plan["offloaded_fraction"] == 0


@needs_shared
@pytest.mark.parametrize("name", ["Qwen3.5-2B", "Qwen3.5-9B", "Qwen3.6-27B"])
def test_a_published_model_is_planned_with_the_parameters_of_its_decoder(make, tmp_path, name):
    shutil.copyfile(SHARED / "corpus/models" / name / "config.json", tmp_path / "config.json")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path).text_config)
    plan = program.plan(make(tmp_path, bf16=True, stage=3).file, "--gpus", "8xH100", env=jobs.ENVIRONMENT)
    assert plan["parameters"] == sum(weight.numel() for weight in model.parameters())
    assert plan["offloaded_fraction"] == 0
