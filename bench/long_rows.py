"""Long rows on the CPU, on a scaled-down Llama 8B: the same job with whole rows and in tiles.

The tiled run has the least memory in which no state is offloaded, so both recompute everything. Fails if tiles cost
more than 5% of the time, or if the measured peak is over the plan or more than 3% under it.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from measuring import PROGRAM, ROOT, read_json, run_cases, train

sys.path.append(str(ROOT / "bench/gpu_check"))
import random_qwen

SHAPE = random_qwen.Shape(hidden=1024, mlp=3584, layers=2, heads=8, kv_heads=2, vocabulary=16384, tied=False)
CASES = {"full": "--finetuning_type full", "qlora": "--finetuning_type lora --quantization_bit 4"}
MIB = 2**20


def least_memory(job: list[object]) -> int:
    """In MiB, without offload."""
    short, enough = 0, 1 << 13
    while enough - short > 1:
        middle = (short + enough) // 2
        command = [PROGRAM, "plan", *job, "--json", "--device-memory", middle * MIB]
        plan = json.loads(subprocess.run([str(word) for word in command], capture_output=True, check=False).stdout)
        short, enough = (short, middle) if plan["fits"] and plan["offloaded_fraction"] == 0 else (middle, enough)
    return enough


def meets_limits(name: str, scratch: Path, options: argparse.Namespace) -> bool:
    random_qwen.write_model(SHAPE, scratch / "model")
    random_qwen.write_rows(SHAPE, [options.tokens], scratch / "rows")
    job: list[object] = [*CASES[name].split(), "--model_name_or_path", scratch / "model", "--template", "empty"]
    job += ["--dataset_dir", scratch / "rows", "--dataset", random_qwen.DATASET, "--cutoff_len", options.tokens]
    job += ["--output_dir", scratch / "output", "--max_steps", options.steps, "--deepspeed", "zero3"]
    job += ["--do_train", "--bf16", "--grad_accum_dtype", "fp32", "--device", "cpu"]
    job += ["--save_strategy", "no", "--overwrite_output_dir"]
    ways = {"whole": ["--placement", "exact"], "tiled": ["--device-memory", f"{least_memory(job)}MiB"]}

    seconds = dict.fromkeys(ways, float("inf"))
    share = 0.0
    for _ in range(options.repeats):
        for way, flags in ways.items():
            measured = train(scratch, [*job, *flags])
            plan = read_json(scratch / "output/plan.json")
            planned = (plan["ranks"][0]["device_bytes"] + plan["host_bytes"]) / MIB
            took = read_json(scratch / "output/train_results.json")["train_runtime"]
            seconds[way], share = min(seconds[way], took), measured / planned
            memory = f"{measured:,} of {planned:,.0f} MiB planned ({share:.1%})"
            print(f"{name}, {way}: tiles of {plan['tile_tokens']:,}, {took:.2f} s, {memory}", flush=True)
    cost = seconds["tiled"] / seconds["whole"] - 1
    print(f"{name}: tiles cost {cost:+.1%}")
    return cost <= 0.05 and 0.97 <= share <= 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--tokens", type=int, default=4096, help="of the row")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=2, help="the fastest counts")
    options = parser.parse_args()
    return run_cases(options.only, lambda name, scratch: meets_limits(name, scratch, options))


if __name__ == "__main__":
    sys.exit(main())
