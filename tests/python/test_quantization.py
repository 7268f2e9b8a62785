"""QLoRA, int8 and FP8, against bitsandbytes, transformers and peft."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

import bitsandbytes.functional as bnb
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import jobs
import oracle
import program
from program import only_error
from test_chat import generate, turns
from test_lora import JITTER, PROBE, export, loop, make_adapter, trained_weights  # noqa: F401

PACK_WEIGHTS = program.PROGRAM.parent / "tests/cpp/pack_weights"
QLORA = {"finetuning_type": "lora", "quantization_bit": 4, "max_steps": 3}
DOWN = "model.layers.1.mlp.down_proj.weight"

pytestmark = [
    pytest.mark.usefixtures("shardfit"),
    pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`"),
]


def records_by_bitsandbytes(weight, code, nested):
    """Its codes and scales, laid out as src/base/format.h says."""

    def raw(tensor):
        return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()

    if code == "int8":
        codes, scales, _ = bnb.int8_vectorwise_quant(weight.float())
        padding = bytes(-weight.shape[1] % 4)
        return b"".join(raw(scale) + raw(row) + padding for scale, row in zip(scales, codes, strict=True))
    codes, state = bnb.quantize_4bit(weight, blocksize=64, quant_type=code, compress_statistics=nested)
    blocks = torch.nn.functional.pad(codes.view(-1), (0, -codes.numel() % 32)).view(-1, 32)
    if not nested:
        return raw(torch.cat([state.absmax.view(-1, 1).view(torch.uint8), blocks], 1))
    parts = zip(state.state2.absmax, state.absmax.split(256), blocks.split(256), strict=True)
    return b"".join(raw(f) + raw(state.offset) + raw(scales).ljust(256, b"\0") + raw(run) for f, scales, run in parts)


@pytest.mark.parametrize(("code", "nested"), [("nf4", True), ("nf4", False), ("fp4", True), ("int8", False)])
def test_the_bytes_are_bitsandbytes_own(tmp_path, code, nested):
    """SHARDFIT_TEST_WEIGHTS may name a real model's safetensors file."""
    file = Path(os.environ.get("SHARDFIT_TEST_WEIGHTS", tmp_path / "weights.safetensors"))
    if not file.exists():
        torch.manual_seed(0)
        shapes = {"whole_proj": (256, 128), "ragged_proj": (259, 131), "tiny_proj": (3, 7), "wide_proj": (96, 1024)}
        weights = {name: torch.randn(shape) * torch.rand(shape[0], 1) for name, shape in shapes.items()}
        weights["wide_proj"][5, 64:256] = 0
        save_file(weights | {f"{name}.bf16": weight.bfloat16() for name, weight in weights.items()}, file)
    subprocess.run([PACK_WEIGHTS, file, code, "nested" if nested else "plain", tmp_path], check=True)
    matrices = {name: weight for name, weight in load_file(file).items() if "_proj" in name and weight.ndim == 2}
    assert matrices
    differing = [
        n for n, w in matrices.items() if (tmp_path / n).read_bytes() != records_by_bitsandbytes(w, code, nested)
    ]
    assert not differing


