"""`shardfit run` as a launcher, with scripts that do not import torch."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import program

REPORTER = """
import importlib.metadata, importlib.util, json, os, sys
found = importlib.util.find_spec("deepspeed").origin, importlib.metadata.version("deepspeed")
sys.stdout.write(json.dumps({"words": sys.argv[1:], "found": found, "python": sys.executable, **os.environ}) + "\\n")
"""


@pytest.fixture
def launch(tmp_path):
    """Its ssh notes its arguments and runs the command here."""
    (tmp_path / "report.py").write_text(REPORTER)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").symlink_to(sys.executable)
    (tmp_path / "bin/ssh").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/ssh.log\ncd /\nexec env -i /bin/sh\n')
    (tmp_path / "bin/ssh").chmod(0o755)
    path = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "HOME": tmp_path}

    def launch(*words, env=None, start=program.run, **options):
        return start("run", "--device", "cpu", *words, cwd=tmp_path, env=path | (env or {}), **options)

    return launch


def ranks_of(result):
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda rank: int(rank["RANK"]))


def places(result):
    return [
        tuple(int(rank[name]) for name in ("RANK", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK"))
        for rank in ranks_of(result)
    ]


def test_the_first_python_gets_the_stand_in_ahead_of_an_installed_deepspeed(launch, tmp_path):
    for name in ("deepspeed/__init__.py", "deepspeed-0.1.dist-info/METADATA"):
        (tmp_path / "site" / name).parent.mkdir(parents=True)
        (tmp_path / "site" / name).write_text("Name: deepspeed\nVersion: 0.1\n")
    words = ["--help", "--num_gpus", "a b", ""]
    result = launch("--num_gpus=2", "--master_port", 29617, "report.py", *words, env={"PYTHONPATH": tmp_path / "site"})
    assert places(result) == [(0, 0, 2, 0), (1, 1, 2, 0)]
    rank = ranks_of(result)[1]
    assert rank["words"] == ["--local_rank=1", *words]
    assert rank["python"] == str(tmp_path / "bin/python")
    assert "deepspeed_api" in rank["found"][0] and rank["found"][1].endswith("+shardfit")
    assert (rank["WORLD_SIZE"], rank["MASTER_ADDR"], rank["MASTER_PORT"]) == ("2", "127.0.0.1", "29617")


def test_modules_programs_and_memory_options(launch):
    (rank,) = ranks_of(launch("--module", "--no_local_rank", "--device-memory", "1GiB", "--offload", "host", "report"))
    assert (rank["words"], rank["SHARDFIT_DEVICE_MEMORY"], rank["SHARDFIT_OFFLOAD"]) == ([], "1GiB", "host")
    assert launch("--no_python", "--include", "localhost:2,3", "echo").stdout.count("--local_rank=") == 2


@pytest.mark.parametrize(("words", "seconds"), [([], "3000"), (["--silence-timeout", 7], "7")])
def test_the_silence_timeout_is_the_options_or_else_the_variables(words, seconds, launch):
    (rank,) = ranks_of(launch(*words, "report.py", env={"SHARDFIT_SILENCE_TIMEOUT": "3000"}))
    assert rank["SHARDFIT_SILENCE_TIMEOUT"] == seconds


def test_the_hosts_of_a_file_are_started_over_ssh(launch, tmp_path):
    (tmp_path / "hosts").write_bytes(
        b"\xef\xbb\xbf# Ours\r\nme@a.invalid slots=2\r\n\r\nb.invalid\tslots=3 # Old\r\nc.invalid slots=1"
    )
    (tmp_path / ".deepspeed_env").write_text("TOKEN=it's $ecret\n")
    result = launch("-H", "hosts", "--exclude", "b.invalid:0,1@c.invalid", "--ssh_port", 22, "report.py", "$(x) 'y'")
    assert places(result) == [(0, 0, 2, 0), (1, 1, 2, 0), (2, 0, 1, 1)]
    last = ranks_of(result)[-1]
    assert (last["words"][1], last["TOKEN"], last["MASTER_ADDR"]) == ("$(x) 'y'", "it's $ecret", "a.invalid")
    calls = sorted((tmp_path / "ssh.log").read_text().splitlines())
    assert calls == [f"-o BatchMode=yes -p 22 {host} sh" for host in ("b.invalid", "me@a.invalid")]
    assert places(launch("-H", "hosts", "--no_ssh", "--node_rank", 2, "report.py")) == [(5, 0, 1, 2)]


def has_ended(pid):
    status = Path(f"/proc/{pid}/stat")
    return not status.exists() or " Z " in status.read_text()


@pytest.mark.parametrize("flags", [("--nproc", 2), ("--hostfile", "hosts")])
def test_no_rank_outlives_the_launcher(flags, launch, tmp_path):
    (tmp_path / "hosts").write_text("a.invalid slots=1\nb.invalid slots=1\n")
    (tmp_path / "wait.py").write_text("import os, time; os.write(1, b'%d\\n' % os.getpid()); time.sleep(60)")
    with launch(*flags, "wait.py", start=program.started) as process:
        ranks = [int(process.stdout.readline()) for _ in range(2)]
        process.kill()
        process.communicate(timeout=30)
        deadline = time.monotonic() + 30
        while not all(map(has_ended, ranks)):
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("exit(7)", 7, "rank 1 ended with status 7"),
        (f"os.kill(os.getpid(), {signal.SIGKILL:d})", 1, "rank 1 was ended by signal 9"),
    ],
)
def test_a_rank_that_fails_is_named_and_ends_the_others(ending, status, message, launch, tmp_path):
    (tmp_path / "fail.py").write_text(f"import os, time\n{ending} if os.environ['RANK'] == '1' else time.sleep(600)")
    result = launch("--nproc", 2, "fail.py", check=False)
    assert result.returncode == status and message in program.only_error(result)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "run needs a script"),
        ("absent.py", 'there is no file "absent.py"'),
        ("--num_gpu 2 report.py", 'Did you mean "num_gpus"'),
        ("--num_gpus 0 report.py", "from 1 to 1,024"),
        ("--num_nodes 2 report.py", "--num_nodes needs a --hostfile"),
        ("--autotuning run report.py", "--autotuning is not offered"),
        ("--launcher slurm report.py", "srun shardfit run"),
        ("--device-memory lots report.py", "Give a size"),
        ("--include node1:0 report.py", 'there is no host "node1"'),
        ("--hostfile report.py report.py", 'report.py:2: expected a line such as "node1 slots=8"'),
    ],
)
def test_bad_options_are_refused(words, message, launch):
    result = launch(*words.split(), check=False)
    assert result.returncode == 2 and message in program.only_error(result)


def test_a_refusal_shows_the_line_for_the_peers_trainer(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "t5"}')
    (tmp_path / "rows.jsonl").write_text('{"query": "a", "response": "b"}\n')
    (tmp_path / "my job.yaml").write_text("model_name_or_path: model\nstage: ppo\n")

    def error(*words):
        return program.only_error(program.run(*words, cwd=tmp_path, check=False))

    line = "shardfit run --nproc 2 --no_local_rank --module llamafactory.launcher 'my job.yaml' seed=3\n"
    assert error("train", "my job.yaml", "nproc=2", "--seed", 3).endswith(line)
    line = "shardfit run --no_local_rank --module swift.cli.sft --model model --dataset rows.jsonl\n"
    assert error("sft", "--model", "model", "--dataset", "rows.jsonl").endswith(line)
    assert "shardfit run" not in error("train", "absent.yaml")


def test_replace_deepspeed_reaches_child_processes_and_refuses_to_come_late():
    def python(code):
        env = os.environ | {"PYTHONPATH": str(program.ROOT / "python")}
        return subprocess.run(
            [sys.executable, "-c", f"import os, sys, shardfit\n{code}"], env=env, capture_output=True, text=True
        )

    child = "import importlib.metadata as m; print(m.version('deepspeed'))"
    replaced = python(
        f"shardfit.replace_deepspeed()\n{child}\nsys.stdout.flush()\n"
        f"os.execl(sys.executable, 'python', '-c', {child!r})"
    )
    assert replaced.stdout == "0.20.4+shardfit\n" * 2, replaced.stderr
    assert (
        "accelerate is imported already"
        in python("sys.modules['accelerate'] = os\nshardfit.replace_deepspeed()").stderr
    )
