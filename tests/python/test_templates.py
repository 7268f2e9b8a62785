"""The rows of a named template read as transformers renders the chat template that is saved with the model."""

import json
import re
import subprocess
from datetime import date

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from program import ROOT

CHAT_FORMAT = ROOT / "build/tests/cpp/chat_format"

LLAMA_FACTORY = """alpaca breeze chatglm2 chatglm3 chatglm6b chatml chatml_de cpm cpm4 deepseek deepseek3
deepseekcoder deepseekr1 default empty ernie ernie_nothink fewshot gemma gemma2 gemma3 glm4 glm4_7 glm4_moe glmz1 gpt
gpt_oss granite3 granite4 llama2 llama2_zh llama3 mimo_vl ministral ministral3 mistral mistral_small olmo openchat
openchat-3.6 opencoder phi phi4 phi4_mini qwen qwen2_vl qwen3 qwen3_5 qwen3_5_nothink qwen3_6 qwen3_6_nothink
qwen3_nothink qwen3_vl qwen3_vl_nothink sailor seed_coder smollm smollm2 solar vicuna xuanyuan yi zephyr"""
SWIFT = """chatglm2 chatglm4 chatglm6b chatml deepseek deepseek_coder deepseek_r1 deepseek_v2_5 default dummy ernie
gemma gemma3_text gemma3_vision glm4 glm4_5 glm4_7 gpt_oss llama llama3 llama3_2 mimo_vl minicpm mistral_2501
mistral_2503 mistral_2506 mistral_2512 mistral_2512_thinking mistral_nemo phi3 phi4 qvq qwen qwen2_5 qwen2_5_math
qwen2_5_vl qwen2_vl qwen3 qwen3_5 qwen3_8 qwen3_coder qwen3_emb qwen3_nothinking qwen3_thinking qwen3_vl qwq
qwq_preview yi_coder zephyr"""
SWIFT_WITH_TOOLS = ("chatglm4", "glm4", "glm4_5", "glm4_7", "llama3", "mistral_2512", "qwen2_5", "qwen3", "qwen3_5")

SPECIAL_TOKENS = """<s> </s> <|endoftext|> <|im_start|> <|im_end|> <|im_sep|> <|start_header_id|> <|end_header_id|>
<|eot_id|> <start_of_turn> <end_of_turn> <|system|> <|user|> <|assistant|> <|observation|> <|end|> [gMASK] <sop> sop
<｜User｜> <｜Assistant｜> <|start_of_role|> <|end_of_role|> <|end_of_text|> <|begin_of_sentence|> <|end_of_sentence|>
<|start|> <|message|> <|channel|> <|return|>"""


def chat(*texts, system=None):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": ([] if system is None else [{"role": "system", "content": system}]) + messages}


def with_calls(count, text=""):
    parameters = {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Où"}},
        "required": ["city"],
    }
    arguments = {"city": "L'Aquila", "exact": True, "days": [1, 2.5]}
    calls = [{"type": "function", "function": {"name": "weather", "arguments": arguments}}] * count
    return {
        "messages": [
            {"role": "user", "content": "Will it rain?"},
            {"role": "assistant", "content": text, "tool_calls": calls},
            *[{"role": "tool", "content": "dry"}] * count,
            {"role": "assistant", "content": "No."},
        ],
        "tools": [
            {"name": name, "description": "Looks it up", "parameters": parameters} for name in ("weather", "tide")
        ],
    }


PLAIN = [chat("Hi", "Hello."), chat("One {x}", "1\n", "Two '2'", "{{ 2 }}", "三", "3")]
WITH_SYSTEM = [chat("Hi", "Hello.", system="Be brief."), chat("a", "b", "c", "d", system="Be\nkind.")]
THOUGHTS = [chat("Sum?", "<think>\nAdd.\n</think>\n\n7", "Sure?", "Yes.", "Why?", "<think>\nSee.\n</think>\n\nSo.")]
THOUGHTS += [
    {"messages": [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "7", "thinking": "Add."}]}
]


