"""A second run in a folder is the run that was asked for, and destroys nothing that it has not replaced."""

import json
import math
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import xxhash

import program
from checkpoints import assert_identical, manifest_of, snapshot, state_of, steps_saved, wait_until, weights_in
from small_job import ENDLESS, SmallJob

OVERWRITE = "overwrite_output_dir=true"
LORA = ("finetuning_type=lora", "lora_rank=2")


@pytest.fixture
def job(shardfit, tmp_path):
    return SmallJob(tmp_path / "job")


@pytest.fixture(scope="module")
def finished_once(shardfit, tmp_path_factory):
    job = SmallJob(tmp_path_factory.mktemp("finished") / "job")
    job.train()
    return job


@pytest.fixture
def finished(job, finished_once):
    """As after a copy that keeps no times."""
    shutil.copytree(finished_once.output, job.output, copy_function=shutil.copy)
    return job


@pytest.fixture
def stopped(job, finished_once):
    shutil.copytree(finished_once.output / "checkpoint-4", job.output / "checkpoint-4")
    return job


# Files.


def test_an_earlier_run_stays_until_the_new_one_has_saved(finished):
    kept = {name: content for name, content in snapshot(finished.output).items() if "checkpoint" in str(name)}
    kept |= {name: (finished.output / name).read_bytes() for name in ("model.safetensors", "train_results.json")}
    with finished.started(OVERWRITE, *ENDLESS) as process:
        wait_until(lambda: 20 in finished.losses(), process)
        assert {name: (finished.output / name).read_bytes() for name in kept} == kept
        process.send_signal(signal.SIGUSR1)
        wait_until(lambda: not (finished.output / "train_results.json").exists(), process)
        process.kill()
    (step,) = steps_saved(finished.output)
    assert step >= 20
    assert "an earlier run's result" in finished.run("export", "--model_name_or_path", "out", "--export_dir", "copy")
    assert not (finished.output / "set-aside").exists()


def test_stopping_a_run_that_overwrites_by_mistake_loses_nothing(finished):
    before = snapshot(finished.output / "checkpoint-8")
    with finished.started(OVERWRITE, *ENDLESS) as process:
        wait_until(lambda: 20 in finished.losses(), process)
        process.send_signal(signal.SIGINT)
        assert program.finished(process).returncode == 130
    assert snapshot(finished.output / "set-aside/checkpoint-8") == before


def test_overwriting_and_pruning_keep_every_file_that_shardfit_did_not_write(finished):
    own = ["checkpoint-4/model.gguf", "checkpoint-8/tokenizer.json", "checkpoint-900/trainer_state.json", "config.json"]
    for name in own:
        finished.put(name, name)
    finished.train(OVERWRITE, "save_total_limit=1")
    assert steps_saved(finished.output) == [8]
    aside = snapshot(finished.output / "set-aside")
    assert {str(name): content.decode() for name, content in aside.items()} == {name: name for name in own}

    finished.put("checkpoint-8/scores/a.json")
    assert "scores/a.json" in finished.train("resume_from_checkpoint=true", "save_total_limit=1", "max_steps=9")
    assert steps_saved(finished.output) == [9]
    assert finished.read("set-aside/2/checkpoint-8/scores/a.json") == "mine"


@pytest.mark.parametrize("name", ["config.json", "plan.json", "trainer_log.jsonl", "train.py"])
def test_a_users_file_in_the_way_is_named_before_the_run(job, name):
    (job.folder / "model/train.py").write_text("# Came with the model.")
    job.put(name)
    before = snapshot(job.output)
    assert f"holds {name}, which shardfit would replace" in job.train(status=2)
    assert snapshot(job.output) == before


def test_no_key_lets_a_run_replace_a_file_that_it_reads(job):
    job.put("config.json", (job.folder / "zero.json").read_text())
    assert "out/config.json: the job reads this file" in job.train(OVERWRITE, "deepspeed=out/config.json", status=2)
    job.put("all_results.json", '[{"instruction": "a", "output": "b"}]')
    assert "all_results.json: the job reads" in job.train(OVERWRITE, "dataset=out/all_results.json", status=2)


