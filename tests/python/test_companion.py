"""The Python process that the program starts: when it lives, and what it imports."""

import os
import select
import subprocess
import sys
import time
from pathlib import Path

import pytest

import program
from own_templates import CHATML, Model, talk

pytestmark = pytest.mark.usefixtures("shardfit")

ROWS = [talk("a", "b")]


def children_of(pid):
    return [int(word) for file in Path(f"/proc/{pid}/task").glob("*/children") for word in file.read_text().split()]


def test_only_a_job_that_needs_python_starts_it(tmp_path):
    model = Model(tmp_path, CHATML)
    without = {"SHARDFIT_PYTHON": tmp_path / "absent"}
    assert program.plan(*model.job(ROWS, template="chatml"), env=without)["fits"]
    result = program.run("plan", *model.job(ROWS), env=without, check=False)
    assert result.returncode == 2
    assert "Set SHARDFIT_PYTHON" in program.only_error(result)


def test_a_missing_package_gives_the_line_that_installs_it(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    python = tmp_path / "bare/bin/python3"
    job = Model(tmp_path, CHATML).job(ROWS)
    result = program.run("preview", *job, env={"SHARDFIT_PYTHON": python, "PYTHONPATH": None}, check=False)
    assert result.returncode == 2
    assert f"`{python} -m pip install jinja2`" in program.only_error(result)


@pytest.mark.parametrize("path", [None, ":/nowhere", "."])
def test_the_users_files_are_not_imported(tmp_path, path):
    for name in ("jinja2", "json", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text("open('imported', 'w')\n")
    program.run("preview", *Model(tmp_path, CHATML).job(ROWS), cwd=tmp_path, env={"PYTHONPATH": path})
    assert not (tmp_path / "imported").exists()


def test_it_dies_with_the_program_even_while_it_waits(tmp_path):
    """A stand-in for jinja2 sleeps, so that neither a time limit nor the closed socket could end it."""
    (tmp_path / "site").mkdir()
    os.mkfifo(tmp_path / "started")
    (tmp_path / "site/jinja2.py").write_text(
        f"import os, time\nprint(os.getpid(), file=open({str(tmp_path / 'started')!r}, 'w'), flush=True)\n"
        "time.sleep(120)\n"
    )
    with program.started("preview", *Model(tmp_path, CHATML).job(ROWS), env={"PYTHONPATH": tmp_path / "site"}) as run:
        with (tmp_path / "started").open() as started:
            companion = os.pidfd_open(int(started.readline()))
        run.kill()
        assert select.select([companion], [], [], 60)[0]
        os.close(companion)


def test_it_is_gone_before_the_ranks_start(make_job):
    job = make_job(template=None, ranks=2, max_steps=100_000)
    (job.own_copy("model_name_or_path") / "chat_template.jinja").write_text(CHATML)
    with program.started(*job.arguments("train")) as run:
        while not (job.output / "trainer_log.jsonl").exists():
            assert run.poll() is None, run.stderr.read()
            time.sleep(0.05)
        ranks = children_of(run.pid)
        assert [Path(f"/proc/{pid}/exe").resolve() for pid in ranks] == [program.PROGRAM] * 2
        assert not [child for pid in ranks for child in children_of(pid)]
