"""What a run must compute, worked out with transformers and torch.optim.AdamW and nothing of shardfit."""

import dataclasses
import functools
import itertools
import math

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Trainer, get_scheduler

NO_LABEL = -100
SEED = 42
DEFAULT_SYSTEMS = {
    "qwen": "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
    "smollm2": "You are a helpful AI assistant named SmolLM, trained by Hugging Face.",
}

torch.set_num_threads(1)  # At these sizes more threads only wait for each other.


def _message_parts(template, role):
    """The text before and after a message."""
    if template == "llama3":
        return f"<|start_header_id|>{role}<|end_header_id|>\n\n", "<|eot_id|>"
    return f"<|im_start|>{role}\n", "<|im_end|>\n"


def _cut(source, target, room):
    """LLaMA-Factory's rule: a part that takes under half the room stays whole, else both shrink in proportion."""
    if 2 * len(target) < room:
        target_room = room
    elif 2 * len(source) < room:
        target_room = room - len(source)
    else:
        target_room = int(room * (len(target) / (len(source) + len(target))))
    target = target[:target_room]
    return source[: room - len(target)], target


def encode(tokenizer, template, conversation, cutoff_len):
    """A row of tiny.Assets.conversations as (ids, labels)."""

    def ids_of(text):
        return tokenizer.encode(text, add_special_tokens=False)

    def message(role, text):
        return text.join(_message_parts(template, role))

    system, turns = conversation
    system = system or DEFAULT_SYSTEMS.get(template)
    opening = [tokenizer.bos_token_id] if template == "llama3" else []
    opening += ids_of(message("system", system)) if system else []
    header, end = _message_parts(template, "assistant")
    ids, labels = [], []
    for question, answer in turns:
        if len(ids) >= cutoff_len:
            break
        source = ([] if ids else opening) + ids_of(message("user", question) + header)
        source, target = _cut(source, ids_of(answer + end), cutoff_len - len(ids))
        ids += source + target
        labels += [NO_LABEL] * len(source) + target
    return tuple(ids), tuple(labels)


def split(rows, val_size):
    """(training rows, held-out rows), as datasets.Dataset.train_test_split makes them."""
    if not val_size:
        return rows, ()
    shuffled = tuple(rows[index] for index in np.random.default_rng(SEED).permutation(len(rows)))
    held_out = math.ceil(val_size * len(rows))
    return shuffled[held_out:], shuffled[:held_out]


def batches(rows, rows_per_step):
    """Each step's rows in the Trainer's order, without end."""
    for epoch in itertools.count():
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(SEED + epoch))
        for indices in order.split(rows_per_step):
            yield [rows[index] for index in indices]


def trainer_rates(name, peak, warmup_steps, steps, options=None):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak)
    scheduler = get_scheduler(name, optimizer, warmup_steps, steps, scheduler_specific_kwargs=options)
    rates = []
    for _ in range(steps):
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return tuple(rates)


def load(folder):
    """In fp32. The folder must hold exactly the weights that transformers expects."""
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    return model


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def mean_loss(model, rows):
    """Per supervised token. Rows go through one at a time, so there is no padding to get wrong."""
    total = 0
    for ids, labels in rows:
        logits = model(torch.tensor([ids]), use_cache=False).logits[0, :-1].float()
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")
    return total / sum(label != NO_LABEL for _, labels in rows for label in labels[1:])


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that may decide a run's result. Ranks, stages and placements are not among it."""

    model: str
    rows: tuple = dataclasses.field(repr=False)
    rows_per_step: int
    rates: tuple  # One for each step.
    betas: tuple
    epsilon: float
    weight_decay: float
    decay_everything: bool
    max_grad_norm: float


@dataclasses.dataclass
class Outcome:
    losses: list
    grad_norms: list
    weights: list  # Entry n: after n steps.
    tokens: int


def decayed_names(model):
    """By the Trainer's own rule."""
    return Trainer.get_decay_parameter_names(None, model if isinstance(model, torch.nn.Module) else model.as_module())


@functools.lru_cache(maxsize=8)
def train(recipe):
    model = load(recipe.model)
    decayed = decayed_names(model)
    groups = [
        {"params": weight, "weight_decay": recipe.weight_decay if recipe.decay_everything or name in decayed else 0}
        for name, weight in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=recipe.betas, eps=recipe.epsilon)
    outcome = Outcome([], [], [weights_of(model)], 0)
    for rate, rows in zip(recipe.rates, batches(recipe.rows, recipe.rows_per_step), strict=False):
        loss = mean_loss(model, rows)
        loss.backward()
        # The norm is compared more finely than an fp32 sum over a whole embedding can be trusted.
        norm = sum(each.grad.double().square().sum() for each in model.parameters() if each.grad is not None).sqrt()
        torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.max_grad_norm or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        outcome.losses.append(loss.item())
        outcome.grad_norms.append(norm.item())
        outcome.weights.append(weights_of(model))
        outcome.tokens += sum(len(ids) for ids, _ in rows)
    return outcome
