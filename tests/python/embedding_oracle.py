"""What an embedding run must compute, worked out with autograd and nothing of shardfit."""

import dataclasses
import functools
import math

import torch
import torch.nn.functional as F
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoModel

import oracle

SYSTEM = "You are a helpful assistant."  # The default of the template `qwen`.


@dataclasses.dataclass(frozen=True)
class Row:
    texts: tuple  # The anchor, its positive or pair, then its negatives.
    label: float | None = None


@dataclasses.dataclass(frozen=True)
class Objective:
    loss: str = "infonce"
    temperature: float = 0.1
    use_batch: bool = True
    whole_step: bool = False
    hard_negatives: int | None = None  # No row may have fewer.
    mask_fake_negative: bool = False
    fake_neg_margin: float = 0.1
    include_qq: bool = False
    include_dd: bool = False
    mrl_dims: tuple = ()  # Of (size, weight).


def encode(tokenizer, text):
    framed = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    return tokenizer.encode(framed, add_special_tokens=False)


def load(folder):
    """The decoder without a head, in fp32. The folder must hold all of its weights."""
    model, info = AutoModel.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"], info
    return model


def embed(decoder, tokenizer, texts):
    """Normalised. Attention is causal, so the padding after a text cannot reach it."""
    ids = [torch.tensor(encode(tokenizer, text)) for text in texts]
    hidden = decoder(torch.nn.utils.rnn.pad_sequence(ids, batch_first=True), use_cache=False).last_hidden_state
    return F.normalize(hidden[range(len(ids)), [len(row) - 1 for row in ids]].double())


def embed_rows(decoder, tokenizer, rows, objective):
    """For each row, [texts, width]."""
    kept = [row.texts[: 2 + objective.hard_negatives if objective.hard_negatives else None] for row in rows]
    return embed(decoder, tokenizer, [text for texts in kept for text in texts]).split([len(texts) for texts in kept])


def _without(values, index):
    return torch.cat([values[:index], values[index + 1 :]])


def _positive_and_negatives(groups, index, use_batch):
    """The similarity of one anchor to its positive, and the vectors of its negatives."""
    others = [group[1:] for other, group in enumerate(groups) if other != index and use_batch]
    return groups[index][0] @ groups[index][1], torch.cat([groups[index][2:], *others])


def _info_nce(groups, objective):
    anchors = torch.stack([group[0] for group in groups])
    losses = []
    for index, group in enumerate(groups):
        positive, negatives = _positive_and_negatives(groups, index, objective.use_batch)
        rivals = negatives @ group[0]
        if objective.use_batch:
            if objective.include_qq:
                rivals = torch.cat([rivals, _without(anchors, index) @ group[0]])
            if objective.mask_fake_negative:
                rivals = rivals[rivals <= positive + objective.fake_neg_margin]
            if objective.include_dd:
                rivals = torch.cat([rivals, negatives @ group[1]])
        losses.append(-(torch.cat([positive[None], rivals]) / objective.temperature).log_softmax(0)[0])
    return torch.stack(losses).mean()


def _pair_loss(groups, labels, name):
    distances = torch.stack([1 - group[0] @ group[1] for group in groups])
    if name == "cosine_similarity":
        return F.mse_loss(1 - distances, labels)
    if name == "contrastive":
        return (labels * distances**2 + (1 - labels) * F.relu(0.5 - distances) ** 2).mean() / 2
    alike, unlike = distances[labels == 1], distances[labels == 0]
    hard_alike = alike[alike > (unlike.min() if len(unlike) > 1 else alike.mean())]
    hard_unlike = unlike[unlike < (alike.max() if len(alike) > 1 else unlike.mean())]
    return hard_alike.square().sum() + F.relu(0.5 - hard_unlike).square().sum()


def _labels(rows):
    return torch.tensor([row.label for row in rows]).double()


def batch_loss(groups, rows, objective):
    width = groups[0].shape[1]
    total = 0
    for size, weight in objective.mrl_dims or [(width, 1)]:
        if size <= width:
            cut = [F.normalize(group[:, :size]) for group in groups]
            pairs = objective.loss != "infonce"
            total += weight * (_pair_loss(cut, _labels(rows), objective.loss) if pairs else _info_nce(cut, objective))
    return total


def batch_losses(groups, rows, objective, batch):
    """(loss, rows) of each run of `batch` rows."""
    parts = [slice(first, first + batch) for first in range(0, len(rows), batch)]
    return [(batch_loss(groups[part], rows[part], objective), len(rows[part])) for part in parts]


