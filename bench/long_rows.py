"""Long rows on the CPU, on models with the proportions of Llama 8B: the same job with whole rows and in tiles.

The tiled run has the least memory in which no state is offloaded, so both recompute everything. Fails if tiles cost
more than 5% of the time, or if the measured peak is over the plan or more than 3% under it.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from measuring import PROGRAM, ROOT, read_json, run_cases, train

sys.path.append(str(ROOT / "bench/gpu_check"))
import random_qwen


@dataclass(frozen=True)
class Case:
    shape: random_qwen.Shape
    tokens: int
    flags: str
    window: int = 0


CASES = {
    "full": Case(random_qwen.Shape(1024, 3584, 2, 8, 2, 16384, tied=False), 4096, "--finetuning_type full"),
    # Here the row takes nearly all of the memory. The window keeps its attention within a CPU's reach.
    "qlora": Case(
        random_qwen.Shape(256, 896, 2, 4, 1, 1024, tied=False),
        160_000,
        "--finetuning_type lora --quantization_bit 4",
        64,
    ),
}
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
    case = CASES[name]
    random_qwen.write_model(case.shape, scratch / "model")
    random_qwen.write_rows(case.shape, [case.tokens], scratch / "rows")
    config = read_json(scratch / "model/config.json") | {"max_position_embeddings": 1 << 20}
    if case.window:
        config |= {"use_sliding_window": True, "sliding_window": case.window, "max_window_layers": 0}
    (scratch / "model/config.json").write_text(json.dumps(config))
    job: list[object] = [*case.flags.split(), "--model_name_or_path", scratch / "model", "--template", "empty"]
    job += ["--dataset_dir", scratch / "rows", "--dataset", random_qwen.DATASET, "--cutoff_len", case.tokens]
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
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=2, help="the fastest counts")
    options = parser.parse_args()
    return run_cases(options.only, lambda name, scratch: meets_limits(name, scratch, options))


if __name__ == "__main__":
    sys.exit(main())
