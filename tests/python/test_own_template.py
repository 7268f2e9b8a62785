"""A job with no `template` runs the model's own, and has the tokens of transformers' apply_chat_template."""

import json
import random

import pytest
from jinja2 import TemplateError

import program
from own_templates import CHATML, TRL, Model, assistant, from_trl, system, talk, user

pytestmark = pytest.mark.usefixtures("shardfit")

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "What"}}, "required": ["item"]}
TOOLS = [{"type": "function", "function": {"name": "price_of", "description": "Costs", "parameters": PARAMETERS}}]
CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "price_of", "arguments": {"item": "rye <é>"}}}
RESULT = {"role": "tool", "name": "price_of", "tool_call_id": "abc123xyz", "content": "4 crowns"}
CASES = [
    {"messages": talk("Which grain?", "Try rye.")},
    {"messages": [system("Be a miller."), *talk("Which wheel?", "The lower.", "Why so?", "More water.")]},
    {"messages": [user("How dear?"), assistant("", tool_calls=[CALL]), RESULT, assistant("Cheap.")], "tools": TOOLS},
]

FOR_IMAGES = ("idefics", "llava", "smolvlm")  # They take no plain text as a message's content.
EVERY_TIME = ["cohere2", "deepseekv3", "gemma4", "glm4moe", "gptoss", "llama3_1", "mistral", "phi3", "qwen3"]
ALL = sorted(file.stem for file in TRL.glob("*.jinja") if not file.stem.startswith(FOR_IMAGES))


def sampled(names, every_time):
    return [name if name in every_time else pytest.param(name, marks=pytest.mark.slow) for name in names]


def rendered_cases(model):
    """Those that transformers renders without losing a call."""
    for case in CASES:
        try:
            ids = model.ids(case["messages"], tools=case.get("tools"))
        except (TemplateError, TypeError):
            continue
        if "tools" not in case or "price_of" in model.tokenizer.decode(ids).partition("How dear?")[2]:
            yield case, ids


@pytest.mark.parametrize("name", sampled(ALL, EVERY_TIME))
def test_rows_have_the_tokens_of_transformers_and_learn_each_answer_once(tmp_path, name):
    model = Model(tmp_path, from_trl(name))
    cases = list(rendered_cases(model))
    rows = model.preview([case for case, _ in cases], cutoff_len=8192)
    special = model.tokenizer.get_added_vocab()
    learned = [text for row in rows for text in row.learned]
    for case, ids in cases:
        [row] = [row for row in rows if row.ids[: len(ids)] == ids]
        assert len(row.ids) - len(ids) <= 1  # A stop token, where the template ends with none.
        for message in case["messages"]:
            said = message["content"] or "price_of"
            found = [text.rpartition(said)[2] for text in learned if said in text]
            assert len(found) == (message["role"] == "assistant"), said
            assert all(any(token in rest for token in special) for rest in found), "no end is learned"


@pytest.mark.parametrize("name", ["qwen3_training", "gptoss_training", "phi3_training"])
def test_generation_blocks_give_the_mask_of_transformers(tmp_path, name):
    model = Model(tmp_path, from_trl(name))
    cases = [case for case, _ in rendered_cases(model)]
    for case, row in zip(cases, model.preview(cases), strict=True):
        options = {"tools": case.get("tools"), "return_assistant_tokens_mask": True}
        assert row.mask == model.tokenizer.apply_chat_template(case["messages"], **options)["assistant_masks"]


def test_any_text_has_the_mask_of_transformers_offsets(tmp_path):
    """Also where a token lies across the start of an answer, and where a prompt looks like an answer."""
    plain = "{% for m in messages %}{{ m.role }}: @{{ m.content }}</s>#\n\n{% endfor %}"
    plain += "{{ 'assistant: ' if add_generation_prompt }}"
    marked = plain.replace("@", "{% if m.role == 'user' %}{{ m.content }}</s>{% else %}{% generation %}")
    marked = marked.replace("#", "{% endgeneration %}{% endif %}\n")
    rng = random.Random(0)
    words = ["T", "w", "\n", " ", "é", "水", "assistant: ", "</s>", "{{ 1 }}"]
    texts = ["".join(rng.choices(words, k=rng.randint(1, 5))) + "." for _ in range(400)]
    chats = [talk(*texts[at : at + 4]) for at in range(0, len(texts), 4)]
    model = Model(tmp_path, plain.replace("@", "").replace("#", ""))
    expected = model.tokenizer.apply_chat_template(chats, chat_template=marked, return_assistant_tokens_mask=True)
    rows = model.preview(chats)
    assert [row.ids for row in rows] == expected["input_ids"]
    assert [row.mask for row in rows] == expected["assistant_masks"]
    assert "</s> in its text" in model.said


