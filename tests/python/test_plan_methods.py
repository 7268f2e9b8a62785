"""`plan MODEL` puts the methods side by side, and every plan gives its speed and the run's time."""

import json

import pytest

import jobs
import program

pytestmark = pytest.mark.usefixtures("shardfit")

CARD = ("--gpus", "1xRTX4090")
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
CONFIG = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16", **SIZES}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"max_position_embeddings": 2**22}))
    return tmp_path


def methods(*words, status=0):
    result = program.run("plan", *words, "--json", check=False)
    assert result.returncode == status, result.stderr
    return {each["method"]: each for each in json.loads(result.stdout)["methods"]}


@pytest.mark.parametrize(("dialect", "cutoff"), [("train", "--cutoff_len"), ("sft", "--max_length")])
def test_each_method_is_the_job_that_its_flags_make_and_its_longest_row_is_the_limit(model, dialect, cutoff):
    words = (dialect, model, *CARD, "--host-memory", "160GiB")
    found = methods(*words, cutoff, 2048)
    assert list(found) == ["full", "lora", "qlora"]
    for method in found.values():
        job = (*words, *method["flags"].split(), cutoff)
        assert program.plan(*job, 2048) == method["plan"]
        assert method["plan"]["compute_dtype"] == "bf16"
        assert program.plan(*job, method["longest_row"])["fits"]
        assert not program.plan(*job, method["longest_row"] + 64)["fits"]
        assert method["plan_at_longest_row"]["tokens_per_second"] < method["plan"]["tokens_per_second"]
    assert found["full"]["plan"]["tokens_per_second"] < found["lora"]["plan"]["tokens_per_second"]


def test_the_model_the_card_and_the_keys_may_come_as_people_type_them(model):
    expected = methods("sft", model, *CARD, "--max_length", 512)
    assert methods("--gpus", "RTX", "4090", model, "--max_length", 512) == expected
    assert program.plan("--model", model, *CARD, "max_length=512", "--bf16") == expected["lora"]["plan"]


def test_the_table_shows_what_fits_and_stops_at_the_models_length(model):
    (model / "config.json").write_text(json.dumps(CONFIG | {"max_position_embeddings": 5000}))
    text = program.run("plan", model / "config.json", *CARD, "--host-memory", "32GiB").stdout
    cells = {line[:38].strip(): [line[at : at + 15].strip() for at in (38, 53, 68)] for line in text.splitlines()[::-1]}
    assert "full" in text.splitlines()[2] and "QLoRA" in text.splitlines()[2]
    assert cells["Samples of up to 2,048 tokens"] == ["do not fit", "fit", "fit"]
    assert cells["Longest sample, in tokens"] == ["-", "5,000", "5,000"]
    assert "made for 5,000 tokens at most" in text
    assert max(map(len, text.splitlines())) <= 100


def test_a_method_that_the_model_rules_out_is_named_with_its_cause(model):
    stored = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    (model / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": stored}))
    found = methods(model, *CARD)
    assert found["full"]["refusal"] and found["full"]["plan"] is None
    assert found["qlora"]["plan"]["fits"]


def test_an_old_card_computes_in_fp16_unless_told_otherwise(model):
    assert methods(model, "--gpus", "1xT4")["lora"]["plan"]["compute_dtype"] == "fp16"
    assert methods(model, *CARD, "bf16=false")["lora"]["plan"]["compute_dtype"] == "fp32"


def test_the_status_says_whether_anything_fits(model):
    found = methods(model, "--gpus", "1x2GiB", "--host-memory", "4GiB", status=3)
    assert [method["longest_row"] for method in found.values()] == [0, 0, 0]


@pytest.mark.parametrize(("words", "cause"), [(["absent.yaml"], "absent.yaml"), (["."], "config.json")])
def test_a_missing_job_or_model_is_named(tmp_path, words, cause):
    assert cause in program.only_error(program.run("plan", *words, *CARD, cwd=tmp_path, check=False))


def test_speed_and_time_are_those_of_the_jobs_tokens_and_steps(make_job):
    job = make_job(max_steps=None, num_train_epochs=2)
    plan = program.plan(job.file, "--gpus", "2xA100", env=jobs.ENVIRONMENT)
    assert plan["run_seconds"] == pytest.approx(plan["total_steps"] * plan["step_seconds"])
    tokens = 2 * sum(len(ids) for ids, _ in job.rows())
    assert plan["tokens_per_second"] * plan["run_seconds"] == pytest.approx(tokens)
    text = program.run("plan", job.file, "--gpus", "2xA100", env=jobs.ENVIRONMENT).stdout
    assert f"for the run's {plan['total_steps']} steps" in text and " tokens/s, " in text
    assert "w weights  g gradients" in text


def test_a_run_of_unknown_length_gets_no_total(model):
    words = (model, *CARD, "finetuning_type=lora")
    assert program.plan(*words)["run_seconds"] is None
    assert "for each 10,000 samples" in program.run("plan", *words).stdout
    assert program.plan(*words, "max_steps=70")["total_steps"] == 70
