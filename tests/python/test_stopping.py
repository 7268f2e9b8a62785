"""A tuned model can stop, keeps its own chat templates, and is asked as it was trained."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

import tiny
from own_templates import CHATML, Model, from_trl, system, talk
from test_chat import PREDICTING, assert_prompts_follow_saved_template, turns

pytestmark = pytest.mark.usefixtures("shardfit")

IM_END = tiny.SPECIAL_TOKENS.index("<|im_end|>")


@pytest.mark.parametrize("packing", [False, True])
def test_pretraining_learns_an_end_token_that_also_pads(tmp_path, packing):
    rows = Model(tmp_path, None, pad_token="</s>").preview(
        [{"text": "Grist."}] * 4, stage="pt", packing=packing, cutoff_len=15
    )
    assert all(row.learned == [row.text] and row.text.endswith("Grist.</s>") for row in rows)


@pytest.mark.parametrize("dialect", ["train", "sft"])
def test_a_model_without_a_chat_template_learns_its_eos(tmp_path, dialect):
    [row] = Model(tmp_path, None).preview([talk("a", "b")], dialect)
    assert row.learned[0].startswith("b</s>")


def test_lora_trains_the_head_only_for_a_stop_token_that_the_model_never_learned(make_job):
    job = make_job("qwen2", finetuning_type="lora", max_steps=1)
    adapters_alone = job.plan()["trainable_parameters"]
    file = job.own_copy("model_name_or_path") / "model.safetensors"
    weights = load_file(file)
    head = weights["lm_head.weight"]
    head[: len(tiny.SPECIAL_TOKENS)] = head[IM_END] + 0.04 * head[: len(tiny.SPECIAL_TOKENS)]
    save_file(weights, file, metadata={"format": "pt"})

    assert job.plan()["trainable_parameters"] == adapters_alone + head.numel()
    assert "never been taught to write <|im_end|>" in job.train().stderr
    assert job.read("adapter_config.json")["modules_to_save"] == ["lm_head"]

    shutil.rmtree(job.output)
    (file.parent / "generation_config.json").write_text(json.dumps({"eos_token_id": [IM_END]}))
    assert job.plan()["trainable_parameters"] == adapters_alone  # As a gently tuned chat model, which stops there.


def job_with_own_templates(make_job, default, **keys):
    job = make_job(**{"template": None, "max_steps": 1, **keys})
    folder = job.own_copy("model_name_or_path")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = {"default": default, "tool_use": CHATML + "{# tools #}", "curt": CHATML + "{# curt #}"}
    tokenizer.save_pretrained(folder)
    return job, tokenizer


def test_the_saved_model_keeps_its_templates_and_is_asked_with_them(make_job):
    keys = {"default_system": "Be odd.", "enable_thinking": False}
    job, before = job_with_own_templates(make_job, from_trl("qwen3"), **keys)
    job.train()
    after = AutoTokenizer.from_pretrained(job.output)
    assert (after.chat_template, after.eos_token) == (before.chat_template, before.eos_token)
    assert IM_END in GenerationConfig.from_pretrained(job.output).eos_token_id

    answers = turns(job.output, "--max_new_tokens", 4, lines=["ba", "do"])
    assert_prompts_follow_saved_template(job.output, answers, ["Be odd."], enable_thinking=False)

    shutil.rmtree(job.output)
    job.set(template="llama3")
    job.train()
    assert "<|eot_id|>" in AutoTokenizer.from_pretrained(job.output).get_chat_template(tools=[])


def test_predictions_have_the_prompts_of_a_model_in_use(assets, make_job):
    """This template's prompt opens a thought, which its rendering of an answer lacks."""
    template = CHATML + "{{ '<think>\\n' if add_generation_prompt }}"
    job, tokenizer = job_with_own_templates(
        make_job, template, do_train=False, dataset=None, eval_dataset="chats", **PREDICTING
    )
    job.train()
    lines = (job.output / "generated_predictions.jsonl").read_text().splitlines()
    for line, (text, pairs) in zip(map(json.loads, lines), assets.conversations["chats"], strict=True):
        *asked, answer = [system(text)] * bool(text) + talk(*sum(map(list, pairs), []))
        assert line["prompt"] == tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
        assert line["label"] == answer["content"]
