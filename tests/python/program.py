"""Runs build/shardfit, or the program that SHARDFIT_PROGRAM names, as a user would."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("SHARDFIT_PROGRAM", ROOT / "build/shardfit")).resolve()
SHARED = ROOT.parent / "shared"
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="there is no ../shared folder beside the checkout")

_LAUNCH_VARIABLES = ("NPROC_PER_NODE", "NNODES", "NODE_RANK", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")


@contextlib.contextmanager
def started(*args, env=None, cwd=None, launcher=()):
    """Yields the running program, and leaves none of its ranks behind. `env` adds variables; None removes one."""
    variables = {**os.environ, **dict.fromkeys(_LAUNCH_VARIABLES), **(env or {})}
    with subprocess.Popen(
        [str(word) for word in (*launcher, PROGRAM, *args)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                process.terminate()  # torchrun's workers are in sessions of their own, which only it can stop.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def finished(process, timeout=120):
    stdout, stderr = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(*args, env=None, check=True, cwd=None, launcher=(), timeout=120):
    with started(*args, env=env, cwd=cwd, launcher=launcher) as process:
        result = finished(process, timeout)
    if check and result.returncode != 0:
        pytest.fail(f"{' '.join(result.args)}\nended with status {result.returncode}:\n{result.stderr}", pytrace=False)
    return result


def plan(*args, **options):
    """What `plan --json` prints, whether or not the job fits."""
    result = run("plan", *args, "--json", check=False, **options)
    assert result.returncode in (0, 3), result.stderr
    printed = json.loads(result.stdout)
    assert printed["fits"] == (result.returncode == 0)
    return printed


def only_error(result):
    """The text from "error:" on, which must have been printed exactly once."""
    starts = [line for line in result.stderr.splitlines() if line.startswith("error:")]
    assert len(starts) == 1, result.stderr
    assert "bug in shardfit" not in result.stderr
    return result.stderr[result.stderr.index(starts[0]) :]
