"""Checks shardfit on this machine's GPU: the ops, the engine in every stage and tier, planned against measured memory,
and speed beside a transformers loop. It needs torch 2.11 and no network. The exit status is 1 if a check fails."""

import argparse
import json
import re
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import random_qwen
import torch
import torch_loop
from checking import Failed, Session, Skipped
from random_qwen import SHAPES

HERE = Path(__file__).resolve().parent
TORCH = Path(torch.__file__).parent
PARTS = ("ops", "engine", "speed")
MIB, GIB = 2**20, 2**30

ENGINE_ROWS = [150, 9, 64, 33, 257, 5]
ENGINE_STEPS = 4
# Relative, for the loss and the gradient norm, against fp32 on the CPU.
TOLERANCES = {"fp32": (2e-5, 2e-4), "bf16": (2e-3, 3e-2), "fp16": (2e-3, 3e-2)}
ATEN_WAIT = "called a synchronizing CUDA operation"
NOT_STARTED = "the job does not fit, so it was not started"


@dataclass(frozen=True)
class Setup:
    precision: str
    stage: int
    offload: str = ""  # DeepSpeed's name for the tier, which then takes what the stage allows.
    ratio: float = 1.0
    ranks: int = 1
    gradients: str = "fp32"
    accumulation: int = 1
    placement: str = "exact"  # Or "ample" or "tight": the planner's own, with all the memory or with little.
    keys: dict[str, object] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


JITTER = {"SHARDFIT_STREAM_JITTER": "1"}
LORA: dict[str, object] = {"finetuning_type": "lora", "lora_target": "all", "lora_dropout": 0.1}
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
    "fp32, stage 3, two ranks": Setup("fp32", 3, ranks=2, environment=JITTER),
    "bf16, stage 1, two ranks": Setup("bf16", 1, ranks=2),
}


@dataclass(frozen=True)
class Run:
    losses: list[float]
    norms: list[float]
    plan: dict[str, Any]
    results: dict[str, Any]
    step_ends: list[float]  # When each step was logged.
    output: str


