"""Where the state lives changes nothing in the result, and a disk that fails leaves no result."""

import contextlib
import os
import resource
import signal
import time
from pathlib import Path

import pytest

import jobs
import program
import stand_in
from program import only_error

EXACT = ("--placement", "exact")
JITTER = "SHARDFIT_STREAM_JITTER"


@pytest.fixture
def disk(tmp_path):
    folder = tmp_path / "offload"
    folder.mkdir()
    return folder


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("model", "stage", "ranks", "device", "options", "seed"),
    [
        ("llama", 3, 2, "cpu", {"weights": True}, None),
        ("llama", 1, 2, "cpu", {}, 1),
        ("qwen2", 2, 3, "cpu", {}, 2),
        ("biased", 3, 1, "cpu", {"weights": True}, 3),
        ("qwen2", 3, 2, "cpu", {"weights": True}, 4),
        ("llama", 3, 2, "cpu", {"ratio": 0.4}, 5),
        ("llama", 3, 1, "nvme", {"weights": True}, 6),
        ("qwen2", 3, 3, "nvme", {"weights": True}, 7),
        ("biased", 3, 2, "nvme", {"ratio": 0.6}, 8),
        ("llama", 2, 2, "nvme", {}, 9),
    ],
    ids=lambda value: ("+".join(value) or "optimizer") if isinstance(value, dict) else None,
)
def test_offload_as_the_file_orders_gives_the_plain_result(make_job, disk, model, stage, ranks, device, options, seed):
    job = make_job(
        model,
        ranks=ranks,
        stage=stage,
        zero=jobs.offload(device, disk if device == "nvme" else None, **options),
        per_device_train_batch_size=1,
        gradient_accumulation_steps=jobs.ROWS_PER_STEP // ranks,
    )
    job.train(*EXACT, env={JITTER: seed})
    job.assert_matches_oracle()

    plan = job.read("plan.json")
    assert plan["offloaded_fraction"] > 0
    if "weights" in options:
        assert plan["offloaded_fraction"] == pytest.approx(1)
    assert (plan["disk_bytes"] > 0) == (device == "nvme")
    assert files_in(disk) == []


def test_the_ratio_sets_the_share_that_is_offloaded(make_job):
    whole, part = (
        make_job("deep", ranks=2, stage=3, zero=jobs.offload("cpu", ratio=ratio)).plan(*EXACT)["offloaded_fraction"]
        for ratio in (1.0, 0.4)
    )
    assert part / whole == pytest.approx(0.4, abs=0.02)


def test_an_offload_block_is_only_permission(make_job, disk):
    job = make_job(ranks=2, stage=3, zero=jobs.offload("nvme", disk, weights=True))
    assert job.plan()["offloaded_fraction"] == 0


@pytest.mark.parametrize(
    ("stage", "device", "gradients"), [(2, "cpu", "fp32"), (3, "cpu", "bf16"), (3, "nvme", "bf16")]
)
def test_offloaded_bf16_tracks_fp32(make_job, disk, stage, device, gradients):
    job = make_job(
        ranks=2,
        stage=stage,
        zero=jobs.offload(device, disk if device == "nvme" else None, weights=stage == 3),
        deepspeed={"data_types": {"grad_accum_dtype": gradients}},
        bf16=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
    )
    job.train(*EXACT, env={JITTER: stage})
    job.assert_tracks_oracle()


def test_bf16_gradients_have_the_same_bits_in_every_tier(make_job, disk):
    """The tied head adds to a sum that is already stored."""
    keys = {"ranks": 2, "stage": 3, "bf16": True, "deepspeed": {"data_types": {"grad_accum_dtype": "bf16"}}}
    results = set()
    for seed, zero in enumerate([None, jobs.offload("cpu", ratio=0.5), jobs.offload("nvme", disk, weights=True)]):
        job = make_job(zero=zero, **keys)
        job.train(*EXACT, env={JITTER: seed})
        results.add((job.output / "model.safetensors").read_bytes())
    assert len(results) == 1


@pytest.mark.skipif(**stand_in.NOT_BUILT)
def test_bf16_gradients_leave_a_card_as_two_bytes_each(make_job, tmp_path):
    zero, narrow = jobs.offload("cpu", weights=True), {"data_types": {"grad_accum_dtype": "bf16"}}
    job = make_job("qwen2", stage=3, zero=zero, deepspeed=narrow, bf16=True, max_steps=3)
    program.run("train", job.file, *EXACT, env=jobs.ENVIRONMENT | stand_in.environment(tmp_path / "ledgers"))
    sent = stand_in.cards(tmp_path / "ledgers")[0].steps()[-1].bytes["to host"]
    assert 2 <= sent / job.read("plan.json")["trainable_parameters"] < 2.5  # Groups are padded.


def least_bytes(suffices, enough):
    """The least size up to `enough` that suffices, to within 64 KiB."""
    too_little = 0
    while enough - too_little > 65536:
        middle = (too_little + enough) // 2
        if suffices(middle):
            enough = middle
        else:
            too_little = middle
    return enough


def device_budget_range(job):
    """The least --device-memory with which the job runs at all, and the least with which no state is offloaded."""
    ample = max(rank["device_bytes"] for rank in job.plan()["ranks"])

    def resident(size):
        plan = job.plan("--device-memory", size)
        return plan["fits"] and plan["offloaded_fraction"] == 0

    return least_bytes(lambda size: job.plan("--device-memory", size)["fits"], ample), least_bytes(resident, ample)


