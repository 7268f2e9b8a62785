"""Models that read images compute what transformers does, wherever their state lies, and within their plan.

The rows' tokens are the preview's, which test_images.py compares with the peers'. The pixels are transformers' own.
"""

import functools
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from safetensors.torch import load_file
from transformers import Gemma3ImageProcessorPil, Qwen2VLImageProcessorPil

import jobs
import oracle
import program
import stand_in
import tiny
import tiny_vision
from program import SHARED, needs_shared

pytestmark = pytest.mark.usefixtures("shardfit")

MIB = 2**20
# Each row's images, in tokens on each side. Windows of two tokens leave remainders, and a step may have no image.
ROWS = [[(3, 5)], [], [(2, 2), (5, 3), (1, 4)], [], [(4, 4)], [], [(7, 2)], []]
UNFROZEN = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
JITTER = {"SHARDFIT_STREAM_JITTER": "1"}
TOWER = ("visual.", "vision_tower.")
MERGER = (".merger.", "multi_modal_projector.")


def write_rows(family, folder, rows):
    writer = tiny.Writer(3)
    lines = []
    for row, sizes in enumerate(rows):
        files = [f"{row}-{i}.png" for i in range(len(sizes))]
        for seed, (file, size) in enumerate(zip(files, sizes, strict=True)):
            tiny_vision.save_noise(family, folder / file, *size, seed=10 * row + seed)
        question = "".join(f"<image>{writer.text(1, 4)}" for _ in files) or writer.text(2, 9)
        lines.append({"instruction": question, "good": writer.text(2, 9), "bad": writer.text(2, 9), "images": files})
    (folder / "rows.json").write_text(json.dumps(lines))
    columns = {"prompt": "instruction", "images": "images"}
    info = {
        "rows": {"file_name": "rows.json", "columns": columns | {"response": "good"}},
        "pairs": {
            "file_name": "rows.json",
            "ranking": True,
            "columns": columns | {"chosen": "good", "rejected": "bad"},
        },
    }
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """inputs(family) -> (model, data)"""

    @functools.cache
    def make(family, **shape):
        model = tiny_vision.make(family, tmp_path_factory.mktemp(family), **shape)
        return model, write_rows(family, tmp_path_factory.mktemp("data"), ROWS)

    return make


@pytest.fixture
def image_job(make_job, inputs):
    def make(family, ranks=1, shape=None, **keys):
        model, data = inputs(family, **(shape or {}))
        usual = {"model_name_or_path": str(model), "dataset_dir": str(data), "dataset": "rows", "max_steps": 3}
        usual |= {"template": tiny_vision.TEMPLATES[family], "per_device_train_batch_size": 4 // ranks}
        return make_job(ranks=ranks, **(usual | {"learning_rate": 1e-3, "adam_epsilon": 1e-3} | keys))

    return make


def preview(job):
    dialect = ["sft"] if "tuner_type" in job.keys else []
    printed = program.run("preview", *dialect, job.file, "--json", "--rows", 99, env=jobs.ENVIRONMENT).stdout
    return [json.loads(line) for line in printed.splitlines()]


def arguments_of(model, job, row, side=""):
    """For one sequence of a previewed row."""
    ids = torch.tensor([row[f"{side}input_ids"]])
    arguments = {}
    if images := [Image.open(Path(job.keys["dataset_dir"]) / each["path"]) for each in row.get(f"{side}images", [])]:
        gemma = model.config.model_type == "gemma3"
        kind = Gemma3ImageProcessorPil if gemma else Qwen2VLImageProcessorPil
        processed = kind.from_pretrained(job.keys["model_name_or_path"])(images=images, return_tensors="pt")
        arguments = {key: processed[key] for key in ("pixel_values", "image_grid_thw") if key in processed}
        arguments["token_type_ids" if gemma else "mm_token_type_ids"] = (ids == model.config.image_token_id).int()
    return {"input_ids": ids, "use_cache": False, **arguments}


def log_probabilities(model, job, row, side=""):
    """Of its labels."""
    logits = model(**arguments_of(model, job, row, side)).logits[0, :-1]
    labels = torch.tensor(row[f"{side}labels"][1:])
    return -torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != oracle.NO_LABEL]


