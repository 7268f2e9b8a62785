"""Prints what the planner predicts for one model on 8 to 1,024 GPUs: bytes moved and time for each step.

    python bench/scale.py [--model MODEL] [--gpus 8xH200] [--length 4096] [--rows 1 4]

Nothing is run or measured: every figure is from `shardfit plan --json`. Each GPU gets the same rows at every scale
(weak scaling), in bf16 and ZeRO stage 3. Without --model, the shapes are those of Llama 3 70B.
"""

import argparse
import json
import subprocess
from typing import Any

from measuring import PROGRAM, ROOT

NODES = (1, 2, 4, 8, 16, 32, 64, 128)
EXAMPLE = ROOT / "examples/llama70b"
HEADINGS = (
    "GPUs",
    "Sweeps",
    "GB sent by a GPU",
    "GB to and from its host",
    "Arithmetic, s",
    "Collectives, s",
    "Step, s",
    "Tokens/s a GPU",
)


def plan(options: argparse.Namespace, nodes: int, rows: int) -> dict[str, Any]:
    keys = {
        "model_name_or_path": options.model,
        "deepspeed": EXAMPLE / "zero3.json",
        "finetuning_type": "full",
        "bf16": "true",
        "cutoff_len": options.length,
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": 1,
    }
    words = [f"{key}={value}" for key, value in keys.items()]
    command = [str(PROGRAM), "plan", *words, "--gpus", options.gpus, "--nodes", str(nodes), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode not in (0, 3):
        raise SystemExit(result.stderr)
    planned: dict[str, Any] = json.loads(result.stdout)
    return planned


def cells(planned: dict[str, Any]) -> list[str]:
    gpus, step = f"{len(planned['ranks']):,}", planned["step"]
    if not planned["fits"]:
        return [gpus, "does not fit", *[""] * (len(HEADINGS) - 2)]
    return [
        gpus,
        str(planned["sweeps"]),
        f"{step['collective_bytes'] / 1e9:,.0f}",
        f"{step['copied_bytes'] / 1e9:,.0f}",
        f"{step['arithmetic_seconds']:.2f}",
        f"{step['collective_seconds']:.2f}",
        f"{planned['step_seconds']:.2f}",
        f"{step['rank_tokens'] / planned['step_seconds']:,.0f}",
    ]


def verdict(plans: list[dict[str, Any]]) -> str:
    bound = [
        f"{len(planned['ranks']):,}"
        for planned in plans
        if planned["fits"] and planned["step"]["collective_seconds"] > planned["step"]["arithmetic_seconds"]
    ]
    if bound:
        return f"Collectives take longer than the arithmetic on {', '.join(bound)} GPUs."
    return "The arithmetic takes longer than the collectives at every scale."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=EXAMPLE, help="a model's folder, or a Hugging Face id")
    parser.add_argument("--gpus", default="8xH200", help="one node's cards")
    parser.add_argument("--length", type=int, default=4096, help="tokens in a row")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4], help="rows for each GPU in a step")
    options = parser.parse_args()

    for rows in options.rows:
        plans = [plan(options, nodes, rows) for nodes in NODES]
        print(f"Predicted for nodes of {options.gpus}, with {rows} x {options.length:,} tokens a GPU a step:\n")
        for line in (HEADINGS, ["---:"] * len(HEADINGS), *map(cells, plans)):
            print(f"| {' | '.join(line)} |")
        print(f"\n{verdict(plans)}\n")


if __name__ == "__main__":
    main()
