"""Kills a Trainer's rank at random moments, resumes on another number of ranks, and compares the final weights.

    python killed_trainer.py FOLDER KILLS

The ranks are forked from this process, which saves importing transformers for each.
"""

import multiprocessing
import os
import random
import socket
import sys
import time
import zipfile
from pathlib import Path

import shardfit

shardfit.replace_deepspeed()

import callers  # noqa: E402
import deepspeed  # noqa: E402
import torch  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from transformers import AutoModelForCausalLM, LlamaForCausalLM, Trainer, TrainingArguments  # noqa: E402, F401


def is_complete(checkpoint):
    """The Trainer's rank 0 writes its state last, but does not wait for the others to write their generators'."""
    state = checkpoint / "trainer_state.json"
    has_state = state.exists() and state.read_text().endswith("}\n")
    return has_state and all(map(zipfile.is_zipfile, checkpoint.glob("rng_state*.pth")))


def completed(output):
    steps = sorted((int(path.name.split("-")[1]) for path in output.glob("checkpoint-*")), reverse=True)
    return next((step for step in steps if is_complete(output / f"checkpoint-{step}")), 0)


def run_rank(variables, output, steps, start):
    os.environ.update(variables)
    with (output.parent / "log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    deepspeed.init_distributed()
    if not start:
        callers.write_model(output.parent / "base")
    arguments = TrainingArguments(output, **callers.settings(max_steps=steps, save_steps=1, learning_rate=1e-3))
    model = AutoModelForCausalLM.from_pretrained(output.parent / "base")
    trainer = Trainer(model, arguments, train_dataset=callers.rows(8 * steps))
    trainer.train(start and str(output / f"checkpoint-{start}") or None)
    trainer.save_model()


def start_ranks(count, output, steps):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    ranks = []
    for rank in range(count):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        variables = meeting | {name: str(value) for name, value in place.items()}
        arguments = (variables, output, steps, completed(output))
        ranks.append(multiprocessing.get_context("fork").Process(target=run_rank, args=arguments))
        ranks[-1].start()
    return ranks


def finish(ranks, output):
    for rank in ranks:
        rank.join()
    assert not any(rank.exitcode for rank in ranks), (output.parent / "log").read_text()
    return load_file(output / "model.safetensors")


def main():
    folder, kills = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    steps, output, chance = 4 * kills + 4, folder / "killed", random.Random(0)
    expected = finish(start_ranks(2, folder / "whole", steps), folder / "whole")
    counts = [(2, 4, 2, 1)[attempt % 4] for attempt in range(kills + 1)]
    for count in counts[:-1]:
        before, ranks = completed(output), start_ranks(count, output, steps)
        while completed(output) <= before:
            assert all(rank.is_alive() for rank in ranks), (folder / "log").read_text()
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.15))
        chance.choice(ranks).kill()
        for rank in ranks:
            rank.join()
        print(f"{count} ranks: from step {before} to {completed(output)}")
    weights = finish(start_ranks(counts[-1], output, steps), output)
    print("largest difference:", max((weights[name] - expected[name]).abs().max().item() for name in expected))


if __name__ == "__main__":
    main()