# ---- Templates that rewrite earlier turns

THINKING = [user("Sum?"), assistant("7", reasoning_content="Add."), *talk("Sure?", "<think>\nCheck.\n</think>\n\nYes.")]


def test_each_answer_is_learned_after_the_history_that_the_model_sees(tmp_path):
    model = Model(tmp_path, from_trl("qwen3"))
    first, second = model.preview([THINKING])
    assert [first.ids, second.ids] == [model.ids(THINKING[:2]), model.ids(THINKING)]
    assert first.learned == ["<think>\nAdd.\n</think>\n\n7<|im_end|>"]
    assert second.learned == ["<think>\nCheck.\n</think>\n\nYes.<|im_end|>"]
    assert model.preview([THINKING], mask_history=True) == [second]
    without = model.preview([THINKING], enable_thinking=False)
    assert [row.learned for row in without] == [["7<|im_end|>"], ["Yes.<|im_end|>"]]
    assert model.preview([talk("Sum?", "7")], "sft")[0].learned == ["7<|im_end|>"]


def test_a_thought_that_the_template_would_drop_is_learned_after_its_prompt(tmp_path):
    model = Model(tmp_path, from_trl("deepseek_r1_distill"))
    for row, end, answer in zip(model.preview([THINKING]), (1, 3), ("Add.", "Check."), strict=True):
        prompt = model.ids(THINKING[:end], add_generation_prompt=True)
        assert row.ids[: row.mask.index(1)] == prompt
        assert row.learned[0].startswith(f"{answer}\n</think>\n\n")


def test_a_system_text_that_only_prompts_show_is_in_the_row(tmp_path):
    """As in Mistral NeMo's template."""
    model = Model(
        tmp_path,
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
    )
    rows = model.preview([[system("Be odd. "), *talk("a", "b", "c", "d")]])
    assert [row.text for row in rows] == ["[Be odd. a]b</s>", "[a]b</s>[Be odd. c]d</s>"]
    assert [row.learned for row in rows] == [["b</s>"], ["d</s>"]]


# ---- What is learned


def test_the_jobs_switches_and_the_rows_marks_say_what_is_learned(tmp_path):
    model = Model(tmp_path, CHATML)
    chat = [*talk("a", "b", "c"), assistant("d", loss=False), *talk("e", "f")]
    assert model.preview([chat])[0].learned == ["b<|im_end|>", "f<|im_end|>"]
    assert model.preview([chat], "sft", loss_scale="last_round")[0].learned == ["f<|im_end|>"]
    [row] = model.preview([chat], train_on_prompt=True, default_system="Be odd.")
    assert row.ids == model.ids([system("Be odd."), *chat])
    assert row.learned == row.text.removesuffix("\n").split("d<|im_end|>")


def test_what_a_template_refuses_or_omits_is_mended_or_reported(tmp_path):
    model = Model(tmp_path, from_trl("gemma"))
    awkward = [system("Be odd."), user("one"), *talk("two", "three")]
    assert model.preview([awkward])[0].ids == model.ids(talk("Be odd.\n\none\ntwo", "three"))
    assert "leaves out a tool call" in model.refusal([CASES[2]])

    model = Model(tmp_path, from_trl("phi3"))
    narrated, developed = ([{"role": role, "content": "Dusk."}, *talk("a", "b")] for role in ("narrator", "developer"))
    assert 'leaves out a message of the role "narrator"' in model.refusal([narrated])
    assert model.preview([developed])[0].ids == model.ids([system("Dusk."), *talk("a", "b")])


def test_a_call_keeps_its_numbers_and_gets_the_template_for_tools(tmp_path):
    model = Model(tmp_path, {"default": CHATML, "tool_use": from_trl("qwen2_5")})
    plain, calling = model.preview([CASES[0], json.dumps(CASES[2]).replace('"rye <\\u00e9>"', "[1.50, 2.5]")])
    assert plain.ids == model.ids(CASES[0]["messages"])
    assert '"arguments": {"item": [1.50, 2.5]}' in calling.learned[0]


def test_an_answer_that_the_template_leaves_open_ends_with_the_eos(tmp_path):
    model = Model(tmp_path, "{% for m in messages %}{{ m.role }} says: {{ m.content }}; {% endfor %}")
    assert [row.learned for row in model.preview([talk("a", "b", "c", "d")])] == [[" b; </s>"], [" d; </s>"]]


def test_an_answer_that_quotes_the_tags_of_a_thought_keeps_its_text(tmp_path):
    chats = [talk("How?", "Put it between <think> and </think>, first."), talk("And?", "Write `</think>` last.")]
    model = Model(tmp_path, CHATML)
    assert [row.ids for row in model.preview(chats, enable_thinking=False)] == model.ids(chats)
    assert "cuts an answer apart" in Model(tmp_path, from_trl("qwen3")).refusal(chats[:1])


