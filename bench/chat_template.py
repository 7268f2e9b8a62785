"""Times the preparation of generated chats through a model's own Jinja template, beside transformers in one process.

shardfit's time is the whole of `shardfit plan`, first with an empty cache and then with a full one. transformers' is
that of reading the file and of apply_chat_template on batches, which finds no learned spans and stores nothing.
Fails if shardfit is slower.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from measuring import PROGRAM, RunFailed, output_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_CHATS = 1000
ROW = "{:<28}{:>9}{:>10}"


def write_chats(file: Path, tokenizer: Any, count: int) -> None:
    """One to three turns each, of the vocabulary's words drawn by Zipf's law."""
    rng = random.Random(0)
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = [piece.strip() for piece in pieces if piece.startswith(" ") and piece[1:].isalpha()]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def message(role: str, most_words: int) -> dict[str, str]:
        return {
            "role": role,
            "content": " ".join(rng.choices(words, cum_weights=weights, k=rng.randint(5, most_words))),
        }

    with file.open("w") as lines:
        for _ in range(count):
            turns = [[message("user", 60), message("assistant", 200)] for _ in range(rng.randint(1, 3))]
            print(json.dumps({"messages": [*itertools.chain(*turns)]}), file=lines)


def time_shardfit(model: Path, file: Path, cache: Path) -> float:
    job = ["--model_name_or_path", model, "--dataset", file, "--finetuning_type", "full", "--gpus", "1xH200"]
    start = time.perf_counter()
    output_of([PROGRAM, "plan", *job], file.parent, {**os.environ, "SHARDFIT_CACHE": str(cache)})
    return time.perf_counter() - start


def time_transformers(tokenizer: Any, file: Path) -> float:
    start = time.perf_counter()
    with file.open() as lines:
        while batch := [json.loads(line)["messages"] for line in itertools.islice(lines, BATCH_CHATS)]:
            tokenizer.apply_chat_template(batch)
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=100_000, help="default: 100000")
    parser.add_argument("--model", default=MODEL, help=f"a folder or a Hugging Face id (default: {MODEL})")
    parser.add_argument("--template", type=Path, help="a .jinja file to use in place of the model's own")
    arguments = parser.parse_args()
    source = Path(arguments.model)
    if not source.is_dir():
        source = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "*.jinja"]))

    with tempfile.TemporaryDirectory() as name:
        model, file, cache = (Path(name) / part for part in ("model", "chats.jsonl", "cache"))
        tokenizer = AutoTokenizer.from_pretrained(source)
        if arguments.template:
            tokenizer.chat_template = arguments.template.read_text()
        tokenizer.save_pretrained(model)
        shutil.copy(source / "config.json", model)
        write_chats(file, tokenizer, arguments.chats)

        seconds = {
            "shardfit": time_shardfit(model, file, cache),
            "shardfit, from its cache": time_shardfit(model, file, cache),
            "transformers": time_transformers(tokenizer, file),
        }
    print(ROW.format(f"On {len(os.sched_getaffinity(0))} cores", "seconds", "chats/s"))
    for label, taken in seconds.items():
        print(ROW.format(label, f"{taken:.1f}", f"{arguments.chats / taken:,.0f}"))
    return 0 if seconds["shardfit"] <= seconds["transformers"] else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RunFailed as failure:
        sys.exit(str(failure))
