"""Random models of Qwen2.5's shapes, and rows to train them on. It needs torch and nothing else."""

import ctypes
import itertools
import json
import math
import random
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Shape:
    """Of Qwen2.5. Another family's is a subclass."""

    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool

    def tensors(self) -> dict[str, tuple[int, ...]]:
        hidden, keys = self.hidden, self.kv_heads * self.hidden // self.heads
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            "self_attn.o_proj.weight": (hidden, hidden),
            "mlp.gate_proj.weight": (self.mlp, hidden),
            "mlp.up_proj.weight": (self.mlp, hidden),
            "mlp.down_proj.weight": (hidden, self.mlp),
        }
        for part, width in (("q", hidden), ("k", keys), ("v", keys)):
            layer |= {f"self_attn.{part}_proj.weight": (width, hidden), f"self_attn.{part}_proj.bias": (width,)}
        return {
            "model.embed_tokens.weight": (self.vocabulary, hidden),
            **{f"model.layers.{i}.{name}": sizes for i in range(self.layers) for name, sizes in layer.items()},
            "model.norm.weight": (hidden,),
            **({} if self.tied else {"lm_head.weight": (self.vocabulary, hidden)}),
        }

    def config(self) -> dict[str, object]:
        return {
            "architectures": ["Qwen2ForCausalLM"],
            "model_type": "qwen2",
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "hidden_act": "silu",
            "max_position_embeddings": 32768,
            "rms_norm_eps": NORM_EPSILON,
            "rope_theta": ROPE_BASE,
        }

    def centre(self, name: str) -> float:
        """What that tensor's random values lie around."""
        return float(name.endswith("norm.weight"))

    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors().values()))


SHAPES = {
    "0.5B": Shape(896, 4864, 24, 14, 2, 151936, tied=True),
    "1.5B": Shape(1536, 8960, 28, 12, 2, 151936, tied=True),
    "7B": Shape(3584, 18944, 28, 28, 4, 152064, tied=False),
    "tiny": Shape(128, 344, 3, 4, 2, 1501, tied=True),
    "small": Shape(256, 688, 4, 4, 2, 2048, tied=False),
}
ROPE_BASE = 1e6
NORM_EPSILON = 1e-6
DATASET = "rows"


def random_weights(shape: Shape) -> Iterator[tuple[str, torch.Tensor]]:
    """In bf16. They repeat one run of random numbers, since drawing 7 billion would take a minute."""
    count = min(shape.parameters(), 2**24) | 1
    noise = (torch.randn(count, generator=torch.Generator().manual_seed(1)) * shape.hidden**-0.5).bfloat16()
    start = 0
    for name, sizes in shape.tensors().items():
        elements = math.prod(sizes)
        turns = math.ceil((start + elements) / count)
        values = (noise.repeat(turns) if turns > 1 else noise)[start : start + elements].view(sizes)
        start = (start + elements) % count
        yield name, values + centre if (centre := shape.centre(name)) else values


def write_weights(shape: Shape, path: Path) -> None:
    header, end = {}, 0
    for name, sizes in shape.tensors().items():
        begin, end = end, end + 2 * math.prod(sizes)
        header[name] = {"dtype": "BF16", "shape": sizes, "data_offsets": [begin, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, values in random_weights(shape):
            file.write((ctypes.c_char * values.nbytes).from_address(values.data_ptr()))


def letters_of(shape: Shape) -> list[str]:
    """A character for each id but the last, which ends a text."""
    return [chr(0x20000 + index) for index in range(shape.vocabulary - 1)]


def write_tokenizer(shape: Shape, folder: Path) -> None:
    end = {"id": shape.vocabulary - 1, "content": "<|endoftext|>", "special": True}
    end |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {letter: index for index, letter in enumerate(letters_of(shape))}
    files = {
        "tokenizer.json": {"added_tokens": [end], "model": {"type": "BPE", "vocab": vocabulary, "merges": []}},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end["content"]},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def write_model(shape: Shape, folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(shape.config()))
    write_tokenizer(shape, folder)
    write_weights(shape, folder / "model.safetensors")


def write_rows(shape: Shape, lengths: list[int], folder: Path) -> None:
    """Each row has that many tokens, all but the first few scored. They follow Zipf's law, as words do."""
    folder.mkdir(parents=True)
    letters, draws = letters_of(shape), random.Random(2)
    shares = list(itertools.accumulate(1 / rank for rank in range(1, len(letters) + 1)))
    texts = ["".join(draws.choices(letters, cum_weights=shares, k=length)) for length in lengths]
    (folder / "rows.json").write_text(json.dumps([{"instruction": text[:4], "output": text[4:]} for text in texts]))
    columns = {"prompt": "instruction", "response": "output"}
    (folder / "dataset_info.json").write_text(json.dumps({DATASET: {"file_name": "rows.json", "columns": columns}}))
