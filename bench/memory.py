"""Checks that the plan is true: runs short SmolLM2-135M jobs on the CPU, and prints planned beside measured memory.

Fails if the peak that the operating system reports exceeds the planned total, or is more than 5% below it.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM

from measuring import RunFailed, parse_arguments, read_json, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 2  # The second runs with all state in place.
SEED = 42
QLORA = "--bf16 --finetuning_type lora --quantization_bit 4"
ROW = "{:<22}{:>10}{:>14}{:>15}{:>9}  {}"


@dataclass(frozen=True)
class Case:
    stage: int
    ranks: int
    flags: str = ""
    disk: bool = False
    offload_all: bool = False
    long_last: bool = False
    wide: bool = False  # A few layers of an 8B model, beside which the fixed reserve is as small as in real jobs.

    @property
    def rows_per_rank(self) -> int:
        return 4 // self.ranks


CASES = {
    "z0-1": Case(0, 1),
    "z1-2": Case(1, 2),
    "z2-2": Case(2, 2),
    "z3-2": Case(3, 2),
    "z3-3": Case(3, 3),
    "z2-2-bf16": Case(2, 2, "--bf16"),
    "z3-2-bf16": Case(3, 2, "--bf16"),
    "z3-2-long-last": Case(3, 2, long_last=True),
    "z3-2-all-host": Case(3, 2, "--placement exact", offload_all=True),
    "z3-2-unequal": Case(3, 2, "--device-memory 900MiB,500MiB"),
    "z2-2-bf16-part-host": Case(2, 2, "--bf16 --device-memory 800MiB"),
    "z3-1-disk": Case(3, 1, "--device-memory 600MiB --host-memory 600MiB", disk=True),
    "qlora": Case(3, 1, QLORA, wide=True),
    "qlora-part-host": Case(3, 1, QLORA + " --device-memory 1300MiB", wide=True),
    "z3-1-adamw-8bit": Case(3, 1, "--bf16 --optim adamw_8bit"),
}


def write_data(case: Case, folder: Path) -> None:
    """Rows of 50 to 128 tokens; or very short ones, and one of 128 that is the last to be trained on."""
    count = STEPS * case.ranks * case.rows_per_rank
    chance = random.Random(SEED)
    lengths = [4 if case.long_last else chance.randint(35, 130) for _ in range(count)]
    if case.long_last:
        lengths[int(torch.randperm(count, generator=torch.Generator().manual_seed(SEED))[-1])] = 200
    words = ["the", "ship", "left", "port", "before", "dawn", "and", "met", "a", "storm"]
    rows = [{"instruction": "Go on.", "input": "", "output": " ".join(chance.choices(words, k=n))} for n in lengths]
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.json"}}))


def write_wide_model(folder: Path) -> Path:
    """Its weights are a hole in the file: zeros that take no disk."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = AutoConfig.for_model("qwen3", **sizes, num_hidden_layers=4, vocab_size=49152, dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    header, end = {}, 0
    for name, weight in model.named_parameters():
        begin, end = end, end + 2 * weight.numel()
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    config.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(MODEL, name), folder / name)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder


def write_job(case: Case, folder: Path) -> list[str]:
    """Returns the arguments of `shardfit train`."""
    write_data(case, folder)
    blocks = {name: {"device": "cpu"} for name in ("offload_optimizer", "offload_param") if case.offload_all}
    deepspeed = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": case.stage, **blocks},
    }
    (folder / "zero.json").write_text(json.dumps(deepspeed))
    keys = {
        "model_name_or_path": write_wide_model(folder / "model") if case.wide else MODEL,
        "do_train": "true",
        "finetuning_type": "full",
        "deepspeed": folder / "zero.json",
        "dataset_dir": folder,
        "dataset": "rows",
        "template": "chatml",
        "cutoff_len": 16 if case.wide else 128,
        "per_device_train_batch_size": case.rows_per_rank,
        "max_steps": STEPS,
        "seed": SEED,
        "save_strategy": "no",
        "output_dir": folder / "output",
        "device": "cpu",
        "nproc": case.ranks,
    }
    if case.disk:
        (folder / "offload").mkdir()
        keys["offload-dir"] = folder / "offload"
    return [word for key, value in keys.items() for word in (f"--{key}", str(value))] + case.flags.split()


def check(name: str, bench_folder: Path, scratch: Path) -> bool:
    """Prints the case's row, and tells whether its plan was true."""
    measured = train(bench_folder, write_job(CASES[name], scratch))
    plan = read_json(scratch / "output/plan.json")
    planned = (sum(rank["device_bytes"] for rank in plan["ranks"]) + plan["host_bytes"]) / 2**20
    verdict = "OVER THE PLAN" if measured > planned else "MORE THAN 5% UNDER" if measured < 0.95 * planned else ""
    figures = (f"{plan['offloaded_fraction']:.0%}", f"{planned:,.0f}", f"{measured:,}", f"{measured / planned:.1%}")
    print(ROW.format(name, *figures, verdict).rstrip(), flush=True)
    return not verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"named zSTAGE-RANKS; default: {' '.join(CASES)}")
    arguments = parse_arguments(parser, sys.argv[1:])
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"unknown case {unknown[0]}. Choose from {', '.join(CASES)}.")

    print(ROW.format("case", "offloaded", "planned, MiB", "measured, MiB", "share", "").rstrip(), flush=True)
    good = True
    for name in arguments.cases:
        with tempfile.TemporaryDirectory(prefix="shardfit-memory-") as scratch:
            try:
                good &= check(name, arguments.folder, Path(scratch))
            except RunFailed as failure:
                print(f"{name} failed:\n{failure}", file=sys.stderr)
                good = False
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
