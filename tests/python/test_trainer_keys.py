"""Keys that change the course of a run, against transformers, datasets and peft."""

import json

import datasets
import peft
import pytest
import torch
from transformers.trainer_pt_utils import get_length_grouped_indices

import jobs
import oracle
import preference_oracle
import program
from preference_jobs import PreferenceJob
from test_preferences import random_adapter

STILL = {"learning_rate": 0, "weight_decay": 0}  # Each step's loss then tells which rows it had.


def loss_of(model, rows):
    with torch.no_grad():
        return oracle.mean_loss(model, rows).item()


def assert_steps_have(job, steps):
    model = oracle.load(job.keys["model_name_or_path"])
    assert job.logged("loss") == pytest.approx([loss_of(model, rows) for rows in steps], rel=jobs.LOSS_TOLERANCE)


def test_group_by_length_takes_the_samplers_order(make_job):
    job = make_job(dataset="short,chats", per_device_train_batch_size=2, group_by_length=True, save_steps=2, **STILL)
    job.train("save_strategy=steps")
    rows = job.rows()
    order = get_length_grouped_indices([len(ids) for ids, _ in rows], 2, generator=torch.Generator().manual_seed(42))
    steps = [[rows[at] for at in order[first : first + 2]] for first in range(0, 10, 2)]
    assert len(rows) >= 16  # Or no two batches would be sorted together.
    assert_steps_have(job, steps)
    job.train(f"resume_from_checkpoint={job.output}/checkpoint-2", "group_by_length=false")
    assert_steps_have(job, steps)


@pytest.mark.parametrize("chances", [None, [0.3, 0.7]])
def test_interleave_once_is_the_datasets_librarys(make_job, chances):
    job = make_job(dataset="short,chats", mix_strategy="interleave_once", interleave_probs=chances, **STILL)
    rows, first = job.rows(), len(job.assets.conversations["short"])
    sets = [datasets.Dataset.from_dict({"row": part}) for part in (range(first), range(first, len(rows)))]
    mixed = datasets.interleave_datasets(sets, chances, 42, stopping_strategy="all_exhausted_without_replacement")
    job.train("disable_shuffling=true", "max_steps=-1", "num_train_epochs=1")
    order = [rows[at] for at in mixed["row"]]
    assert_steps_have(job, [order[at : at + jobs.ROWS_PER_STEP] for at in range(0, len(order), jobs.ROWS_PER_STEP)])


def test_split_batches_and_the_accelerators_accumulation_keep_the_step(make_job):
    config = {"split_batches": True, "gradient_accumulation_kwargs": {"num_steps": 3}}
    job = make_job(ranks=2, per_device_train_batch_size=2, accelerator_config=config)
    job.train()
    job.keys.update(per_device_train_batch_size=3)
    job.assert_matches_oracle()


def evaluated_steps(job):
    return [entry["step"] for entry in job.read("trainer_state.json")["log_history"] if "eval_loss" in entry]


def test_eval_on_start_gives_the_base_models_loss_and_changes_no_step(make_job):
    job = make_job(val_size=0.1, eval_strategy="steps", eval_steps=1, eval_delay=4, eval_on_start=True)
    job.train()
    assert evaluated_steps(job) == [0, 4, 5]
    base = loss_of(oracle.load(job.keys["model_name_or_path"]), oracle.split(job.rows(), 0.1)[1])
    assert job.logged("eval_loss")[0] == pytest.approx(base, rel=jobs.LOSS_TOLERANCE)
    job.assert_matches_oracle()


def test_an_interval_of_minus_one_is_the_last_step(make_job):
    job = make_job(val_size=0.1, eval_strategy="steps", save_strategy="steps")
    assert (
        "--max_step is taken for --max_steps"
        in job.train("--eval_steps", -1, "--save_steps=-1", "--max_step", 3).stderr
    )
    assert evaluated_steps(job) == [3]
    assert [path.name for path in job.output.glob("checkpoint-*")] == ["checkpoint-3"]


def test_save_strategy_best_saves_each_better_evaluation(make_job):
    job = make_job(val_size=0.1, eval_strategy="steps", eval_steps=1, save_strategy="best", learning_rate=0.05)
    job.train()
    losses = job.logged("eval_loss")
    better = {f"checkpoint-{at + 1}" for at, loss in enumerate(losses) if loss <= min(losses[: at + 1])}
    assert len(better) < len(losses)
    assert {path.name for path in job.output.glob("checkpoint-*")} == better


@pytest.mark.parametrize(
    ("ranks", "keys"), [(1, {"dataset": None, "eval_dataset": "chats"}), (2, {"dataset": "chats", "val_size": 0.3})]
)
def test_evaluation_alone_gives_transformers_loss_and_writes_no_model(make_job, ranks, keys):
    job = make_job(ranks=ranks, stage=3, do_train=False, do_eval=True, **keys)
    job.train()
    job.keys["dataset"] = "chats"
    rows = oracle.split(job.rows(), 0.3)[1] if "val_size" in keys else job.rows()
    expected = loss_of(oracle.load(job.keys["model_name_or_path"]), rows)
    assert job.read("eval_results.json")["eval_loss"] == pytest.approx(expected, rel=jobs.LOSS_TOLERANCE)
    assert job.read("all_results.json") == job.read("eval_results.json")
    assert not job.has_model()
    assert program.run(*job.arguments("preview", "--json")).stdout.startswith('{"input_ids": [')


