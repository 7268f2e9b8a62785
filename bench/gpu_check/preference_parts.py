"""Each method of preference training, and weighted tokens, on the device against the same job on the CPU."""

import json
import random
import shutil

import random_qwen
import torch_loop
from checking import Failed
from random_qwen import SHAPES
from training import Bench

STEPS = 3
TOLERANCE = 1e-3  # Relative, of the loss and the gradient norm, in fp32.
METHODS = {
    "DPO": ["rlhf", "--rlhf_type", "dpo", "--rpo_alpha", "0.5"],
    "IPO": ["rlhf", "--rlhf_type", "dpo", "--loss_type", "ipo"],
    "ORPO": ["rlhf", "--rlhf_type", "orpo"],
    "SimPO": ["rlhf", "--rlhf_type", "simpo"],
    "CPO": ["rlhf", "--rlhf_type", "cpo", "--loss_type", "hinge"],
    "KTO, with LoRA": ["rlhf", "--rlhf_type", "kto", "--tuner_type", "lora"],
    "a reward model": ["rlhf", "--rlhf_type", "rm"],
    "weighted tokens": ["sft"],
}


def write_samples(bench: Bench) -> None:
    """Every method finds its fields in the same rows."""
    letters, draws = random_qwen.letters_of(SHAPES["tiny"]), random.Random(3)
    with (bench.work / "rows.jsonl").open("w") as file:
        for index, lengths in enumerate([(150, 9, 33), (5, 64, 257), (40, 40, 2), (70, 130, 90)]):
            prompt, chosen, rejected = ("".join(draws.choices(letters, k=length)) for length in lengths)
            answer = {"role": "assistant", "content": chosen, "loss_scale": 0.5 + index}
            messages = [{"role": "user", "content": prompt}, answer]
            print(json.dumps({"messages": messages, "rejected_response": rejected, "label": index % 2}), file=file)


def curve(bench: Bench, method: list[str], device: str) -> list[float]:
    """Each step's loss and gradient norm."""
    output = bench.work / "output"
    keys = {
        "model": bench.work / "model",
        "dataset": bench.work / "rows.jsonl",
        "output_dir": output,
        "add_version": "false",
        "report_to": "none",
        "tuner_type": "full",
        "torch_dtype": "float32",
        "use_chat_template": "false",
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": STEPS,
        "logging_steps": 1,
        "learning_rate": 1e-4,
        "adam_epsilon": torch_loop.ADAM_EPSILON,
        "device": device,
    }
    flags = [word for key, value in keys.items() for word in (f"--{key}", value)]
    try:
        bench.session.run(bench.shardfit(method[0], *flags, *method[1:]), 60)
        history = json.loads((output / f"checkpoint-{STEPS}/trainer_state.json").read_text())["log_history"]
    finally:
        shutil.rmtree(output, ignore_errors=True)
    return [record[field] for record in history if "loss" in record for field in ("loss", "grad_norm")]


def preferences(bench: Bench) -> None:
    random_qwen.write_model(SHAPES["tiny"], bench.work / "model")
    write_samples(bench)
    for name, method in METHODS.items():
        with bench.session.check(name) as result:
            found, expected = (curve(bench, method, device) for device in (bench.device, "cpu"))
            if not len(found) == len(expected) == 2 * STEPS:
                raise Failed("a step was not finite")
            error = max(abs(got / wanted - 1) for got, wanted in zip(found, expected, strict=True))
            result |= {"errors": [error], "summary": f"off by {error:.0e}"}
            if not error <= TOLERANCE:
                raise Failed("it strays from the CPU")