def test_a_greeting_that_cannot_be_asked_for_stays_in_the_row(tmp_path):
    chat = [assistant("Welcome."), *talk("a", "b")]
    assert Model(tmp_path, CHATML).preview([chat])[0].learned == ["Welcome.<|im_end|>", "b<|im_end|>"]
    model = Model(tmp_path, from_trl("qwen3_5_nothink"))
    [row] = model.preview([chat])
    assert (row.ids, row.learned) == (model.ids(chat), ["b<|im_end|>"])
    assert "before any question" in model.said


def test_a_stop_token_need_not_be_marked_as_special(tmp_path):
    model = Model(tmp_path, CHATML.replace("<|im_end|>", "[OVER]"))
    model.tokenizer.add_tokens("[OVER]")
    model.tokenizer.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": len(model.tokenizer) - 1}))
    chat = talk("a", "b", "c", "d")
    [row] = model.preview([chat])
    assert (row.ids, row.learned) == (model.ids(chat), ["b[OVER]", "d[OVER]"])


def test_the_time_of_day_is_the_same_for_every_reader(tmp_path):
    [row] = Model(tmp_path, "{{ strftime_now('%H:%M:%S') }}" + CHATML).preview([talk("a", "b")])
    assert row.text.startswith("12:00:00<|im_start|>")


# ---- Long rows


@pytest.mark.parametrize(
    ("dialect", "keys"), [("train", {"cutoff_len": 120}), ("sft", {"max_length": 120, "truncation_strategy": "left"})]
)
def test_a_cut_row_is_a_whole_rendering_up_to_its_end(tmp_path, dialect, keys):
    model = Model(tmp_path, CHATML)
    rng = random.Random(1)
    chats = [talk(*(letter * rng.choice((3, 30, 300)) for letter in "水bcd")) for _ in range(40)]
    rows = model.preview([[system("S" * 20), *chat] for chat in chats], dialect, **keys)
    assert len(rows) == len(chats)
    for row in rows:
        assert len(row.ids) <= 120
        assert row.text.startswith("<|im_start|>system\nSSS")
        assert "\ufffd" not in row.text.partition(row.learned[0])[0]
        for answer in row.learned:
            assert f"<|im_end|>\n<|im_start|>assistant\n{answer}" in row.text


def test_the_oldest_turns_make_room_for_a_last_answer(tmp_path):
    model = Model(tmp_path, CHATML)
    chat = [system("Be odd."), *talk(*(f"Line {number}" for number in range(20)))]
    expected = model.ids([chat[0], *chat[-4:]])
    assert model.preview([chat], mask_history=True, cutoff_len=len(expected) + 5)[0].ids == expected
    assert "leaves no room for a prompt" in model.refusal([chat], cutoff_len=20)


def test_no_row_passes_the_models_positions_unnoticed(tmp_path):
    model = Model(tmp_path, CHATML, positions=64)
    assert len(model.preview([talk("a", "b" * 100)])[0].ids) == 64
    assert len(model.preview([talk("a", "b" * 100)], cutoff_len=500)[0].ids) > 100
    assert "made for 64 positions" in model.said


# ---- Templates that are not to be run


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "may loop for ever"),
        ("{{ messages[0].content * 999999999 }}", "MiB of memory"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "calls itself"),
        ("{{ messages.__class__ }}", "Python's own attribute __class__"),
        ("{{ '{0.__class__}'.format(messages) }}", "Python's own attribute __class__"),
        ("{{ namespace(__html__=1) }}", "Python's own attribute __html__"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "line 1 is not valid Jinja"),
    ],
)
def test_a_hostile_template_is_refused_at_its_first_row(tmp_path, code, cause):
    model = Model(tmp_path, "{% if 'now' in messages[0].content %}" + code + "{% endif %}" + CHATML)
    result = program.run("plan", *model.job([talk("now", "b")] * 100), check=False, timeout=60)
    assert result.returncode == 2
    assert cause in program.only_error(result)


# ---- The cache


def test_the_cache_serves_until_the_template_or_its_inputs_change(tmp_path):
    def entries_after(model, **keys):
        program.plan(*model.job([talk("a", "b")], **keys), env={"SHARDFIT_CACHE": tmp_path / "cache"})
        return {file.stat().st_ino for file in (tmp_path / "cache/tokens").iterdir()}

    folder = tmp_path / "model"
    model = Model(folder, CHATML)
    assert entries_after(model) == entries_after(model)
    assert len(entries_after(model, default_system="Be odd.")) == 2
    assert len(entries_after(Model(folder, CHATML + "{# The same text. #}"))) == 3
