"""A tokenizer.json in the terms of llama.cpp, which has a fixed set of tokenizers and tells them apart by name."""

import json
import re
from pathlib import Path
from typing import Any

import gguf

from . import InputError

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = _ENDINGS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# By the steps that cut a text into words, and by whether a word in the vocabulary is taken whole without merging.
_BYTE_LEVEL = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"),), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), False): "dbrx",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_TEKKEN,), True): "tekken",
}
_NEVER = -1e9  # The score of a piece that no merge makes.


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part is None:
        return []
    inner = part.get("pretokenizers", part.get("normalizers"))
    return [part] if inner is None else [step for item in inner for step in _steps(item)]


class Vocabulary:
    """Raises InputError for a tokenizer that llama.cpp would not reproduce."""

    def __init__(self, folder: Path, word_cutter: str | None) -> None:
        self._folder = folder
        file = folder / "tokenizer.json"
        if not file.is_file():
            raise InputError(f"{folder}: GGUF needs tokenizer.json. Load and save the tokenizer with transformers.")
        self._json = json.loads(file.read_bytes())
        model = self._json["model"]
        self._cuts = _steps(self._json.get("pre_tokenizer"))
        names = [
            step.get("pattern", {}).get("Regex", step["type"]) for step in self._cuts if step.get("use_regex", True)
        ]
        self._name = word_cutter or _BYTE_LEVEL.get((tuple(names), bool(model.get("ignore_merges"))))
        if "merges" not in model or not (self._name or model.get("byte_fallback")):
            raise InputError(f"{file}: llama.cpp is not known to have this kind of tokenizer. Export without gguf.")

    def write(self, writer: gguf.GGUFWriter, size: int) -> None:
        """`size` is the embedding's rows."""
        kinds = gguf.TokenType
        ids: dict[str, int] = self._json["model"]["vocab"]
        entries = {index: (text, kinds.NORMAL) for text, index in ids.items()}
        for token in self._json.get("added_tokens", ()):
            entries[token["id"]] = token["content"], kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        tokens = [entries.get(index, (f"[PAD{index}]", kinds.UNUSED)) for index in range(size)]

        special = gguf.SpecialVocab(self._folder, load_merges=bool(self._name), n_vocab=size)
        for end in ("bos", "eos"):  # llama.cpp's own default goes by the tokenizer's name.
            special.add_special_token.setdefault(end, False)
        special.add_to_gguf(writer, quiet=True)

        writer.add_tokenizer_model("gpt2" if self._name else "llama")
        writer.add_tokenizer_pre(self._name or "default")
        if not self._name:
            writer.add_token_scores(self._scores([text for text, _ in tokens]))
            writer.add_add_space_prefix(self._prepends_space())
            tokens = [(text, kinds.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else kind) for text, kind in tokens]
            tokens = [(text.replace("▁", " ") if kind == kinds.USER_DEFINED else text, kind) for text, kind in tokens]
        writer.add_token_list([text for text, _ in tokens])
        writer.add_token_types([kind for _, kind in tokens])

    def _scores(self, texts: list[str]) -> list[float]:
        """SentencePiece makes the piece of the best score first, and BPE that of the earliest merge."""
        ranks: dict[str, int] = {}
        for rank, merge in enumerate(self._json["model"]["merges"]):
            ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
        return [-float(ranks[text]) if text in ranks else _NEVER for text in texts]

    def _prepends_space(self) -> bool:
        steps = [*_steps(self._json.get("normalizer")), *self._cuts]
        return any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
