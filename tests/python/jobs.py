"""A job on a tiny model: its files, its runs, and their comparison with the oracle."""

import json
import shutil

import pytest
import torch
import yaml

import oracle
import program
import tiny

ROWS_PER_STEP = 6  # One, two and three ranks can all make this up, and so share an oracle run.

# fp32 rounding. test_oracle.py shows that these admit fp64 arithmetic, and catch the mistakes worth catching.
LOSS_TOLERANCE = 5e-6  # Relative.
NORM_TOLERANCE = 2e-5  # Relative.
WEIGHT_TOLERANCE = 1e-5  # Absolute; a step moves a weight by up to 3e-3.

DEFAULT_KEYS = {
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "full",
    "dataset": "short",
    "cutoff_len": 1024,
    "max_steps": 5,  # Takes in the first epoch's short last step, and the second epoch's order.
    "learning_rate": 3e-3,
    "lr_scheduler_type": "cosine",
    "adam_beta1": 0.9,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-5,  # With 1e-8, Adam blows the rounding error of a gradient near zero up to a whole step.
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "save_strategy": "no",
}
ENVIRONMENT = {"HF_HUB_OFFLINE": "1"}


def parse_json(text):
    """Refuses the NaN and Infinity that Python would let through."""
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def offload(device, folder=None, *, weights=False, ratio=None):
    """The offload blocks of `zero_optimization`."""
    block = {"device": device, **({"nvme_path": str(folder)} if folder else {})}
    optimizer = {**block, **({"ratio": ratio} if ratio else {})}
    return {"offload_optimizer": optimizer, **({"offload_param": block} if weights else {})}


def assert_same_weights(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=WEIGHT_TOLERANCE)


def assert_same_outcome(losses, grad_norms, weights, expected):
    assert losses == pytest.approx(expected.losses, rel=LOSS_TOLERANCE)
    assert grad_norms == pytest.approx(expected.grad_norms, rel=NORM_TOLERANCE)
    assert_same_weights(weights, expected.weights[-1])


class Job:
    """`stage` is ZeRO's; None means no DeepSpeed file. `zero` and `deepspeed` add to that file, `keys` to the YAML."""

    def __init__(self, assets, folder, model="llama", *, ranks=1, stage=None, zero=None, deepspeed=None, **keys):
        self.assets = assets
        self.folder = folder
        self.file = folder / "job.yaml"
        self.output = folder / "output"
        self.ranks = ranks
        self.keys = {
            **DEFAULT_KEYS,
            "model_name_or_path": str(assets.model(model)),
            "template": tiny.TEMPLATES[model],
            "dataset_dir": str(assets.data),
            "output_dir": str(self.output),
            "per_device_train_batch_size": ROWS_PER_STEP // ranks,
            "gradient_accumulation_steps": 1,
            **keys,
        }
        if stage is not None:
            automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
            settings = {
                **dict.fromkeys(automatic, "auto"),
                "bf16": {"enabled": "auto"},
                "zero_optimization": {"stage": stage, **(zero or {})},
                **(deepspeed or {}),
            }
            (folder / "zero.json").write_text(json.dumps(settings, indent=2))
            self.keys["deepspeed"] = str(folder / "zero.json")
        self.set()

    def set(self, **keys):
        self.keys.update(keys)
        self.file.write_text(yaml.safe_dump(self.keys))

    def own_copy(self, key):
        """Points the job at a copy of the folder under `key`, for a test to damage."""
        copy = shutil.copytree(self.keys[key], self.folder / key)
        self.set(**{key: str(copy)})
        return copy

    def arguments(self, command, *flags):
        return [command, self.file, "--device", "cpu", "--nproc", self.ranks, *flags]

    def train(self, *flags, env=None, **options):
        return program.run(*self.arguments("train", *flags), env={**ENVIRONMENT, **(env or {})}, **options)

    def train_under_torchrun(self, **options):
        launcher = [*program.TORCHRUN, "--nproc-per-node", self.ranks, "--no-python"]
        return program.run("train", self.file, "--device", "cpu", env=ENVIRONMENT, launcher=launcher, **options)

    def plan(self, *flags):
        return program.plan(*self.arguments("plan", *flags)[1:], env=ENVIRONMENT)

    def read(self, name):
        return parse_json((self.output / name).read_text())

    def log_lines(self):
        return [parse_json(line) for line in (self.output / "trainer_log.jsonl").read_text().splitlines()]

    def logged(self, field):
        return [entry[field] for entry in self.read("trainer_state.json")["log_history"] if field in entry]

    def weights(self, subfolder="."):
        return oracle.weights_of(oracle.load(self.output / subfolder))

    def has_model(self):
        return any(self.output.glob("*.safetensors*"))

    def rows(self):
        """In file order, as (ids, labels)."""
        return tuple(
            oracle.encode(self.assets.tokenizer, self.keys["template"], conversation, self.keys["cutoff_len"])
            for name in self.keys["dataset"].split(",")
            for conversation in self.assets.conversations[name][: self.keys.get("max_samples")]
        )

    def recipe(self, rates=None, decay_everything=False):
        keys = self.keys
        schedule = (keys["lr_scheduler_type"], keys["learning_rate"], keys.get("warmup_steps", 0), keys["max_steps"])
        return oracle.Recipe(
            model=keys["model_name_or_path"],
            rows=oracle.split(self.rows(), keys.get("val_size"))[0],
            rows_per_step=keys["per_device_train_batch_size"] * keys["gradient_accumulation_steps"] * self.ranks,
            rates=rates or oracle.trainer_rates(*schedule, keys.get("lr_scheduler_kwargs")),
            betas=(keys["adam_beta1"], keys["adam_beta2"]),
            epsilon=keys["adam_epsilon"],
            weight_decay=keys["weight_decay"],
            decay_everything=decay_everything,
            max_grad_norm=keys["max_grad_norm"],
        )

    def expected(self, **changes):
        return oracle.train(self.recipe(**changes))

    def assert_matches_oracle(self, **changes):
        expected = self.expected(**changes)
        assert_same_outcome(self.logged("loss"), self.logged("grad_norm"), self.weights(), expected)
        results = self.read("train_results.json")
        assert len(results["rank_tokens"]) == self.ranks
        assert results["train_tokens"] == sum(results["rank_tokens"]) == expected.tokens

    def assert_tracks_oracle(self):
        """For bf16. transformers in bf16 over fp32 masters strays by up to 0.04%, 0.8% and 5% on these models."""
        expected = self.expected()
        assert self.logged("loss") == pytest.approx(expected.losses, rel=0.002)
        assert self.logged("grad_norm") == pytest.approx(expected.grad_norms, rel=0.03)
        found, before, after = (
            torch.nn.utils.parameters_to_vector(weights.values())
            for weights in (self.weights(), expected.weights[0], expected.weights[-1])
        )
        assert (found - after).norm() < 0.1 * (after - before).norm()
