"""Measures what offload costs and what it makes possible, on the CPU. Fails if a case misses its limit.

host   `mixed` on two ranks with all state on the host takes at most 1.15 times as long as with none.
small  `mixed` runs on two ranks in 3.5 GiB in all, with no disk.
disk   A model of Qwen2.5-0.5B's shape is fully tuned in 2 GiB of RAM: one rank, fp32, rows of 512 tokens.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

from measuring import parse_cases, read_json, run_cases, train
from workloads import deepspeed_file

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Its ids all lie within Qwen's vocabulary.
QWEN_SHAPE = {  # Of Qwen2.5-0.5B.
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def run(folder: Path, name: str, output: Path, arguments: list[object]) -> tuple[float, int]:
    """Prints the run's figures, and returns its train_runtime and its peak memory in MiB."""
    peak = train(folder, [*arguments, "--device", "cpu", "--output_dir", output])
    plan, results = read_json(output / "plan.json"), read_json(output / "train_results.json")
    planned = (sum(rank["device_bytes"] for rank in plan["ranks"]) + plan["host_bytes"]) / 2**20
    print(
        f"{name}: {results['train_runtime']:.1f} s, {peak:,} MiB (planned {planned:,.0f}), "
        f"{plan['offloaded_fraction']:.0%} offloaded, {plan['disk_bytes'] / 2**20:,.0f} MiB on disk, "
        f"mean loss {results['train_loss']:.6f}",
        flush=True,
    )
    return results["train_runtime"], peak


def host(folder: Path, scratch: Path) -> bool:
    # Both follow their files to the letter, so that the tier is all that differs.
    job: list[object] = ["mixed.yaml", "--nproc", 2, "--placement", "exact", "disable_gradient_checkpointing=true"]
    resident, _ = run(folder, "nothing offloaded", scratch / "resident", job)
    file = scratch / "offload.json"
    file.write_text(json.dumps(deepspeed_file(offload=True)))
    offloaded, _ = run(folder, "all on the host", scratch / "host", [*job, "--deepspeed", file])
    print(f"ratio: {offloaded / resident:.3f}")
    return offloaded <= 1.15 * resident


def small(folder: Path, scratch: Path) -> bool:
    job: list[object] = ["mixed.yaml", "--nproc", 2, "--device-memory", "1.7GiB", "--host-memory", "100MiB"]
    return run(folder, "mixed in 3.5 GiB", scratch / "small", job)[1] <= 3.5 * 1024


def disk(folder: Path, scratch: Path) -> bool:
    import torch  # These take seconds to import, and only this case needs them.
    from huggingface_hub import hf_hub_download
    from transformers import Qwen2Config, Qwen2ForCausalLM

    model = scratch / "model"
    torch.manual_seed(0)
    Qwen2ForCausalLM(Qwen2Config(**QWEN_SHAPE)).bfloat16().save_pretrained(model)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(TOKENIZER, name), model)
    rows = scratch / "rows.json"
    rows.write_text(json.dumps([{"instruction": "Count.", "output": f"{start} sheep, " * 600} for start in range(2)]))
    job: list[object] = [
        *("--model_name_or_path", model, "--dataset", rows, "--template", "chatml", "--cutoff_len", 512),
        *("--do_train", "--finetuning_type", "full", "--per_device_train_batch_size", 1, "--num_train_epochs", 1),
        *("--save_strategy", "no", "--nproc", 1, "--offload-dir", scratch / "offload"),
        *("--device-memory", "1.5GiB", "--host-memory", "0.5GiB"),
    ]
    return run(folder, "Qwen2.5-0.5B in 2 GiB, 2 steps", scratch / "disk", job)[1] <= 2 * 1024


CASES = {"host": host, "small": small, "disk": disk}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments = parse_cases(parser, CASES)
    return run_cases(arguments.cases, lambda name, scratch: CASES[name](arguments.folder, scratch))


if __name__ == "__main__":
    sys.exit(main())
