"""Tiny random models with a trained tokenizer, and generated data to tune them on."""

import json
import random

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, Qwen2Config

SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]
TOKENIZER_SIZE = 1490
VOCABULARY = 1501  # Odd, several tiles wide and, as in real models, larger than the tokenizer.

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 172,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": SPECIAL_TOKENS.index("<|begin_of_text|>"),
    "eos_token_id": SPECIAL_TOKENS.index("<|endoftext|>"),
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # Short, so that frequencies fall into each of the three bands.
}
CONFIGS = {
    # As in SmolLM2, the padding id occurs in every row, so it matters that the look-up gives it no gradient.
    "llama": LlamaConfig(**_SHAPE, tie_word_embeddings=True, pad_token_id=SPECIAL_TOKENS.index("<|im_end|>")),
    "biased": LlamaConfig(**_SHAPE, head_dim=24, attention_bias=True, mlp_bias=True, rope_parameters=_LLAMA3_ROPE),
    "qwen2": Qwen2Config(
        **_SHAPE, tie_word_embeddings=False, rope_parameters={"rope_type": "default", "rope_theta": 1e6}
    ),
    # Its state outweighs the buffers that offloading needs, so a tight budget has something to gain.
    "deep": LlamaConfig(
        **{**_SHAPE, "hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 16}, tie_word_embeddings=True
    ),
}
TEMPLATES = {"llama": "chatml", "biased": "llama3", "qwen2": "qwen", "deep": "smollm2"}


class Writer:
    """Seeded text in a made-up language."""

    def __init__(self, seed):
        lexicon = random.Random(0)
        syllables = [c + v for c in "bdfgklmnprstvz" for v in "aeioué"] + ["水", "火", "7", "42"]
        self._words = ["".join(lexicon.choices(syllables, k=lexicon.randint(1, 3))) for _ in range(1200)]
        self._weights = [1 / (rank + 10) for rank in range(len(self._words))]
        self._random = random.Random(seed)

    def text(self, fewest, most):
        words = self._random.choices(self._words, self._weights, k=self._random.randint(fewest, most))
        return " ".join(words) + self._random.choice(".?!")


def _make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    writer = Writer(1)
    english = "system user assistant You are a helpful AI assistant named SmolLM, Qwen, created by"
    tokenizer.train_from_iterator([writer.text(20, 40) for _ in range(1000)] + [english] * 50, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<|begin_of_text|>", eos_token="<|endoftext|>")


def _save_model(name, folder):
    model = AutoModelForCausalLM.from_config(CONFIGS[name])
    generator = torch.Generator().manual_seed(7)
    with torch.no_grad():
        # The usual ones and zeros would hide a norm weight or a bias that is left out.
        for key, weight in model.named_parameters():
            mean, deviation = (1.0, 0.2) if "norm" in key else (0.0, 0.08)
            weight.normal_(mean, deviation, generator=generator)
    if name == "qwen2":
        model.to(torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="300KB" if name == "biased" else "1GB")


def load_tokenizer(folder):
    """As tokenizer.json has it. For a `qwen2`, AutoTokenizer would cut words by Qwen's pattern instead."""
    return PreTrainedTokenizerFast.from_pretrained(folder)


def pickle_weights(folder, shards=1):
    """Turns a model of one weight file into .bin files, which transformers reads but no longer writes."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    if shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin")
        return
    files = {name: f"pytorch_model-{at % shards + 1:05}-of-{shards:05}.bin" for at, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def overwrite_weight(folder, name, index, value):
    """In a model of one weight file."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors[name][index] = value
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _make_conversations():
    """For each data set, its rows as (system text or None, [(question, answer), ...])."""
    writer = Writer(2)
    return {
        # With six rows a step, an epoch's last step has a single row.
        "short": [(None, [(writer.text(2, 12), writer.text(1, 30))]) for _ in range(19)],
        "long": [(None, [(writer.text(100, 200), writer.text(600, 700))]) for _ in range(6)],
        "chats": [
            (
                writer.text(3, 6) if row % 2 else None,
                [(writer.text(2, 25), writer.text(1, 25)) for _ in range(1 + row % 3)],
            )
            for row in range(11)
        ],
    }


def _save_data(conversations, folder):
    folder.mkdir()
    for name in ("short", "long"):
        rows = [{"instruction": turns[0][0], "input": "", "output": turns[0][1]} for _, turns in conversations[name]]
        (folder / f"{name}.json").write_text(json.dumps(rows, indent=1, ensure_ascii=False), encoding="utf-8")
    with (folder / "chats.jsonl").open("w") as lines:
        for system, turns in conversations["chats"]:
            messages = [{"from": "system", "value": system}] if system else []
            for question, answer in turns:
                messages += [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
            print(json.dumps({"conversations": messages}), file=lines)
    info = {
        "short": {"file_name": "short.json"},
        "long": {"file_name": "long.json"},
        "chats": {"file_name": "chats.jsonl", "formatting": "sharegpt"},
    }
    (folder / "dataset_info.json").write_text(json.dumps(info))


class Assets:
    def __init__(self, folder):
        self._folder = folder
        self.tokenizer = _make_tokenizer()
        self.conversations = _make_conversations()
        self.data = folder / "data"
        _save_data(self.conversations, self.data)

    def model(self, name):
        """The folder of one of CONFIGS."""
        folder = self._folder / name
        if not folder.exists():
            _save_model(name, folder)
            self.tokenizer.save_pretrained(folder)
        return folder
