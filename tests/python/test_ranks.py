"""Whatever happens to one rank, all end together, for one stated reason, and leave nothing behind."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import pytest

import jobs
import program
import tiny
from program import finished, only_error
from test_launchers import ENVIRONMENT, free_port, nodes

ENDLESS = {"max_steps": 1_000_000, "lr_scheduler_type": "constant", "learning_rate": 1e-5, "ddp_timeout": 180_000_000}


def start(job, *flags, env=None, launcher=()):
    return program.started(
        "train", job.file, "--device", "cpu", *flags, env=ENVIRONMENT | (env or {}), launcher=launcher
    )


def torchrun(*options):
    return [*program.TORCHRUN, "--nproc-per-node", 2, *options, "--no-python"]


@contextlib.contextmanager
def two_nodes(job, *flags, second=()):
    """One rank on each. `second` are more flags for the second."""
    variables = nodes(2, 1, ["127.0.0.1"] * 2)
    with start(job, *flags, env=variables[0]) as first, start(job, *flags, *second, env=variables[1]) as other:
        yield first, other


def wait_until(condition, *running):
    deadline = time.monotonic() + 120
    while not condition():
        for process in running:
            assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def steps_done(job):
    log = job.output / "trainer_log.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


def status_of(pid):
    """The fields of /proc/PID/stat from the state on. One that has gone is given as a zombie without a parent."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ["Z", "0"]


def children(process):
    """In the order in which they were started, which is that of the ranks."""
    everyone = (int(folder.name) for folder in Path("/proc").glob("[0-9]*"))
    return sorted(pid for pid in everyone if int(status_of(pid)[1]) == process.pid)


def training(job, process):
    wait_until(lambda: steps_done(job) > 0, process)
    return children(process)


def gone(pid):
    return status_of(pid)[0] == "Z"


def checkpoints(job):
    return sorted(int(path.name.partition("-")[2]) for path in job.output.glob("checkpoint-*[0-9]"))


@pytest.mark.parametrize(("victim", "shared_memory"), [(0, 1), (2, 1), (1, 0)])
def test_a_dead_rank_is_named_and_stops_the_others(make_job, victim, shared_memory):
    job = make_job(ranks=3, stage=3, **ENDLESS)
    with start(job, "--nproc", 3, env={"SHARDFIT_SHARED_MEMORY": shared_memory}) as process:
        ranks = training(job, process)
        os.kill(ranks[victim], signal.SIGKILL)
        result = finished(process, 10)
    assert result.returncode == 1
    assert f"rank {victim} was ended by signal 9" in only_error(result)
    assert all(map(gone, ranks))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_rank_is_named_on_the_other_node(make_job, victim):
    job = make_job(ranks=2, stage=3, **ENDLESS)
    with two_nodes(job) as processes:
        training(job, processes[0])
        processes[victim].kill()
        result = finished(processes[1 - victim], 10)
    assert result.returncode == 1
    assert only_error(result).startswith(f"error: rank {victim} (process {processes[victim].pid} on ")
    assert "has died" in only_error(result)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_silent_rank_is_named_whatever_ddp_timeout_says(make_job, victim):
    job = make_job(ranks=2, stage=3, **ENDLESS)
    with start(job, "--nproc", 2, "--silence-timeout", 2) as process:
        ranks = training(job, process)
        os.kill(ranks[victim], signal.SIGSTOP)
        result = finished(process, 12)
    assert result.returncode == 1
    assert only_error(result).startswith(f"error: rank {victim} ")
    assert all(map(gone, ranks))


def test_a_job_that_is_suspended_as_a_whole_goes_on(make_job):
    job = make_job(ranks=2, stage=3, **ENDLESS)
    with start(job, "--nproc", 2, "--silence-timeout", 2) as process:
        training(job, process)
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(3)
        before = steps_done(job)
        os.killpg(process.pid, signal.SIGCONT)
        wait_until(lambda: steps_done(job) > before + 5, process)


