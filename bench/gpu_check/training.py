"""A part's folder and device, and the jobs that it runs there."""

import json
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import random_qwen
import torch
import torch_loop
from checking import Failed, Session

HERE = Path(__file__).resolve().parent
TORCH = Path(torch.__file__).parent
MIB, GIB = 2**20, 2**30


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


@dataclass(frozen=True)
class Run:
    losses: list[float]
    norms: list[float]
    plan: dict[str, Any]
    results: dict[str, Any]
    step_ends: list[float]  # When each step was logged.
    output: str

    def memory(self) -> tuple[int, int]:
        """Planned and measured, of the rank that came nearest to its plan."""
        pairs = zip(self.results["planned_peak_bytes"], self.results["measured_peak_bytes"], strict=True)
        return max(pairs, key=lambda pair: pair[1] / pair[0])

    def check_memory(self, result: dict[str, object]) -> None:
        planned, measured = self.memory()
        result |= {"planned_peak_bytes": planned, "measured_peak_bytes": measured}
        result["summary"] = (
            f"{result['summary']}; {measured / GIB:.2f} of {planned / GIB:.2f} GiB planned, "
            f"{self.plan['offloaded_fraction']:.0%} offloaded"
        )
        if measured > planned:
            raise Failed("it took more memory than was planned")


class Bench:
    def __init__(self, session: Session, work: Path, device: str, tiny: bool, flags: list[str]) -> None:
        self.session = session
        self.work = work
        self.device = device
        self.on_gpu = device == "cuda"
        self.tiny = tiny or not self.on_gpu
        self.flags = flags  # For the timed jobs.
        self.name = torch.cuda.get_device_name() if self.on_gpu else "CPU"
        major, minor = torch.cuda.get_device_capability() if self.on_gpu else (0, 0)
        self.capability = 10 * major + minor
        self.precision = "fp32" if not self.on_gpu else "bf16" if major >= 8 else "fp16"  # Of what is timed.

    def __enter__(self) -> None:
        self.work.mkdir()
        self.session.say(f"\n{self.session.part}: {self.name}, torch {torch.__version__}")

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.work)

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
            for file in (output / "plan.json", output / "train_results.json", log):
                if file.exists():
                    self.session.keep(file)
            shutil.rmtree(output, ignore_errors=True)
        if "are switched off" in text:
            raise Failed("a fused kernel was switched off")
        if results["skipped_steps"] > 0:
            raise Failed("a step was not finite")
        steps = [record for record in state["log_history"] if "loss" in record]
        return Run([s["loss"] for s in steps], [s["grad_norm"] for s in steps], plan, results, step_ends, text)