def test_export_replaces_its_own_model_and_moves_another_aside(job):
    export = ("export", "--model_name_or_path", "model", "--export_dir", "out", "--exist_ok", "true")
    theirs = {"pytorch_model.bin": "a", "config.json": "b", "additional_chat_templates/terse.jinja": "c"}
    for name, text in theirs.items():
        job.put(name, text)
    (job.folder / "model/old.py").touch()
    job.run(*export)
    assert (job.output / "old.py").exists()
    (job.folder / "model/old.py").unlink()
    job.run(*export)
    assert not (job.output / "old.py").exists()
    assert {str(name): text.decode() for name, text in snapshot(job.output / "set-aside").items()} == theirs


def test_a_result_in_a_checkpoint_leaves_no_older_one_in_the_folder(job):
    job.train(*LORA)
    flags = "--model model --dataset data/sums.jsonl --template chatml --tuner_type full --max_steps 1 --device cpu"
    job.run("sft", *flags.split(), "--output_dir", "out", "--add_version", "false", "--overwrite_output_dir", "true")
    assert steps_saved(job.output) == [1]
    assert not [*job.output.glob("adapter_*"), *job.output.glob("token*"), *job.output.glob("*.md")]

    again = ("sft", *flags.split(), "--output_dir", "again", "--resume_from_checkpoint", "out/checkpoint-1")
    assert "tuner_type was" in job.run(*again, "--tuner_type", "lora", status=2)


# Automatic resumes.


@pytest.mark.parametrize(
    "change",
    [
        "learning_rate=0.001",
        "weight_decay=0.5",
        "max_grad_norm=7",
        "warmup_steps=2",
        "lr_scheduler_type=linear",
        "max_steps=9",
        "seed=1",
        "per_device_train_batch_size=3",
        "template=alpaca",
        "train_on_prompt=true",
        "max_samples=7",
        "finetuning_type=lora",
    ],
)
def test_an_automatic_resume_names_the_setting_that_differs(finished, change):
    before = snapshot(finished.output)
    refusal = finished.train(change, status=2)
    assert change.split("=")[0] in refusal.split("has changed: ")[1].split(". To ")[0]
    assert snapshot(finished.output) == before


def test_a_setting_that_the_checkpoints_release_did_not_have_counts_as_not_set(job):
    job.train(*LORA)
    shutil.rmtree(job.output / "checkpoint-8")
    file = job.output / "checkpoint-4/shardfit/manifest.json"
    _, _, *lines = file.read_text().splitlines(keepends=True)
    rest = "".join(line for line in lines if '"loraplus_lr_ratio"' not in line)
    assert rest.count("\n") == len(lines) - 1
    file.write_text(f'{{\n  "checksum": "{xxhash.xxh3_128_hexdigest(rest.encode())}",\n{rest}')
    assert "loraplus_lr_ratio was not set and is 4" in job.train(*LORA, "loraplus_lr_ratio=4", status=2)
    assert "after step 4" in job.train(*LORA)


def test_the_layout_the_logs_and_the_saves_may_change(stopped, finished_once):
    free = ("--nproc", 2, "deepspeed=zero1", "logging_steps=2", "save_steps=3", "save_total_limit=2", "cutoff_len=999")
    assert "after step 4" in stopped.train(*free)
    assert stopped.losses()[8] == pytest.approx(sum(finished_once.losses()[step] for step in (7, 8)) / 2, rel=5e-6)
    assert "total_train_batch_size: 2\n" in stopped.read("README.md")


def test_a_run_may_grow_if_that_changes_none_of_its_steps(job):
    job.train("lr_scheduler_type=constant", "max_steps=3")
    job.train("lr_scheduler_type=constant")
    job.train("lr_scheduler_type=constant", "output_dir=whole")
    torch.testing.assert_close(weights_in(job.output), weights_in(job.folder / "whole"), rtol=0, atol=1e-6)


def test_the_card_gives_each_step_the_settings_that_it_had(stopped):
    printed = stopped.train("resume_from_checkpoint=true", "learning_rate=0.001", "template=alpaca")
    assert "learning_rate was 0.003 and is 0.001" in printed
    assert "encoded differently" in printed
    card = stopped.read("README.md")
    assert "Steps 1 to 4 had other settings: learning\\_rate was 0.003 and is 0.001" in card
    assert "\nlearning_rate: 0.001\n" in card.split("Steps 5 to 8 had these")[1]

    assert "No step is left" in stopped.train("resume_from_checkpoint=true", "learning_rate=0.5", "template=alpaca")
    assert stopped.read("README.md") == card


def test_the_card_counts_the_rows_that_were_dropped(job):
    with (job.folder / "data/sums.jsonl").open("a") as rows:
        rows.write('{"instruction": "1 + 1", "reply": "2"}\n')
    job.train()
    assert "- Rows: 11 read; 1 dropped as unreadable\n" in job.read("README.md")


