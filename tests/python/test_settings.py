"""What the Trainer accepts, and what our own messages recommend, a job accepts. No token is repeated."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
from transformers import Seq2SeqTrainingArguments

import program

LITERAL = r'"(?:[^"\\\n]|\\.)*"'
ADVICE = r"(?<![\w-])--([a-z][\w-]+)|\b(?i:set|add|give|raise|lower|use|write) `?([a-z]+_\w+)(?![\w.]\w)"
# A sentence that names one of these is about that program's options, or that file's keys.
ELSEWHERE = (
    r"swift |script|torchrun|srun|mpirun|pip |python |hf |huggingface|modelscope|\.json|DeepSpeed|block|top level|\{%"
)


@pytest.mark.parametrize(("dialect", "model_key"), [("train", "model_name_or_path"), ("sft", "model")])
def test_every_key_of_the_trainer_is_accepted_at_its_default(assets, tmp_path, dialect, model_key):
    defaults = {
        field.name: field.default_factory() if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(Seq2SeqTrainingArguments)
        if field.init
    }
    assert len(defaults) > 100
    (tmp_path / "job.json").write_text(json.dumps(defaults | {model_key: str(assets.model("llama"))}))
    result = program.run("plan", dialect, tmp_path / "job.json", "--gpus", "1xH200")
    assert "job.json" not in result.stderr


def sentences_of_the_source():
    for path in (program.ROOT / "src").rglob("*.cc"):
        for literals in re.findall(rf"//.*|'(?:\\.|[^'])'|((?:{LITERAL}\s*)+)", path.read_text()):
            text = "".join(literal[1:-1] for literal in re.findall(LITERAL, literals))
            yield from ((path.name, sentence) for sentence in text.split(". ") if " " in sentence)


def test_every_key_that_a_message_recommends_is_acted_on(shardfit):
    commands = re.findall(r"^  (\w+)  +[A-Z]", shardfit("--help").stdout, re.MULTILINE)
    offered = "".join(shardfit("completion", "--words", *words, "--").stdout for words in [[], *zip(commands)])
    keys = {key.replace("-", "_") for key in re.findall(r"^--(\S+)", offered, re.MULTILINE)} | {"words", "key"}
    recommended = {
        (file, (flag or key).replace("-", "_"))
        for file, sentence in sentences_of_the_source()
        if not re.search(ELSEWHERE, sentence)
        for flag, key in re.findall(ADVICE, sentence)
    }
    assert len(recommended) > 50
    assert {(file, key) for file, key in recommended if key not in keys} == set()


def test_a_run_neither_prints_nor_saves_a_token(make_job):
    job = make_job(max_steps=1, save_strategy="steps", report_to="tensorboard", plot_loss=True)
    tokens = {key: f"made-up-{key[::-1]}" for key in ("hf_hub_token", "hub_token", "swanlab_api_key")}
    tokens["run_name"] = "hf_" + "MadeUp" * 6
    job.set(**tokens)
    result = job.train(env={"HF_TOKEN": "made-up-variable"})
    planned = program.run(*job.arguments("plan", "--origins"))
    texts = [result.stdout, result.stderr, planned.stdout, planned.stderr]
    texts += [file.read_text("latin-1") for file in job.output.rglob("*") if file.is_file()]
    assert (job.output / "README.md").exists()
    assert not any("made-up" in text or "MadeUp" in text for text in texts)


def test_a_token_is_blotted_out_of_the_command_line(make_job):
    with program.started(*make_job(max_steps=10**6).arguments("train", "--hf_hub_token", "made-up-token")) as run:
        assert run.stderr.readline()
        shown = Path(f"/proc/{run.pid}/cmdline").read_text()
    assert "--hf_hub_token" in shown
    assert "made-up" not in shown