@pytest.mark.parametrize("under_torchrun", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_rank_outlives_its_launcher(make_job, under_torchrun):
    job = make_job(ranks=2, stage=3, **ENDLESS)
    with start(job, env={"NPROC_PER_NODE": 2}, launcher=torchrun() if under_torchrun else ()) as process:
        ranks = training(job, process)
        process.kill()
        finished(process, 10)  # The ranks hold its pipes.
    wait_until(lambda: all(map(gone, ranks)))


def kill_after_a_checkpoint(job, launcher, rank):
    wait_until(lambda: checkpoints(job), launcher)
    os.kill(children(launcher)[rank], signal.SIGKILL)


def assert_undisturbed(job):
    jobs.assert_same_outcome(job.logged("loss"), job.logged("grad_norm"), job.weights(), job.expected())


RESTARTED = {"ranks": 2, "stage": 3, "max_steps": 12, "save_strategy": "steps", "save_steps": 2}
SLOWED = {"SHARDFIT_STREAM_JITTER": 1}


def test_torchrun_restarts_after_a_death_that_is_named_once(make_job):
    job = make_job(**RESTARTED)
    with start(job, env=SLOWED, launcher=torchrun("--max-restarts", 1)) as process:
        kill_after_a_checkpoint(job, process, 0)
        result = finished(process)
    assert result.returncode == 0, result.stderr
    assert only_error(result).startswith("error: rank 0 ")
    assert_undisturbed(job)


def test_a_restart_keeps_its_checkpoints_when_the_job_file_was_edited(make_job):
    job = make_job(**RESTARTED, overwrite_output_dir=True)
    with start(job, env=SLOWED, launcher=torchrun("--max-restarts", 1)) as process:
        wait_until(lambda: steps_done(job), process)
        job.set(save_total_limit=50)
        kill_after_a_checkpoint(job, process, 0)
        result = finished(process)
    assert result.returncode == 0, result.stderr
    assert "overwrite_output_dir removes" not in result.stderr
    assert not list(job.output.glob(".*"))
    assert_undisturbed(job)


def test_a_restart_does_not_go_on_with_an_earlier_launch(make_job):
    job = make_job(**RESTARTED, overwrite_output_dir=True)
    with start(job, env=SLOWED, launcher=torchrun()) as process:
        kill_after_a_checkpoint(job, process, 0)
        finished(process)
    with start(job, "--device-memory", "1MiB", launcher=torchrun()) as process:
        assert "does not fit" in finished(process).stderr
    assert checkpoints(job)
    assert not (job.output / ".shardfit-launch").exists()


@pytest.mark.slow
def test_torchrun_restarts_two_nodes_whose_counts_of_restarts_differ(make_job):
    """One node's rank is suspended while the other's dies, so that its torchrun sees no failure of its own."""
    job = make_job(**RESTARTED)
    meeting = ["--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    launcher = [*program.TORCHRUN[:3], *meeting, "--local-addr", "127.0.0.1", "--max-restarts", 2, "--no-python"]
    with start(job, env=SLOWED, launcher=launcher) as first, start(job, env=SLOWED, launcher=launcher) as second:
        wait_until(lambda: checkpoints(job), first, second)
        os.kill(children(first)[0], signal.SIGSTOP)
        os.kill(children(second)[0], signal.SIGKILL)
        for result in map(finished, (first, second)):
            assert result.returncode == 0, result.stderr
    assert_undisturbed(job)


@pytest.mark.parametrize("victim", [0, 1])
def test_two_nodes_restart_together(make_job, victim):
    job = make_job(**RESTARTED)
    with two_nodes(job, "--max-restarts", 1) as processes:
        kill_after_a_checkpoint(job, processes[victim], 0)
        for result in map(finished, processes):
            assert result.returncode == 0, result.stderr
            assert f"warning: rank {victim} " in result.stderr
    assert_undisturbed(job)


def test_a_loss_that_is_not_finite_is_not_restarted(make_job):
    job = make_job(ranks=2, stage=3)
    tiny.overwrite_weight(job.own_copy("model_name_or_path"), "model.norm.weight", ..., 3e38)
    result = job.train("--max-restarts", 2, check=False)
    assert result.returncode == 1
    assert "finite" in only_error(result)
    assert "restart 1" not in result.stderr


# Each of these gives flags for the second node, and what the refusal must mention.


def another_rate(job):
    return ["--learning_rate", 0.001], "learning_rate is 0.001, against 0.003"


def a_changed_row(job):
    original = job.keys["dataset_dir"]
    file = job.own_copy("dataset_dir") / "short.json"
    rows = json.loads(file.read_text())
    file.write_text(json.dumps([rows[1], *rows[1:]]))
    return ["--dataset_dir", original], "short.json"


def a_changed_weight(job):
    original = job.keys["model_name_or_path"]
    tiny.overwrite_weight(job.own_copy("model_name_or_path"), "model.norm.weight", ..., 0.5)
    return ["--model_name_or_path", original], "model.norm.weight"


@pytest.mark.parametrize("differ", [another_rate, a_changed_row, a_changed_weight])
def test_nodes_with_different_inputs_are_refused_on_both(make_job, differ):
    job = make_job(ranks=2, stage=3)
    flags, mention = differ(job)
    with two_nodes(job, "--max-restarts", 1, second=flags) as processes:
        for result in map(finished, processes):
            assert result.returncode == 2, result.stderr
            assert "rank 1" in only_error(result)
            assert mention in only_error(result)
    assert not (job.output / "plan.json").exists()


def test_nodes_may_keep_the_same_inputs_at_different_paths(make_job):
    job = make_job(ranks=2, stage=3)
    flags = ["--dataset_dir", job.keys["dataset_dir"], "--model_name_or_path", job.keys["model_name_or_path"]]
    job.own_copy("dataset_dir")
    job.own_copy("model_name_or_path")
    with two_nodes(job, second=flags) as processes:
        for result in map(finished, processes):
            assert result.returncode == 0, result.stderr
    job.assert_matches_oracle()


@pytest.mark.parametrize(
    ("ranks", "send", "number"),
    [(1, os.kill, signal.SIGTERM), (2, os.kill, signal.SIGTERM), (2, os.killpg, signal.SIGINT)],
)
def test_a_signal_finishes_the_step_saves_and_exits(make_job, ranks, send, number):
    job = make_job(ranks=ranks, stage=3, **ENDLESS)
    with start(job, "--nproc", ranks, "--max-restarts", ranks - 1) as process:
        training(job, process)
        send(process.pid, number)
        result = finished(process)
    assert result.returncode == 128 + number, result.stderr
    assert result.stderr.count("finishing this step") == 1
    assert checkpoints(job) == [job.read("trainer_state.json")["global_step"]]


@pytest.mark.slow
def test_a_signal_to_torchrun_saves_too(make_job):
    job = make_job(ranks=2, stage=3, **ENDLESS)
    with start(job, launcher=torchrun()) as process:
        training(job, process)
        process.terminate()
        result = finished(process)
    assert len(checkpoints(job)) == 1, result.stderr
    assert "\nerror:" not in result.stderr


def test_sigusr1_saves_and_goes_on(make_job):
    job = make_job(ranks=2, stage=3, **ENDLESS)
    with start(job, "--nproc", 2) as process:
        ranks = training(job, process)
        for count, pid in enumerate([process.pid, ranks[1]], 1):
            os.kill(pid, signal.SIGUSR1)
            wait_until(lambda count=count: len(checkpoints(job)) == count, process)
        wait_until(lambda: steps_done(job) > checkpoints(job)[-1], process)


def test_a_second_signal_exits_at_once(make_job):
    job = make_job(ranks=2, stage=3, **ENDLESS)
    with start(job, "--nproc", 2) as process:
        ranks = training(job, process)
        os.kill(ranks[1], signal.SIGSTOP)  # So the step cannot end.
        process.terminate()
        next(line for line in process.stderr if "finishing this step" in line)
        time.sleep(0.2)
        process.terminate()
        assert process.wait(10) == -signal.SIGTERM
    assert all(map(gone, ranks))
    assert not checkpoints(job)


def test_a_signal_before_the_first_step_exits_at_once(make_job):
    job = make_job(ranks=4, stage=3)
    with start(job, "--max-restarts", 1, env=nodes(2, 2, ["127.0.0.1"] * 2)[0]) as process:  # The other never comes.
        wait_until(lambda: len(children(process)) == 2, process)
        ranks = children(process)
        process.send_signal(signal.SIGUSR1)
        process.send_signal(signal.SIGINT)
        assert finished(process, 10).returncode == -signal.SIGINT
    assert all(map(gone, ranks))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="takes two cores")
@pytest.mark.parametrize(("ranks", "bound"), [(2, True), (3, False)])
def test_ranks_are_bound_only_if_each_can_have_a_core(make_job, ranks, bound):
    job = make_job(ranks=ranks, stage=3, **ENDLESS)
    cores = sorted(os.sched_getaffinity(0))[:2]
    with start(job, "--nproc", ranks, launcher=["taskset", "-c", ",".join(map(str, cores))]) as process:
        threads = [task for pid in training(job, process) for task in Path(f"/proc/{pid}/task").iterdir()]
        computing = [int(task.name) for task in threads if (task / "comm").read_text() == "compute\n"]
        masks = sorted(sorted(os.sched_getaffinity(thread)) for thread in computing)
    assert masks == ([[core] for core in cores] if bound else [cores] * ranks)


def test_ranks_of_one_host_compute_from_one_copy_of_the_weights(make_job):
    job = make_job(ranks=2, stage=3, **ENDLESS)
    with start(job, "--nproc", 2) as process:
        maps = [Path(f"/proc/{pid}/maps").read_text().splitlines() for pid in training(job, process)]
    inodes = [{line.split()[4] for line in lines if "shardfit-state" in line} for lines in maps]
    assert len(inodes[0]) == 1 and inodes[0] == inodes[1]


def test_shared_memory_and_gloo_give_the_same_bits(make_job):
    pair = [make_job(ranks=3, stage=3) for _ in range(2)]
    for shared_memory, job in enumerate(pair):
        job.train(env={"SHARDFIT_SHARED_MEMORY": shared_memory})
    assert len({(job.output / "model.safetensors").read_bytes() for job in pair}) == 1
    pair[0].assert_matches_oracle()