class Checker:
    def __init__(self, session: Session, work: Path, device: str) -> None:
        self.session = session
        self.work = work
        self.device = device
        self.on_gpu = device == "cuda"

    def job(self, setup: Setup, model: Path, data: Path, rows: int, steps: int) -> Path:
        """Every step takes all the rows, so their order does not matter."""
        offload = {"device": setup.offload, **({"nvme_path": str(self.work)} if setup.offload == "nvme" else {})}
        zero: dict[str, object] = {"stage": setup.stage}
        if setup.offload:
            zero["offload_optimizer"] = {**offload, "ratio": setup.ratio}
        if setup.offload and setup.stage == 3:
            zero["offload_param"] = offload
        deepspeed = {
            **dict.fromkeys(
                ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
            ),
            "bf16": {"enabled": "auto"},
            "fp16": {"enabled": "auto", "initial_scale_power": 8},  # Low, so that no step is skipped.
            "data_types": {"grad_accum_dtype": setup.gradients},
            "zero_optimization": zero,
        }
        keys = {
            "stage": "sft",
            "do_train": True,
            "finetuning_type": "full",
            "model_name_or_path": str(model),
            "template": "empty",
            "dataset_dir": str(data),
            "dataset": random_qwen.DATASET,
            "cutoff_len": 4096,
            "output_dir": str(self.work / "output"),
            "deepspeed": str(self.work / "zero.json"),
            "per_device_train_batch_size": rows // setup.ranks // setup.accumulation,
            "gradient_accumulation_steps": setup.accumulation,
            "max_steps": steps,
            "learning_rate": torch_loop.LEARNING_RATE,
            "lr_scheduler_type": "constant",
            "adam_epsilon": torch_loop.ADAM_EPSILON,
            "max_grad_norm": torch_loop.MAX_GRAD_NORM,
            "logging_steps": 1,
            "save_strategy": "no",
            "bf16": setup.precision == "bf16",
            "fp16": setup.precision == "fp16",
            **setup.keys,
        }
        (self.work / "zero.json").write_text(json.dumps(deepspeed))
        (self.work / "job.json").write_text(json.dumps(keys))
        return self.work / "job.json"

    def shardfit(self, *words: object) -> list[object]:
        return [HERE / "bin/shardfit", *words]

    def train(self, job: Path, setup: Setup, *flags: object, device: str = "", limit: float = 60) -> Run:
        output = self.work / "output"
        log = output / "trainer_log.jsonl"
        step_ends: list[float] = []
        seen = 0

        def watch() -> None:
            nonlocal seen
            if log.exists() and log.stat().st_size > seen:
                seen = log.stat().st_size
                step_ends.extend([time.perf_counter()] * (log.read_text().count('"loss"') - len(step_ends)))

        command = self.shardfit("train", job, "--device", device or self.device, "--nproc", setup.ranks, *flags)
        try:
            text = self.session.run(command, limit, setup.environment, watch)
            state, plan, results = (
                json.loads((output / name).read_text())
                for name in ("trainer_state.json", "plan.json", "train_results.json")
            )
        finally:
            shutil.rmtree(output, ignore_errors=True)
        if "are switched off" in text:
            raise Failed("a fused kernel was switched off")
        if results["skipped_steps"] > 0:
            raise Failed("a step was not finite")
        steps = [record for record in state["log_history"] if "loss" in record]
        return Run([s["loss"] for s in steps], [s["grad_norm"] for s in steps], plan, results, step_ends, text)

    def placed_run(self, job: Path, setup: Setup) -> Run:
        if setup.placement == "exact":
            return self.train(job, setup, "--placement", "exact")
        if setup.placement == "ample":
            return self.train(job, setup)

        # In a cache of its own, the host is said to be so slow that the planner streams the update.
        cache = {"SHARDFIT_CACHE": str(self.work / "slow-host")}
        doctor = self.shardfit("doctor", "--device", self.device, "--nproc", setup.ranks)
        self.session.run(doctor, 60, cache)
        for file in (self.work / "slow-host").glob("rates/*.json"):
            file.write_text(json.dumps({**json.loads(file.read_text()), "host_memory": 1e3}))

        # A plan that does not fit shows the least that would.
        flags = ["--device", self.device, "--nproc", setup.ranks, "--device-memory", MIB, "--json"]
        text = self.session.run(self.shardfit("plan", job, *flags), 30, cache, statuses=(0, 3))
        least = json.JSONDecoder().raw_decode(text, text.index("{"))[0]["ranks"][0]["device_bytes"]
        run = self.train(job, replace(setup, environment=setup.environment | cache), "--device-memory", least + MIB)
        if not run.plan["ranks"][0]["streamed_update"]:
            raise Failed("the update was not streamed")
        return run

    @staticmethod
    def report_memory(run: Run, result: dict[str, object]) -> None:
        planned, measured = run.results["planned_peak_bytes"], run.results["measured_peak_bytes"]
        result |= {"planned_peak_bytes": planned, "measured_peak_bytes": measured}
        result["summary"] = (
            f"{result['summary']}; {max(measured) / GIB:.2f} of {max(planned) / GIB:.2f} GiB planned, "
            f"{run.plan['offloaded_fraction']:.0%} offloaded"
        )
        if any(used > allowed for used, allowed in zip(measured, planned, strict=True)):
            raise Failed("it took more memory than was planned")

    def ops(self) -> None:
        with self.session.check("op tests") as result:
            libraries = [HERE / "lib/shardfit", TORCH / "lib", *TORCH.parent.glob("nvidia/*/lib")]
            inherited = self.session.environment.get("LD_LIBRARY_PATH")  # It may name the driver's folder.
            environment = {"LD_LIBRARY_PATH": ":".join(map(str, filter(None, [*libraries, inherited])))}
            environment["OMP_WAIT_POLICY"] = "passive"
            if self.on_gpu:
                environment["LD_PRELOAD"] = "libshardfit_cuda.so"
            forms = "*cuda_*" if self.on_gpu else "*emulated*"
            output = self.session.run([HERE / "bin/ops_test", f"--gtest_filter={forms}"], 120, environment)
            passed = re.findall(r"\[       OK \] \S*/([a-z_]+)_\w+ ", output)
            result["summary"] = ", ".join(f"{passed.count(form)} {form}" for form in sorted(set(passed)))
            if ("cuda_fused" if self.on_gpu else "emulated") not in passed:
                raise Failed("no test ran the fused kernels")

        with self.session.check("doctor") as result:
            self.session.run(
                self.shardfit("doctor", "--device", self.device, "--offload-dir", self.work, "--no-store"), 60
            )
            result["summary"] = f"its rates are in {self.session.log.name}"

    def engine(self) -> None:
        model, data = self.work / "engine", self.work / "engine-rows"
        random_qwen.write_model(SHAPES["tiny"], model)
        random_qwen.write_rows(ENGINE_ROWS, data)

        def job(setup: Setup, steps: int = ENGINE_STEPS) -> Path:
            return self.job(setup, model, data, len(ENGINE_ROWS), steps)

        exact = None
        with self.session.check("the reference") as result:
            text = self.session.run(self.shardfit("preview", job(Setup("fp32", 0)), "--rows", 99, "--json"), 30)
            rows = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
            exact = torch_loop.exact_steps(SHAPES["tiny"], rows, ENGINE_STEPS)
            result["summary"] = "autograd on the CPU: losses " + ", ".join(f"{loss:.4f}" for loss in exact[0])
        if exact is None:
            return

        for name, setup in ENGINE_SETUPS.items():
            with self.session.check(name) as result:
                if self.on_gpu and setup.ranks > torch.cuda.device_count():
                    raise Skipped("it needs two GPUs")
                expected = exact
                if setup.keys is LORA:  # Its first weights and its masks are shardfit's own, and alike on any device.
                    on_cpu = self.train(job(Setup("fp32", 0, keys=LORA)), setup, device="cpu")
                    expected = on_cpu.losses, on_cpu.norms
                run = self.placed_run(job(setup), setup)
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
                self.report_memory(run, result)

        with self.session.check("no hidden wait in a step") as result:
            if not self.on_gpu:
                raise Skipped("only a GPU is waited for")
            setup = Setup("bf16", 2, "cpu", ratio=0.5, environment={"SHARDFIT_REPORT_WAITS": "1"})
            short, long = (
                self.train(job(setup, steps), setup, "--placement", "exact").output.count(ATEN_WAIT) for steps in (2, 5)
            )
            result["summary"] = f"ATen waited {short} times in a run of 2 steps, and {long} times in one of 5"
            if short == 0 or long != short:  # The start-up check must wait, which shows that waits are reported.
                raise Failed("the two counts should be equal and not 0")

    def speed(self) -> None:
        names = ["0.5B", "1.5B", "7B"] if self.on_gpu else ["tiny", "small"]
        rows, tokens, steps = (8, 2048, 6) if self.on_gpu else (4, 128, 5)
        precision = "fp32" if not self.on_gpu else "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"
        data = self.work / "speed-rows"
        random_qwen.write_rows([tokens] * rows, data)
        speeds = {}
        for name in names:
            with self.session.check(f"{name}: shardfit") as result:
                run = self.timed_run(name, precision, data, rows, steps, offload=name == names[-1])
                seconds = run.step_ends[-1] - run.step_ends[torch_loop.WARM_STEPS - 1]
                speeds[name] = run.results["train_tokens"] / steps * (steps - torch_loop.WARM_STEPS) / seconds
                result |= {"tokens_per_second": speeds[name], "summary": f"{speeds[name]:,.0f} tokens/s"}
                self.report_memory(run, result)

        sizes = ["--rows", rows, "--tokens", tokens, "--steps", steps]
        loop = [sys.executable, HERE / "torch_loop.py", "--device", self.device, "--precision", precision, *sizes]
        for name in speeds:
            with self.session.check(f"{name}: the loop") as result:
                lines = self.session.run([*loop, name], 120).splitlines()
                peer = json.loads([line for line in lines if line.startswith('{"shape"')][-1])
                if peer["speed"] is None:
                    raise Skipped(peer["loop"])
                ratio = speeds[name] / peer["speed"]
                summary = f"{peer['speed']:,.0f} tokens/s ({peer['loop']}); shardfit is {ratio:.2f} times as fast"
                result |= {"tokens_per_second": peer["speed"], "summary": summary}

    def timed_run(self, name: str, precision: str, data: Path, rows: int, steps: int, offload: bool) -> Run:
        self.session.require_time()
        shape, model = SHAPES[name], self.work / name
        needed = 4.2 * shape.parameters()  # The model, and the one that the run saves.
        if shutil.disk_usage(self.work).free < needed:
            raise Skipped(f"it needs {needed / GIB:.0f} GiB of disk; give another --out")
        setup = Setup(precision, 3 if offload else 2, keys={"learning_rate": 1e-5})
        flags: list[object] = []
        if offload and self.on_gpu:  # Also on a card that could hold it all.
            flags = [
                "--device-memory",
                f"{min(70, int(0.9 * torch.cuda.get_device_properties().total_memory / GIB))}GiB",
            ]
        elif offload:
            setup, flags = Setup(precision, 3, "cpu", ratio=0.5, keys=setup.keys), ["--placement", "exact"]
        try:
            random_qwen.write_model(shape, model)
            return self.train(self.job(setup, model, data, rows, steps), setup, *flags, limit=200)
        except Failed as failure:
            if NOT_STARTED in str(failure):  # An allocation that fails after the plan has promised it is a failure.
                raise Skipped(f"it does not fit this machine: {failure}") from None
            raise
        finally:
            shutil.rmtree(model, ignore_errors=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu: the same at small sizes")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--out", type=Path, default=Path("gpu-check-results"), help="for logs, and models meanwhile")
    parser.add_argument("--minutes", type=float, default=7.8, help="what is not done by then fails")
    options = parser.parse_args()
    if not (HERE / "bin/shardfit").exists():
        parser.error("run `make gpu-check`, and then the check.py in build/gpu-check")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu runs the check at small sizes")
    print(torch.cuda.get_device_name() if options.device == "cuda" else "CPU", "with torch", torch.__version__)

    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as work:
        environment = {"SHARDFIT_TORCH": str(TORCH), "XDG_CACHE_HOME": work, "HF_HUB_OFFLINE": "1"}
        session = Session(out, 60 * options.minutes, environment)
        checker = Checker(session, Path(work), options.device)
        for part in options.only:
            getattr(checker, part)()
    return session.finish()


if __name__ == "__main__":
    sys.exit(main())