def mean_loss(model, job, rows):
    return -torch.cat([log_probabilities(model, job, row) for row in rows]).mean()


def train_with_transformers(model, job, loss_of=mean_loss, rate_of=lambda name: 1):
    """Returns each step's loss and gradient norm. A step without images gives the tower a gradient of zeros."""
    keys = job.keys
    decayed = oracle.decayed_names(model)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    groups = [
        {"params": weight, "weight_decay": keys["weight_decay"] * (name in decayed), "factor": rate_of(name)}
        for name, weight in trained.items()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(keys["adam_beta1"], keys["adam_beta2"]), eps=keys["adam_epsilon"])
    rates = oracle.trainer_rates(keys["lr_scheduler_type"], keys["learning_rate"], 0, keys["max_steps"])
    steps = oracle.batches(preview(job), keys["per_device_train_batch_size"] * job.ranks)
    losses, norms = [], []
    for rate, rows in zip(rates, steps, strict=False):
        for weight in trained.values():
            weight.grad = torch.zeros_like(weight)
        loss = loss_of(model, job, rows)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), keys["max_grad_norm"]).item())
        for group in optimizer.param_groups:
            group["lr"] = rate * group["factor"]
        optimizer.step()
    return losses, norms


def assert_follows(job, model, **options):
    losses, norms = train_with_transformers(model, job, **options)
    assert job.logged("loss") == pytest.approx(losses, rel=jobs.LOSS_TOLERANCE)
    assert job.logged("grad_norm") == pytest.approx(norms, rel=1e-5)


def assert_matches_transformers(job, is_trained=lambda name: True, result=".", **options):
    model = tiny_vision.load(job.keys["model_name_or_path"])
    for name, weight in model.named_parameters():
        weight.requires_grad_(is_trained(name))
    assert_follows(job, model, **options)
    found = tiny_vision.load(job.output / result)
    # A step moves a weight by about its gradient, or by 1e-3 if that is less.
    torch.testing.assert_close(oracle.weights_of(found), oracle.weights_of(model), rtol=0, atol=2e-6)
    stored = (load_file(Path(folder) / "model.safetensors") for folder in (job.output / result, model.name_or_path))
    assert len({frozenset((name, t.shape) for name, t in tensors.items()) for tensors in stored}) == 1


def is_in(parts, name):
    return any(part in name for part in parts)


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_a_trained_tower_matches_transformers(image_job, family):
    job = image_job(family, **UNFROZEN)
    job.train()
    assert_matches_transformers(job)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"])
def test_the_tower_and_the_merger_are_frozen_by_default(image_job, family):
    job = image_job(family)
    job.train()
    assert_matches_transformers(job, lambda name: not is_in(TOWER + MERGER, name))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_merger_can_be_trained_alone(image_job, family):
    job = image_job(family, train_mm_proj_only=True)
    job.train()
    assert_matches_transformers(job, lambda name: is_in(MERGER, name))


def test_freeze_tuning_takes_the_same_blocks_of_an_unfrozen_tower(image_job):
    job = image_job("qwen3_vl", finetuning_type="freeze", freeze_trainable_layers=1, freeze_vision_tower=False)
    job.train()
    assert_matches_transformers(job, lambda name: ".2." in name)


@pytest.mark.parametrize(
    ("family", "ranks", "stage", "tier"),
    [("qwen2_5_vl", 2, 3, None), ("qwen3_vl", 4, 2, "cpu"), ("qwen3_vl", 2, 3, "nvme"), ("gemma3", 2, 1, None)],
)
def test_stage_tier_and_ranks_change_nothing_also_where_a_rank_has_no_image(
    image_job, tmp_path, family, ranks, stage, tier
):
    zero = jobs.offload(tier, tmp_path if tier == "nvme" else None, weights=stage == 3) if tier else None
    job = image_job(family, ranks, stage=stage, zero=zero, **UNFROZEN)
    job.train("--placement", "exact", env=JITTER)
    assert (job.read("plan.json")["offloaded_fraction"] > 0) == bool(tier)
    assert_matches_transformers(job)