class Model:
    """A folder with a tokenizer that has one token for each byte, so that a row decodes to its exact text."""

    def __init__(self, folder, chat_template=None, model_type="llama"):
        self.folder, self.model_type = folder, model_type
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(SPECIAL_TOKENS.split())
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=chat_template
        )
        self.tokenizer.save_pretrained(folder)
        shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = {"model_type": model_type, "vocab_size": 512, "max_position_embeddings": 4096, **shape}
        (folder / "config.json").write_text(json.dumps({**config, "num_key_value_heads": 1}))

    def job(self, dialect, keys):
        data = self.folder / "rows.jsonl"
        keys = {"model" if dialect == "sft" else "model_name_or_path": self.folder, "dataset": data, **keys}
        return ["sft"] * (dialect == "sft") + [str(word) for key, value in keys.items() for word in (f"--{key}", value)]

    def format(self, dialect, **keys):
        result = subprocess.run(
            [CHAT_FORMAT, self.model_type, *self.job(dialect, keys)], capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def training_texts(self, shardfit, dialect, rows, **keys):
        (self.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        lines = shardfit("preview", *self.job(dialect, keys), "--rows", len(rows), "--json").stdout.splitlines()
        return [self.tokenizer.decode(json.loads(line)["input_ids"]) for line in lines]

    def render(self, rows, jinja=None, **options):
        return [
            self.tokenizer.apply_chat_template(
                row["messages"], tools=row.get("tools"), chat_template=jinja, tokenize=False, **options
            )
            for row in rows
        ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


def check_saved_template(shardfit, model, dialect, rows, **keys):
    jinja = model.format(dialect, **keys)["jinja"]
    texts = model.training_texts(shardfit, dialect, rows, **keys)
    assert model.render(rows, jinja) == texts
    if keys.get("template") == "qwen3_emb":  # It ends a prompt too with its end token.
        return
    asked = [{**row, "messages": row["messages"][:-1]} for row in rows]
    for prompt, text in zip(model.render(asked, jinja, add_generation_prompt=True), texts, strict=True):
        answer = text.removeprefix(prompt)
        assert answer != text
        assert len(answer) < (120 if keys.get("template") in ("gpt", "gpt_oss") else 60)


@pytest.mark.parametrize("template", LLAMA_FACTORY.split())
def test_the_saved_template_renders_llama_factorys_rows(shardfit, model, template):
    one_call_only = template in ("chatglm3", "chatglm6b", "glm4", "glmz1")
    rows = [*PLAIN, *WITH_SYSTEM, *THOUGHTS, with_calls(1, "I will look."), with_calls(1 if one_call_only else 2)]
    check_saved_template(shardfit, model, "train", rows, template=template)


@pytest.mark.parametrize("template", SWIFT.split())
def test_the_saved_template_renders_swifts_rows(shardfit, model, template):
    rows = PLAIN + THOUGHTS + WITH_SYSTEM * (template != "dummy")
    instructed = with_calls(1, "<think>\nAsk.\n</think>\n\n")
    instructed["messages"].insert(0, {"role": "system", "content": "Use tools. "})
    rows += [with_calls(1, "I will look."), with_calls(2), instructed] * (template in SWIFT_WITH_TOOLS)
    rows += [chat(" Hi\u3000", "<think> a </think>b\n", system="\nBe brief.")] * (template == "qwen3_5")
    check_saved_template(shardfit, model, "sft", rows, template=template)


@pytest.mark.parametrize(
    ("dialect", "keys"),
    [
        ("train", {"template": "qwen3", "enable_thinking": "false"}),
        ("train", {"template": "qwen3", "mask_history": "true"}),
        ("train", {"template": "llama2", "default_system": "It's a \\ {x}"}),
        ("train", {"template_user": "Q{round1}: {x}\n", "template_assistant": "A: {x}", "template_prefix": "<s>"}),
        ("sft", {"template_user": "<|user|>{x}<|assistant|>", "template_assistant": "{x}", "template_stop": "<|end|>"}),
        ("sft", {"template": "qwen3", "loss_scale": "last_round"}),
        ("sft", {"template": "deepseek_r1", "loss_scale": "last_round"}),
        ("train", {"template": "gpt_oss", "enable_thinking": "false"}),
        ("train", {"template": "glm4_7", "mask_history": "true"}),
        ("sft", {"template": "glm4_5", "loss_scale": "last_round"}),
        ("sft", {"template": "glm4_7", "loss_scale": "last_round"}),
        ("sft", {"template": "qwen3_5", "loss_scale": "last_round"}),
        ("sft", {"template": "gpt_oss", "system": "<|start|>system<|message|>Reasoning: high<|end|>"}),
        ("train", {"template": "qwen3_6", "mask_history": "true", "preserve_thinking": "true"}),
        ("sft", {"template": "qwen3_5", "loss_scale": "last_round", "preserve_thinking": "true"}),
        ("sft", {"template": "qwen3_8", "loss_scale": "last_round"}),
        ("sft", {"template": "qwen3", "preserve_thinking": "false"}),
        ("sft", {"template": "qwen3", "add_non_thinking_prefix": "false"}),
        ("sft", {"template": "qwen", "use_chat_template": "false"}),
    ],
)
def test_the_saved_template_follows_the_jobs_switches(shardfit, model, dialect, keys):
    check_saved_template(shardfit, model, dialect, PLAIN + WITH_SYSTEM + THOUGHTS, **keys)


EMPTY = "<think>\n\n</think>\n\n"
FIRST = "<think>\nAdd.\n</think>\n\n7"


@pytest.mark.parametrize(
    ("dialect", "keys", "answers"),
    [
        ("train", {"mask_history": "true"}, ["7", "Yes."]),
        ("train", {"mask_history": "true", "preserve_thinking": "true"}, [FIRST, EMPTY + "Yes."]),
        ("sft", {}, [FIRST, EMPTY + "Yes."]),
        ("sft", {"loss_scale": "last_round", "preserve_thinking": "true"}, [FIRST, "Yes."]),
        ("sft", {"preserve_thinking": "false"}, ["7", "Yes."]),
        ("sft", {"add_non_thinking_prefix": "false"}, [FIRST, "Yes."]),
    ],
)
def test_the_keys_for_thoughts_decide_what_earlier_answers_read(shardfit, model, dialect, keys, answers):
    (text,) = model.training_texts(shardfit, dialect, THOUGHTS[:1], template="qwen3", **keys)
    assert re.findall(r"assistant\n(.*?)<\|im_end", text, re.DOTALL)[:2] == answers


def test_a_key_for_thoughts_is_never_lost_on_a_models_own_template(shardfit, tmp_path):
    jinja = "{% for m in messages %}{{ m.content }}</s>{% endfor %}{# enable_thinking </think> #}"
    model = Model(tmp_path, jinja, model_type="qwen3")
    assert model.training_texts(shardfit, "sft", PLAIN[:1], add_non_thinking_prefix="false") == [
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello.<|im_end|>\n"
    ]
    row = json.loads(shardfit("preview", *model.job("sft", {"disable_ignore_empty_think": "true"}), "--json").stdout)
    assert model.tokenizer.decode([label for label in row["labels"] if label >= 0]).startswith(EMPTY + "Hello.")
    job = model.job("train", {"mask_history": "true", "preserve_thinking": "true"})
    assert "Name a `template`" in shardfit("preview", *job, check=False).stderr


def test_mistrals_default_system_text_comes_from_the_models_file(shardfit, tmp_path):
    model = Model(tmp_path / "Small-3.2")
    assert model.training_texts(shardfit, "sft", PLAIN[:1], template="mistral_2506") == ["<s>[INST]Hi[/INST]Hello.</s>"]
    (model.folder / "SYSTEM_PROMPT.txt").write_text("You are {name}.\r\nIt is {today}, after {yesterday}.")
    (text,) = model.training_texts(shardfit, "sft", PLAIN[:1], template="mistral_2506")
    days = re.fullmatch(r"<s>\[SYSTEM_PROMPT]You are Small-3.2.\nIt is (.*), after (.*)\.\[/SYSTEM_PROMPT].*", text)
    today, yesterday = map(date.fromisoformat, days.groups())
    assert (today - yesterday).days == 1 and 0 <= (date.today() - today).days <= 1


def test_a_template_that_only_the_processor_has_is_the_models_own(shardfit, tmp_path):
    model = Model(tmp_path)
    jinja = "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '' }}{{ m.content }}</s>{% endfor %}"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": jinja}))
    assert model.training_texts(shardfit, "train", PLAIN) == model.render(PLAIN, jinja)


def test_every_template_is_tested_here(shardfit, model):
    (model.folder / "rows.jsonl").write_text(json.dumps(PLAIN[0]))
    for dialect, names in (("train", LLAMA_FACTORY), ("sft", SWIFT)):
        result = shardfit("preview", *model.job(dialect, {"template": "absent"}), check=False)
        assert f"one of: {', '.join(names.split())}." in result.stderr


@pytest.mark.parametrize("template", ["alpaca", "qwen3", "gemma2"])
def test_a_saved_model_is_trained_again_with_the_template_it_was_saved_with(shardfit, model, tmp_path, template):
    keys = {"template": template, "default_system": "Don't \\ stop."}
    saved = Model(tmp_path, model.format("train", **keys)["jinja"])
    assert saved.training_texts(shardfit, "train", PLAIN) == model.training_texts(shardfit, "train", PLAIN, **keys)


def test_a_saved_template_that_was_edited_is_run(shardfit, model, tmp_path):
    saved = Model(tmp_path, model.format("train", template="chatml")["jinja"].replace("assistant\\n", "robot\\n"))
    assert saved.training_texts(shardfit, "train", PLAIN) == saved.render(PLAIN)
    assert "robot" in saved.render(PLAIN)[0]