def _retrieval(groups, rows):
    documents = {}
    for row, group in zip(rows, groups, strict=True):
        documents.update(zip(row.texts[1:], group[1:], strict=False))
    texts, vectors = list(documents), torch.stack(list(documents.values()))
    places = torch.tensor(
        [
            (vectors @ group[0]).argsort(descending=True).tolist().index(texts.index(row.texts[1])) + 1
            for row, group in zip(rows, groups, strict=True)
            if row.label is None or row.label >= 0.5
        ]
    ).double()
    return {"mrr": (1 / places).mean(), **{f"recall_at_{k}": (places <= k).double().mean() for k in (1, 5, 10)}}


def _separation(groups, use_batch):
    parts = [_positive_and_negatives(groups, index, use_batch) for index in range(len(groups))]
    scores = [(positive, negatives @ group[0]) for (positive, negatives), group in zip(parts, groups, strict=True)]
    return {
        "mean_pos": torch.stack([positive for positive, _ in scores]).mean(),
        "mean_neg": torch.cat([negatives for _, negatives in scores]).mean(),
        "margin": torch.stack([positive - negatives.max() for positive, negatives in scores if len(negatives)]).mean(),
    }


def _correlations(groups, labels):
    from scipy import stats

    first, second = (torch.stack([group[position] for group in groups]) for position in (0, 1))
    scores = {
        "cosine": F.cosine_similarity(first, second),
        "dot_product": (first * second).sum(1),
        "euclidean": -(first - second).norm(dim=1),
        "manhattan": -(first - second).abs().sum(1),
    }
    tests = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}
    return {
        f"{kind}_{name}": test(labels.numpy(), values.numpy())[0]
        for kind, test in tests.items()
        for name, values in scores.items()
    }


@torch.no_grad()
def evaluate(decoder, tokenizer, rows, objective, batch):
    """By the names in the log."""
    groups = embed_rows(decoder, tokenizer, rows, objective)
    pairs = objective.loss != "infonce"
    metrics = {
        "loss": sum(loss * count for loss, count in batch_losses(groups, rows, objective, batch)) / len(rows),
        **_retrieval(groups, rows),
        **(_correlations(groups, _labels(rows)) if pairs else _separation(groups, objective.use_batch)),
    }
    return {f"eval_{name}": float(value) for name, value in metrics.items()}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that may decide a run's result. Ranks, stages, placements and caching are not among it."""

    model: str
    adapter: str | None
    rows: tuple = dataclasses.field(repr=False)
    objective: Objective
    batch: int  # Rows of one micro-batch on all ranks.
    accumulation: int
    rates: tuple  # One for each step.
    betas: tuple
    epsilon: float
    weight_decay: float
    max_grad_norm: float


def _start(recipe):
    """(the decoder, a function that gives the weights to compare)."""
    if recipe.adapter is None:
        decoder = load(recipe.model)
        return decoder, lambda: oracle.weights_of(decoder)
    tuned = PeftModel.from_pretrained(load(recipe.model), recipe.adapter, is_trainable=True)
    return tuned.base_model.model, lambda: {k: v.clone() for k, v in get_peft_model_state_dict(tuned).items()}


@functools.lru_cache(maxsize=4)
def train(recipe, tokenizer):
    decoder, weights = _start(recipe)
    trained = [weight for weight in decoder.parameters() if weight.requires_grad]
    groups = [{"params": weight, "weight_decay": recipe.weight_decay if weight.ndim > 1 else 0} for weight in trained]
    optimizer = torch.optim.AdamW(groups, betas=recipe.betas, eps=recipe.epsilon)
    outcome = oracle.Outcome([], [], [weights()], 0)
    for rate, rows in zip(recipe.rates, oracle.batches(recipe.rows, recipe.batch * recipe.accumulation), strict=False):
        vectors = embed_rows(decoder, tokenizer, rows, recipe.objective)
        batch = len(rows) if recipe.objective.whole_step else recipe.batch
        loss = torch.stack([loss for loss, _ in batch_losses(vectors, rows, recipe.objective, batch)]).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, recipe.max_grad_norm or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        outcome.losses.append(loss.item())
        outcome.grad_norms.append(norm.item())
        outcome.weights.append(weights())
        distinct = {text for row, group in zip(rows, vectors, strict=True) for text in row.texts[: len(group)]}
        outcome.tokens += sum(len(encode(tokenizer, text)) for text in distinct)
    return outcome