def test_in_the_least_memory_a_large_image_goes_in_tiles_and_the_towers_inputs_are_offloaded(image_job, tmp_path):
    data = write_rows("qwen3_vl", tmp_path, [[(3, 2)], [(35, 33)], [], [(2, 2), (9, 9)]])
    keys = {"dataset_dir": str(data), "cutoff_len": 2048, "image_max_pixels": 2**21, "max_steps": 1, **UNFROZEN}
    shape = {"depth": 6, "num_hidden_layers": 6}
    job = image_job("qwen3_vl", shape=shape, stage=3, zero=jobs.offload("nvme", tmp_path, weights=True), **keys)
    least = job.plan("--device-memory", MIB)["ranks"][0]["device_bytes"]
    job.train("--device-memory", least + 4096, env=JITTER)
    plan = job.read("plan.json")
    assert plan["tile_tokens"] > 0 and any(buffer["name"] == "tower_input_ring" for buffer in plan["buffers"])
    assert_matches_transformers(job)


def test_a_run_resumes_on_other_ranks(image_job):
    keys = {"save_strategy": "steps", "save_steps": 2, **UNFROZEN}
    whole = image_job("qwen2_5_vl", **keys)
    whole.train()
    resumed = image_job("qwen2_5_vl", 2, stage=3, resume_from_checkpoint=str(whole.output / "checkpoint-2"), **keys)
    resumed.train()
    jobs.assert_same_weights(*(oracle.weights_of(tiny_vision.load(job.output)) for job in (resumed, whole)))


def test_bf16_tracks_fp32(image_job):
    narrow, wide = (image_job("qwen3_vl", bf16=bf16, **UNFROZEN) for bf16 in (True, False))
    narrow.train()
    wide.train()
    assert narrow.logged("loss") == pytest.approx(wide.logged("loss"), rel=0.002)
    assert narrow.logged("grad_norm") == pytest.approx(wide.logged("grad_norm"), rel=0.03)


def test_ms_swift_gives_the_tower_and_the_aligner_rates_of_their_own(image_job):
    job = image_job("qwen3_vl")
    data = Path(job.keys["dataset_dir"])
    rows = [
        {"query": row["instruction"], "response": row["good"], "images": [str(data / file) for file in row["images"]]}
        for row in json.loads((data / "rows.json").read_text())
    ]
    (job.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = job.keys["model_name_or_path"]
    for key in ("model_name_or_path", "dataset_dir", "stage", "do_train", "finetuning_type", "cutoff_len", "template"):
        del job.keys[key]
    job.set(model=model, dataset=str(job.folder / "rows.jsonl"), tuner_type="full", torch_dtype="float32")
    job.set(freeze_vit=False, freeze_aligner=False, vit_lr=2e-4, aligner_lr=3e-3, add_version=False)
    job.set(per_device_train_batch_size=len(ROWS), max_steps=2)
    program.run("sft", *job.arguments("train")[1:], env=jobs.ENVIRONMENT)
    job.keys |= {"model_name_or_path": model, "dataset_dir": str(data)}
    job.output /= "checkpoint-2"
    assert_matches_transformers(job, rate_of=lambda name: 3 if "merger" in name else 0.2 if "visual" in name else 1)


# ---- LoRA


@pytest.mark.parametrize(("family", "ranks"), [("qwen2_5_vl", 1), ("qwen3_vl", 2), ("gemma3", 1)])
def test_lora_on_the_tower_matches_peft_and_export_merges_it(image_job, inputs, tmp_path, family, ranks):
    base = inputs(family)[0]
    torch.manual_seed(1)
    model = get_peft_model(
        tiny_vision.load(base), LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "start")
    job = image_job(family, ranks, stage=3, finetuning_type="lora", adapter_name_or_path=str(tmp_path / "start"))
    job.train()
    assert_follows(job, model)
    found = PeftModel.from_pretrained(tiny_vision.load(base), job.output)
    jobs.assert_same_weights(oracle.weights_of(found), oracle.weights_of(model))

    flags = ["--model_name_or_path", base, "--adapter_name_or_path", job.output, "--export_dir", tmp_path / "merged"]
    program.run("export", *flags, env=jobs.ENVIRONMENT)
    merged = oracle.weights_of(tiny_vision.load(tmp_path / "merged"))
    torch.testing.assert_close(merged, oracle.weights_of(found.merge_and_unload()), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "parts"),
    [
        ({}, {"language_model"}),
        ({"lora_target": "up_proj"}, {"language_model"}),
        ({"freeze_vision_tower": False}, {"language_model", "blocks"}),
        ({"freeze_language_model": True, **UNFROZEN}, {"blocks", "merger"}),
    ],
)
def test_a_new_adapter_leaves_the_frozen_parts_out(image_job, keys, parts):
    job = image_job("qwen2_5_vl", finetuning_type="lora", max_steps=1, **keys)
    job.train()
    adapted = PeftModel.from_pretrained(tiny_vision.load(job.keys["model_name_or_path"]), job.output)
    names = [name for name, _ in adapted.named_parameters() if "lora_" in name]
    assert len(names) == len(load_file(job.output / "adapter_model.safetensors"))
    assert {part for part in ("language_model", "blocks", "merger") if any(part in name for name in names)} == parts