def train_within_budget(job, *flags, seed):
    job.train(*flags, env={JITTER: seed})
    job.assert_matches_oracle()
    plan = job.read("plan.json")
    assert all(rank["device_bytes"] <= rank["device_budget_bytes"] for rank in plan["ranks"])
    return plan


@pytest.mark.parametrize(("stage", "ranks", "slack"), [(3, 1, 0), (3, 2, 0), (3, 2, 0.5), (2, 2, 0.3), (1, 2, 0.7)])
def test_a_tight_device_budget_gives_the_plain_result(make_job, stage, ranks, slack):
    job = make_job("deep", ranks=ranks, stage=stage, max_steps=3)
    least, resident = device_budget_range(job)
    plan = train_within_budget(job, "--device-memory", int(least + slack * (resident - least)), seed=10 + stage)
    assert plan["offloaded_fraction"] > 0
    assert slack == 0 or plan["offloaded_fraction"] < 1


def test_the_rank_with_less_memory_spills_more(make_job):
    job = make_job("deep", ranks=2, stage=3, max_steps=3)
    least, resident = device_budget_range(job)
    plan = train_within_budget(job, "--device-memory", f"{2 * resident},{(least + resident) // 2}", seed=20)
    assert 0 < plan["offloaded_fraction"] < 0.5
    assert plan["ranks"][0]["device_bytes"] > plan["ranks"][1]["device_bytes"]


@pytest.mark.parametrize(("stage", "ranks", "slack"), [(3, 1, 0), (3, 2, 0.5), (2, 2, 0.3)])
def test_what_the_host_cannot_hold_goes_to_disk_and_gives_the_plain_result(make_job, disk, stage, ranks, slack):
    job = make_job("deep", ranks=ranks, stage=stage, max_steps=3)
    least, resident = device_budget_range(job)
    device = ("--device-memory", least + (resident - least) // 4)
    both = (*device, "--offload-dir", disk)
    ample = job.plan(*device)["host_bytes"]
    without_disk = least_bytes(lambda size: job.plan(*device, "--host-memory", size)["fits"], ample)
    with_disk = least_bytes(lambda size: job.plan(*both, "--host-memory", size)["fits"], ample)
    host = int(with_disk + slack * (without_disk - with_disk))

    plan = train_within_budget(job, *both, "--host-memory", host, seed=30 + ranks)
    assert plan["disk_bytes"] > 0
    assert plan["host_bytes"] <= host
    assert files_in(disk) == []


def job_on_disk(make_job, disk, ranks, **keys):
    return make_job(ranks=ranks, stage=3, zero=jobs.offload("nvme", disk, weights=True), **keys)


@contextlib.contextmanager
def endless_run(job):
    """Yields the program, and the ids of its processes, once it has logged a step."""
    with program.started(*job.arguments("train", *EXACT, "max_steps=10000"), env=jobs.ENVIRONMENT) as process:
        log = job.output / "trainer_log.jsonl"
        deadline = time.monotonic() + 60
        while not (log.exists() and log.stat().st_size):
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        yield process, [process.pid, *map(int, children)]


def assert_stopped_by_the_disk(job, disk, result):
    assert result.returncode == 1, result.stderr
    assert str(disk) in only_error(result)
    assert not job.has_model()
    assert files_in(disk) == []


FILE_SIZE_LIMIT = 256 * 1024  # Above the logs, below the offloaded state.


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_disk_that_is_full_from_the_start_stops_the_run(make_job, disk, ranks):
    job = job_on_disk(make_job, disk, ranks)
    result = job.train(*EXACT, launcher=["prlimit", f"--fsize={FILE_SIZE_LIMIT}"], check=False)
    assert_stopped_by_the_disk(job, disk, result)


@pytest.mark.parametrize("ranks", [1, 2])
def test_writes_that_begin_to_fail_on_one_rank_stop_the_run(make_job, disk, ranks):
    job = job_on_disk(make_job, disk, ranks)
    with endless_run(job) as (process, pids):
        resource.prlimit(pids[-1], resource.RLIMIT_FSIZE, (FILE_SIZE_LIMIT, FILE_SIZE_LIMIT))
        assert_stopped_by_the_disk(job, disk, program.finished(process))


def test_an_offload_file_that_loses_its_content_stops_the_run(make_job, disk):
    job = job_on_disk(make_job, disk, ranks=1)
    with endless_run(job) as (process, pids):
        # The file may have no name, so it is reached through the program's descriptor.
        descriptors = [path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()]
        offloaded = [path for path in descriptors if os.path.realpath(path).startswith(f"{disk}/") and path.is_file()]
        assert offloaded
        deadline = time.monotonic() + 60
        while process.poll() is None and time.monotonic() < deadline:  # A write makes the file long again.
            for path in offloaded:
                with contextlib.suppress(OSError):
                    os.truncate(path, 0)
            time.sleep(0.002)
        assert_stopped_by_the_disk(job, disk, program.finished(process, timeout=5))


def test_the_files_of_a_killed_run_are_gone_after_the_next(make_job, disk):
    with endless_run(job_on_disk(make_job, disk, ranks=2)) as (process, _):
        os.killpg(process.pid, signal.SIGKILL)
        program.finished(process)
    (disk / "notes.txt").write_text("not shardfit's")
    job_on_disk(make_job, disk, ranks=1, max_steps=1).train(*EXACT)
    assert files_in(disk) == [disk / "notes.txt"]
