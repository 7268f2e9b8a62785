"""report_to, read back from what the trackers' own clients stored."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

import program

SECRET = "madeUpKeyOfSwanLab123"


def offline(folder):
    """Keeps the clients off the network, and out of the user's home."""
    return {
        "HOME": folder,
        "WANDB_MODE": "offline",
        "WANDB_PROJECT": "sums",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": f"file://{folder}/mlruns",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    return [Record.FromString(data) for data in leveldb_records(file)]


def leveldb_records(file):
    """LevelDB's log, in which both clients store their runs: blocks of 32 KiB, after a header of 7 bytes."""
    data, at, parts = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        parts += data[at + 7 : at + 7 + length]
        if kind in (1, 4):  # Whole, or the last part.
            yield parts
            parts = b""
        at += 7 + length
        if -at % 32768 < 7:
            at += -at % 32768


def wandb_curve(records, name):
    rows = [{"/".join(i.nested_key) or i.key: json.loads(i.value_json) for i in r.history.item} for r in records]
    return [(row["train/global_step"], float(row[name])) for row in rows if name in row]


def swanlab_curve(folder, name):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record

    (file,) = folder.glob("swanlog/*/*.swanlab")
    scalars = [Record.FromString(data).scalar for data in leveldb_records(file)]
    return [(scalar.step, scalar.value.number) for scalar in scalars if scalar.key == name]


@pytest.fixture
def mlflow_run(monkeypatch):
    def read(folder):
        for name, value in offline(folder).items():
            monkeypatch.setenv(name, str(value))
        import mlflow

        client = mlflow.MlflowClient(f"file://{folder}/mlruns")
        (run,) = client.search_runs(["0"])
        return run, lambda name: sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name))

    return read


def test_each_tracker_has_the_whole_curve_of_a_resumed_run_under_the_trainers_names(make_job, mlflow_run):
    job = make_job(ranks=2, max_steps=4, val_size=2, eval_strategy="steps", eval_steps=2, run_name="second try")
    job.set(save_strategy="steps", save_steps=2)
    job.train()
    job.set(resume_from_checkpoint=str(job.output / "checkpoint-2"), output_dir=str(job.folder / "second"))
    job.set(report_to=["wandb", "mlflow"], use_swanlab=True, swanlab_mode="local", swanlab_api_key=SECRET)
    job.output = job.folder / "second"

    result = job.train(env=offline(job.folder), cwd=job.folder)

    assert "warning" not in result.stderr and SECRET not in result.stderr
    losses = list(enumerate(job.logged("loss"), 1))
    evaluations = list(zip([2, 4], job.logged("eval_loss"), strict=True))
    records = wandb_records(job.folder)
    assert wandb_curve(records, "train/loss") == losses and wandb_curve(records, "eval/loss") == evaluations
    assert [(r.run.project, r.run.display_name) for r in records if r.HasField("run")][0] == ("sums", "second try")
    assert [r.exit.exit_code for r in records if r.HasField("exit")] == [0]
    assert swanlab_curve(job.folder, "train/loss") == losses and swanlab_curve(job.folder, "eval/loss") == evaluations
    run, curve = mlflow_run(job.folder)
    assert curve("loss") == losses and curve("eval_loss") == evaluations
    assert (run.info.status, run.info.run_name, run.data.params["learning_rate"]) == ("FINISHED", "second try", "0.003")
    stored = [file for file in job.folder.rglob("*") if file.is_file() and file != job.file]
    assert not [file for file in stored if SECRET.encode() in file.read_bytes()]


def test_a_skipped_step_has_no_loss_and_a_failed_run_says_so(make_job, mlflow_run):
    job = make_job(learning_rate=1e30, max_steps=9, report_to="mlflow")
    assert job.train(env=offline(job.folder), cwd=job.folder, check=False).returncode == 1
    run, curve = mlflow_run(job.folder)
    skipped = [line["current_steps"] for line in job.log_lines() if "skipped" in line]
    assert [step for step, loss in curve("loss") if math.isnan(loss)] == skipped != []
    assert run.info.status == "FAILED"


def test_a_signal_to_all_of_a_jobs_processes_costs_the_tracker_no_step(make_job, mlflow_run):
    job = make_job(max_steps=10**6, logging_steps=20, report_to="mlflow")
    with program.started(*job.arguments("train"), env=offline(job.folder), cwd=job.folder) as process:
        while process.poll() is None and not any(job.folder.glob("mlruns/0/*/metrics/loss")):
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGTERM)
        assert "mlflow" not in program.finished(process).stderr
    run, curve = mlflow_run(job.folder)
    assert run.info.status == "FINISHED" and [loss for _, loss in curve("loss")] == job.logged("loss")


@pytest.mark.parametrize(("listens", "complaint"), [(False, "goes on without mlflow"), (True, "does not answer")])
def test_a_tracker_that_is_down_or_silent_does_not_stop_the_run(make_job, listens, complaint):
    job = make_job(report_to="mlflow")
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        result = job.train(env={**offline(job.folder), "MLFLOW_TRACKING_URI": address}, cwd=job.folder)
    assert complaint in result.stderr
    job.assert_matches_oracle()


def test_a_missing_client_gives_its_pip_line(make_job, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    job = make_job(report_to="wandb", plot_loss=True)
    result = job.train(env={"SHARDFIT_PYTHON": tmp_path / "bare/bin/python"})
    assert "pip install wandb" in result.stderr and "pip install matplotlib" in result.stderr and job.has_model()


def test_evaluation_alone_is_tracked(make_job, mlflow_run):
    job = make_job(do_train=False, do_eval=True, report_to=["wandb", "mlflow"])
    assert "warning" not in job.train(env=offline(job.folder), cwd=job.folder).stderr
    expected = [(0, job.read("eval_results.json")["eval_loss"])]
    run, curve = mlflow_run(job.folder)
    assert curve("eval_loss") == wandb_curve(wandb_records(job.folder), "eval/loss") == expected
    assert run.info.status == "FINISHED" and run.data.params["template"] == job.keys["template"]
