"""ms-swift's commands, and the files that they leave."""

import json
import re

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModel

import jobs
import oracle
import program
import tiny

# No digits, which transformers cuts as Qwen does in any `qwen2`, whatever tokenizer.json says.
TEXTS = [re.sub(r"\d", "ba", tiny.Writer(seed).text(2, 9)) for seed in range(8)]


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def chat(*texts):
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)]


@pytest.fixture
def flags(assets, tmp_path):
    """flags(rows, model="llama", **keys): a command line."""

    def make(rows=None, model="llama", **keys):
        rows = rows or [{"messages": chat(text, text[::-1].strip())} for text in TEXTS]
        keys = {
            "model": assets.model(model),
            "template": "chatml",
            "dataset": write_lines(tmp_path / "rows.jsonl", rows),
            "output_dir": tmp_path / "output",
            "torch_dtype": "float32",
            "fp16": "false",
            "device": "cpu",
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 1,
            "learning_rate": 3e-3,
            "logging_steps": 1,
            "max_steps": 3,
            **keys,
        }
        return [word for key, value in keys.items() if value is not None for word in (f"--{key}", value)]

    return make


def only_run(output, version=0):
    (run,) = output.glob(f"v{version}-*")
    assert re.fullmatch(r"v\d+-\d{8}-\d{6}", run.name)
    return run


def log_of(folder):
    return [jobs.parse_json(line) for line in (folder / "logging.jsonl").read_text().splitlines()]