def test_the_base_models_loss_never_replaces_the_trained_ones(make_job):
    job = make_job(val_size=0.1, do_eval=True, overwrite_output_dir=True)
    job.train()
    trained = job.read("all_results.json")
    assert "holds a trained model" in program.only_error(job.train("do_train=false", check=False))
    assert job.read("all_results.json") == trained
    job.train("do_train=false", f"model_name_or_path={job.output}")
    assert job.read("all_results.json")["eval_loss"] == pytest.approx(trained["eval_loss"], rel=jobs.LOSS_TOLERANCE)


def test_swift_reads_a_config_file_stops_at_max_epochs_and_evaluates_alone(shardfit, assets, tmp_path):
    rows = [{"query": f"Say {n}", "response": str(n)} for n in range(6)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    keys = {"model": str(assets.model("llama")), "template": "chatml", "dataset": "rows.json", "tuner_type": "full"}
    keys |= {"gradient_accumulation_steps": 2, "split_dataset_ratio": 0.34, "add_version": False, "device": "cpu"}
    keys["report_to"] = "none"
    (tmp_path / "job.yaml").write_text(json.dumps(keys))

    def run(output, *flags):
        shardfit("sft", "--output_dir", output, "--config", "job.yaml", *flags, cwd=tmp_path)
        return json.loads((tmp_path / output / "all_results.json").read_text())

    frozen = ("--freeze_parameters_regex", r"layers\.\d+\.mlp", "--trainable_parameters_regex", r"\.0\.mlp")
    trained = run("out", "--max_steps", 50, "--max_epochs", 2, *frozen)
    assert (trained["epoch"], trained["stopped_early"]) == (2, "max_epochs is 2")
    before, after = (oracle.weights_of(oracle.load(each)) for each in (keys["model"], tmp_path / "out/checkpoint-4"))
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if ".mlp." in name and ".0." not in name}
    alone = run("alone", "--model", "out/checkpoint-4", "--num_train_epochs", 0, "--do_eval")
    assert alone["eval_loss"] == pytest.approx(trained["eval_loss"], rel=jobs.LOSS_TOLERANCE)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`", "ignore:Already found a `peft_config`")
def test_a_new_adapter_is_trained_on_top_of_a_merged_one_and_remembers_it(make_job):
    first = make_job(finetuning_type="lora", learning_rate=0.03)
    first.train()
    keys = {"finetuning_type": "lora", "learning_rate": 0.03, "lora_rank": 2}
    second = make_job(ranks=2, stage=3, adapter_name_or_path=str(first.output), create_new_adapter=True, **keys)
    second.train()
    model = oracle.load(first.keys["model_name_or_path"])
    model = peft.PeftModel.from_pretrained(model, first.output).merge_and_unload()
    opening = next(iter(oracle.batches(second.rows(), jobs.ROWS_PER_STEP)))
    assert second.logged("loss")[0] == pytest.approx(loss_of(model, opening), rel=jobs.LOSS_TOLERANCE)

    model = peft.PeftModel.from_pretrained(model, second.output).merge_and_unload()
    for adapters in (f"{first.output},{second.output}", str(second.output)):
        judge = make_job(do_train=False, do_eval=True, adapter_name_or_path=adapters, **keys)
        judge.train()
        expected = loss_of(model, judge.rows())
        assert judge.read("eval_results.json")["eval_loss"] == pytest.approx(expected, rel=jobs.LOSS_TOLERANCE)
    program.run("export", "--adapter_name_or_path", second.output, "--export_dir", second.folder / "merged")
    jobs.assert_same_weights(oracle.weights_of(oracle.load(second.folder / "merged")), oracle.weights_of(model))


def test_preferences_are_evaluated_alone_against_the_merged_adapter(shardfit, assets, tmp_path):
    job = PreferenceJob(assets, tmp_path, preference_oracle.Method(), finetuning_type="lora")
    below, above = (random_adapter(job.model, tmp_path / str(seed), seed, dropout=0) for seed in (1, 2))
    job.keys |= {"adapter_name_or_path": f"{below},{above}", "do_train": False, "do_eval": True}
    job.train()
    reference, base = (peft.PeftModel.from_pretrained(oracle.load(job.model), below).merge_and_unload() for _ in "ab")
    policy = peft.PeftModel.from_pretrained(base, above).merge_and_unload()
    loss, _ = preference_oracle.pair_loss(job.method, policy.double(), reference.double(), job.samples())
    found = json.loads((job.output / "eval_results.json").read_text())
    assert found["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_endless_epochs_end_with_max_steps_and_max_length_is_not_taken_for_the_cutoff(make_job):
    job = make_job(num_train_epochs=8_000_000_000, cutoff_len=None, max_length=64)
    result = program.run(*job.arguments("plan", "--json"), env=jobs.ENVIRONMENT)
    assert json.loads(result.stdout)["total_steps"] == 5
    assert "max_length: this limits generation alone" in result.stderr
