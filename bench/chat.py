"""Times greedy `shardfit chat` against transformers' generate in fp32, and checks that the tokens are the same.

    python bench/chat.py [MODEL] [--tokens 64] [--device cpu]

Both hold one conversation, on all cores. Loading is not timed, and each first answers a message that is not either.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from measuring import PROGRAM

WARM_UP = "Say hello."
MESSAGES = ["Explain why the sky is blue.", "And why are sunsets red?", "Write a short poem about both."]

Answer = dict[str, Any]  # As `chat --json` prints it.


def ask_shardfit(arguments: argparse.Namespace, dtype: str) -> list[Answer]:
    flags = ["--temperature", 0, "--max_new_tokens", arguments.tokens, "--device", arguments.device, "--json"]
    command = [str(word) for word in (arguments.program, "chat", arguments.model, "--infer_dtype", dtype, *flags)]
    lines = "\n".join([WARM_UP, "clear", *MESSAGES])
    printed = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in printed.split("\n")[1:-1]]


def ask_transformers(arguments: argparse.Namespace) -> list[Answer]:
    """It keeps its cache from turn to turn too."""
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to(arguments.device)
    answers = []
    for conversation in ([WARM_UP], MESSAGES):
        history, cache, cached = [], DynamicCache(), list[int]()
        for message in conversation:
            history.append({"role": "user", "content": message})
            prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=False)
            start = time.perf_counter()
            alike = next((i for i, (a, b) in enumerate(zip(cached, prompt, strict=False)) if a != b), len(cached))
            cache.crop(min(alike - cache.get_seq_length(), 0))
            row = torch.tensor([prompt], device=arguments.device)
            options = {"do_sample": False, "max_new_tokens": arguments.tokens, "past_key_values": cache}
            cached = model.generate(row, attention_mask=torch.ones_like(row), **options)[0].tolist()
            output = cached[len(prompt) :]
            answers.append({"input_ids": prompt, "output_ids": output, "seconds": time.perf_counter() - start})
            history.append({"role": "assistant", "content": tokenizer.decode(output, skip_special_tokens=True)})
    return answers[1:]


def report(name: str, answers: list[Answer]) -> None:
    tokens = sum(len(answer["output_ids"]) for answer in answers)
    seconds = sum(answer["seconds"] for answer in answers)
    print(f"{name:<22}{tokens:>5} tokens {seconds:>7.2f} s {tokens / seconds:>7.1f} tokens/s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="of each answer, at most")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--program", type=Path, default=PROGRAM)
    arguments = parser.parse_args()

    theirs = ask_transformers(arguments)
    report("transformers, fp32", theirs)
    ours = ask_shardfit(arguments, "float32")
    report("shardfit, fp32", ours)
    report("shardfit, bf16", ask_shardfit(arguments, "bfloat16"))
    same = all(a[key] == b[key] for a, b in zip(ours, theirs, strict=True) for key in ("input_ids", "output_ids"))
    print("In fp32 the prompts and the answers have the same tokens." if same else "In fp32 the tokens DIFFER.")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
