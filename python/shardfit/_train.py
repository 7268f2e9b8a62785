"""Running a job."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from ._job import Command, PathLike, job_words
from ._program import run

# An entry of log_history in trainer_state.json. Each has "step" and "epoch"; one of training has "loss", "grad_norm"
# and "learning_rate"; one of evaluation "eval_loss"; one of a skipped step "skipped", and no loss.
LogEntry: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class TrainResult:
    """On a machine without rank 0, which alone writes files and logs, only `warnings` is filled in."""

    output_dir: Path | None  # With the version folder that `sft` and `pt` add.
    metrics: dict[str, Any]  # all_results.json: "train_loss", "eval_loss", "measured_peak_bytes", ...
    warnings: list[str]
    log_history: list[LogEntry] = field(repr=False)


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def train(
    job: PathLike | None = None,
    *,
    command: Command = "train",
    on_log: Callable[[LogEntry], object] | None = None,
    quiet: bool = False,
    **settings: object,
) -> TrainResult:
    """Runs a job to its end, as `shardfit COMMAND JOB --key value ...` does.

    `command` says whose keys and defaults the job has: "train" for LLaMA-Factory's, "sft", "pt" or "rlhf"
    for ms-swift's.
    `settings` win over the job's file. `on_log` gets each entry of the log as it is made, on this thread. If it raises,
    or on Ctrl-C, the run finishes its step, saves and ends, and the exception goes on. `quiet` hides the progress.

    Raises InputError, DoesNotFitError or RunError.
    """
    take_entry = None if on_log is None else lambda text: on_log(json.loads(text))
    events = run(job_words(job, command, settings), quiet=quiet, on_log=take_entry).events
    if "output_dir" not in events:
        return TrainResult(None, {}, events["warning"], [])
    folder = Path(events["output_dir"][-1])
    history = _read(folder / "trainer_state.json").get("log_history", [])
    return TrainResult(folder, _read(folder / "all_results.json"), events["warning"], history)
