"""The parts that time whole jobs on random Qwen2.5 models, against the plan and against targets for one H100."""

import json
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import random_qwen
import torch
from checking import Failed, Missed, Skipped
from random_qwen import SHAPES, Shape
from torch_loop import WARM_STEPS
from training import GIB, HERE, Bench, Run, Setup

NOT_STARTED = "the job does not fit, so it was not started"
MOST_UNUSED_SHARE = 0.03  # Of the planned memory.
LEAST_GAIN_ON_SMALL_STEPS = 1.5


@dataclass(frozen=True)
class Timed:
    shape: str
    rows: int  # In a step.
    row_tokens: int
    steps: int
    target: float = 0  # Tokens per second on an H100.
    offload: str = ""  # Allowed, not demanded.
    keys: dict[str, object] = field(default_factory=dict)
    shapes: Mapping[str, Shape] = field(default_factory=lambda: SHAPES)  # A family's, with a "tiny" one.
    ranks: int = 1


def sized(bench: Bench, job: Timed) -> Timed:
    return replace(job, shape="tiny", rows=4, row_tokens=64, steps=4, ranks=1) if bench.tiny else job


def has_targets(bench: Bench) -> bool:
    return "H100" in bench.name and not bench.tiny


def calibrate(bench: Bench) -> None:
    """So that the plan's time is that of this machine's rates. One run serves all parts."""
    if not bench.tiny and not any(bench.work.parent.glob("cache/rates/*")):
        with bench.session.check("rates for the plan"):
            bench.session.run(bench.shardfit("doctor", "--device", bench.device, "--nproc", 1), 120)


def train(bench: Bench, job: Timed) -> Run:
    bench.session.require_time()
    shape, model, data = job.shapes[job.shape], bench.work / "model", bench.work / "rows"
    if job.ranks > max(torch.cuda.device_count(), 1):
        raise Skipped(f"it needs {job.ranks} GPUs")
    needed = 4.2 * shape.parameters()  # The model, and the one that the run saves.
    if shutil.disk_usage(bench.work).free < needed:
        raise Skipped(f"it needs {needed / GIB:.0f} GiB of disk; give another --work")
    stage = 3 if job.offload or job.ranks > 1 else 2
    setup = Setup(bench.precision, stage, job.offload, ranks=job.ranks, keys={"learning_rate": 1e-5, **job.keys})
    try:
        random_qwen.write_model(shape, model)
        random_qwen.write_rows(shape, [job.row_tokens] * job.rows, data)
        return bench.train(bench.job(setup, model, data, job.rows, job.steps), setup, *bench.flags, limit=600)
    except Failed as failure:
        if NOT_STARTED in str(failure):  # An allocation that fails after the plan has promised it is a failure.
            raise Skipped(f"it does not fit this machine: {failure}") from None
        raise
    finally:
        for folder in (model, data):
            shutil.rmtree(folder, ignore_errors=True)


def placement_text(run: Run) -> str:
    plan, rank = run.plan, run.plan["ranks"][0]
    phases = {name.replace("_", " "): seconds[0] for name, seconds in run.results["phase_seconds"].items()}
    shares = ", ".join(f"{name} {seconds / run.results['train_runtime']:.0%}" for name, seconds in phases.items())
    return (
        f"stage {plan['stage']}, {plan['gradient_dtype']} gradients, sweeps: {plan['sweeps']}, passes of "
        f"{plan['pass_tokens']:,} tokens, {rank['recomputed_layers']} layers recomputed\n{shares}"
    )


def time_job(bench: Bench, job: Timed) -> float | None:
    """Returns its tokens per second, if it ran."""
    name = f"{job.shape}, {job.rows} x {job.row_tokens:,} tokens"
    job = sized(bench, job)
    speed: float | None = None
    with bench.session.check(name + " (tiny)" * bench.tiny) as result:
        run = train(bench, job)
        seconds = (run.step_ends[-1] - run.step_ends[WARM_STEPS - 1]) / (job.steps - WARM_STEPS)
        speed = int(run.results["train_tokens"]) / job.steps / seconds
        # The run's own figure includes its first steps.
        mfu = run.results["share_of_peak"] * run.results["train_runtime"] / job.steps / seconds
        planned_time = run.plan["step_seconds"]
        result |= {"tokens_per_second": speed, "mfu": mfu, "step_seconds": seconds, "planned_seconds": planned_time}
        result["summary"] = f"{speed:,.0f} tokens/s, MFU {mfu:.1%}; {seconds:.3g} s a step, {planned_time:.3g} planned"
        result["details"] = placement_text(run)
        run.check_memory(result)

        planned, measured = run.memory()
        misses = [f"the target is {job.target:,.0f} tokens/s"] if speed < job.target else []
        if job.target and measured < (1 - MOST_UNUSED_SHARE) * planned:
            misses.append(f"over {MOST_UNUSED_SHARE:.0%} of the planned memory went unused")
        if misses and has_targets(bench):
            raise Missed("; ".join(misses))
    return speed


def llmq(bench: Bench) -> None:
    """llmq's setting: rows of 1,024 tokens, and 524,288 tokens a step."""
    calibrate(bench)
    time_job(bench, Timed("0.5B", 512, 1024, steps=6, target=135_000))
    time_job(bench, Timed("1.5B", 512, 1024, steps=5, target=54_000))


def llmq_7b(bench: Bench) -> None:
    calibrate(bench)
    time_job(bench, Timed("7B", 512, 1024, steps=4, target=12_800, offload="cpu"))


def lora(bench: Bench) -> None:
    keys: dict[str, object] = {"finetuning_type": "lora", "lora_target": "all", "lora_rank": 8}
    calibrate(bench)
    time_job(bench, Timed("7B", 32, 4096, steps=5, target=14_200, keys=keys))


def small_steps(bench: Bench) -> None:
    """Here a step's fixed costs count: its launches, its update and its one wait."""
    calibrate(bench)
    job = Timed("0.5B", 4, 256, steps=102)
    speed = time_job(bench, job)
    job = sized(bench, job)
    with bench.session.check("the same in a transformers loop") as result:
        sizes = ["--rows", job.rows, "--tokens", job.row_tokens, "--steps", job.steps]
        loop = [sys.executable, HERE / "torch_loop.py", "--device", bench.device, "--precision", bench.precision]
        lines = bench.session.run([*loop, *sizes, job.shape], 240).splitlines()
        peer = json.loads([line for line in lines if line.startswith('{"shape"')][-1])
        if peer["speed"] is None:
            raise Skipped(peer["loop"])
        result |= {"tokens_per_second": peer["speed"], "summary": f"{peer['speed']:,.0f} tokens/s ({peer['loop']})"}
        if speed is None:
            return
        result["summary"] = f"{result['summary']}; shardfit is {speed / peer['speed']:.2f} times as fast"
        if has_targets(bench) and speed < LEAST_GAIN_ON_SMALL_STEPS * peer["speed"]:
            raise Missed(f"the target is {LEAST_GAIN_ON_SMALL_STEPS} times")
