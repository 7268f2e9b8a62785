"""What a job will need."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from ._errors import InputError
from ._job import Command, PathLike, job_words
from ._program import DOES_NOT_FIT, run
from ._records import from_json


@dataclass(frozen=True)
class RankPlan:
    rank: int
    node: int
    device: str
    device_bytes: int  # The peak, the reserve included.
    device_budget_bytes: int
    host_bytes: int
    disk_bytes: int


@dataclass(frozen=True)
class Buffer:
    name: str
    category: str
    tier: Literal["device", "host", "disk"]
    lifetime: str
    bytes: int
    ranks: list[int]  # Those that have it, at this size.


@dataclass(frozen=True)
class Plan:
    """Prints as `shardfit plan` does."""

    fits: bool
    stage: int
    parameters: int
    trainable_parameters: int
    ranks: list[RankPlan]
    host_bytes: int  # The peak of one node, the devices left out.
    disk_bytes: int
    offloaded_fraction: float  # Of the bytes of weights, gradients and moments.
    step_seconds: float  # An estimate, as are the next two.
    tokens_per_second: float
    run_seconds: float | None  # None if neither the data nor max_steps is known.
    warnings: list[str]
    shortfalls: list[str]  # What is short, if the job does not fit,
    alternatives: list[str]  # and the nearest settings that do.
    buffers: list[Buffer] = field(repr=False)
    details: dict[str, Any] = field(repr=False)  # All of `shardfit plan --json`.
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


def plan(job: PathLike | None = None, *, command: Command = "train", **settings: object) -> Plan:
    """Plans the job that `train` would run with these arguments, here or on `gpus="8xH200"` and `nodes=2`.

    A job that does not fit is no error: see `Plan.fits`. Raises InputError for a bad job.
    """
    words = job_words(job, command, settings)
    outcome = run(["plan", *words, "--json"], good_statuses=[DOES_NOT_FIT])
    details = json.loads(outcome.stdout)
    if "methods" in details:
        raise InputError(f"{job} is a model, and no job file. Give it as a setting, such as model_name_or_path=.")
    return from_json(
        Plan,
        details,
        ranks=[from_json(RankPlan, rank) for rank in details["ranks"]],
        buffers=[from_json(Buffer, buffer) for buffer in details["buffers"]],
        details=details,
        text=outcome.events["text"][0].rstrip("\n"),
    )