def test_qlora_of_the_tower_with_dropout_does_not_depend_on_the_ranks(image_job):
    keys = {"finetuning_type": "lora", "lora_dropout": 0.2, "learning_rate": 0.01, **UNFROZEN}
    one, two = (image_job("qwen3_vl", ranks, stage=3, quantization_bit=4, **keys) for ranks in (1, 2))
    plain = image_job("qwen3_vl", **keys)
    for job in (one, two, plain):
        job.train()
    assert one.logged("loss") == pytest.approx(two.logged("loss"), rel=jobs.LOSS_TOLERANCE)
    assert one.logged("grad_norm") == pytest.approx(two.logged("grad_norm"), rel=jobs.NORM_TOLERANCE)
    assert one.logged("loss") == pytest.approx(plain.logged("loss"), rel=0.05)
    assert one.logged("loss") != pytest.approx(plain.logged("loss"), rel=1e-4)


# ---- Other jobs


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "gemma3"])  # The second cannot share a pair's prompt.
def test_dpo_with_images_matches_autograd(image_job, family):
    job = image_job(family, dataset="pairs", pref_beta=0.1, **UNFROZEN)
    job.set(stage="dpo")
    job.train()
    reference = tiny_vision.load(job.keys["model_name_or_path"]).requires_grad_(False)

    def margin(model, row):
        chosen, rejected = (log_probabilities(model, job, row, side).sum() for side in ("chosen_", "rejected_"))
        return chosen - rejected

    def loss_of(model, _, rows):
        margins = torch.stack([margin(model, row) - margin(reference, row) for row in rows])
        return -torch.nn.functional.logsigmoid(0.1 * margins).mean()

    losses, norms = train_with_transformers(tiny_vision.load(job.keys["model_name_or_path"]), job, loss_of)
    assert job.logged("loss") == pytest.approx(losses, rel=1e-5)
    assert job.logged("grad_norm") == pytest.approx(norms, rel=1e-4)


def test_a_job_on_text_leaves_the_tower_out_of_the_plan_and_copies_it(image_job, assets):
    job = image_job("qwen2_5_vl", dataset_dir=str(assets.data), dataset="short", max_steps=2, **UNFROZEN)
    job.train()
    assert_matches_transformers(job, lambda name: "visual" not in name)
    assert not any("tower" in buffer["name"] for buffer in job.read("plan.json")["buffers"])
    job.set(freeze_language_model=True, overwrite_output_dir=True)
    assert "nothing is left to train" in program.only_error(job.train(check=False))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"])