def test_sft_leaves_ms_swifts_layout(shardfit, flags, assets, tmp_path):
    arguments = flags(save_steps=2, val_dataset=tmp_path / "rows.jsonl")
    shardfit("sft", *arguments)
    run = only_run(tmp_path / "output")
    assert sorted(folder.name for folder in run.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    assert not list(run.glob("*.safetensors"))

    *lines, last = log_of(run)
    steps = [line for line in lines if "loss" in line]
    assert [line["global_step/max_steps"] for line in steps] == ["1/3", "2/3", "3/3"]
    assert {"grad_norm", "learning_rate", "elapsed_time", "memory(GiB)", "train_speed(s/it)"} <= steps[0].keys()
    result = run / "checkpoint-3"
    assert last["last_model_checkpoint"] == str(result)
    saved = json.loads((result / "args.json").read_text())
    assert saved == json.loads((run / "args.json").read_text())
    assert (saved["output_dir"], saved["model"]) == (str(run), str(assets.model("llama")))
    assert len(json.loads((run / "train_results.json").read_text())["rank_busy_seconds"]) == 1

    config = peft.LoraConfig.from_pretrained(result)
    assert (config.r, config.lora_alpha, config.lora_dropout, len(config.target_modules)) == (8, 32, 0.05, 7)
    shardfit("export", "--adapters", result, "--merge_lora", "true")
    previewed = map(json.loads, shardfit("preview", "sft", *arguments, "--json", "--rows", 8).stdout.splitlines())
    loss = oracle.mean_loss(oracle.load(f"{result}-merged"), [(row["input_ids"], row["labels"]) for row in previewed])
    logged = [line["eval_loss"] for line in lines if "eval_loss" in line]
    assert logged[-1] == pytest.approx(loss.item(), rel=jobs.LOSS_TOLERANCE)


def test_ranks_of_another_launcher_agree_on_the_next_version(flags, tmp_path):
    (tmp_path / "output/v6-old").mkdir(parents=True)
    launcher = [*program.TORCHRUN, "--nproc-per-node", 2, "--no-python"]
    program.run("--local_rank=0", "sft", *flags(deepspeed="zero3"), launcher=launcher)
    assert len(list((tmp_path / "output").iterdir())) == 2
    assert (only_run(tmp_path / "output", 7) / "checkpoint-3/adapter_model.safetensors").exists()


def test_pt_freezes_by_ratio_and_prefix_and_reports_perplexity(shardfit, flags, assets, tmp_path):
    before = oracle.weights_of(oracle.load(assets.model("qwen2")))
    names = list(before)
    cut = names.index("model.layers.1.mlp.down_proj.weight")
    ratio = (sum(before[name].numel() for name in names[:cut]) + 5) / sum(map(torch.numel, before.values()))
    freezing = {
        "freeze_parameters_ratio": ratio,
        "freeze_parameters": "lm_head",
        "trainable_parameters": "model.layers.0.mlp",
    }
    rows = [{"text": text} for text in TEXTS]
    keys = {"tuner_type": "full", "add_version": "false", "val_dataset": tmp_path / "rows.jsonl", **freezing}
    shardfit("pt", *flags(rows, "qwen2", **keys))

    after = oracle.weights_of(oracle.load(tmp_path / "output/checkpoint-3"))
    changed = {name for name in names if not torch.equal(before[name], after[name])}
    assert changed == {*names[cut:-1], *(name for name in names if name.startswith("model.layers.0.mlp"))}
    results = json.loads((tmp_path / "output/eval_results.json").read_text())
    assert results["eval_perplexity"] == pytest.approx(np.exp(results["eval_loss"]))


def test_plan_shows_origins_trained_weights_and_targets_by_regex(shardfit, flags):
    arguments = flags(target_regex=r"model\.layers\.[01]\.self_attn\.(q|o)_proj", lora_rank=3)
    shown = shardfit("plan", "sft", *arguments, "--origins").stdout
    assert re.search(r"lora_rank.*3.*command line", shown)
    assert f"({4 * 3 * (64 + 64):,} trained)" in shown
    refused = shardfit(
        "plan", "sft", *flags(tuner_type="full", freeze_parameters="model.layers.1.self_attn.q"), check=False
    )
    assert "freeze model.layers.1.self_attn.q_proj.weight but train" in program.only_error(refused)
    refused = shardfit("plan", "sft", *flags(tuner_type="full", freeze_parameters="model"), check=False)
    assert "nothing is left to train" in program.only_error(refused)


@pytest.mark.parametrize(
    "keys",
    [
        {"tuner_type": "full", "system": "kale"},
        {"modules_to_save": "norm"},
        {"template": "qwen3_emb", "system": "kale"},
    ],
)
def test_sentence_transformers_applies_the_template_that_was_trained(shardfit, flags, tmp_path, keys):
    from sentence_transformers import SentenceTransformer

    rows = [{"messages": chat(text), "positive_messages": [chat(text[::-1].strip())]} for text in TEXTS]
    arguments = flags(rows, "qwen2", task_type="embedding", loss_type="infonce", add_version="false", **keys)
    shardfit("sft", *arguments)
    result = tmp_path / "output/checkpoint-3"
    previewed = shardfit("preview", "sft", *arguments, "--json", "--rows", 8).stdout.splitlines()
    model = AutoModel.from_pretrained(result, dtype=torch.float32).eval()
    with torch.no_grad():
        last = [model(torch.tensor(json.loads(line)["input_ids"][:1])).last_hidden_state[0, -1] for line in previewed]
    expected = torch.nn.functional.normalize(torch.stack(last)).numpy()

    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    embed = ["--input", tmp_path / "texts.txt", "--torch_dtype", "float32", "--fp16", "false", "--device", "cpu"]
    shardfit("embed", result, *embed, "--output", tmp_path / "vectors.jsonl")
    written = [json.loads(line) for line in (tmp_path / "vectors.jsonl").read_text().splitlines()]
    np.testing.assert_allclose(written, expected, atol=1e-5)
    in_fp32 = SentenceTransformer(str(result), device="cpu", model_kwargs={"dtype": torch.float32})
    np.testing.assert_allclose(in_fp32.encode(TEXTS), expected, atol=1e-5)

    merged = tmp_path / "merged"
    source = "--model" if "tuner_type" in keys else "--adapters"
    shardfit("export", source, result, "--output_dir", merged, "--torch_dtype", "float32")
    shardfit("embed", merged, *embed, "--output", tmp_path / "vectors.npy")
    np.testing.assert_allclose(np.load(tmp_path / "vectors.npy"), expected, atol=1e-5)
    np.testing.assert_allclose(SentenceTransformer(str(merged), device="cpu").encode(TEXTS), expected, atol=1e-5)
