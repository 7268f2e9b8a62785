"""Writes the first inputs of each fuzz target, with the libraries that write such files for users.

Usage: seeds.py FOLDER. A target's seeds go to FOLDER/TARGET/.
"""

import base64
import csv
import io
import json
import sys
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import sentencepiece
import tokenizers
import torch

Seeds = Iterator[bytes]
TEXT = ["the quick brown fox jumps over 12 lazy dogs", "naïve café, 你好 world!", "the other dog\tran\nover there"]


def as_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def state_dicts() -> list[dict[str, Any]]:
    whole = torch.arange(12.0).reshape(3, 4)
    return [
        {"weight": whole},
        {"a": whole.half(), "b": whole[0].bfloat16(), "steps": torch.tensor(3)},
        {"empty": torch.zeros(0, 2), "mask": torch.ones(3, dtype=torch.bool)},
    ]


def safetensors_seeds() -> Seeds:
    for tensors in state_dicts():
        content = safetensors.torch.save(tensors, {"format": "pt"})
        yield content
        if list(tensors) == ["weight"]:  # Its first element is 0, which marks where the data starts.
            yield content[8:]
    yield as_json({"metadata": {"total_size": 8}, "weight_map": {"a": "one.safetensors", "b": "sub/two.safetensors"}})


def torch_file_seeds() -> Seeds:
    whole = torch.arange(12.0).reshape(3, 4)
    views = {"all": torch.nn.Parameter(whole), "row": whole[1], "turned": whole.T}
    for tensors in [*state_dicts(), views, torch.nn.Linear(2, 2).state_dict()]:
        for protocol in (2, 4):
            file = io.BytesIO()
            torch.save(tensors, file, pickle_protocol=protocol)
            yield file.getvalue()
            yield zipfile.ZipFile(file).read("archive/data.pkl")


def folder(files: dict[str, bytes], **config: object) -> bytes:
    files = {"tokenizer_config.json": as_json(config), **files}
    return TEXT[1].encode() + b"".join(f"\n@@{name}\n".encode() + content for name, content in files.items())


def trained(normalizer: Any, pre_tokenizer: Any, decoder: Any, **options: Any) -> Any:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", **options))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, pre_tokenizer, decoder
    specials = ["<unk>", "<s>", "</s>", "<0x0A>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=55, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator(TEXT, trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_tokens([tokenizers.AddedToken("fox", lstrip=True, single_word=True)])
    return tokenizer


def pieces_model(model_type: str) -> bytes:
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT),
        model_writer=file,
        model_type=model_type,
        vocab_size=48,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        user_defined_symbols=["[gMASK]", "<sop>", "<n>"],
        minloglevel=2,
    )
    return file.getvalue()


def tokenizer_seeds() -> Seeds:
    normalizers, splitters, decoders = tokenizers.normalizers, tokenizers.pre_tokenizers, tokenizers.decoders
    split = splitters.Split(tokenizers.Regex(r"\s+(?!\S)|\p{L}+|[^\s\p{L}]"), "isolated")
    steps = splitters.Sequence([splitters.Digits(True), split, splitters.ByteLevel(False)])
    byte_level = trained(normalizers.NFC(), steps, decoders.ByteLevel(), ignore_merges=True)
    spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    restore = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    llama = trained(spaces, None, decoders.Sequence(restore), byte_fallback=True, fuse_unk=True)
    squeeze = normalizers.Replace(tokenizers.Regex(" +"), " ")
    metaspace = trained(squeeze, splitters.Metaspace(prepend_scheme="first"), decoders.Metaspace())
    listed = {"added_tokens_decoder": {"2": {"content": "</s>", "special": True}}, "eos_token": "</s>"}
    for tokenizer in (byte_level, llama, metaspace):
        yield folder({"tokenizer.json": tokenizer.to_str().encode()}, **listed)

    model = json.loads(byte_level.to_str())["model"]
    merges = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in model["merges"])
    older = {"added_tokens.json": as_json({"<x>": 70}), "special_tokens_map.json": as_json({"pad_token": "<x>"})}
    for name in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        files = {"vocab.json": as_json(model["vocab"]), "merges.txt": merges.encode(), **older}
        yield folder(files, tokenizer_class=name, chat_template=[{"name": "default", "template": "{{ x }}"}])

    tokens = [bytes([byte]) for byte in range(256)] + [b"He", b"ll", b"Hell"]
    ranks = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    yield folder({"qwen.tiktoken": ranks})
    yield folder({"tokenizer.model": ranks}, tokenizer_class="ChatGLM4Tokenizer")

    for name in ("LlamaTokenizer", "ChatGLMTokenizer", "OtherTokenizer"):
        yield folder({"tokenizer.model": pieces_model("bpe")}, tokenizer_class=name, legacy=False, add_bos_token=True)
    yield folder({"ice_text.model": pieces_model("unigram")}, num_image_tokens=2)


