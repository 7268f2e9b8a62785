"""The parts that train a tiny model: in every stage and tier against autograd, and without a hidden wait."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import random_qwen
import torch
import torch_loop
from checking import Failed, Skipped
from random_qwen import SHAPES, Shape
from training import MIB, Bench, Run, Setup

ENGINE_ROWS = [150, 9, 64, 33, 257, 5]
ENGINE_STEPS = 4
# Relative, for the loss and the gradient norm, against fp32 on the CPU.
TOLERANCES = {"fp32": (2e-5, 2e-4), "bf16": (2e-3, 3e-2), "fp16": (2e-3, 3e-2)}
# What SHARDFIT_REPORT_WAITS=1 prints for a wait inside ATen, and for one of shardfit's own.
WAITS = ("called a synchronizing CUDA operation", "The host waits for the GPU")

JITTER = {"SHARDFIT_STREAM_JITTER": "1"}
LORA: dict[str, object] = {"finetuning_type": "lora", "lora_target": "all", "lora_dropout": 0.1}
QLORA = LORA | {"quantization_bit": 4}
INT8 = LORA | {"quantization_bit": 8}
ADAMW_8BIT: dict[str, object] = {"optim": "adamw_8bit"}
ENGINE_SETUPS = {
    "fp32, stage 0": Setup("fp32", 0),
    "bf16, stage 2": Setup("bf16", 2, gradients="bf16"),
    "fp16, stage 3": Setup("fp16", 3),
    "bf16, no fused kernels": Setup("bf16", 1, environment={"SHARDFIT_FUSED_KERNELS": "0"}),
    "bf16, partly on the host": Setup("bf16", 2, "cpu", ratio=0.5, environment=JITTER),
    "fp32, on the host": Setup("fp32", 3, "cpu", environment=JITTER),
    "fp32, on the disk": Setup("fp32", 3, "nvme", environment=JITTER),
    "fp32, three sweeps on the host": Setup("fp32", 3, "cpu", accumulation=3, environment=JITTER),
    "bf16, planned, all kept": Setup("bf16", 3, placement="ample", environment=JITTER),
    "bf16, planned, streamed update": Setup("bf16", 3, "cpu", placement="tight", environment=JITTER),
    "fp32, LoRA with dropout": Setup("fp32", 3, keys=LORA),
    "fp32, QLoRA on the host": Setup("fp32", 3, "cpu", keys=QLORA, environment=JITTER),
    "bf16, QLoRA": Setup("bf16", 3, keys=QLORA),
    "fp16, LoRA on int8": Setup("fp16", 3, keys=INT8),
    "bf16, 8-bit AdamW, partly on the host": Setup("bf16", 2, "cpu", ratio=0.5, keys=ADAMW_8BIT, environment=JITTER),
    "bf16, 8-bit AdamW, streamed": Setup("bf16", 3, "cpu", placement="tight", keys=ADAMW_8BIT, environment=JITTER),
    "fp32, QLoRA, two ranks": Setup("fp32", 3, ranks=2, keys=QLORA),
    "fp32, stage 3, two ranks": Setup("fp32", 3, ranks=2, environment=JITTER),
    "bf16, stage 1, two ranks": Setup("bf16", 1, ranks=2),
}


def write_inputs(bench: Bench, shape: Shape = SHAPES["tiny"]) -> None:
    random_qwen.write_model(shape, bench.work / "model")
    random_qwen.write_rows(shape, ENGINE_ROWS, bench.work / "rows")


def job_of(bench: Bench, setup: Setup, steps: int = ENGINE_STEPS) -> Path:
    return bench.job(setup, bench.work / "model", bench.work / "rows", len(ENGINE_ROWS), steps)


def placed_run(bench: Bench, job: Path, setup: Setup) -> Run:
    if setup.placement == "exact":
        return bench.train(job, setup, "--placement", "exact")
    if setup.placement == "ample":
        return bench.train(job, setup)

    # In a cache of its own, the host is said to be so slow that the planner streams the update.
    cache = {"SHARDFIT_CACHE": str(bench.work / "slow-host")}
    doctor = bench.shardfit("doctor", "--device", bench.device, "--nproc", setup.ranks)
    bench.session.run(doctor, 60, cache)
    for file in (bench.work / "slow-host").glob("rates/*.json"):
        file.write_text(json.dumps({**json.loads(file.read_text()), "host_memory": 1e3}))

    # A plan that does not fit shows the least that would.
    flags = ["--device", bench.device, "--nproc", setup.ranks, "--device-memory", MIB, "--json"]
    text = bench.session.run(bench.shardfit("plan", job, *flags), 30, cache, statuses=(0, 3))
    least = json.JSONDecoder().raw_decode(text, text.index("{"))[0]["ranks"][0]["device_bytes"]
    run = bench.train(job, replace(setup, environment=setup.environment | cache), "--device-memory", least + MIB)
    if not run.plan["ranks"][0]["streamed_update"]:
        raise Failed("the update was not streamed")
    return run


def engine(bench: Bench) -> None:
    check_setups(bench, SHAPES["tiny"], partial(torch_loop.plain_loss, SHAPES["tiny"]), ENGINE_SETUPS)


def check_setups(bench: Bench, shape: Shape, loss: torch_loop.Loss, setups: dict[str, Setup]) -> None:
    write_inputs(bench, shape)
    exact = None
    with bench.session.check("the reference") as result:
        text = bench.session.run(bench.shardfit("preview", job_of(bench, Setup("fp32", 0)), "--rows", 99, "--json"), 30)
        rows = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
        exact = torch_loop.exact_steps(shape, rows, ENGINE_STEPS, loss)
        result["summary"] = "autograd on the CPU: losses " + ", ".join(f"{loss:.4f}" for loss in exact[0])
    if exact is not None:
        compare_setups(bench, setups, exact)


def compare_setups(bench: Bench, setups: dict[str, Setup], exact: tuple[list[float], list[float]] | None) -> None:
    """With `exact`, the losses and norms of plain full tuning, or else with shardfit's own on the CPU. It removes the
    inputs afterwards."""
    for name, setup in setups.items():
        with bench.session.check(name) as result:
            if bench.on_gpu and setup.ranks > torch.cuda.device_count():
                raise Skipped("it needs two GPUs")
            if setup.precision == "bf16" and bench.precision == "fp16":
                raise Skipped("this card has no bf16 arithmetic")
            expected = exact
            if (
                expected is None or setup.keys
            ):  # First weights, masks and codes are shardfit's own, and alike on any device.
                precision = setup.precision if "quantization_bit" in setup.keys else "fp32"  # What is quantised.
                on_cpu = bench.train(
                    job_of(bench, Setup(precision, 0, keys=setup.keys)), Setup("fp32", 0), device="cpu"
                )
                expected = on_cpu.losses, on_cpu.norms
            run = placed_run(bench, job_of(bench, setup), setup)
            errors = [
                max(abs(got / wanted - 1) for got, wanted in zip(*pair, strict=True))
                for pair in zip((run.losses, run.norms), expected, strict=True)
            ]
            result |= {"errors": errors, "summary": "loss off by {:.0e}, norm by {:.0e}".format(*errors)}
            if not all(error <= limit for error, limit in zip(errors, TOLERANCES[setup.precision], strict=True)):
                raise Failed("it strays from the reference")
            tier = "disk" if run.plan["disk_bytes"] else "host" if run.plan["offloaded_fraction"] else "device"
            if tier != {"": "device", "cpu": "host", "nvme": "disk"}[setup.offload]:
                raise Failed(f"the state went to the {tier}")
            run.check_memory(result)
    for folder in ("model", "rows"):
        shutil.rmtree(bench.work / folder)


def waits(bench: Bench) -> None:
    """A longer run may wait once more for each further step: for its loss and norm."""
    write_inputs(bench)
    short, long = 2, 5
    report = {"SHARDFIT_REPORT_WAITS": "1"}
    setups = {
        "full tuning, partly on the host": Setup(bench.precision, 2, "cpu", ratio=0.5, environment=report),
        "LoRA": Setup(bench.precision, 3, keys=LORA, environment=report),
        "QLoRA, 8-bit AdamW": Setup(bench.precision, 3, keys=QLORA | ADAMW_8BIT, environment=report),
    }
    for name, setup in setups.items():
        with bench.session.check(name) as result:
            if not bench.on_gpu:
                raise Skipped("only a GPU is waited for")
            first, second = (placed_run(bench, job_of(bench, setup, steps), setup).output for steps in (short, long))
            in_aten, own = ((second.count(text) - first.count(text)) / (long - short) for text in WAITS)
            result |= {"aten_waits": in_aten, "own_waits": own}
            result["summary"] = f"waits in a step: {in_aten:g} in ATen, {own:g} of shardfit's own"
            if not all(text in first for text in WAITS):  # Uploading the rotary table is a wait in ATen.
                raise Failed("waits are not reported")
            if (in_aten, own) != (0, 1):
                raise Failed("a step may wait only for its loss and norm")
