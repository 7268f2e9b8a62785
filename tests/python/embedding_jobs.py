"""An embedding job on a tiny model: its rows, its runs, and their comparison with the oracle."""

import dataclasses
import json
import random

from safetensors.torch import load_file

import embedding_oracle
import jobs
import oracle
import program
import tiny
from embedding_oracle import Objective, Row

BATCH = 4  # Rows of a micro-batch on all ranks. One, two and four ranks can all make this up.
ACCUMULATION = 2

DEFAULT_FLAGS = {
    "task_type": "embedding",
    "tuner_type": "full",
    "template": "qwen",
    "torch_dtype": "float32",
    "dataset_shuffle": False,
    "split_dataset_ratio": 0,
    "gradient_accumulation_steps": ACCUMULATION,
    "max_steps": 3,  # With 12 rows, takes in the first epoch's short last step, and the second epoch's order.
    "save_steps": 1000,  # The last step is saved too.
    "add_version": False,
    **{
        key: jobs.DEFAULT_KEYS[key]
        for key in (
            "learning_rate",
            "lr_scheduler_type",
            "adam_beta1",
            "adam_beta2",
            "adam_epsilon",
            "weight_decay",
            "max_grad_norm",
            "logging_steps",
        )
    },
}


def retrieval_rows(count, seed=3, fewest_negatives=0):
    """Rows differ in their numbers of negatives, and some of those are other rows' positives or negatives."""
    writer, chance = tiny.Writer(seed), random.Random(seed)
    pairs = [(writer.text(2, 6), writer.text(2, 14)) for _ in range(count)]
    documents = [positive for _, positive in pairs] + [writer.text(2, 14) for _ in range(count)]
    rows = []
    for index, pair in enumerate(pairs):
        others = [document for document in documents if document != pair[1]]
        rows.append(Row((*pair, *chance.sample(others, fewest_negatives + index % 4))))
    return tuple(rows)


def pair_rows(count, labels, seed=4):
    writer = tiny.Writer(seed)
    return tuple(Row((writer.text(2, 6), writer.text(2, 14)), labels[index % len(labels)]) for index in range(count))


def as_messages(row):
    anchor, positive, *negatives = ([{"role": "user", "content": text}] for text in row.texts)
    fields = {"messages": anchor, "positive_messages": [positive], "negative_messages": negatives}
    return fields if row.label is None else {"messages": anchor, "positive_messages": [positive], "label": row.label}


def as_query_and_response(row):
    return {"query": row.texts[0], "response": row.texts[1], "rejected_response": row.texts[2:]}


def write_rows(file, rows, form=as_messages):
    file.write_text("".join(json.dumps(form(row)) + "\n" for row in rows))
    return file


def infonce_options(objective):
    """Those that are not at their defaults, by their names after "infonce_"."""
    changed = {key: value for key, value in dataclasses.asdict(objective).items() if value != getattr(Objective, key)}
    return {key: value for key, value in changed.items() if key not in ("loss", "mrl_dims")}


def word(value):
    return json.dumps(value) if isinstance(value, bool | dict) else str(value)


class EmbeddingJob:
    """`zero` is the `zero_optimization` block of a DeepSpeed file. `flags` add to the command line."""

    def __init__(self, assets, folder, rows, objective=None, *, ranks=1, zero=None, form=as_messages, **flags):
        self.assets = assets
        self.folder = folder
        self.output = folder / "output"
        self.rows = rows
        self.objective = objective or Objective()
        self.ranks = ranks
        self.flags = {
            **DEFAULT_FLAGS,
            "model": assets.model("qwen2"),
            "dataset": write_rows(folder / "rows.jsonl", rows, form),
            "output_dir": self.output,
            "per_device_train_batch_size": BATCH // ranks,
            "loss_type": self.objective.loss,
            **{f"infonce_{key}": value for key, value in infonce_options(self.objective).items()},
            **({"mrl_dims": dict(self.objective.mrl_dims)} if self.objective.mrl_dims else {}),
            **flags,
        }
        if zero:
            self.flags["deepspeed"] = folder / "zero.json"
            self.flags["deepspeed"].write_text(json.dumps({"zero_optimization": zero}))

    def arguments(self, *more):
        flags = [part for key, value in self.flags.items() for part in (f"--{key}", word(value))]
        return ["sft", *flags, "--device", "cpu", "--nproc", self.ranks, *more]

    def train(self, *more, env=None, **options):
        return program.run(*self.arguments(*more), env={**jobs.ENVIRONMENT, **(env or {})}, **options)

    def train_with_caching(self, cached):
        """A batch is cached if it needs several sweeps, which the least device memory brings about."""
        if cached:
            least = max(rank["device_bytes"] for rank in self.plan("--device-memory", "1MiB")["ranks"])
            self.train("--device-memory", least)
            assert self.read("plan.json")["sweeps"] > self.flags["gradient_accumulation_steps"]
        else:
            self.train()
            assert self.read("plan.json")["sweeps"] == 1

    def plan(self, *more):
        return program.plan(*self.arguments(*more), env=jobs.ENVIRONMENT)

    def read(self, name):
        return jobs.parse_json((self.output / name).read_text())

    def history(self, field):
        return [entry for entry in self.read("trainer_state.json")["log_history"] if field in entry]

    def logged(self, field):
        return [entry[field] for entry in self.history(field)]

    @property
    def result(self):
        return self.output / f"checkpoint-{self.flags['max_steps']}"

    def weights(self):
        if self.flags["tuner_type"] == "lora":
            return load_file(self.result / "adapter_model.safetensors")
        return oracle.weights_of(embedding_oracle.load(self.result))

    def outcome(self):
        return oracle.Outcome(self.logged("loss"), self.logged("grad_norm"), [self.weights()], 0)

    def expected(self, objective=None):
        flags = self.flags
        recipe = embedding_oracle.Recipe(
            model=str(flags["model"]),
            adapter=flags.get("adapters"),
            rows=self.rows,
            objective=objective or self.objective,
            batch=flags["per_device_train_batch_size"] * self.ranks,
            accumulation=flags["gradient_accumulation_steps"],
            rates=oracle.trainer_rates(flags["lr_scheduler_type"], flags["learning_rate"], 0, flags["max_steps"]),
            betas=(flags["adam_beta1"], flags["adam_beta2"]),
            epsilon=flags["adam_epsilon"],
            weight_decay=flags["weight_decay"],
            max_grad_norm=flags["max_grad_norm"],
        )
        return embedding_oracle.train(recipe, self.assets.tokenizer)

    def assert_outcome(self, expected):
        jobs.assert_same_outcome(self.logged("loss"), self.logged("grad_norm"), self.weights(), expected)

    def assert_matches_oracle(self, objective=None):
        expected = self.expected(objective)
        self.assert_outcome(expected)
        results = self.read("train_results.json")
        assert len(results["rank_tokens"]) == self.ranks
        # Each distinct text goes through once, or once for each batch where the batches take a sweep each.
        if self.read("plan.json")["sweeps"] == 1:
            assert sum(results["rank_tokens"]) == expected.tokens
        assert sum(results["rank_tokens"]) >= expected.tokens
