"""The benchmark jobs: SmolLM2-135M-Instruct in fp32, for one epoch over generated rows.

`python bench/workloads.py FOLDER` writes them there, to be run from that folder by shardfit or by a peer. The rows are
common words in random order, each of them one token: a step's work depends on lengths alone.
"""

import json
import math
import random
import sys
from pathlib import Path
from statistics import NormalDist

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = """
    the of and to in is that for it with as was on be by at this from or an are not but have they one all their there
    water light river stone house field winter market letter garden bridge morning village window paper music north
    carry follow answer gather measure travel open build change remain small early bright heavy quiet simple distant
""".split()  # noqa: SIM905
EMBEDDING_FLAGS = f"""
    --model {MODEL} --use_hf true --model_type llama --template chatml --task_type embedding --loss_type infonce
    --tuner_type full --torch_dtype float32 --fp16 false --bf16 false --learning_rate 1e-5 --num_train_epochs 1
    --per_device_train_batch_size 4 --gradient_accumulation_steps 1 --dataloader_drop_last true
    --logging_steps 1 --save_strategy no --report_to none --add_version false
""".split()
EMBEDDING_NEGATIVES = (1, 2, 1, 5, 1, 1, 2, 1, 1, 5, 1, 2, 1, 1, 2, 3)  # Of each row.

COMMON: dict[str, object] = {
    "model_name_or_path": MODEL,
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "full",
    "dataset_dir": ".",
    "dataset": "uneven",
    "template": "chatml",
    "cutoff_len": 1024,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 1,
    "lr_scheduler_type": "cosine",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "overwrite_output_dir": True,
}
ONE_ROW_OFFLOADED = {"deepspeed": "zero3_offload.json", "per_device_train_batch_size": 1}
JOBS: dict[str, dict[str, object]] = {
    "mixed": {"deepspeed": "zero3.json"},
    "single": {},
    "accumulate": {**ONE_ROW_OFFLOADED, "gradient_accumulation_steps": 16},
    "short": {**ONE_ROW_OFFLOADED, "gradient_accumulation_steps": 1, "dataset": "short"},
    "dpo": {
        "deepspeed": "zero3.json",
        "stage": "dpo",
        "dataset": "pairs",
        "cutoff_len": 512,
        "per_device_train_batch_size": 1,
        "learning_rate": 5e-6,
    },
    "lora": {"deepspeed": "zero3_adamw.json", "finetuning_type": "lora"},
    "qlora": {"finetuning_type": "lora", "quantization_bit": 4},
}


def deepspeed_file(offload: bool = False, **blocks: object) -> dict[str, object]:
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    tiers = {name: {"device": "cpu"} for name in ("offload_optimizer", "offload_param") if offload}
    return {
        **dict.fromkeys((*automatic, "gradient_clipping"), "auto"),
        "bf16": {"enabled": "auto"},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": 3,
            "overlap_comm": False,
            "stage3_gather_16bit_weights_on_model_save": True,
            **dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size"), "auto"),
            **tiers,
        },
        **blocks,
    }


def texts(count: int, mean_words: float, spread: float, chance: random.Random) -> list[str]:
    """Their lengths are evenly spaced quantiles of a log-normal distribution, in random order."""
    sizes = [math.exp(NormalDist(0, spread).inv_cdf((i + 0.5) / count)) for i in range(count)]
    lengths = [max(1, round(size * mean_words * count / sum(sizes))) for size in sizes]
    chance.shuffle(lengths)
    return [" ".join(chance.choices(WORDS, k=length)) for length in lengths]


def instruction_rows(count: int, prompt_words: float, answer_words: float, spread: float) -> list[dict[str, str]]:
    chance = random.Random(count)
    pairs = zip(texts(count, prompt_words, 0.4, chance), texts(count, answer_words, spread, chance), strict=True)
    return [{"instruction": prompt, "input": "", "output": answer} for prompt, answer in pairs]


def preference_rows() -> list[dict[str, str]]:
    chance = random.Random(1)
    columns = (texts(16, words, 0.6, chance) for words in (110, 200, 170))
    return [dict(zip(("instruction", "chosen", "rejected"), row, strict=True)) for row in zip(*columns, strict=True)]


def embedding_rows() -> list[dict[str, object]]:
    """In ms-swift's form."""
    chance = random.Random(0)
    count = len(EMBEDDING_NEGATIVES)
    queries = texts(count, 16, 0.4, chance)
    documents = iter(texts(count + sum(EMBEDDING_NEGATIVES), 180, 0.7, chance))

    def messages(text: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": text}]

    return [
        {
            "messages": messages(query),
            "positive_messages": [messages(next(documents))],
            "negative_messages": [messages(next(documents)) for _ in range(negatives)],
        }
        for query, negatives in zip(queries, EMBEDDING_NEGATIVES, strict=True)
    ]


def write_jobs(folder: Path) -> None:
    # With LoRA the peer's own optimizer has an empty group of parameters, on which DeepSpeed fails.
    adamw = {**dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"), "torch_adam": True}
    pair_columns = {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"}
    files = {
        "zero3.json": deepspeed_file(),
        "zero3_offload.json": deepspeed_file(offload=True),
        "zero3_adamw.json": deepspeed_file(optimizer={"type": "AdamW", "params": adamw}),
        "uneven.json": instruction_rows(64, 18, 168, 0.7),
        "short.json": instruction_rows(40, 8, 54, 0.3),
        "pairs.json": preference_rows(),
        "dataset_info.json": {
            **{name: {"file_name": f"{name}.json"} for name in ("uneven", "short")},
            "pairs": {"file_name": "pairs.json", "ranking": True, "columns": pair_columns},
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    for name, keys in JOBS.items():
        lines = [f"{key}: {json.dumps(value)}\n" for key, value in (COMMON | keys).items()]
        (folder / f"{name}.yaml").write_text("".join(lines))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_jobs(Path(sys.argv[1]))
