"""Plans a job, and trains it until its loss is low enough."""

from typing import Any

import shardfit

JOB = "examples/lora/job.yaml"


class LowEnough(Exception):
    pass


def watch(entry: dict[str, Any]) -> None:
    if "loss" in entry:
        print(f"step {entry['step']}: loss {entry['loss']:.3f}")
        if entry["loss"] < 2:
            raise LowEnough  # The run finishes its step, and saves a checkpoint.


plan = shardfit.plan(JOB)
print(f"{plan.trainable_parameters:,} trained parameters, {plan.ranks[0].device_bytes / 2**30:.2f} GiB")
try:
    shardfit.train(JOB, output_dir="saves/python", on_log=watch, quiet=True)
except LowEnough:
    print("Stopped early. The checkpoint is in saves/python.")
