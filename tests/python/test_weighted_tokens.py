"""ms-swift's loss_scale rules, and the accuracies in the log."""

import json

import pytest
import torch

import jobs
import oracle
from preference_jobs import PreferenceJob, write_lines
from preference_oracle import Method

REACT = "Thought: hm\nAction: add\nAction Input: 1\nObservation: 2\nFinal Answer: 2"
CALL = "so <tool_call>\n{}\n</tool_call> done"


def chat(answer, prompt="q", **marks):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer, **marks}]}


@pytest.fixture
def make_sft(shardfit, assets, tmp_path):
    def make(rows, **keys):
        job = PreferenceJob(
            assets, tmp_path, Method(swift=True), dataset=str(write_lines(tmp_path / "chats.jsonl", rows)), **keys
        )
        job.command = "sft"
        return job

    return make


def weighted_texts(tokenizer, row):
    """Of the learned tokens, each run of one weight."""
    runs = []
    weights = row.get("loss_scale", [1] * len(row["labels"]))
    for label, weight in zip(row["labels"], weights, strict=True):
        weight = 0 if label == oracle.NO_LABEL else weight
        if not runs or runs[-1][1] != weight:
            runs.append(([], weight))
        runs[-1][0].append(label)
    return [(tokenizer.decode(ids), weight) for ids, weight in runs if weight]


@pytest.mark.parametrize(
    ("rule", "row", "expected"),
    [
        (
            "react",
            chat(REACT),
            [("Thought: hm\n", 1), ("Action: add\nAction Input: 1\nObservation:", 2), ("Final Answer: 2", 1)],
        ),
        ("hermes", chat(CALL), [("so ", 1), ("<tool_call>\n{}\n</tool_call>", 2), (" done", 1)]),
        ("qwen", chat("✿FUNCTION✿: f ✿RESULT✿: 3 ✿RETURN✿: x"), [("✿FUNCTION✿: f ✿RESULT✿:", 2), ("✿RETURN✿: x", 1)]),
        ("alpha_umi", chat("a Next: b Thought: c"), [("a ", 1), ("Next: b ", 2), ("Thought: c", 1)]),
        ("agentflan", chat("Tool: t Thought: c"), [("Tool:", 1), (" t ", 3), ("Thought: c", 1)]),
        ("agentflan", chat("x", "What is the value of y?"), [("x", 3), ("", 1)]),
        (
            "last_round+ignore_think_prefix+hermes",
            chat("<think>\n" + CALL),
            [("so ", 1), (CALL[3:-5], 2), (" done", 1)],
        ),
        ("hermes", chat(CALL, loss_scale=0.5), [(CALL, 0.5), ("", 1)]),
    ],
)
def test_each_rule_weighs_what_ms_swift_weighs(make_sft, assets, rule, row, expected):
    found = weighted_texts(assets.tokenizer, make_sft([row], loss_scale=rule).preview()[0])
    found[-1] = (found[-1][0].removesuffix("\n").removesuffix("<|im_end|>"), found[-1][1])
    assert found == expected


def test_the_loss_and_its_gradient_have_each_tokens_weight(make_sft):
    rows = [chat(REACT), chat("plain"), chat("a b c", loss_scale=0.25), chat(REACT + REACT)]
    job = make_sft(rows, loss_scale="react", ranks=2, zero={"stage": 3}, max_steps=1, gradient_accumulation_steps=1)
    job.train()
    model, total, count = oracle.load(job.model).double(), 0, 0
    for row in job.preview():
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1].double()
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="none")
        total += (losses * torch.tensor(row.get("loss_scale", [1] * len(row["labels"]))[1:])).sum()
        count += sum(label != oracle.NO_LABEL for label in row["labels"][1:])
    (total / count).backward()
    [entry] = job.entries()
    assert entry["loss"] == pytest.approx(total.item() / count, rel=jobs.LOSS_TOLERANCE)
    norm = torch.nn.utils.get_total_norm(weight.grad for weight in model.parameters())
    assert entry["grad_norm"] == pytest.approx(norm.item(), rel=jobs.NORM_TOLERANCE)


def hits_of(folder, rows):
    """For each row, whether the model's first choice is right at each learned token."""
    model = oracle.load(folder)
    for row in rows:
        labels = torch.tensor(row["labels"][1:])
        choices = model(torch.tensor([row["input_ids"]])).logits[0, :-1].argmax(1)
        yield (choices == labels)[labels != oracle.NO_LABEL].double()


def test_the_accuracies_are_those_of_the_argmax(make_sft):
    rows = [chat("ba " * count, str(count)) for count in (1, 3, 5, 8)]
    keys = {"max_steps": 7, "save_steps": 6, "eval_steps": 6, "learning_rate": 5e-3, "gradient_accumulation_steps": 1}
    job = make_sft(rows, ranks=2, acc_strategy="seq", **keys)
    job.keys["val_dataset"] = job.keys["dataset"]
    job.train()
    hits = list(hits_of(job.output / "checkpoint-6", job.preview()))
    expected = {"token_acc": torch.cat(hits).mean().item(), "seq_acc": sum(row.all().item() for row in hits) / 4}
    assert 0 < expected["token_acc"] < 1
    assert {name: job.entries()[6][name] for name in expected} == pytest.approx(expected)
    assert {name: job.entries("eval_loss")[0][f"eval_{name}"] for name in expected} == pytest.approx(expected)
    assert "token_acc" in json.loads((job.output / "logging.jsonl").read_text().splitlines()[0])