def four_bit_base(folder, code="nf4", nested=True, **settings):
    """Left in training mode: otherwise bitsandbytes takes a bf16 kernel on some processors."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=code,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_compute_dtype=torch.float32,
        **settings,
    )
    options = {"dtype": torch.float32, "device_map": "cpu", "quantization_config": config}
    return AutoModelForCausalLM.from_pretrained(folder, **options).train()


def adapted(base, adapter):
    return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True).train()


@functools.cache
def peft_qlora(recipe, adapter, code, nested):
    model = adapted(four_bit_base(recipe.model, code, nested), adapter)
    return loop(model, recipe), model


@pytest.fixture
def qlora(make_job, make_adapter):  # noqa: F811
    """qlora(**make_job's) -> a job that starts from an adapter of peft's."""

    def make(model="llama", **keys):
        job = make_job(model, **{**QLORA, **keys})
        job.set(adapter_name_or_path=str(make_adapter(job.keys["model_name_or_path"])))
        return job

    return make


def expected_of(job):
    code, nested = job.keys.get("quantization_type", "nf4"), job.keys.get("double_quantization", True)
    return peft_qlora(job.recipe(), job.keys["adapter_name_or_path"], code, nested)


def assert_follows(job, expected):
    saved = trained_weights(adapted(oracle.load(job.assets.model("llama")), job.output))
    jobs.assert_same_outcome(job.logged("loss"), job.logged("grad_norm"), saved, expected)


def saved_copy(model, source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    model.save_pretrained(folder)
    return folder


def with_weights(source, folder, tensors, **config):
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def refusal(job, *flags):
    result = job.train(*flags, check=False)
    assert result.returncode == 2, result.stderr
    return only_error(result)


@pytest.mark.parametrize(
    ("stage", "ranks", "offload", "shared"),
    [(None, 1, None, 1), (2, 2, None, 1), (3, 2, None, 1), (3, 3, None, 0), (3, 2, "cpu", 1), (3, 1, "nvme", 1)],
)
def test_qlora_is_pefts_on_bitsandbytes_in_every_stage_and_tier(qlora, tmp_path, stage, ranks, offload, shared):
    zero = offload and jobs.offload(offload, tmp_path if offload == "nvme" else None, weights=True)
    job = qlora(stage=stage, ranks=ranks, zero=zero, **({"placement": "exact"} if offload else {}))
    job.train(env={**JITTER, "SHARDFIT_SHARED_MEMORY": shared})
    assert_follows(job, expected_of(job)[0])
    (frozen,) = [buffer for buffer in job.read("plan.json")["buffers"] if buffer["name"] == "frozen"][:1]
    assert frozen["tier"] == {None: "device", "cpu": "host", "nvme": "disk"}[offload]


def test_peft_loads_the_adapter_on_bitsandbytes_base_and_chat_and_export_work(qlora, shardfit, tmp_path):
    job = qlora(quantization_type="fp4", double_quantization=False)
    job.train()
    expected, trained_by_peft = expected_of(job)
    assert_follows(job, expected)
    model = job.keys["model_name_or_path"]
    loaded = adapted(four_bit_base(model, "fp4", False), job.output)
    torch.testing.assert_close(loaded(PROBE).logits, trained_by_peft(PROBE).logits, rtol=0, atol=1e-4)

    (answer,) = turns(job.file, "--temperature", 0, "--max_new_tokens", 8, lines=["ba ko"])
    assert answer["output_ids"] == generate(loaded, answer["input_ids"], 8)

    # As with the peers, the adapter is merged into the weights as they were.
    shardfit("export", job.file, f"adapter_name_or_path={job.output}", f"export_dir={tmp_path}/merged")
    unquantised = adapted(oracle.load(model), job.output)
    torch.testing.assert_close(
        oracle.load(tmp_path / "merged")(PROBE).logits, unquantised(PROBE).logits, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_qlora_in_16_bits_tracks_fp32(qlora, precision):
    job = qlora("qwen2", stage=3, ranks=2, **{precision: True})
    job.train(env={"SHARDFIT_SHARED_MEMORY": 0})
    assert job.logged("loss") == pytest.approx(expected_of(job)[0].losses, rel=0.002)


def test_a_bnb_4bit_checkpoint_is_read_as_it_is(qlora, shardfit, tmp_path):
    job = qlora(stage=3, ranks=2)
    job.train()
    source = job.keys["model_name_or_path"]
    losses = job.logged("loss")
    saved = saved_copy(four_bit_base(source, bnb_4bit_quant_storage=torch.bfloat16), source, tmp_path / "bnb")
    job.set(model_name_or_path=str(saved), quantization_bit=None, overwrite_output_dir=True)
    job.train()
    assert job.logged("loss") == losses

    merged = export(shardfit, job.output, tmp_path / "merged")
    assert "quantization_config" not in json.loads((merged / "config.json").read_text())
    wanted = adapted(four_bit_base(source), job.output)(PROBE).logits
    torch.testing.assert_close(oracle.load(merged)(PROBE).logits, wanted, rtol=0, atol=1e-4)

    job.set(finetuning_type="full", adapter_name_or_path=None)
    assert "Set finetuning_type to lora" in refusal(job)


def test_the_modules_that_a_checkpoint_spares_stay_whole(qlora, tmp_path):
    job = qlora()
    source, recipe = job.keys["model_name_or_path"], job.recipe()
    base = four_bit_base(source, nested=False, llm_int8_skip_modules=["lm_head", "model.layers.2.mlp", "k_proj"])
    job.set(model_name_or_path=str(saved_copy(base, source, tmp_path / "bnb")))
    assert "its matrices stay NF4," in job.train().stderr
    assert_follows(job, loop(adapted(base, job.keys["adapter_name_or_path"]), recipe))


@pytest.mark.parametrize(
    ("suffix", "change", "words"),
    [
        (".absmax", None, "lacks"),
        (".nested_absmax", lambda scales: scales.repeat(2), "does not fit"),
        (".nested_absmax", lambda scales: scales * torch.nan, "not finite"),
        (".quant_map", lambda codes: codes.flip(0), "other codes"),
        (".quant_state.bitsandbytes__nf4", lambda text: text[:-9].clone(), "no valid quant_state"),
    ],
)
def test_a_damaged_bnb_checkpoint_is_refused(make_job, tmp_path, suffix, change, words):
    job = make_job(**QLORA)
    source = job.keys["model_name_or_path"]
    file = saved_copy(four_bit_base(source), source, tmp_path / "bnb") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    stored = tensors.pop(DOWN + suffix)
    save_file(tensors | ({DOWN + suffix: change(stored)} if change else {}), file)
    message = refusal(job, f"model_name_or_path={file.parent}")
    assert words in message and "model.safetensors" in message


def test_int8_is_lora_on_the_rounded_weights_whether_made_here_or_read(qlora, tmp_path):
    job = qlora(quantization_bit=8, stage=3, ranks=2, overwrite_output_dir=True)
    source = Path(job.keys["model_name_or_path"])
    model, stored = oracle.load(source), load_file(source / "model.safetensors")
    for name, weight in model.named_parameters():
        if "_proj" in name:
            codes, scales, _ = bnb.int8_vectorwise_quant(weight.data)
            weight.data = bnb.int8_vectorwise_dequant(codes, scales)
            marks = {name + "_format": torch.tensor(0, dtype=torch.uint8), name.replace("weight", "SCB"): scales}
            stored |= {name: codes, **marks}
    expected = loop(adapted(model, job.keys["adapter_name_or_path"]), job.recipe())
    job.train()
    assert_follows(job, expected)
    config = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    folder = with_weights(source, tmp_path / "int8", stored, quantization_config=config)
    job.train(f"model_name_or_path={folder}", "quantization_bit=null")
    assert_follows(job, expected)


@pytest.mark.parametrize(
    ("block", "suffix", "config"),
    [
        ((32, 16), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [32, 16]}),
        ((1, 4096), "_scale", {"quant_method": "compressed-tensors", "format": "float-quantized"}),
    ],
)
def test_an_fp8_checkpoint_trains_as_its_decoded_weights_do(make_job, tmp_path, block, suffix, config):
    job = make_job(max_steps=2)
    source = Path(job.keys["model_name_or_path"])
    decoded, coded = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    for name, weight in list(decoded.items()):
        if "_proj" in name:
            scales = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
            each = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
            each = each[: weight.shape[0], : weight.shape[1]]
            coded |= {name: (weight / each).to(torch.float8_e4m3fn), name + suffix: scales}
            decoded[name] = coded[name].float() * each
    job.train(f"model_name_or_path={with_weights(source, tmp_path / 'fp8', coded, quantization_config=config)}")
    assert "quantization_config" not in job.read("config.json")
    job.set(model_name_or_path=str(with_weights(source, tmp_path / "decoded", decoded)))
    job.assert_matches_oracle()


def test_ms_swifts_flags_give_the_same_base(assets, shardfit):
    common = ("--model", assets.model("llama"), "--device", "cpu", "--max_length", 64)

    def reasons(*flags):
        return " ".join(program.plan("sft", *common, *flags)["reasons"])

    assert "NF4 with double" in reasons(
        "--quant_method", "bnb", "--quant_bits", 4, "--bnb_4bit_compute_dtype", "bfloat16"
    )
    assert "as FP4," in reasons(
        "--quantization_bit", 4, "--bnb_4bit_quant_type", "fp4", "--bnb_4bit_use_double_quant", "false"
    )
    for flags, words in (
        (("--quant_bits", 4), "--quant_method bnb"),
        (("--quant_method", "awq", "--quant_bits", 4), "awq"),
    ):
        assert words in only_error(shardfit("plan", "sft", *common, *flags, check=False))


def test_what_cannot_be_done_is_refused_by_name(make_job, tmp_path):
    job = make_job(**QLORA)
    assert "quantised weights cannot be trained" in refusal(job, "finetuning_type=freeze")
    assert "Use 4 or 8" in refusal(job, "quantization_bit=3")
    assert '"hqq" is not supported' in refusal(job, "quantization_method=hqq")
    source = Path(job.keys["model_name_or_path"])
    for method in ("gptq", "awq"):
        folder = with_weights(source, tmp_path / method, {}, quantization_config={"quant_method": method, "bits": 4})
        assert f"quantized with {method.upper()}" in refusal(job, f"model_name_or_path={folder}")


def test_a_qlora_run_resumes_on_other_ranks_but_not_unquantised(make_job):
    keys = {**QLORA, "max_steps": 4, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_8bit"}
    whole = make_job(ranks=2, stage=3, **keys)
    whole.train()
    job = make_job(**keys)
    job.train(f"resume_from_checkpoint={whole.output}/checkpoint-2")
    assert job.logged("loss") == pytest.approx(whole.logged("loss"), rel=jobs.LOSS_TOLERANCE)
    assert "quantization was" in refusal(whole, "quantization_bit=null")
