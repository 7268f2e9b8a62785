"""The part on images: whether a vision tower trains on a GPU as it does on the CPU, and how fast."""

import importlib.util
import shutil

import random_vision
from checking import Failed, Skipped
from engine_parts import ENGINE_STEPS, JITTER, QLORA, TOLERANCES
from random_vision import SHAPES
from training import Bench, Run, Setup

ROWS = [[(140, 84)], [], [(56, 56), (300, 200)], [(28, 196)], [], [(500, 375)]]
TOWER: dict[str, object] = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
SETUPS = {
    "fp32, the tower trained": Setup("fp32", 0, keys=TOWER),
    "bf16, the tower trained": Setup("bf16", 2, keys=TOWER),
    "fp16, the tower frozen": Setup("fp16", 3),
    "bf16, three sweeps on the host": Setup("bf16", 3, "cpu", accumulation=3, keys=TOWER, environment=JITTER),
    "fp32, QLoRA of the tower": Setup("fp32", 3, keys=QLORA | TOWER),
}
PHOTOS = [[size] for size in ((1024, 768), (640, 480), (1920, 1080), (500, 333))] * 8


def run(bench: Bench, setup: Setup, rows: int, *flags: str, device: str = "") -> Run:
    job = bench.job(setup, bench.work / "model", bench.work / "rows", rows, ENGINE_STEPS)
    return bench.train(job, setup, *flags, device=device, limit=240)


def vision(bench: Bench) -> None:
    if importlib.util.find_spec("PIL") is None:
        raise Skipped("it needs Pillow")
    random_vision.write_model(SHAPES["tiny"], bench.work / "model")
    random_vision.write_rows(SHAPES["tiny"], ROWS, 20, bench.work / "rows")
    for name, setup in SETUPS.items():
        with bench.session.check(name) as result:
            if setup.precision == "bf16" and bench.precision == "fp16":
                raise Skipped("this card has no bf16 arithmetic")
            expected = run(bench, Setup("fp32", 0, keys=setup.keys), len(ROWS), device="cpu")
            found = run(bench, setup, len(ROWS), "--placement", "exact")
            errors = [
                max(abs(got / wanted - 1) for got, wanted in zip(*pair, strict=True))
                for pair in ((found.losses, expected.losses), (found.norms, expected.norms))
            ]
            result |= {"errors": errors, "summary": "loss off by {:.0e}, norm by {:.0e}".format(*errors)}
            if not all(error <= limit for error, limit in zip(errors, TOLERANCES[setup.precision], strict=True)):
                raise Failed("it strays from the CPU")
            found.check_memory(result)

    name, photos = ("tiny", PHOTOS[3:8:4]) if bench.tiny else ("Qwen2.5-VL-3B", PHOTOS)
    with bench.session.check(f"LoRA of {name} on {len(photos)} photos a step") as result:
        for folder in ("model", "rows"):
            shutil.rmtree(bench.work / folder)
        random_vision.write_model(SHAPES[name], bench.work / "model")
        random_vision.write_rows(SHAPES[name], photos, 128, bench.work / "rows")
        timed = run(bench, Setup(bench.precision, 0, keys={"finetuning_type": "lora"}), len(photos))
        rate = timed.results["train_tokens"] / timed.results["train_runtime"]
        result |= {"tokens_per_second": rate, "summary": f"{rate:,.0f} tokens/s"}
        timed.check_memory(result)
