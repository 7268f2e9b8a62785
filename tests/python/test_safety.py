"""Damage, full disks, signals and second runs lose neither a run nor the user's files."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import jobs
import program
from checkpoints import assert_identical, copy_until, snapshot, steps_saved, wait_until, weights_in
from program import only_error

KEYS = {"save_strategy": "steps", "save_steps": 2, "max_steps": 5}
ENDLESS = {"max_steps": 100_000, "lr_scheduler_type": "constant"}


@pytest.fixture(scope="module")
def whole(shardfit, assets, tmp_path_factory):
    job = jobs.Job(assets, tmp_path_factory.mktemp("whole"), **KEYS)
    job.train()
    return job


def truncate(file):
    os.truncate(file, file.stat().st_size - 1)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def running(job, *flags):
    return program.started(*job.arguments("train", *flags), env=jobs.ENVIRONMENT)


def steps_logged(job):
    log = job.output / "trainer_log.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


def children_of(pid):
    return sorted(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("shardfit/state-00000.safetensors", truncate, "and was saved with"),
        ("shardfit/state-00000.safetensors", flip_a_bit, "does not match its checksum"),
        ("model.safetensors", flip_a_bit, "does not match its checksum"),
        ("model.safetensors", os.remove, "it is missing"),
        ("trainer_state.json", flip_a_bit, "does not match its checksum"),
        ("shardfit/manifest.json", flip_a_bit, "does not match its checksum"),
        ("shardfit/manifest.json", os.remove, "it is missing"),
    ],
)
def test_a_damaged_checkpoint_is_skipped_for_the_one_before(whole, make_job, name, damage, words):
    job = make_job(**KEYS)
    copy_until(4, whole.output, job.output)
    damage(job.output / "checkpoint-4" / name)
    printed = job.train().stderr
    (warning,) = (line for line in printed.splitlines() if "checkpoint-4 is damaged" in line)
    assert f"checkpoint-4/{name}: " in warning
    assert words in warning
    assert "checkpoint-2, after step 2" in printed
    assert_identical(weights_in(job.output), weights_in(whole.output))


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_afresh(whole, make_job):
    job = make_job(ranks=2, **KEYS)
    copy_until(4, whole.output, job.output)
    for file in job.output.glob("*/shardfit/state-*"):
        flip_a_bit(file)
    refused = job.train(check=False)
    assert refused.returncode == 2
    assert "checkpoint-2 cannot be resumed, and there is no checkpoint before it" in only_error(refused)
    assert steps_saved(job.output) == [2, 4]


@contextlib.contextmanager
def small_disk(folder, size):
    """Yields a function that resizes it."""
    folder.mkdir()
    if not shutil.which("mount") or subprocess.call(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]):
        pytest.skip("this user may not mount a tmpfs")
    try:
        yield lambda size: subprocess.check_call(["mount", "-o", f"remount,size={size}", folder])
    finally:
        subprocess.check_call(["umount", "--lazy", folder])


def size_of(folder):
    return sum(map(len, snapshot(folder).values()))


@pytest.mark.parametrize("room", [1.15, 1.7], ids=["in-the-weights", "in-the-moments"])
def test_a_full_disk_leaves_the_previous_checkpoint(whole, make_job, room):
    job = make_job(ranks=2, stage=3, save_total_limit=1, **ENDLESS)
    size = size_of(whole.output / "checkpoint-2")
    with small_disk(job.output, 4 * size) as resize:
        with running(job) as process:
            wait_until(lambda: steps_logged(job) > 0, process)
            process.send_signal(signal.SIGUSR1)
            wait_until(lambda: any(job.output.glob("checkpoint-*")), process)
            resize(int(room * size))
            process.send_signal(signal.SIGUSR1)
            failed = program.finished(process)
        (step,) = steps_saved(job.output)
        assert failed.returncode == 1
        for words in ("could not be saved", "No space left on device", f"checkpoint-{step} is whole"):
            assert words in only_error(failed)

        keys = (f"max_steps={step + 1}", "save_strategy=steps")
        refused = job.train(*keys, check=False)
        assert refused.returncode == 3
        assert "Free some space" in refused.stderr
        resize(4 * size)
        assert f"after step {step}" in job.train(*keys).stderr


def test_a_write_that_fails_leaves_the_previous_checkpoint(whole, make_job):
    job = make_job(**KEYS)
    copy_until(2, whole.output, job.output)
    limit = (whole.output / "checkpoint-2/shardfit/state-00000.safetensors").stat().st_size - 1
    failed = job.train(check=False, launcher=["prlimit", f"--fsize={limit}"])
    assert failed.returncode == 1
    assert "File too large" in only_error(failed)
    assert steps_saved(job.output) == [2]
    job.train()
    assert_identical(weights_in(job.output), weights_in(whole.output))


def test_the_plan_knows_the_size_of_the_checkpoints(whole):
    tensors = sum(file.stat().st_size for file in whole.output.rglob("*.safetensors"))
    assert whole.read("plan.json")["output_bytes"] == pytest.approx(tensors, rel=0.01)


@pytest.mark.parametrize(("ranks", "stop"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_signals_save_and_the_run_goes_on_unchanged(make_job, ranks, stop):
    job, undisturbed = (make_job(ranks=ranks, stage=3, **ENDLESS) for _ in range(2))
    with running(job) as process:
        wait_until(lambda: steps_logged(job) > 0, process)
        process.send_signal(signal.SIGUSR1)
        wait_until(lambda: any(job.output.glob("checkpoint-*")), process)
        saved_at = steps_logged(job)
        wait_until(lambda: steps_logged(job) > saved_at, process)
        process.send_signal(stop)
        result = program.finished(process)
    assert result.returncode in (128 + stop, -stop), result.stderr
    first, last = steps_saved(job.output)
    assert first < last == len(job.logged("loss"))
    assert f"resume_from_checkpoint set to {job.output}/checkpoint-{last}" in result.stderr
    assert not job.has_model()

    for run in (job, undisturbed):
        run.train(f"max_steps={last + 2}")
    assert_identical(weights_in(job.output), weights_in(undisturbed.output))


@pytest.mark.parametrize("launcher", ["own", "torchrun"])
def test_a_restart_resumes_its_own_run_even_where_the_job_overwrites(whole, make_job, launcher):
    keys = {**KEYS, "max_steps": 30, "save_total_limit": 2, "overwrite_output_dir": True}
    job = make_job(ranks=2, stage=3, **keys)
    copy_until(2, whole.output, job.output)
    if launcher == "own":
        run = running(job, "--max-restarts", 1)
    else:
        torchrun = [*program.TORCHRUN, "--nproc-per-node", 2, "--max-restarts", 1, "--no-python"]
        run = program.started("train", job.file, "--device", "cpu", env=jobs.ENVIRONMENT, launcher=torchrun)
    with run as process:
        wait_until(lambda: steps_logged(job) > 4, process)
        os.kill(children_of(process.pid)[-1], signal.SIGKILL)
        result = program.finished(process)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Resuming from") == result.stderr.count("of an earlier run") == 1
    assert steps_saved(job.output) == [28, 30]
    assert len(job.logged("loss")) == 30


def test_a_second_run_is_kept_out_of_the_folder(make_job):
    job = make_job(**ENDLESS)
    with running(job) as process:
        wait_until(lambda: steps_logged(job) > 0, process)
        process.send_signal(signal.SIGSTOP)  # Spares the cores.
        before = snapshot(job.output)
        refused = job.train("overwrite_output_dir=true", check=False)
        assert refused.returncode == 2
        assert f"another run (process {process.pid} on" in only_error(refused)
        assert snapshot(job.output) == before
        process.kill()
    job.train("max_steps=1")  # A dead run's lock does not count.


def test_overwriting_removes_only_what_a_trainer_wrote(whole, make_job, tmp_path):
    job = make_job(overwrite_output_dir=True, **{**KEYS, "max_steps": 1})
    shutil.copytree(whole.output, job.output)
    elsewhere = shutil.copytree(whole.output / "checkpoint-2", tmp_path / "elsewhere")
    (job.output / "checkpoint-9").symlink_to(elsewhere)
    own = ["notes.txt", "README.md", "checkpoint-best/model.safetensors", "checkpoint-2024/diary.txt", "plots/a.png"]
    for name in own:
        (job.output / name).parent.mkdir(exist_ok=True)
        (job.output / name).write_text("mine")

    before = snapshot(job.output)
    assert job.train("dataset=absent", check=False).returncode == 2
    assert snapshot(job.output) == before

    job.train()
    assert [(job.output / name).read_text() for name in own] == ["mine"] * len(own)
    assert {path.name for path in job.output.glob("checkpoint-*")} == {
        "checkpoint-1",
        "checkpoint-best",
        "checkpoint-2024",
    }
    assert (job.output / "set-aside/checkpoint-9").is_symlink()
    assert snapshot(elsewhere) == snapshot(whole.output / "checkpoint-2")


@pytest.mark.parametrize("how", ["inside", "linked"])
def test_overwriting_never_removes_the_input_model(whole, make_job, how):
    job = make_job(overwrite_output_dir=True)
    copy_until(2, whole.output, job.output)
    checkpoint = job.output / "checkpoint-2"
    model = shutil.copytree(whole.output / "checkpoint-2", (checkpoint if how == "inside" else job.folder) / "model")
    if how == "linked":
        (model / "model.safetensors").unlink()
        (model / "model.safetensors").symlink_to(checkpoint / "model.safetensors")
    before = snapshot(job.output)
    assert "could replace" in only_error(job.train(f"model_name_or_path={model}", check=False))
    assert snapshot(job.output) == before


def test_ranks_that_do_not_share_the_output_folder_are_refused(make_job, tmp_path):
    job = make_job(ranks=2, output_dir="output", **KEYS)
    apart = 'mkdir -p "$RANK" && cd "$RANK" && exec "$@"'  # The relative output_dir is then another folder for each.
    torchrun = [*program.TORCHRUN, "--nproc-per-node", 2, "--no-python", "sh", "-c", apart, "sh"]
    options = {"env": jobs.ENVIRONMENT, "launcher": torchrun, "cwd": tmp_path, "check": False}
    refused = program.run("train", job.file, "--device", "cpu", **options)
    assert refused.returncode != 0
    assert "does not see rank 0's output_dir" in refused.stderr
    assert not (tmp_path / "0/output/trainer_log.jsonl").exists()
