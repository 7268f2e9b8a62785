"""Small data sets in each row format, and tokenizers that have every template's tokens. The rows are model-written."""

import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]

SPECIAL_TOKENS = """<s> </s> <bos> <eos> <|endoftext|> <|im_start|> <|im_end|> <|im_sep|> <|begin_of_text|>
<|end_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <start_of_turn> <end_of_turn> <|system|>
<|user|> <|assistant|> <|observation|> <|end|> [gMASK] <sop> sop <｜User｜> <｜Assistant｜> <｜begin▁of▁sentence｜>
<｜end▁of▁sentence｜> <think> </think> <tool_call> </tool_call> <|start_of_role|> <|end_of_role|>
<|begin_of_sentence|> <|end_of_sentence|> <|start|> <|message|> <|channel|> <|return|>"""

_THOUGHT = "<think>\nThree and four.\n</think>\n\nSeven."
_LONG = "The ferry leaves at nine, unless the wind turns. " * 12
_TALKS = [
    ["Hello", "Hi! How can I help?"],
    [" leading space", "\nnewlines around\n", "水是什么？", " 水是 H₂O。 ", "Thanks {x}", "🙂"],
    ["Sum?", _THOUGHT, "Sure?", "Yes.", "Again?", _THOUGHT],
    ["Briefly?", "<think>\n\n</think>\n\nNo.", "Stop now", "Done.<|im_end|>"],
    [_LONG, "Noted.", "Repeat it.", _LONG],
]
_TOOLS = [
    {
        "name": name,
        "description": "Looks up the sky über a city",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Its name"},
                "unit": {"type": "string", "enum": ["C", "F"]},
                "days": {"type": "array", "items": {"type": "integer"}},
            },
            "required": ["city"],
        },
    }
    for name in ("weather", "tide")
]
_CALL = {"name": "weather", "arguments": {"city": "L'Aquila", "days": [0.5, 2.5], "exact": True}}


def _messages(talk: list[str], system: str | None = None) -> list[Row]:
    opening = [] if system is None else [{"role": "system", "content": system}]
    return opening + [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(talk)]


def _sharegpt(messages: list[Row]) -> list[Row]:
    roles = {"user": "human", "assistant": "gpt", "tool_call": "function_call", "tool": "observation"}
    return [{"from": roles.get(each["role"], each["role"]), "value": each["content"]} for each in messages]


def _agent(*middle: tuple[str, str]) -> list[Row]:
    steps = [("user", "Will it rain?"), *middle, ("assistant", "No."), ("user", "Good"), ("assistant", "Bye")]
    return [{"role": role, "content": content} for role, content in steps]


def _openai(count: int) -> list[Row]:
    messages = _agent(("assistant", ""), *[("tool", "dry")] * count)
    messages[1]["tool_calls"] = [{"type": "function", "function": _CALL}] * count
    return messages


def data_sets() -> dict[str, list[Row]]:
    """None has a row that shardfit means to read otherwise than the peers: docs/data.md lists those."""
    tools, call = json.dumps(_TOOLS, ensure_ascii=False), json.dumps(_CALL)
    chats = [_messages(talk, system) for talk in _TALKS for system in (None, "Be brief.")]
    pairs = [[talk[at : at + 2] for at in range(0, len(talk), 2)] for talk in _TALKS]
    agent = _agent(("tool_call", call), ("tool", '{"rain": false}'))
    flagged = [_messages(_TALKS[1]), _messages(_TALKS[2])]
    flagged[0][1]["loss"], flagged[1][1]["loss"], flagged[1][3]["loss"] = False, True, False
    return {
        "alpaca": [
            {"instruction": turns[-1][0], "input": extra, "output": turns[-1][1], "history": turns[:-1]}
            for turns in pairs
            for extra in ("", "x = 1")
        ],
        "sharegpt": [{"conversations": _sharegpt(messages)} for messages in chats],
        "messages": [{"messages": messages} for messages in chats],
        "query": [{"query": turns[-1][0], "response": turns[-1][1], "history": turns[:-1]} for turns in pairs],
        "irregular": [
            {"messages": messages}
            for messages in (
                *flagged,
                _messages(_TALKS[0], system=""),
                _messages(_TALKS[0])[1:],
                _messages(_TALKS[1])[:-1],
            )
        ],
        "tools": [
            {"conversations": _sharegpt(messages), "tools": tools}
            for messages in (agent, [{"role": "system", "content": "Use tools."}, *agent])
        ],
        "agent": [
            {"messages": messages, "tools": tools}
            for messages in (
                _agent(("assistant", "Let me see."), ("tool_call", call), ("tool_call", call), *[("tool", "dry")] * 2),
                _agent(("assistant", "Action: weather\nAction Input: {}"), ("tool", "dry"), ("tool", "warm\n")),
            )
        ],
        "openai": [{"messages": _openai(1), "tools": tools}, {"messages": _openai(2), "tools": tools}],
        "text": [{"text": text} for talk in _TALKS for text in talk],
        "embedding": [
            {
                "messages": _messages([talk[0]], system),
                "positive_messages": [_messages([talk[1]])],
                "negative_messages": [_messages([other]) for other in ("unrelated", "别的")],
            }
            for talk in _TALKS
            for system in (None, "Find the reply:")
        ],
    }


def write_data(folder: Path) -> None:
    folder.mkdir()
    for name, rows in data_sets().items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    tags |= {"system_tag": "system", "observation_tag": "tool", "function_tag": "function"}
    entries: dict[str, Row] = {
        "alpaca": {"columns": {"prompt": "instruction", "query": "input", "response": "output", "history": "history"}},
        "sharegpt": {"formatting": "sharegpt"},
        "messages": {"formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags},
        "tools": {"formatting": "sharegpt", "columns": {"messages": "conversations", "tools": "tools"}},
        "openai": {"formatting": "openai", "columns": {"messages": "messages", "tools": "tools"}, "tags": tags},
        "text": {"columns": {"prompt": "text"}},
    }
    registry = {name: {"file_name": f"{name}.jsonl", **entry} for name, entry in entries.items()}
    (folder / "dataset_info.json").write_text(json.dumps(registry))


def write_model(source: Path, folder: Path, add_bos: bool) -> None:
    """A folder with no weights, and the tokenizer of `source` with any special tokens that it lacks.

    The peers run on transformers 4, which cannot read a tokenizer that version 5 has saved.
    """
    from tokenizers import Tokenizer, processors
    from transformers import LlamaConfig

    folder.mkdir()
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    settings = json.loads((source / "tokenizer_config.json").read_text())
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([token for token in SPECIAL_TOKENS.split() if token not in known])
    if add_bos:
        bos = (settings["bos_token"], tokenizer.token_to_id(settings["bos_token"]))
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
        settings["add_bos_token"] = True
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=4096, **shape)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    (folder / "SYSTEM_PROMPT.txt").write_text("You are a model.\nAnswer well.")