def table(rows: list[dict[str, Any]], delimiter: str) -> bytes:
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue().encode()


def rows_seeds() -> Seeds:
    """The five digits choose the file's name, the format, the task, the template and the cutting: see rows.cc."""
    schema = {"type": "object", "properties": {"city": {"type": "string", "enum": ["a", "b"]}}, "required": ["city"]}
    tools = json.dumps([{"name": "weather", "description": "Tells it", "parameters": schema}])
    call = {"name": "weather", "arguments": {"city": "Oslo", "days": 2.5}}
    alpaca = {"instruction": TEXT[0], "input": TEXT[1], "output": TEXT[2], "history": [["a", "b"]], "system": "s"}
    alpaca["tools"] = ""
    said = [("human", "hi"), ("function_call", json.dumps(call)), ("observation", "rain"), ("gpt", "<think>a</think>b")]
    sharegpt = {"conversations": [{"from": role, "value": text} for role, text in said], "tools": tools}
    messages = [
        {"role": "system", "content": "s"},
        {"role": "user", "content": [{"type": "text", "text": "hi"}]},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "rain"},
        {"role": "assistant", "content": TEXT[1], "loss": True},
    ]
    openai = {"messages": messages, "tools": tools}
    forms: list[tuple[int, dict[str, Any]]]
    forms = [(0, openai), (0, sharegpt), (1, alpaca), (2, alpaca), (3, sharegpt), (4, openai)]
    for template in range(30):
        for form, row in forms:
            plain = {key: value for key, value in row.items() if key != "tools"}  # Not every template has tools.
            for key in {"messages", "conversations"} & set(row):
                plain[key] = [row[key][-4], row[key][-1]]
            lines = as_json({"system": "", "tools": "", **row}) + b"\n" + as_json(plain)
            yield f"1{form}0{chr(ord('0') + template)}0".encode() + lines
    yield b"02000" + json.dumps([alpaca, alpaca], indent=1).encode()
    yield b"02000" + json.dumps([alpaca]).encode("utf-16")
    yield b"22000" + table([alpaca, alpaca], ",")
    yield b"30000" + table([{"query": "q", "response": TEXT[2]}], "\t")
    yield b"40100" + "\n".join(TEXT).encode()
    yield b"11100" + as_json({"text": TEXT[0]})
    yield b"10200" + as_json({"query": "q", "response": "r", "rejected_response": ["n", "m"], "label": 1})
    yield b"40300" + "\r\n".join(TEXT).encode()


def manifest_seeds() -> Seeds:
    for path in sorted((Path(__file__).parents[1] / "tests/fixtures").rglob("manifest.json")):
        yield path.read_bytes()


TARGETS: dict[str, Callable[[], Seeds]] = {
    "safetensors": safetensors_seeds,
    "torch_file": torch_file_seeds,
    "tokenizer": tokenizer_seeds,
    "rows": rows_seeds,
    "manifest": manifest_seeds,
}


def write_seeds(root: Path) -> None:
    torch.manual_seed(0)
    for target, seeds in TARGETS.items():
        (root / target).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds()):
            (root / target / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))