def test_greedy_answers_about_images_are_those_of_transformers(image_job, tmp_path, family):
    # The same words about other pictures, and an image that takes several passes.
    write_rows(family, tmp_path, [[(3, 5)], [(3, 5)], [(2, 3), (24, 23)], []])
    lines = json.loads((tmp_path / "rows.json").read_text())
    lines[1]["instruction"] = lines[0]["instruction"]
    (tmp_path / "rows.json").write_text(json.dumps(lines))
    job = image_job(family, dataset_dir=str(tmp_path))
    rows = preview(job)
    del job.keys["dataset"]
    job.set(do_train=False, do_predict=True, predict_with_generate=True, eval_dataset="rows", do_sample=False)
    job.set(max_new_tokens=3, per_device_eval_batch_size=1)
    job.train()
    found = [json.loads(line)["predict"] for line in (job.output / "generated_predictions.jsonl").open()]

    model = tiny_vision.load(job.keys["model_name_or_path"])
    scores = []
    model.lm_head.register_forward_hook(lambda _, __, logits: scores.append(logits[0, -1]))
    expected = []
    for row in rows:
        prompt = row["labels"].count(oracle.NO_LABEL)
        ids = row["input_ids"][:prompt]
        for _ in range(3):
            with torch.no_grad():
                log_probabilities(model, job, row | {"input_ids": ids, "labels": ids})
            ids.append(scores.pop().argmax().item())
        expected.append(tiny_vision.make_tokenizer(family).decode(ids[prompt:], skip_special_tokens=True))
    assert found == expected


# ---- The plan


def test_one_image_of_fifty_times_the_area_in_the_last_row_stays_within_the_plan(image_job, tmp_path):
    data = write_rows("qwen2_5_vl", tmp_path, [[(4, 4)]] * 7 + [[(25, 32)]])
    job = image_job("qwen2_5_vl", dataset_dir=str(data), max_steps=2, image_max_pixels=2**20, **UNFROZEN)
    job.train()
    results = job.read("train_results.json")
    assert results["measured_peak_bytes"][0] <= results["planned_peak_bytes"][0]
    assert any("the largest image has 3,200" in reason for reason in job.read("plan.json")["reasons"])


def test_on_a_gpu_gemmas_passes_without_images_have_room_for_flash_attention(image_job, tmp_path):
    data = write_rows("gemma3", tmp_path, [[(1, 1)]] + [[]] * 255)
    job = image_job("gemma3", dataset_dir=str(data), per_device_train_batch_size=256, bf16=True)
    plan = program.plan(job.file, "--gpus", "1xH100", env=jobs.ENVIRONMENT)
    (reserve,) = (buffer["bytes"] for buffer in plan["buffers"] if buffer["name"] == "attention_temporaries")
    # FlashAttention's backward sums the queries' gradient in fp32, and pads each row by 128 tokens.
    assert plan["sweeps"] == 1 and reserve > 4 * 256 * 128 * 3 * 16


@pytest.mark.skipif(**stand_in.NOT_BUILT)
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3"])
def test_on_the_stand_in_a_step_with_images_waits_once_and_stays_within_the_plan(image_job, tmp_path, family):
    job = image_job(family, bf16=True, per_device_train_batch_size=1, max_steps=6, **UNFROZEN)  # Some have none.
    program.run("train", job.file, "--device", "cuda", env=jobs.ENVIRONMENT | stand_in.environment(tmp_path / "card"))
    (card,) = stand_in.cards(tmp_path / "card")
    assert len(card.steps()) == job.keys["max_steps"]
    assert card.peak <= job.read("plan.json")["ranks"][0]["device_bytes"]


@needs_shared
@pytest.mark.parametrize("name", ["Qwen2-VL-2B-Instruct", "Qwen2.5-VL-7B-Instruct", "Qwen3-VL-8B-Instruct"])
def test_published_models_have_the_parameters_of_the_corpus(image_job, name):
    table = (line.split("\t") for line in (SHARED / "corpus/models/SOURCES.tsv").read_text().splitlines())
    job = image_job("qwen2_5_vl", model_name_or_path=str(SHARED / "corpus/models" / name), finetuning_type="lora")
    job.set(bf16=True, cutoff_len=2048)
    plan = program.plan(job.file, "--gpus", "1xRTX4090", env=jobs.ENVIRONMENT)
    assert plan["parameters"] - plan["trainable_parameters"] == next(int(row[1]) for row in table if row[0] == name)
    assert plan["fits"] and plan["offloaded_fraction"] == 0
