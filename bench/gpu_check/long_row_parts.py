"""The part that trains on one long row: in tiles and by groups of heads, against the same row whole."""

import json

import random_qwen
from checking import Failed
from engine_parts import LORA, TOLERANCES
from random_qwen import SHAPES
from training import MIB, Bench, Setup

STEPS = 2


def long_rows(bench: Bench) -> None:
    smallest_tile = 4096 if bench.on_gpu else 1024
    shape, tokens = (SHAPES["tiny"], 2 * smallest_tile + 70) if bench.tiny else (SHAPES["0.5B"], 20_000)
    random_qwen.write_model(shape, bench.work / "model")
    random_qwen.write_rows(shape, [tokens, 33], bench.work / "rows")
    for name, keys in {"full tuning": {}, "LoRA with dropout": LORA}.items():
        with bench.session.check(f"{name}, a row of {tokens:,}") as result:
            setup = Setup(bench.precision, 3, keys={**keys, "cutoff_len": tokens})
            job = bench.job(setup, bench.work / "model", bench.work / "rows", 2, STEPS)
            whole = bench.train(job, setup, "--placement", "exact", limit=120)

            # A plan that does not fit shows the least that would.
            flags = ["--device", bench.device, "--nproc", 1, "--device-memory", MIB, "--json"]
            text = bench.session.run(bench.shardfit("plan", job, *flags), 30, statuses=(0, 3))
            least = json.JSONDecoder().raw_decode(text, text.index("{"))[0]["ranks"][0]["device_bytes"]
            tiled = bench.train(job, setup, "--device-memory", least + MIB // 16, limit=120)
            errors = [
                max(abs(got / wanted - 1) for got, wanted in zip(*pair, strict=True))
                for pair in ((tiled.losses, whole.losses), (tiled.norms, whole.norms))
            ]
            result |= {"errors": errors, "summary": "loss off by {:.0e}, norm by {:.0e}".format(*errors)}
            if tiled.plan["tile_tokens"] == 0:
                raise Failed("the row was not tiled")
            if not all(error <= limit for error, limit in zip(errors, TOLERANCES[setup.precision], strict=True)):
                raise Failed("it strays from the whole row")
            tiled.check_memory(result)
