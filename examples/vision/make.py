"""Makes pictures of one colour each, rows that name it, and a tiny random Qwen2.5-VL, all in saves/colours."""

import json
import random
import sys
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 70, 220), "yellow": (235, 220, 50)}
QUESTION = "What colour is this?"
TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]


def paint(colour: str, draws: random.Random) -> Image.Image:
    """A shade of the colour, with a grey disc somewhere on it."""
    width, height = draws.randint(50, 120), draws.randint(50, 120)
    picture = Image.new("RGB", (width, height), tuple(value + draws.randint(-20, 20) for value in COLOURS[colour]))
    ImageDraw.Draw(picture).circle((draws.randrange(width), draws.randrange(height)), 12, fill="grey")
    return picture


def make_data(folder: Path) -> None:
    draws = random.Random(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    with (folder / "rows.jsonl").open("w") as rows:
        for number in range(160):
            colour = draws.choice(list(COLOURS))
            name = f"pictures/{number}.{draws.choice(['png', 'jpg', 'webp'])}"
            paint(colour, draws).save(folder / name)
            messages = [{"role": "user", "content": f"<image>{QUESTION}"}, {"role": "assistant", "content": colour}]
            print(json.dumps({"messages": messages, "images": [name]}), file=rows)
    for colour in COLOURS:  # To ask about.
        paint(colour, draws).save(folder / f"{colour}.png")


def make_model(folder: Path) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=TOKENS, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([*COLOURS, QUESTION, "user", "assistant"], trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>").save_pretrained(folder)

    shape = {"hidden_size": 64, "intermediate_size": 128}
    config = AutoConfig.for_model(
        "qwen2_5_vl",
        text_config={
            **shape,
            "vocab_size": tokenizer.get_vocab_size(),
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
            "bos_token_id": TOKENS.index("<|endoftext|>"),
            "eos_token_id": TOKENS.index("<|im_end|>"),
        },
        vision_config={**shape, "depth": 2, "num_heads": 4, "out_hidden_size": 64, "fullatt_block_indexes": [1]},
        vision_start_token_id=TOKENS.index("<|vision_start|>"),
        image_token_id=TOKENS.index("<|image_pad|>"),
        vision_end_token_id=TOKENS.index("<|vision_end|>"),
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2_5_VLProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


if __name__ == "__main__":
    root = Path(sys.argv[1] if len(sys.argv) > 1 else "saves/colours")
    make_data(root)
    make_model(root / "base")
