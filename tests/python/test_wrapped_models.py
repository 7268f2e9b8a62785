"""Models that also read images train on text, and their results load wherever the originals did."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import jobs
import oracle
import program
import tiny_families
from program import SHARED, needs_shared

pytestmark = pytest.mark.usefixtures("shardfit")

TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 28, "patch_size": 14}
UNUSED = {"image_token_index": 1500}
# The decoder's family, and the wrapper's keys.
WRAPPERS = {
    "gemma3": ("gemma3", {"model_type": "gemma3", "vision_config": TOWER, "mm_tokens_per_image": 4, **UNUSED}),
    "mistral3": (
        "ministral3",
        {"model_type": "mistral3", "vision_config": TOWER | {"head_dim": 8}, "tie_word_embeddings": False, **UNUSED},
    ),
}
PROCESSOR = {"preprocessor_config.json": '{"do_resize": true}', "processor_config.json": "{}"}
IDS = torch.arange(7, 1400, 37)[None]


def load(folder):
    model, info = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    return model


@pytest.fixture(autouse=True)
def _oracle_loads_the_whole_model(monkeypatch):
    monkeypatch.setattr(oracle, "load", load)


@pytest.fixture(scope="module")
def models(assets, tmp_path_factory):
    folders = {}
    for name, (family, keys) in WRAPPERS.items():
        config = json.loads(json.dumps(keys | {"text_config": tiny_families.CONFIGS[family]}))
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**config))
        torch.manual_seed(7)
        with torch.no_grad():
            for weight in model.parameters():
                weight.normal_(*((float(name != "gemma3"), 0.2) if weight.ndim == 1 else (0.0, 0.08)))
        folders[name] = folder = tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        assets.tokenizer.save_pretrained(folder)
        for file, text in PROCESSOR.items():
            (folder / file).write_text(text)
    return folders


@pytest.fixture
def wrapped_job(make_job, models):
    return lambda name, **keys: make_job(**{"model_name_or_path": str(models[name]), "max_steps": 3, **keys})


def stored(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def assert_carries_the_tower(result, original):
    before, after = stored(original), stored(result)
    assert set(after) == set(before)
    tower = [name for name in before if "language_model" not in name and "lm_head" not in name]
    assert tower
    torch.testing.assert_close(
        {name: after[name] for name in tower}, {name: before[name] for name in tower}, rtol=0, atol=0
    )
    assert {file: (result / file).read_text() for file in PROCESSOR} == PROCESSOR


@pytest.mark.parametrize(("name", "ranks"), [("gemma3", 1), ("mistral3", 2)])
def test_the_decoder_trains_as_in_transformers_and_the_tower_is_copied(wrapped_job, models, name, ranks):
    job = wrapped_job(name, ranks=ranks, stage=3 if ranks > 1 else None)
    job.train()
    job.assert_matches_oracle()
    assert_carries_the_tower(job.output, models[name])


def test_the_tower_keeps_its_own_type_and_the_names_stay_as_they_were_stored(wrapped_job, models):
    job = wrapped_job("mistral3", bf16=True, max_steps=1)
    folder = job.own_copy("model_name_or_path")
    tensors = {name: weight.detach().clone() for name, weight in load(folder).named_parameters()}
    assert set(tensors) != set(stored(folder))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    job.train()
    assert_carries_the_tower(job.output, folder)
    assert load(job.output).config.text_config.hidden_size == 64
    assert stored(job.output)["lm_head.weight"].dtype == torch.bfloat16


def test_a_run_resumes_on_other_ranks_and_a_grown_vocabulary_loads(wrapped_job):
    keys = {"add_tokens": ",".join(f"<new{index}>" for index in range(20)), "save_strategy": "steps", "save_steps": 2}
    whole = wrapped_job("gemma3", **keys)
    whole.train()
    resumed = wrapped_job("gemma3", ranks=2, stage=3, resume_from_checkpoint=str(whole.output / "checkpoint-2"), **keys)
    resumed.train()
    jobs.assert_same_weights(resumed.weights(), whole.weights())
    assert load(resumed.output).config.text_config.vocab_size == 1536


@pytest.mark.parametrize("name", WRAPPERS)
def test_peft_puts_the_adapter_on_the_decoder_alone_and_export_merges_it(wrapped_job, models, tmp_path, name):
    job = wrapped_job(name, finetuning_type="lora", learning_rate=0.03)
    job.train()
    adapted = PeftModel.from_pretrained(load(models[name]), job.output)
    adapters = [key for key, _ in adapted.named_parameters() if "lora_" in key]
    assert len(adapters) == 3 * 7 * 2 and all(".language_model." in key for key in adapters)

    flags = ["--model_name_or_path", models[name], "--adapter_name_or_path", job.output, "--export_dir", tmp_path / "m"]
    program.run("export", *flags, env=jobs.ENVIRONMENT)
    assert_carries_the_tower(tmp_path / "m", models[name])
    merged = load(tmp_path / "m")(IDS).logits
    torch.testing.assert_close(merged, adapted(IDS).logits, rtol=0, atol=2e-5)
    assert not torch.allclose(merged, load(models[name])(IDS).logits, atol=0.01)


def test_a_head_that_lora_has_untied_is_exported_where_it_is_read_again(wrapped_job, models, tmp_path):
    job = wrapped_job("gemma3", finetuning_type="lora", additional_target="lm_head", learning_rate=0.03)
    job.train()
    flags = ["--model_name_or_path", models["gemma3"], "--adapter_name_or_path", job.output]
    program.run("export", *flags, "--export_dir", tmp_path / "m", env=jobs.ENVIRONMENT)
    assert set(stored(tmp_path / "m")) - set(stored(models["gemma3"])) == {"language_model.lm_head.weight"}
    adapted = PeftModel.from_pretrained(load(models["gemma3"]), job.output)
    torch.testing.assert_close(load(tmp_path / "m")(IDS).logits, adapted(IDS).logits, rtol=0, atol=2e-5)
    wrapped_job("gemma3", model_name_or_path=str(tmp_path / "m"), max_steps=1).train()


def test_a_module_that_is_trained_whole_is_not_taken_for_the_towers_of_that_name(wrapped_job, models, tmp_path):
    job = wrapped_job("mistral3", finetuning_type="lora", additional_target="norm", learning_rate=0.03)
    job.train()
    adapted = PeftModel.from_pretrained(load(models["mistral3"]), job.output)
    whole = [key for key, _ in adapted.named_parameters() if ".modules_to_save." in key]
    assert whole and all(".language_model." in key for key in whole)
    flags = ["--model_name_or_path", models["mistral3"], "--adapter_name_or_path", job.output]
    program.run("export", *flags, "--export_dir", tmp_path / "m", env=jobs.ENVIRONMENT)
    torch.testing.assert_close(load(tmp_path / "m")(IDS).logits, adapted(IDS).logits, rtol=0, atol=2e-5)


def test_an_adapter_of_an_older_transformers_is_merged(models, tmp_path):
    config = LoraConfig(target_modules=r".*language_model.*q_proj", init_lora_weights=False)
    adapted = get_peft_model(load(models["gemma3"]), config)
    adapted.save_pretrained(tmp_path / "a")
    file = tmp_path / "a/adapter_model.safetensors"
    old = {
        key.replace(".model.language_model.", ".language_model.model."): t.clone() for key, t in load_file(file).items()
    }
    save_file(old, file)
    flags = ["--model_name_or_path", models["gemma3"], "--adapter_name_or_path", tmp_path / "a"]
    program.run("export", *flags, "--export_dir", tmp_path / "m", env=jobs.ENVIRONMENT)
    torch.testing.assert_close(load(tmp_path / "m")(IDS).logits, adapted(IDS).logits, rtol=0, atol=2e-5)


def test_a_tensor_of_no_known_part_is_still_refused(wrapped_job):
    job = wrapped_job("gemma3")
    file = job.own_copy("model_name_or_path") / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items()} | {"audio_tower.weight": torch.ones(2)}, file)
    assert "audio_tower.weight" in program.only_error(job.train(check=False))


@needs_shared
def test_the_sizes_that_gemma_3_leaves_out_are_those_of_transformers(wrapped_job, tmp_path):
    shutil.copyfile(SHARED / "corpus/models/gemma-3-4b-it/config.json", tmp_path / "config.json")
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(tmp_path))
    job = wrapped_job("gemma3", model_name_or_path=str(tmp_path))
    plan = program.plan(job.file, "--gpus", "8xH100", env=jobs.ENVIRONMENT)
    assert plan["parameters"] == sum(weight.numel() for weight in model.model.language_model.parameters())
