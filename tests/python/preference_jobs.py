"""A preference job on a tiny model, in either dialect: its rows, its runs, and their comparison with the oracle."""

import json

import pytest
import torch
import yaml

import jobs
import oracle
import preference_oracle
import program
import tiny
from preference_oracle import Sample

SHARED_KEYS = {
    "max_steps": 3,  # With 10 samples and 6 a step, takes in a short last step and the second epoch's order.
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "constant",
    "weight_decay": 0,
    "template": "chatml",
    **{key: jobs.DEFAULT_KEYS[key] for key in ("adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm")},
    "logging_steps": 1,
    "report_to": "none",
}
CUTOFF = 56  # Cuts about half of the samples.


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def texts(count=10):
    """(prompt, chosen, rejected)"""
    writer = tiny.Writer(5)
    return [(writer.text(2, 30), writer.text(1, 25), writer.text(1, 25)) for _ in range(count)]


def is_desirable(index):
    return index % 3 != 1


class PreferenceJob:
    """`zero` is the `zero_optimization` block of a DeepSpeed file."""

    def __init__(self, assets, folder, method, *, model="llama", ranks=1, zero=None, **keys):
        self.assets, self.folder, self.method, self.ranks = assets, folder, method, ranks
        self.model = assets.model(model) if isinstance(model, str) else model
        self.output = folder / "output"
        self.command = "rlhf" if method.swift else "train"
        self.keys = {
            **SHARED_KEYS,
            "output_dir": str(self.output),
            **(self.swift_keys() if method.swift else self.own_keys()),
        }
        if zero:
            (folder / "zero.json").write_text(json.dumps({"zero_optimization": zero}))
            self.keys["deepspeed"] = str(folder / "zero.json")
        self.keys.update(keys)

    def own_keys(self):
        rows = [
            {"instruction": prompt, "good": good, "bad": bad, "liked": is_desirable(index)}
            for index, (prompt, good, bad) in enumerate(texts())
        ]
        write_lines(self.folder / "rows.jsonl", rows)
        columns = {"prompt": "instruction", "chosen": "good", "rejected": "bad"}
        info = {
            "pairs": {"file_name": "rows.jsonl", "ranking": True, "columns": columns},
            "rated": {
                "file_name": "rows.jsonl",
                "columns": {"prompt": "instruction", "response": "good", "kto_tag": "liked"},
            },
        }
        (self.folder / "dataset_info.json").write_text(json.dumps(info))
        loss = self.method.loss
        return {
            "model_name_or_path": str(self.model),
            "stage": loss if loss in ("kto", "rm") else "dpo",
            "do_train": True,
            "finetuning_type": "full",
            "dataset_dir": str(self.folder),
            "dataset": "rated" if loss == "kto" else "pairs",
            "cutoff_len": CUTOFF,
            "save_strategy": "no",
        }

    def swift_keys(self):
        rows = []
        for index, (prompt, good, bad) in enumerate(texts()):
            history = [("user", bad), ("assistant", prompt)] if index % 4 == 0 else []
            turns = [*history, ("user", prompt), ("assistant", good)]
            verdict = {"label": is_desirable(index)} if self.method.loss == "kto" else {"rejected_response": bad}
            margin = {"margin": index / 8} if self.method.loss == "rm" else {}
            rows.append({"messages": [{"role": r, "content": text} for r, text in turns], **verdict, **margin})
        return {
            "model": str(self.model),
            "tuner_type": "full",
            "torch_dtype": "float32",
            "dataset": str(write_lines(self.folder / "rows.jsonl", rows)),
            "dataset_shuffle": False,
            "add_version": False,
        }

    def arguments(self, *more):
        (self.folder / "job.yaml").write_text(yaml.safe_dump(self.keys))
        return [self.command, self.folder / "job.yaml", "--device", "cpu", "--nproc", self.ranks, *more]

    def train(self, *more, env=None, **options):
        return program.run(*self.arguments(*more), env={**jobs.ENVIRONMENT, **(env or {})}, **options)

    def plan(self, *more):
        return program.plan(*self.arguments(*more), env=jobs.ENVIRONMENT)

    def preview(self):
        printed = program.run("preview", *self.arguments("--json", "--rows", 100), env=jobs.ENVIRONMENT).stdout
        return [json.loads(line) for line in printed.splitlines()]

    def result(self):
        return self.output / f"checkpoint-{self.keys['max_steps']}" if self.method.swift else self.output

    def entries(self, field="loss"):
        history = jobs.parse_json((self.result() / "trainer_state.json").read_text())["log_history"]
        return [entry for entry in history if field in entry]

    def samples(self):
        return self.swift_samples() if self.method.swift else self.own_samples()

    def own_samples(self):
        def ids_of(text):
            return self.assets.tokenizer.encode(text, add_special_tokens=False)

        parts = [
            (
                ids_of(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"),
                *(ids_of(f"{a}<|im_end|>\n") for a in answers),
            )
            for prompt, *answers in texts()
        ]
        if self.method.loss != "kto":
            return [Sample(*preference_oracle.cut_alike(prompt, answers, CUTOFF)) for prompt, *answers in parts]
        return [
            Sample(
                *(preference_oracle.cut_alike(prompt, [a], CUTOFF)[0] for a in (answer, parts[i - 1][1])),
                is_desirable(i),
            )
            for i, (prompt, answer, _) in enumerate(parts)
        ]

    def swift_samples(self):
        """The tokens are the preview's: other tests compare them with ms-swift's."""
        rows = self.preview()
        if self.method.loss != "kto":
            sides = ("chosen", "rejected")
            return [
                Sample(*((row[f"{side}_input_ids"], row[f"{side}_labels"]) for side in sides), row.get("margin", 0))
                for row in rows
            ]
        rows = oracle.split(rows, 1.0)[1]  # Shuffled as datasets does.
        size = self.keys["per_device_train_batch_size"] * self.keys["gradient_accumulation_steps"] * self.ranks
        samples = []
        for block in (rows[first : first + size] for first in range(0, len(rows), size)):
            for index, row in enumerate(block):
                prompt = row["input_ids"][: row["labels"].count(oracle.NO_LABEL)]
                answer = [label for label in block[index - 1]["labels"] if label != oracle.NO_LABEL]
                mismatched = (prompt + answer, [oracle.NO_LABEL] * len(prompt) + answer)
                samples.append(Sample((row["input_ids"], row["labels"]), mismatched, row["label"]))
        return samples

    def assert_follows(self, model, reference=None):
        """Trains `model` in fp64, and compares the logs."""
        expected = preference_oracle.train(self.method, model, self.samples(), self.keys, self.ranks, reference)
        entries = self.entries()
        assert len(entries) == len(expected)
        for found, wanted in zip(entries, expected, strict=True):
            # A reward is a difference of sums near 200, each with fp32's rounding.
            assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=2e-5)

    def assert_matches_oracle(self, reference=None):
        model = oracle.load(self.model).double()
        self.assert_follows(model, reference)
        found = oracle.weights_of(oracle.load(self.result()).double())
        torch.testing.assert_close(found, oracle.weights_of(model), rtol=0, atol=jobs.WEIGHT_TOLERANCE)