def test_another_trainers_checkpoint_is_taken_only_on_request(stopped):
    shutil.rmtree(stopped.output / "checkpoint-4/shardfit")
    assert "name it in resume_from_checkpoint" in stopped.train(status=2)
    stopped.train("resume_from_checkpoint=out/checkpoint-4")
    assert "began with the weights of an earlier run's checkpoint-4" in stopped.read("README.md")


def test_of_two_runs_in_a_folder_the_later_is_resumed(finished):
    """As after a kill between the first save of a run that overwrites, and its removal of the earlier one."""
    finished.train("output_dir=later", "learning_rate=0.001", "save_steps=3")
    shutil.copytree(finished.folder / "later/checkpoint-3", finished.output / "checkpoint-3")
    assert "after step 3" in finished.train("learning_rate=0.001")
    assert_identical(weights_in(finished.output), weights_in(finished.folder / "later"))
    assert steps_saved(finished.output / "set-aside") == [4, 8]


def test_a_restart_on_one_rank_resumes_its_own_launch_only(job):
    def attempt(launch, count, *keys, status=None):
        variables = {"RANK": 0, "WORLD_SIZE": 1, "TORCHELASTIC_RUN_ID": launch, "TORCHELASTIC_RESTART_COUNT": count}
        if status:
            return job.train(OVERWRITE, *ENDLESS, *keys, env=variables, status=status)
        with job.started(OVERWRITE, *ENDLESS, *keys, env=variables) as process:
            while not (line := process.stderr.readline()).startswith("step"):
                assert line
            process.terminate()
            program.finished(process)
        return int(line.split()[1].split("/")[0])

    assert attempt("monday", 0) == 1
    assert attempt("monday", 1) > 1
    assert "weight_decay was 0.0 and is 0.5" in attempt("monday", 2, "weight_decay=0.5", status=2)
    assert attempt("tuesday", 1) == 1


def test_a_restart_does_not_take_the_version_folder_of_an_earlier_launch(job):
    flags = "--model model --dataset data/sums.jsonl --template chatml --output_dir out --device cpu --report_to none"
    sft = ("sft", *flags.split(), "--max_steps", 100_000, "--save_steps", 2, "--save_total_limit", 1)

    def run_until_saved(count, version):
        with program.started(*sft, cwd=job.folder, env={**launch, "TORCHELASTIC_RESTART_COUNT": count}) as process:
            wait_until(lambda: any(job.output.glob(f"{version}-*/checkpoint-*")), process)
            process.kill()

    launch = {"RANK": 0, "WORLD_SIZE": 1, "TORCHELASTIC_RUN_ID": "none"}  # As torchrun names them all by default.
    run_until_saved(0, "v0")
    data = (job.folder / "data").rename(job.folder / "unmounted")
    job.run(*sft, env=launch, status=2)
    data.rename(job.folder / "data")
    run_until_saved(1, "v1")


# Checkpoints that have no record of their settings or their files.


def retokenise(job):
    """Stands in for a release that encodes rows otherwise: the tokens change, and no file is newer."""
    file = job.folder / "model/tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["1"], vocabulary["2"] = vocabulary["2"], vocabulary["1"]
    file.write_text(json.dumps(tokenizer))
    for input_file in (*job.folder.glob("model/*"), *job.folder.glob("data/*")):
        os.utime(input_file, (1, 1))


def test_a_version_1_run_whose_rows_are_encoded_differently_keeps_all_its_state(job):
    shutil.copytree(job.folder / "lora", job.output)
    retokenise(job)
    keys = (*LORA, "lora_target=q_proj,down_proj", "bf16=true", "per_device_train_batch_size=4", "max_steps=5")
    printed = job.train(*keys, "learning_rate=0", "adam_beta1=0.99999999", "save_total_limit=1")
    assert "encoded differently" in printed
    assert "after step 4" in printed
    before, after = state_of(job.folder / "lora/checkpoint-4"), state_of(job.output / "checkpoint-5")
    assert_identical(after["masters"], before["masters"])
    for name, moment in before["first_moments"].items():
        assert (after["first_moments"][name] - moment).norm() < 1e-4 * moment.norm()
    assert manifest_of(job.output / "checkpoint-5")["state"]["adam_steps"] == 5
    assert "Steps 1 to 4 come from a checkpoint that does not record its settings" in job.read("README.md")
    assert steps_saved(job.output) == [5]


