"""Tunes SmolLM2-135M for retrieval, and prints its held-out recall@1 before and after.

Each held-out question has to find its answer among all held-out answers. Texts are cut to their first words, so that
the run takes minutes on a CPU. Fails unless recall@1 rises clearly and sentence-transformers gives the vectors of
`shardfit embed` from the saved folder.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from measuring import PROGRAM, RunFailed, output_of, read_json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = 24
LEAST_GAIN = 0.2
VECTOR_TOLERANCE = 1e-4
TEXT_FLAGS = ["--use_chat_template", "false"]
TRAINING_FLAGS = """
    --use_hf true --task_type embedding --loss_type infonce --tuner_type full --torch_dtype float32
    --per_device_train_batch_size 16 --gradient_accumulation_steps 1 --num_train_epochs 1 --learning_rate 2e-4
    --warmup_steps 3 --infonce_temperature 0.05 --split_dataset_ratio 0 --add_version false
"""

Pair = tuple[str, str]
Vectors = NDArray[np.float32]


def read_pairs(file: Path) -> list[Pair]:
    """(question, answer). No text occurs twice, so none that is held out is trained on."""
    pairs, seen = [], set[str]()
    for row in read_json(file):
        texts = (f"{row['instruction']} {row.get('input', '')}", row["output"])
        question, answer = (" ".join(text.split()[:WORDS]) for text in texts)
        if question != answer and seen.isdisjoint((question, answer)):
            pairs.append((question, answer))
            seen.update((question, answer))
    return pairs


def write_lines(file: Path, records: list[dict[str, str]]) -> Path:
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def embed(model: object, texts: list[str], scratch: Path, flags: list[str]) -> Vectors:
    file = write_lines(scratch / "texts.jsonl", [{"text": text} for text in texts])
    output_of([PROGRAM, "embed", model, "--input", file, "--output", scratch / "vectors.npy", *flags], scratch)
    vectors: Vectors = np.load(scratch / "vectors.npy")
    return vectors


def recall_at_1(vectors: Vectors) -> float:
    """Questions and their answers alternate."""
    best = (vectors[0::2] @ vectors[1::2].T).argmax(axis=1)
    return float((best == np.arange(len(best))).mean())


def tune(pairs: list[Pair], scratch: Path) -> Path:
    """With in-batch negatives only. Returns the saved model's folder."""
    rows = write_lines(scratch / "rows.jsonl", [{"query": question, "response": answer} for question, answer in pairs])
    output = scratch / "output"
    job = ["--model", MODEL, "--dataset", rows, "--output_dir", output, *TRAINING_FLAGS.split(), *TEXT_FLAGS]
    output_of([PROGRAM, "sft", *job, "--nproc", 1], scratch)
    results = read_json(output / "train_results.json")
    print(f"trained on {len(pairs)} rows, {results['train_tokens']:,} tokens, in {results['train_runtime']:.0f} s")
    return next(output.glob("checkpoint-*"))


def check(training: list[Pair], held_out: list[Pair], scratch: Path) -> bool:
    from sentence_transformers import SentenceTransformer  # Takes seconds, which --help need not pay.

    texts = [text for pair in held_out for text in pair]
    before = recall_at_1(embed(MODEL, texts, scratch, [*TEXT_FLAGS, "--torch_dtype", "float32"]))
    saved = tune(training, scratch)
    vectors = embed(saved, texts, scratch, [])
    after = recall_at_1(vectors)
    print(f"recall@1 on {len(held_out)} held-out rows: {before:.2f} before, {after:.2f} after", flush=True)
    difference = float(np.abs(SentenceTransformer(str(saved)).encode(texts) - vectors).max())
    print(f"largest difference from the vectors of sentence-transformers: {difference:.1e}")
    return after - before >= LEAST_GAIN and difference <= VECTOR_TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=512, help="to train on (default: %(default)s)")
    parser.add_argument("--held-out", type=int, default=100, help="rows to measure on (default: %(default)s)")
    parser.add_argument("file", type=Path, help="a JSON list of rows in Alpaca's form")
    arguments = parser.parse_args()
    try:
        pairs = read_pairs(arguments.file)[:900]
        if min(arguments.rows, arguments.held_out) < 2 or arguments.rows + arguments.held_out > len(pairs):
            parser.error(f"--rows and --held-out must each be at least 2, and together at most {len(pairs)}.")
        with tempfile.TemporaryDirectory(prefix="shardfit-retrieval-") as scratch:
            return 0 if check(pairs[: arguments.rows], pairs[-arguments.held_out :], Path(scratch)) else 1
    except RunFailed as failure:
        print(failure, file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
