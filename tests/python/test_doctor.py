"""`shardfit doctor`, what plans make of its rates, time by phase, and the trace."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import jobs
import program
from program import only_error
from test_offload import JITTER, device_budget_range, least_bytes

CPU = ("--device", "cpu")


@pytest.fixture(scope="module")
def checkup(shardfit, tmp_path_factory):
    cache, disk = tmp_path_factory.mktemp("cache"), tmp_path_factory.mktemp("disk")
    result = shardfit("doctor", *CPU, "--nproc", 2, "--offload-dir", disk, "--json", env={"SHARDFIT_CACHE": cache})
    return SimpleNamespace(found=jobs.parse_json(result.stdout), cache=cache, disk=disk)


@pytest.fixture
def describe_rates(checkup, tmp_path, monkeypatch):
    """Gives this test a cache with the stored rates, some of them changed. Returns the file."""

    def write(**changes):
        stored = Path(checkup.found["stored"][0])
        copy = tmp_path / "cache" / stored.relative_to(checkup.cache)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(json.dumps({**json.loads(stored.read_text()), **changes}))
        monkeypatch.setenv("SHARDFIT_CACHE", str(tmp_path / "cache"))
        return copy

    return write


def test_a_sound_machine_passes_every_check_and_has_every_rate(checkup):
    assert checkup.found["ok"]
    assert len(checkup.found["ranks"]) == 2
    for rank in checkup.found["ranks"]:
        passed = {(check["area"], check["name"]) for check in rank["checks"] if check["verdict"] == "passed"}
        assert {area for area, _ in passed} == {"fp32 ops", "bf16 ops", "fp16 ops", "copies", "collectives", "disk"}
        assert {("fp16 ops", "attention_backward"), ("collectives", "reduce-scatter")} <= passed
    assert {"fp32_flops", "half_flops", "memory", "host_copy", "link", "disk"} <= checkup.found["rates"].keys()
    assert 0 < checkup.found["rates"]["fp32_peak_flops"] <= checkup.found["rates"]["half_peak_flops"]
    assert list(checkup.disk.iterdir()) == []


def test_a_disk_that_fails_is_named_and_no_rates_are_stored(shardfit, tmp_path):
    result = shardfit(
        *("doctor", *CPU, "--nproc", 1, "--offload-dir", tmp_path / "disk"),
        env={"SHARDFIT_CACHE": tmp_path / "cache", "OMP_WAIT_POLICY": "passive"},  # Spinning is slow on a busy machine.
        launcher=("prlimit", f"--fsize={1 << 20}"),
        check=False,
    )
    assert result.returncode == 1
    assert "1 check failed" in only_error(result)
    assert "FAILED" in result.stdout
    assert str(tmp_path / "disk") in result.stdout
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("words", [("--device", "tpu"), ("--nproc", "0"), ("--offload-dir",), ("job.yaml",)])
def test_bad_options_are_refused(shardfit, words):
    result = shardfit("doctor", *words, check=False)
    assert result.returncode == 2
    assert words[0] in only_error(result)


def test_plans_use_the_stored_rates_and_survive_a_damaged_file(make_job, describe_rates):
    job = make_job(ranks=2, stage=3)
    assumed = job.plan()
    assert not assumed["calibrated"]

    seconds = []
    for flops in (1e3, 2e3):
        file = describe_rates(fp32_flops=flops)
        plan = job.plan()
        assert plan["calibrated"]
        seconds.append(plan["step_seconds"])
    assert seconds[0] / seconds[1] == pytest.approx(2, rel=0.01)

    file.write_text(file.read_text()[:40])
    assert str(file) in program.run(*job.arguments("plan")).stderr
    assert job.plan()["step_seconds"] == assumed["step_seconds"]


@pytest.mark.parametrize(
    ("stage", "ranks", "bf16", "share", "on_disk"),
    [(3, 2, False, 0.3, False), (1, 2, False, 0.8, False), (3, 1, False, 1, True), (2, 2, True, 0.5, False)],
)
def test_state_streams_through_the_device_where_the_host_is_slow(
    make_job, describe_rates, tmp_path, stage, ranks, bf16, share, on_disk
):
    job = make_job("deep", ranks=ranks, stage=stage, bf16=bf16)
    least, resident = device_budget_range(job)
    flags = ["--device-memory", max(int(resident - share * (resident - least)), least + 200_000)]
    assert not any(rank["streamed_update"] for rank in job.plan(*flags)["ranks"])

    describe_rates(host_memory=1e3)
    if on_disk:
        flags += ["--offload-dir", tmp_path / "disk"]
        host = least_bytes(lambda size: job.plan(*flags, "--host-memory", size)["fits"], 1 << 30)
        flags += ["--host-memory", host]
    job.train(*flags, "--trace", tmp_path / "trace.json", env={JITTER: stage})
    job.assert_tracks_oracle() if bf16 else job.assert_matches_oracle()

    plan = job.read("plan.json")
    assert all(rank["streamed_update"] for rank in plan["ranks"])
    assert (plan["disk_bytes"] > 0) == on_disk
    assert {task.stream for task in tasks_in(tmp_path / "trace.json") if task.name == "AdamW"} == {"compute"}


def tasks_in(trace):
    events = jobs.parse_json(trace.read_text())
    streams = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    return [SimpleNamespace(**e, stream=streams[e["pid"], e["tid"]]) for e in events if e["ph"] == "X"]


def test_the_trace_has_every_stream_of_every_rank_and_agrees_with_the_phases(make_job, tmp_path):
    job = make_job(ranks=2, stage=3, zero=jobs.offload("nvme", tmp_path / "disk", weights=True), bf16=True)
    job.train("--placement", "exact", "--trace", tmp_path / "new" / "trace.json")
    tasks = tasks_in(tmp_path / "new" / "trace.json")
    results = job.read("train_results.json")

    for rank in range(2):
        own = [task for task in tasks if task.pid == rank]
        streams = {task.stream for task in own}
        assert streams == {"compute", "exchange", "upload", "download", "host", "cast", "disk read", "disk write"}
        assert {task.args["step"] for task in own} >= {1, 2, 3, 4, 5}
        for stream in streams:
            in_turn = [task for task in own if task.stream == stream]
            assert all(a.ts + a.dur <= b.ts for a, b in itertools.pairwise(in_turn))

        phases = {name: seconds[rank] for name, seconds in results["phase_seconds"].items()}
        assert min(phases.values()) > 0
        assert sum(phases.values()) <= results["train_runtime"]
        for phase in ("forward", "backward"):
            traced = [task.dur for task in own if task.cat == phase and task.args["step"] > 0]
            assert phases[phase] == pytest.approx(sum(traced) / 1e6, abs=len(traced) / 1e6)


def test_a_trace_that_cannot_be_written_is_refused_before_the_first_step(make_job, tmp_path):
    job = make_job()
    result = job.train("--trace", tmp_path, check=False)
    assert result.returncode == 2
    assert "--trace" in only_error(result)
    assert not job.has_model()