def test_a_version_1_run_is_held_to_its_data_and_to_the_settings_in_its_folder(job):
    shutil.copytree(job.folder / "full", job.output)
    job.put("run_info.json", json.dumps({"settings": {"learning_rate": 0.25, "max_steps": 8}}))
    assert "learning_rate was 0.25 and is 0.003" in job.train("per_device_train_batch_size=4", status=2)
    rows = job.folder / "data/sums.jsonl"
    rows.write_text(rows.read_text().replace("1", "2"))
    assert "the rows of sums.jsonl differ" in job.train("per_device_train_batch_size=4", "learning_rate=0.25", status=2)


def test_a_changed_tokenizer_is_no_change_of_release(stopped):
    retokenise(stopped)
    assert "Restore the files, the split and the tokenizer" in stopped.train(status=2)


# Divergence.


def test_pruning_spares_a_checkpoint_from_before_a_divergence(job):
    keys = ("learning_rate=20", "lr_scheduler_type=constant_with_warmup", "warmup_steps=2000", "max_steps=200")
    printed = job.train(*keys, "save_steps=10", "save_total_limit=1")
    sound, last = steps_saved(job.output)
    losses, guessing = job.losses(), math.log(json.loads(job.read("config.json"))["vocab_size"])
    assert losses[sound + 1] < guessing / 2 < guessing < losses[last]
    assert f"checkpoint-{sound} is from before that" in printed
    assert any("diverged" in line for line in job.lines()[:-1])
    assert "the loss has climbed" in json.loads(job.read("train_results.json"))["diverged"]
    assert "| Diverged | the loss has climbed" in job.read("README.md")


def test_the_update_that_ruins_the_weights_does_not_prune_the_last_sound_ones(job):
    job.train("max_steps=2")
    job.train("resume_from_checkpoint=true", "learning_rate=1e30", "save_steps=1", "save_total_limit=1", status=1)
    assert steps_saved(job.output)[0] == 2


# Small troubles.


def test_logs_wait_while_they_cannot_be_written(job):
    with job.started(*ENDLESS, "report_to=tensorboard") as process:
        wait_until(job.losses, process)
        limit = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1, limit[1]))
        while "the log's entries wait" not in (line := process.stderr.readline()):
            assert line
        for _ in range(10):
            assert process.stderr.readline()
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limit)
        process.terminate()
        assert program.finished(process).returncode == 143
    (step,) = steps_saved(job.output)
    assert list(job.losses()) == list(range(1, step + 1))
    history = json.loads(job.read(f"checkpoint-{step}/trainer_state.json"))["log_history"]
    assert [record["loss"] for record in history] == list(job.losses().values())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_closed_terminal_saves_the_run(job, ranks):
    terminal, line = pty.openpty()
    command = ["env", "--default-signal=HUP", "setsid", "--ctty", program.PROGRAM, "train", "job.yaml", *ENDLESS]
    command += ["output_dir=out", "--device", "cpu", "--nproc", str(ranks)]
    with subprocess.Popen(command, cwd=job.folder, stdin=line, stdout=line, stderr=line) as process:
        try:
            os.close(line)
            while not job.losses():
                os.read(terminal, 1 << 16)
            os.close(terminal)
            process.send_signal(signal.SIGHUP)  # As the shell does on top.
            assert process.wait(60) == 129
        finally:
            process.kill()
    assert steps_saved(job.output) == [len(job.losses())]


def test_under_nohup_a_hangup_changes_nothing(job):
    with job.started(*ENDLESS, "--nproc", 2, launcher=["nohup"]) as process:
        wait_until(job.losses, process)
        os.killpg(process.pid, signal.SIGHUP)
        step = len(job.losses())
        wait_until(lambda: step + 20 in job.losses(), process)
        process.kill()
    assert steps_saved(job.output) == []


def test_a_run_whose_checkpoints_cannot_fit_the_disk_does_not_start(job):
    assert "save_total_limit" in job.train("max_steps=1000000000000", "save_steps=1", status=3)
    assert not job.lines()


@pytest.mark.parametrize("kills", [5, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("flags", [[], ["--torchrun"]], ids=["alone", "torchrun"])
def test_kills_under_overwrite_output_dir_never_lose_the_newest_checkpoint(shardfit, flags, kills):
    command = [sys.executable, program.ROOT / "bench/overwrite_soak.py", "--kills", str(kills), *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
