"""The service that passes a run's log on to one experiment tracker. src/report/tracker.h is its client.

A record is an entry of the Trainer's log_history. Metrics, projects and variables have the names that the Trainer's
own callbacks give them.
"""

import json
import logging
import math
import os
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from . import InputError

Metrics = dict[str, float]

_TOTALS = ("train_runtime", "train_samples_per_second", "train_steps_per_second", "train_loss", "total_flos")
# The clients would report to their makers, even where the log itself stays on this machine.
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}


@dataclass(frozen=True)
class Run:
    name: str
    config: dict[str, Any]
    options: dict[str, str]  # Keyword arguments of the client's init(), and "api_key".


class _Tracker(Protocol):
    continues: bool  # The user has named a run to go on with, which has the steps up to the checkpoint.

    def log(self, step: int, metrics: Metrics) -> None: ...

    def finish(self, failed: bool) -> None: ...


def _by_section(step: int, metrics: Metrics) -> Metrics:
    named = {
        f"eval/{key[5:]}" if key.startswith("eval_") else f"train/{key}": value
        for key, value in metrics.items()
        if key not in _TOTALS
    }
    return {**named, "train/global_step": step}


class _Wandb:
    def __init__(self, run: Run) -> None:
        import wandb

        self.continues = "WANDB_RUN_ID" in os.environ
        project = os.environ.get("WANDB_PROJECT", "huggingface")
        settings = wandb.Settings(console="off", quiet=True, save_code=False)
        try:
            self._run = wandb.init(
                project=project, name=os.environ.get("WANDB_NAME", run.name), config=run.config, settings=settings
            )
        except wandb.errors.UsageError as error:
            raise InputError(f"{error} To log without an account, set WANDB_MODE=offline.") from None
        self._run.define_metric("train/global_step")
        self._run.define_metric("*", step_metric="train/global_step", step_sync=True)

    def log(self, step: int, metrics: Metrics) -> None:
        if totals := {key: metrics[key] for key in _TOTALS if key in metrics}:
            self._run.summary.update(totals)
        self._run.log(_by_section(step, metrics))

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _SwanLab:
    def __init__(self, run: Run) -> None:
        import swanlab

        self.continues = "SWANLAB_RUN_ID" in os.environ
        options = {"name": run.name, **run.options}
        if key := options.pop("api_key", None):
            os.environ["SWANLAB_API_KEY"] = key
        self._client = swanlab
        self._step, self._sent = 0, set[str]()
        swanlab.init(config=run.config, **options)

    def log(self, step: int, metrics: Metrics) -> None:
        totals = {f"single_value/{key}": metrics[key] for key in _TOTALS if key in metrics}
        # It complains of a second value for one step, such as the epoch beside an evaluation.
        sent = self._sent if step == self._step else set()
        fresh = {key: value for key, value in (_by_section(step, metrics) | totals).items() if key not in sent}
        self._client.log(fresh, step=step)
        self._step, self._sent = step, sent | set(fresh)

    def finish(self, failed: bool) -> None:
        self._client.finish(state="crashed" if failed else "success")


class _MLflow:
    def __init__(self, run: Run) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # It would wait minutes. The program tries again.
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self.continues = "MLFLOW_RUN_ID" in os.environ
        self._client = mlflow
        if mlflow.active_run() is None:  # An earlier attempt may have got this far.
            mlflow.start_run(run_name=run.name, tags=json.loads(os.environ.get("MLFLOW_TAGS", "{}")))
        if not self.continues:  # It refuses a second value for a parameter.
            mlflow.log_params(run.config)

    def log(self, step: int, metrics: Metrics) -> None:
        self._client.log_metrics({re.sub(r"[^\w\-. :/]", "_", key): value for key, value in metrics.items()}, step=step)

    def finish(self, failed: bool) -> None:
        self._client.end_run("FAILED" if failed else "FINISHED")


_TRACKERS: dict[str, Callable[[Run], _Tracker]] = {"wandb": _Wandb, "swanlab": _SwanLab, "mlflow": _MLflow}
_tracker: _Tracker


def start(tracker: str, name: str, config: dict[str, Any], options: dict[str, str]) -> None:
    """`config` has the settings that may be shown to anyone."""
    global _tracker
    os.nice(10)  # The cores are the ranks'.
    # A scheduler sends it to every process, and the run then has its last steps to log. Unlike a mask, a handler is not
    # passed on to the client's own processes.
    signal.signal(signal.SIGTERM, lambda *_: None)
    for variable, value in _NO_TELEMETRY.items():
        os.environ.setdefault(variable, value)
    _tracker = _TRACKERS[tracker](Run(name, config, options))


def log(record: dict[str, Any], restored: bool) -> None:
    """A `restored` record is from before the checkpoint that the run resumes."""
    if restored and _tracker.continues:
        return
    metrics = {
        key: math.nan if value is None else value
        for key, value in record.items()
        if key != "step" and not isinstance(value, str | bool)
    }
    if "skipped" in record:  # Or the curve would run through the step as if nothing had happened.
        metrics |= {"skipped": 1, "loss": math.nan}
    _tracker.log(record["step"], metrics)


def finish(failed: bool) -> None:
    _tracker.finish(failed)
