"""Full tuning on images on this CPU, in fp32, of a random Qwen2.5-VL of about 200M parameters.

frozen, trained   The tower so, on four photos of mixed sizes a step, beside transformers at its fastest settings.
                  transformers gets its pixels ready-made; shardfit decodes and resizes them in every step
memory            The last row's image has 50 times the others' area. The peak of all processes, beside the plan

The exit status is 1 if a case misses its limit.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, Qwen2VLImageProcessorPil

from measuring import PROGRAM, output_of, read_json, run_cases, train

sys.path.append(str(Path(__file__).with_name("gpu_check")))
import random_qwen
import random_vision

SHAPE = random_vision.SHAPES["200M"]
PHOTOS = [[(224, 230)], [(440, 170)], [(450, 340)], [(140, 110)]]
ONE_LARGE = [[(112, 112)]] * 3 + [[(896, 700)]]
ANSWER_TOKENS = 48
LEAST_SPEED_UP, MOST_WAITING, LEAST_OF_PLAN = 1.6, 0.02, 0.95
LEARNING_RATE = 1e-5
MIB = 2**20


def write_job(scratch: Path, rows: list[list[tuple[int, int]]], frozen: bool, steps: int) -> list[object]:
    """Returns its flags. Every step takes all the rows."""
    random_vision.write_model(SHAPE, scratch / "model")
    random_vision.write_rows(SHAPE, rows, ANSWER_TOKENS, scratch / "rows")
    keys = {
        "model_name_or_path": scratch / "model",
        "do_train": True,
        "finetuning_type": "full",
        "freeze_vision_tower": frozen,
        "freeze_multi_modal_projector": frozen,
        "template": "empty",
        "dataset_dir": scratch / "rows",
        "dataset": random_qwen.DATASET,
        "image_max_pixels": 2**20,
        "per_device_train_batch_size": len(rows),
        "gradient_accumulation_steps": 1,
        "learning_rate": LEARNING_RATE,
        "max_steps": steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "output_dir": scratch / "output",
        "device": "cpu",
        "nproc": 1,
    }
    return [word for key, value in keys.items() for word in (f"--{key}", value)]


def peer_batch(scratch: Path, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    def padded(lists: list[list[int]], value: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in lists], True, value)

    images = [Image.open(scratch / "rows" / image["path"]) for row in rows for image in row["images"]]
    ids = padded([row["input_ids"] for row in rows], 0)
    return {
        **Qwen2VLImageProcessorPil.from_pretrained(scratch / "model")(images=images, return_tensors="pt"),
        "input_ids": ids,
        "labels": padded([row["labels"] for row in rows], -100),
        "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
        "mm_token_type_ids": ids.eq(SHAPE.vocabulary - 4).int(),
    }


def time_peer(scratch: Path, rows: list[dict[str, Any]], frozen: bool, steps: int) -> dict[int, tuple[float, float]]:
    """By micro-batch: the seconds of the fastest step, and the loss. Fused AdamW, SDPA, no activation checkpointing."""
    model = AutoModelForImageTextToText.from_pretrained(scratch / "model", dtype=torch.float32).train()
    model.model.visual.requires_grad_(not frozen)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.0, weight_decay=0, fused=True)  # The same work, and one loss for all.

    def step(batches: list[dict[str, torch.Tensor]]) -> tuple[float, float]:
        began, total = time.perf_counter(), 0.0
        for batch in batches:
            loss = model(**batch, use_cache=False).loss / len(batches)  # The answers are equally long.
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - began, total

    step([peer_batch(scratch, rows[-1:])])  # Makes the optimizer state.
    timed = {}
    for size in (1, len(rows)):
        batches = [peer_batch(scratch, rows[first : first + size]) for first in range(0, len(rows), size)]
        timed[size] = min(step(batches) for _ in range(steps))
    return timed


def beside_transformers(name: str, scratch: Path, options: argparse.Namespace) -> bool:
    job = write_job(scratch, PHOTOS, name == "frozen", options.steps)
    output_of([PROGRAM, "train", *job], scratch)
    results = read_json(scratch / "output/train_results.json")
    loss = read_json(scratch / "output/trainer_state.json")["log_history"][0]["loss"]
    own = results["train_runtime"] / options.steps
    # Whatever is not arithmetic is counted as waiting for images.
    busy = sum(results["phase_seconds"][phase][0] for phase in ("forward", "backward", "update"))
    waiting = 1 - busy / results["train_runtime"]
    print(f"{name}: shardfit {own:.2f} s a step, at most {waiting:.1%} of it waiting, loss {loss:.5f}", flush=True)
    preview = output_of([PROGRAM, "preview", *job, "--rows", len(PHOTOS), "--json"], scratch)
    timed = time_peer(
        scratch, [json.loads(line) for line in preview.splitlines()], name == "frozen", options.peer_steps
    )
    for size, (seconds, loss) in timed.items():
        print(f"  transformers, micro-batches of {size}: {seconds:.2f} s, loss {loss:.5f}")
    speed_up = min(timed.values())[0] / own
    print(f"  {speed_up:.2f} times as fast", flush=True)
    return bool(speed_up >= LEAST_SPEED_UP and waiting < MOST_WAITING)


def memory(scratch: Path) -> bool:
    measured = train(scratch, write_job(scratch, ONE_LARGE, frozen=False, steps=1))
    plan = read_json(scratch / "output/plan.json")
    planned = (plan["ranks"][0]["device_bytes"] + plan["host_bytes"]) / MIB
    print(f"memory: {measured:,} of {planned:,.0f} MiB planned ({measured / planned:.1%})")
    return bool(LEAST_OF_PLAN <= measured / planned <= 1)


def main() -> int:
    known = ["frozen", "trained", "memory"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=known, nargs="+", default=known)
    parser.add_argument("--steps", type=int, default=3, help="of shardfit, whose mean counts")
    parser.add_argument("--peer-steps", type=int, default=1, help="for each setting; the fastest counts")
    options = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))

    def meets_limit(name: str, scratch: Path) -> bool:
        os.environ["SHARDFIT_CACHE"] = str(scratch / "cache")
        return memory(scratch) if name == "memory" else beside_transformers(name, scratch, options)

    return run_cases(options.only, meets_limit)


if __name__ == "__main__":
    sys.exit(main())
