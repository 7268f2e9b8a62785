"""Runs the programs of the check within one deadline, and keeps the verdicts and the logs."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path


class Failed(Exception):
    pass


class Skipped(Exception):
    """The machine lacks something that this check needs."""


class Session:
    def __init__(self, out: Path, seconds: float, environment: dict[str, str]) -> None:
        self.out = out
        self.environment = {**os.environ, **environment}
        self.start = time.monotonic()
        self.deadline = self.start + seconds
        self.results: list[dict[str, object]] = []
        self.log = out / "start.log"

    @contextlib.contextmanager
    def check(self, name: str) -> Iterator[dict[str, object]]:
        """The body puts its figures into what this yields, and a line about them under "summary"."""
        self.log = self.out / (re.sub(r"[^\w.]+", "-", name) + ".log")
        self.log.unlink(missing_ok=True)
        result: dict[str, object] = {"check": name, "verdict": "ok", "summary": ""}
        start = time.monotonic()
        try:
            yield result
        except Skipped as reason:
            result |= {"verdict": "skipped", "summary": str(reason)}
        except (Failed, OSError, LookupError, ValueError) as error:
            reason_text = str(error) if isinstance(error, Failed) else repr(error)
            summary = "; ".join(filter(None, [reason_text, str(result["summary"])]))
            result |= {"verdict": "FAILED", "summary": f"{summary} (see {self.log.name})"}
        result["seconds"] = round(time.monotonic() - start, 1)
        self.results.append(result)
        print(f"{result['verdict']:8}{name:36}{result['seconds']:6} s  {result['summary']}", flush=True)
        (self.out / "results.json").write_text(json.dumps(self.results, indent=1))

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

    def finish(self) -> int:
        verdicts = [result["verdict"] for result in self.results]
        counts = ", ".join(f"{verdicts.count(verdict)} {verdict.lower()}" for verdict in ("ok", "FAILED", "skipped"))
        print(f"{counts}, in {time.monotonic() - self.start:.0f} s. Logs are in {self.out}", file=sys.stderr)
        return 1 if "FAILED" in verdicts else 0
