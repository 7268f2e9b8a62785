"""Runs the programs of the check within each part's deadline, and keeps the verdicts and the logs."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tarfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path


class Failed(Exception):
    pass


class Skipped(Exception):
    """The machine lacks something that this check needs."""


class Missed(Exception):
    """All is right, but slower or less exact than its target."""


class Session:
    """The archive is written anew after each check, so it is there however the run ends."""

    def __init__(self, folder: Path, archive: Path, environment: dict[str, str]) -> None:
        folder.mkdir()
        self.folder = folder
        self.archive = archive
        self.environment = {**os.environ, **environment}
        self.start = self.deadline = time.monotonic()
        self.results: list[dict[str, object]] = []
        self.part = ""
        self.log = folder / "machine.log"

    def __enter__(self) -> "Session":
        self.deadline += 60
        for command in (["nvidia-smi"], ["nvidia-smi", "topo", "-m"], ["lscpu"], ["free", "-h"]):
            with contextlib.suppress(OSError, Failed):
                self.run(command, 15)
        return self

    def __exit__(self, *_: object) -> None:
        verdicts = [result["verdict"] for result in self.results]
        counts = ", ".join(f"{verdicts.count(word)} {word.lower()}" for word in ("ok", "FAILED", "missed", "skipped"))
        self.say(f"\n{counts}, in {time.monotonic() - self.start:.0f} s. The logs are in {self.archive}")
        self.save()

    def status(self) -> int:
        verdicts = [result["verdict"] for result in self.results]
        return 1 if "FAILED" in verdicts else 3 if "missed" in verdicts else 0

    def say(self, text: str) -> None:
        print(text, flush=True)
        with (self.folder / "summary.txt").open("a") as summary:
            print(text, file=summary)

    def start_part(self, name: str, seconds: float) -> None:
        self.part = name
        self.deadline = time.monotonic() + seconds

    @contextlib.contextmanager
    def check(self, name: str, quiet: bool = False) -> Iterator[dict[str, object]]:
        """The body puts its figures into what this yields, a line about them under "summary", and any further lines
        under "details". Whatever it raises is its verdict, and the run goes on. A `quiet` one is listed only then."""
        log = self.log = self.folder / (re.sub(r"[^\w.]+", "-", f"{self.part} {name}") + ".log")
        result: dict[str, object] = {"part": self.part, "check": name, "verdict": "ok", "summary": ""}
        start = time.monotonic()
        try:
            yield result
        except Skipped as reason:
            result |= {"verdict": "skipped", "summary": str(reason)}
        except Missed as reason:
            result |= {"verdict": "missed", "summary": f"{reason}; {result['summary']}"}
        except Exception as error:
            with log.open("a") as file:
                traceback.print_exc(file=file)
            cause = str(error) if isinstance(error, Failed) else repr(error)
            summary = "; ".join(filter(None, [cause, str(result["summary"])]))
            result |= {"verdict": "FAILED", "summary": f"{summary} (see {log.name})"}
        if quiet and result["verdict"] == "ok":
            return
        result["seconds"] = round(time.monotonic() - start, 1)
        details = str(result.pop("details", ""))
        self.results.append(result)
        self.say(f"{result['verdict']:8}{name:36}{result['seconds']:6} s  {result['summary']}")
        for line in details.splitlines():
            self.say(f"{'':10}{line}")
        self.save()

    def save(self) -> None:
        (self.folder / "results.json").write_text(json.dumps(self.results, indent=1))
        partial = self.archive.with_suffix(".partial")
        with tarfile.open(partial, "w:gz", compresslevel=1) as archive:
            archive.add(self.folder, self.archive.name.removesuffix(".tar.gz"))
        partial.replace(self.archive)

    def keep(self, file: Path) -> None:
        """Puts a file that a program has written into this check's log."""
        with self.log.open("a") as log:
            print(f"--- {file.name}\n{file.read_text()}", file=log)

    def require_time(self) -> None:
        if time.monotonic() >= self.deadline:
            raise Failed("no time was left for it; give more --minutes")

    def run(
        self,
        command: Sequence[object],
        limit: float,
        environment: dict[str, str] | None = None,
        watch: Callable[[], None] = lambda: None,
        statuses: Sequence[int] = (0,),
    ) -> str:
        """Returns stdout and stderr together. `watch` is called every millisecond meanwhile."""
        self.require_time()
        words = [str(word) for word in command]
        start = time.monotonic()
        with self.log.open("a+", errors="replace") as log:
            print("$", *words, file=log, flush=True)
            begin = log.tell()
            process = subprocess.Popen(
                words,
                env={**self.environment, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                while process.poll() is None:
                    if time.monotonic() > min(start + limit, self.deadline):
                        raise Failed(f"stopped after {time.monotonic() - start:.0f} s")
                    watch()
                    time.sleep(0.001)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            watch()
            log.seek(begin)
            output = log.read()
        if process.returncode not in statuses:
            lines = output.strip().splitlines() or [""]
            cause = next((line for line in lines if line.startswith("error")), lines[-1])
            raise Failed(f"exit status {process.returncode}: {cause}")
        return output
