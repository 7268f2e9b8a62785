"""Preference training in fp64 autograd, a micro-batch at a time and with a second model, as the trainers do it."""

import copy
import dataclasses
import itertools

import torch
from torch.nn.functional import logsigmoid

import oracle


@dataclasses.dataclass(frozen=True)
class Method:
    loss: str = "sigmoid"  # Or hinge, ipo, orpo, simpo, cpo, kto, rm.
    swift: bool = False
    beta: float = 0.1
    gamma: float = 0
    smoothing: float = 0
    sft: float = 0
    centering: float = 0
    weights: tuple = (1, 1)  # Of desirable answers, and of others.


@dataclasses.dataclass(frozen=True)
class Sample:
    first: tuple  # (ids, labels) of the chosen answer, or of the rated one.
    second: tuple  # Of the rejected answer, or of the KL row.
    score: float = 0  # The margin, or the rating.


def cut_alike(prompt, answers, room):
    """LLaMA-Factory's rows: one cut, from the prompt and the longest answer."""
    kept, longest = oracle._cut(prompt, max(answers, key=len), room)
    cut = [answer[: len(longest)] for answer in answers]
    return [(tuple(kept + answer), tuple([oracle.NO_LABEL] * len(kept) + answer)) for answer in cut]


def log_probabilities(model, rows):
    """Each row's sum, its count of learned tokens, and its mean logit."""
    found = []
    for ids, labels in rows:
        logits = model(torch.tensor([ids]), use_cache=False).logits[0, :-1].double()
        targets = torch.tensor(labels[1:])
        total = -torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        learned = targets != oracle.NO_LABEL
        found.append(torch.stack([total, learned.sum().double(), logits[learned].mean()]))
    return torch.stack(found).unbind(1)


def pair_loss(method, model, reference, batch):
    (good, good_count, logits), (bad, bad_count, _) = (
        log_probabilities(model, [getattr(sample, side) for sample in batch]) for side in ("first", "second")
    )
    chosen, rejected = good, bad
    if method.loss in ("sigmoid", "hinge", "ipo"):
        with torch.no_grad():
            before = [
                log_probabilities(reference, [getattr(s, side) for s in batch])[0] for side in ("first", "second")
            ]
        chosen, rejected = good - before[0], bad - before[1]
    if method.loss in ("ipo", "orpo", "simpo"):
        chosen, rejected = chosen / good_count, rejected / bad_count
    gap = chosen - rejected
    if method.loss == "hinge":
        losses = torch.relu(1 - method.beta * gap)
    elif method.loss == "ipo":
        losses = (gap - 1 / (2 * method.beta)) ** 2
    elif method.loss == "orpo":
        losses = -method.beta * logsigmoid(gap - torch.log1p(-chosen.exp()) + torch.log1p(-rejected.exp()))
    else:
        logit = method.beta * gap - method.gamma
        losses = -(1 - method.smoothing) * logsigmoid(logit) - method.smoothing * logsigmoid(-logit)
    nll = -good.sum() / good_count.sum() if method.swift else -(good / good_count).mean()
    metrics = {
        "rewards/chosen": method.beta * chosen.mean(),
        "rewards/margins": method.beta * gap.mean(),
        "logps/rejected": (bad / bad_count if method.loss in ("ipo", "orpo", "simpo") else bad).mean(),
        "logits/chosen": logits.mean(),
    }
    return losses.mean() + method.sft * nll, metrics


def kto_losses(method, model, reference, batches):
    """Of one micro-batch on each rank."""
    with torch.no_grad():
        mismatched = [sample.second for batch in batches for sample in batch]
        kl = (log_probabilities(model, mismatched)[0] - log_probabilities(reference, mismatched)[0]).mean().clamp(min=0)
    for batch in batches:
        rows = [sample.first for sample in batch]
        sums, counts, _ = log_probabilities(model, rows)
        with torch.no_grad():
            before = log_probabilities(reference, rows)[0]
        good = torch.tensor([sample.score > 0 for sample in batch])
        liked = method.weights[0] * (1 - torch.sigmoid(method.beta * (sums - before - kl)))
        disliked = method.weights[1] * (1 - torch.sigmoid(method.beta * (kl - sums + before)))
        loss = torch.where(good, liked, disliked).mean()
        if method.sft and good.any():
            loss = loss - method.sft * (sums / counts)[good].mean() / good.sum() * len(batch)
        yield loss, {}


def reward_loss(method, model, batch):
    """`model` takes ids to a score."""
    chosen, rejected = (torch.stack([model(getattr(s, side)[0]) for s in batch]) for side in ("first", "second"))
    margins = torch.tensor([sample.score for sample in batch])
    losses = -logsigmoid(chosen - rejected - margins) + method.centering * (chosen + rejected) ** 2
    return losses.mean(), {"rewards/chosen": chosen.mean(), "rewards/margins": (chosen - rejected).mean()}


def micro_batch_losses(method, model, reference, samples, each, ranks):
    for first in range(0, len(samples), each * ranks):
        some = samples[first : first + each * ranks]
        batches = [some[r::ranks] if method.swift else some[r * each : (r + 1) * each] for r in range(ranks)]
        batches = [batch for batch in batches if batch]
        if method.loss == "kto":
            yield from kto_losses(method, model, reference, batches)
        elif method.loss == "rm":
            yield from (reward_loss(method, model, batch) for batch in batches)
        else:
            yield from (pair_loss(method, model, reference, batch) for batch in batches)


def train(method, model, samples, keys, ranks, reference=None):
    """Trains `model` in place, and returns each step's log entry."""
    reference = reference or copy.deepcopy(model)
    each, accumulation = keys["per_device_train_batch_size"], keys["gradient_accumulation_steps"]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(
        weights, keys["learning_rate"], (keys["adam_beta1"], keys["adam_beta2"]), keys["adam_epsilon"], weight_decay=0
    )
    entries = []
    for step in itertools.islice(oracle.batches(samples, each * accumulation * ranks), keys["max_steps"]):
        losses, metrics = zip(*micro_batch_losses(method, model, reference, step, each, ranks), strict=True)
        (sum(losses) / (accumulation * ranks if method.swift else len(losses))).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, keys["max_grad_norm"])
        optimizer.step()
        optimizer.zero_grad()
        means = {name: sum(each[name].item() for each in metrics) / len(metrics) for name in metrics[0]}
        entries.append({"loss": (sum(losses) / len(losses)).item(), "grad_norm": norm.item(), **means})
    return entries
