"""Times the preparation of a generated data file, beside the tokenizers library on the same texts and cores.

shardfit's time is the whole of `shardfit plan` with an empty cache. The library's is that of encode_batch alone,
on a tenth of the rows, since it would take minutes on all of them.
Fails if shardfit is slower, or takes 1 GiB of memory.
"""

import argparse
import itertools
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from measuring import PROGRAM, RunFailed, parse_arguments, usage_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_TEXTS = 2000
MEMORY_LIMIT_MIB = 1024
ROW = "{:<34}{:>11}{:>9}{:>10}{:>8}{:>10}"


def write_rows(file: Path, tokenizer: Tokenizer, size: int) -> int:
    """Alpaca rows of the vocabulary's words, drawn by Zipf's law, with numbers and compounds. Returns their count."""
    rng = random.Random(0)
    pieces = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    words = [piece.strip() for piece in pieces if piece.startswith(" ") and piece[1:].isalpha()]
    words += [rng.choice(words) + rng.choice([*words[:500], ".", ",", ".\n", str(n)]) for n in range(200_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def text(shortest: int, longest: int) -> str:
        return " ".join(rng.choices(words, cum_weights=weights, k=rng.randint(shortest, longest))) + "."

    rows = 0
    with file.open("wb") as lines:
        while lines.tell() < size:
            row = {"instruction": text(5, 60), "input": "", "output": text(10, 300)}
            lines.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
            rows += 1
    return rows


def time_shardfit(folder: Path, model: Path, file: Path, cache: Path) -> tuple[float, int]:
    """Seconds, and the peak memory in MiB."""
    job = ["--model_name_or_path", model, "--dataset", file, "--template", "chatml", "--finetuning_type", "full"]
    usage = usage_of([PROGRAM, "plan", *job, "--gpus", "1xH200"], folder, {**os.environ, "SHARDFIT_CACHE": str(cache)})
    return usage.seconds, usage.mib


def time_library(tokenizer: Tokenizer, file: Path) -> float:
    seconds = 0.0
    with file.open("rb") as lines:
        texts = (row[field] for row in map(json.loads, lines) for field in ("instruction", "output"))
        while batch := list(itertools.islice(texts, BATCH_TEXTS)):
            start = time.perf_counter()
            tokenizer.encode_batch(batch, add_special_tokens=False)
            seconds += time.perf_counter() - start
    return seconds


def show(name: str, file: Path, rows: int, seconds: float, peak: int | str) -> None:
    size = file.stat().st_size / 1e6
    print(ROW.format(name, f"{rows:,}", f"{size:.0f}", f"{seconds:.2f}", f"{size / seconds:.1f}", peak), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of the data file (default: 1000)")
    parser.add_argument("--model", default=MODEL, help=f"a folder or a Hugging Face id (default: {MODEL})")
    arguments = parse_arguments(parser, sys.argv[1:])
    model = Path(arguments.model).resolve()
    if not model.is_dir():
        model = Path(snapshot_download(arguments.model, allow_patterns=["*.json"]))
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    with tempfile.TemporaryDirectory() as name:
        whole, tenth, cache = (Path(name) / part for part in ("whole.jsonl", "tenth.jsonl", "cache"))
        rows = write_rows(whole, tokenizer, arguments.megabytes * 10**6)
        with whole.open("rb") as source, tenth.open("wb") as target:
            target.writelines(itertools.islice(source, rows // 10))

        print(ROW.format(f"On {len(os.sched_getaffinity(0))} cores", "rows", "MB", "seconds", "MB/s", "peak MiB"))
        show("shardfit, a tenth of the rows", tenth, rows // 10, *time_shardfit(arguments.folder, model, tenth, cache))
        seconds, peak = time_shardfit(arguments.folder, model, whole, cache)
        show("shardfit", whole, rows, seconds, peak)
        show("shardfit, from its cache", whole, rows, *time_shardfit(arguments.folder, model, whole, cache))
        library_seconds = time_library(tokenizer, tenth)
        show("tokenizers, a tenth of the rows", tenth, rows // 10, library_seconds, "")
        faster = whole.stat().st_size / seconds >= tenth.stat().st_size / library_seconds
    return 0 if faster and peak < MEMORY_LIMIT_MIB else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RunFailed as failure:
        sys.exit(str(failure))
