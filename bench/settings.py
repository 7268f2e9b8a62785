"""Measures what a setting costs on the first steps of `mixed`, on the CPU. Fails if a case misses its limit.

bf16    On two ranks and without bf16 instructions, bf16 takes at most 1.15 times as long as fp32.
stages  Stage 3 takes at most 1.02 times as long as stage 0 on one rank, and 1.05 times on two. On one rank both
        stages run the same code, so that ratio shows the machine's noise.
start   With the model cached, step 1 starts within 3 seconds of the command, on one rank and on two.

The two settings of a case take turns, and each is judged by its fastest round: on a shared machine, noise only adds.
"""

import argparse
import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from measuring import PROGRAM, output_of, parse_cases, read_json, run_cases

START_SECONDS = 3


@dataclass(frozen=True)
class Bench:
    folder: Path
    scratch: Path
    rounds: int
    steps: int

    def train(self, ranks: int, steps: int, *overrides: object) -> float:
        """Returns train_runtime."""
        output = self.scratch / "run"
        job = ["mixed.yaml", f"output_dir={output}", f"max_steps={steps}", "--device", "cpu", "--nproc", ranks]
        output_of([PROGRAM, "train", *job, *overrides], self.folder, {**os.environ, "SHARDFIT_BF16_INSTRUCTIONS": "0"})
        return float(read_json(output / "train_results.json")["train_runtime"])

    def within(self, limit: float, name: str, ranks: int, setting: str, baseline: str) -> bool:
        times: dict[str, list[float]] = {setting: [], baseline: []}
        for turn in range(self.rounds):
            for override in (setting, baseline) if turn % 2 == 0 else (baseline, setting):
                times[override].append(self.train(ranks, self.steps, override))
        ratio = min(times[setting]) / min(times[baseline])
        spans = " against ".join(f"{min(seconds):.2f} to {max(seconds):.2f} s" for seconds in times.values())
        print(f"{name}: {ratio:.3f} (limit {limit}); {spans}", flush=True)
        return ratio <= limit


def bf16(bench: Bench) -> bool:
    return bench.within(1.15, "bf16 over fp32, 2 ranks", 2, "bf16=true", "bf16=false")


def stages(bench: Bench) -> bool:
    def override(stage: int) -> str:
        file = bench.scratch / f"zero{stage}.json"
        file.write_text(json.dumps({"zero_optimization": {"stage": stage}}))
        return f"deepspeed={file}"

    alone = bench.within(1.02, "stage 3 over stage 0, 1 rank", 1, override(3), override(0))
    return bench.within(1.05, "stage 3 over stage 0, 2 ranks", 2, override(3), override(0)) and alone


def start(bench: Bench) -> bool:
    """Every round counts here, since a user waits for each."""
    trace = bench.scratch / "trace.json"

    def wait(ranks: int) -> float:
        began = time.time()
        bench.train(ranks, 1, "--trace", trace)
        return float(min(event["ts"] for event in read_json(trace) if event.get("name") == "embedding")) / 1e6 - began

    bench.train(1, 1)  # Caches the model and the rows.
    slowest = 0.0
    for ranks in (1, 2):
        waits = [wait(ranks) for _ in range(bench.rounds)]
        print(f"start with --nproc {ranks}: {min(waits):.2f} to {max(waits):.2f} s (limit {START_SECONDS})", flush=True)
        slowest = max(slowest, *waits)
    return slowest <= START_SECONDS


CASES = {"bf16": bf16, "stages": stages, "start": start}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5, help="runs of each setting (default: 5)")
    parser.add_argument("--steps", type=int, default=1, help="steps in a run (default: 1)")
    arguments = parse_cases(parser, CASES)
    if min(arguments.rounds, arguments.steps) < 1:
        parser.error("--rounds and --steps must be at least 1.")
    return run_cases(
        arguments.cases,
        lambda name, scratch: CASES[name](Bench(arguments.folder, scratch, arguments.rounds, arguments.steps)),
    )


if __name__ == "__main__":
    sys.exit(main())
