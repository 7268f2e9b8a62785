"""Small models that carry a given Jinja template, and their rows as `preview` shows them."""

import importlib.util
import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import program

TRL = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' ~ message.role ~ '\\n' ~ message.content ~ '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
_MARKER = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|</?(?:think|assistant)>")
_MERGES = [("Ċ", "Ċ"), ("Ġ", "T"), ("Ġ", "w"), ("e", "r"), ("a", "n")]  # Some join a prompt's end to an answer.


def from_trl(name):
    return (TRL / f"{name}.jinja").read_text(encoding="utf-8")


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def system(text):
    return {"role": "system", "content": text}


def talk(*texts):
    return [speaker(text) for speaker, text in zip(itertools.cycle((user, assistant)), texts)]


@dataclass
class Row:
    ids: list
    mask: list  # 1 where a token is learned.
    text: str
    learned: list  # The text of each run of learned tokens.


class Model:
    """A folder with a config, and a tokenizer of bytes that has the template's markers as special tokens."""

    def __init__(self, folder, template, positions=8192, **roles):
        self.folder = folder
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
        backend = Tokenizer(models.BPE(dict(zip(pieces, itertools.count())), _MERGES))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(sorted(set(_MARKER.findall(str(template)))))
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=template, **{"bos_token": "<s>", "eos_token": "</s>", **roles}
        )
        self.tokenizer.save_pretrained(folder)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = {"model_type": "llama", "vocab_size": 384, "max_position_embeddings": positions, **sizes}
        (folder / "config.json").write_text(json.dumps(config))

    def job(self, rows, dialect="train", **keys):
        """A row is a list of messages, an object, or a line of JSON."""
        objects = [{"messages": row} if isinstance(row, list) else row for row in rows]
        data = self.folder / "rows.jsonl"
        data.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in objects))
        keys = {"model" if dialect == "sft" else "model_name_or_path": self.folder, "dataset": data, **keys}
        return [dialect, *(word for key, value in keys.items() for word in (f"--{key}", value))]

    def preview(self, rows, dialect="train", **keys):
        """Leaves what the program said in `said`."""
        result = program.run("preview", *self.job(rows, dialect, **keys), "--rows", 1000, "--json")
        self.said = result.stderr
        return [self._row(**json.loads(line)) for line in result.stdout.splitlines()]

    def refusal(self, rows, **keys):
        result = program.run("preview", *self.job(rows, **keys), check=False)
        assert result.returncode == 2, result.stderr
        return program.only_error(result)

    def ids(self, messages, **options):
        return self.tokenizer.apply_chat_template(messages, return_dict=False, **options)

    def _row(self, input_ids, labels):
        runs = [list(run) for learned, run in itertools.groupby(labels, lambda label: label >= 0) if learned]
        decode = self.tokenizer.decode
        return Row(input_ids, [int(label >= 0) for label in labels], decode(input_ids), [*map(decode, runs)])
