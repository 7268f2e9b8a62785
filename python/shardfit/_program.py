"""Finds the program, runs it, and listens to it. src/base/events.h describes the events."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ._errors import DoesNotFitError, InputError, RunError, ShardfitError

BAD_INPUT = 2
DOES_NOT_FIT = 3
_LARGEST_EVENT = 1 << 20


def _installed_programs() -> Iterator[Path]:
    yield Path(__file__).parents[1] / "bin/shardfit"  # After `pip install --target`.
    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("shardfit") or []:
            if file.parts[-2:] == ("bin", "shardfit"):
                yield Path(file.locate())
    yield Path(__file__).parents[2] / "build/shardfit"  # In a checkout.


def find_program() -> str:
    """The one that SHARDFIT_PROGRAM names, or else the one that came with this package, or else the one on PATH."""
    named = os.environ.get("SHARDFIT_PROGRAM")
    for candidate in [named] if named else [*map(str, _installed_programs()), "shardfit"]:
        if found := shutil.which(candidate):
            return found
    if named:
        raise InputError(f"SHARDFIT_PROGRAM is {named!r}, which is not a program. Correct it, or unset it.")
    raise InputError("the shardfit program is missing. Install shardfit again, or name it in SHARDFIT_PROGRAM.")


def environment() -> dict[str, str]:
    """Tells the program of this interpreter and its torch, which it might not find by itself."""
    variables = {"SHARDFIT_PYTHON": sys.executable, **os.environ}
    torch = importlib.util.find_spec("torch")
    if torch is not None and torch.origin is not None:
        folders = [variables.get("PYTHONPATH"), str(Path(torch.origin).parents[1])]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return variables


@dataclass
class Outcome:
    stdout: str
    events: dict[str, list[str]]  # By kind, but for the log's entries.


def _events(listener: socket.socket) -> Iterator[tuple[str, str]]:
    while packet := listener.recv(_LARGEST_EVENT):
        kind, _, text = os.fsdecode(packet).partition("\n")
        yield kind, text


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The run finishes its step and saves. A KeyboardInterrupt meanwhile ends it at once."""
    try:
        process.terminate()
        process.wait()
    finally:
        process.kill()
        process.wait()


def _error(status: int, messages: Sequence[str]) -> ShardfitError:
    if messages:
        return {BAD_INPUT: InputError, DOES_NOT_FIT: DoesNotFitError}.get(status, RunError)(messages[0])
    number = -status if status < 0 else status - 128
    if number in signal.valid_signals():
        return RunError(f"shardfit was stopped by signal {number} ({signal.strsignal(number)}).")
    return RunError(f"shardfit ended with status {status}. What it printed says why.")


def run(
    arguments: Sequence[str],
    *,
    quiet: bool = True,
    on_log: Callable[[str], object] | None = None,
    good_statuses: Collection[int] = (),
) -> Outcome:
    """Raises the program's error. Nothing of the program is left running, however this ends."""
    events: dict[str, list[str]] = {"error": [], "warning": []}
    listener, speaker = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with listener, speaker, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            [find_program(), *arguments],
            env={**environment(), "SHARDFIT_EVENT_SOCKET": str(speaker.fileno())},
            pass_fds=[speaker.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr if quiet else None,
            start_new_session=True,  # Ctrl-C must reach it once, through _stop: a second signal skips the saving.
        )
        try:
            speaker.close()
            for kind, text in _events(listener):
                if kind != "log":
                    events.setdefault(kind, []).append(text)
                elif on_log is not None:
                    on_log(text)
            status = process.wait()
        except BaseException:
            listener.close()  # Or the run might wait for its events to be read.
            _stop(process)
            raise
        if status != 0 and (events["error"] or status not in good_statuses):
            error = _error(status, events["error"])
            stderr.seek(0)
            error.output = stderr.read().decode(errors="replace")
            raise error
        stdout.seek(0)
        return Outcome(stdout.read().decode(errors="replace"), events)
