"""Times full tuning on this CPU, in fp32, of random models with other blocks than Llama's.

deltanet, experts   About 200M parameters and 2,048 tokens a step, beside transformers at the fastest of its settings
row-length          DeltaNets alone, on one row and on one that is ten times as long

The exit status is 1 if a case misses its limit.
"""

import argparse
import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from measuring import PROGRAM, output_of, read_json, run_cases

sys.path.append(str(Path(__file__).with_name("gpu_check")))
import random_qwen

ROWS, ROW_TOKENS = 4, 512
LEAST_SPEED_UP, LEAST_MFU = 1.6, 0.6
SHORT_ROW, MOST_SLOWDOWN = 1024, 11
LEARNING_RATE = 1e-5


@dataclass(frozen=True)
class Peer:
    """A way to run transformers. All have fused AdamW and SDPA, and neither padding nor activation checkpointing."""

    micro_batch: int = ROWS
    experts: str | None = None  # Its experts_implementation.


TIED = {"hidden_size": 1024, "tie_word_embeddings": True, "max_position_embeddings": 32768}
# The layers of Qwen3.5-0.8B.
DELTANET: dict[str, Any] = {
    **TIED,
    "model_type": "qwen3_5_text",
    "vocab_size": 32768,
    "num_hidden_layers": 8,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
}
EXPERTS: dict[str, Any] = {
    **TIED,
    "model_type": "qwen3_moe",
    "vocab_size": 16384,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 448,
    "norm_topk_prob": True,
}
CASES = {
    "deltanet": (DELTANET, [Peer(), Peer(micro_batch=1)]),
    "experts": (EXPERTS, [Peer(experts="grouped_mm"), Peer(experts="eager")]),
}


def save_model(keys: dict[str, Any], folder: Path) -> random_qwen.Shape:
    """Returns as much of its shape as rows and their tokenizer depend on."""
    torch.manual_seed(1)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys), dtype=torch.float32).save_pretrained(folder)
    shape = random_qwen.Shape(0, 0, 0, 0, 0, keys["vocab_size"], tied=True)
    random_qwen.write_tokenizer(shape, folder)
    return shape


def train(scratch: Path, shape: random_qwen.Shape, lengths: list[int], steps: int) -> tuple[list[object], Any]:
    """Returns the job's flags and its results. Every step takes all the rows."""
    data = scratch / f"rows-{sum(lengths)}"
    random_qwen.write_rows(shape, lengths, data)
    keys = {
        "model_name_or_path": scratch / "model",
        "do_train": "true",
        "finetuning_type": "full",
        "template": "empty",
        "dataset_dir": data,
        "dataset": random_qwen.DATASET,
        "cutoff_len": max(lengths),
        "per_device_train_batch_size": len(lengths),
        "gradient_accumulation_steps": 1,
        "learning_rate": LEARNING_RATE,
        "max_steps": steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "output_dir": data / "output",
    }
    job = [word for key, value in keys.items() for word in (f"--{key}", value)]
    output_of([PROGRAM, "train", *job, "--device", "cpu", "--nproc", 1], scratch)
    state = read_json(data / "output/trainer_state.json")
    return job, read_json(data / "output/train_results.json") | {"first_loss": state["log_history"][0]["loss"]}


def time_peer(folder: Path, peer: Peer, rows: list[dict[str, list[int]]], steps: int) -> tuple[float, float]:
    """Returns the seconds of its fastest step, and the first one's loss."""
    options = {"experts_implementation": peer.experts} if peer.experts else {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa", **options)
    optimizer = torch.optim.AdamW(model.train().parameters(), 0.0, weight_decay=0, fused=True)
    ids, labels = (torch.tensor([row[key] for row in rows]) for key in ("input_ids", "labels"))

    def step(tokens: int) -> tuple[float, float]:
        began, total = time.perf_counter(), 0.0
        for inputs, targets in zip(ids.split(peer.micro_batch), labels.split(peer.micro_batch), strict=True):
            loss = model(inputs[:, :tokens], labels=targets[:, :tokens], use_cache=False).loss * len(inputs) / len(ids)
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - began, total

    step(8)  # Makes the optimizer state, and with a rate of 0 changes no weight.
    optimizer.param_groups[0]["lr"] = LEARNING_RATE
    timed = [step(ROW_TOKENS) for _ in range(steps)]
    return min(timed)[0], timed[0][1]


def beside_transformers(name: str, scratch: Path, steps: int) -> bool:
    keys, peers = CASES[name]
    shape = save_model(keys, scratch / "model")
    output_of([PROGRAM, "doctor", "--device", "cpu", "--nproc", 1], scratch)  # Finds the peak that MFU is a share of.
    job, results = train(scratch, shape, [ROW_TOKENS] * ROWS, steps)
    own, mfu = results["train_runtime"] / steps, results["share_of_peak"]
    print(f"{name}: shardfit {own:.2f} s a step, MFU {mfu:.1%}, loss {results['first_loss']:.5f}", flush=True)
    preview = output_of([PROGRAM, "preview", *job, "--rows", ROWS, "--json"], scratch)
    rows = [json.loads(line) for line in preview.splitlines()]
    times = []
    for peer in peers:
        seconds, loss = time_peer(scratch / "model", peer, rows, steps)
        print(f"  transformers, {peer}: {seconds:.2f} s, loss {loss:.5f}", flush=True)
        times.append(seconds)
    print(f"  {min(times) / own:.2f} times as fast")
    return bool(min(times) / own >= LEAST_SPEED_UP and mfu >= LEAST_MFU)


def row_length(scratch: Path, steps: int) -> bool:
    """The rest of the model is small, and the update is not counted, so that neither hides the DeltaNet's time."""
    small = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 256}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention"] * 2}
    shape = save_model(DELTANET | small | layers, scratch / "model")
    seconds = []
    for tokens, count in ((SHORT_ROW, 10 * steps), (10 * SHORT_ROW, steps)):
        phases = train(scratch, shape, [tokens], count)[1]["phase_seconds"]
        seconds.append((phases["forward"][0] + phases["backward"][0]) / count)
        print(f"row-length: {tokens:,} tokens take {seconds[-1]:.3f} s, forward and backward", flush=True)
    print(f"  {seconds[1] / seconds[0]:.2f} times as long")
    return bool(seconds[1] / seconds[0] <= MOST_SLOWDOWN)


def main() -> int:
    known = [*CASES, "row-length"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=known, help="default: all")
    parser.add_argument("--steps", type=int, default=3, help="that each is timed for")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in known]:
        parser.error(f"unknown case {unknown[0]}. Choose from {', '.join(known)}.")
    torch.set_num_threads(len(os.sched_getaffinity(0)))

    def meets_limit(name: str, scratch: Path) -> bool:
        os.environ["SHARDFIT_CACHE"] = str(scratch / "cache")
        return (
            beside_transformers(name, scratch, arguments.steps)
            if name in CASES
            else row_length(scratch, arguments.steps)
        )

    return run_cases(arguments.cases, meets_limit)


if __name__ == "__main__":
    sys.exit(main())
