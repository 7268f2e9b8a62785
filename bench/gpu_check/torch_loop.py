"""The training loops that shardfit is compared with. As a program, it prints a line of JSON for each shape's speed.

The speed is that of transformers' Qwen2. Where transformers is not installed, it is that of the same model written out
below in plain torch, which also gives the losses that the engine must match.
"""

import argparse
import gc
import importlib.util
import json
import time
from collections.abc import Callable
from functools import partial

import torch
from random_qwen import NORM_EPSILON, ROPE_BASE, SHAPES, Shape, random_weights
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

Weights = dict[str, torch.Tensor]
Model = tuple[list[torch.Tensor], Callable[[torch.Tensor], torch.Tensor]]  # Parameters; the mean loss of a batch.
Loss = Callable[[Weights, torch.Tensor, torch.Tensor], torch.Tensor]  # Of the weights, the ids and their labels.

NO_LABEL = -100
LEARNING_RATE = 1e-3
ADAM_EPSILON = 1e-5  # With 1e-8, Adam blows the rounding error of a gradient near zero up to a whole step.
MAX_GRAD_NORM = 1.0
WARM_STEPS = 2  # Not timed: they load kernels and fill caches.


def plain_loss(
    shape: Shape, weights: Weights, ids: torch.Tensor, labels: torch.Tensor, recompute: bool = False
) -> torch.Tensor:
    """The mean over the labelled tokens. Rows are padded on the right."""
    size = shape.hidden // shape.heads
    frequencies = ROPE_BASE ** -(torch.arange(0, size, 2, device=ids.device, dtype=torch.float32) / size)
    angles = (torch.arange(ids.size(1), device=ids.device)[:, None] * frequencies).repeat(1, 2)
    cosines, sines = angles.cos(), angles.sin()

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.rms_norm(x, (shape.hidden,), weights[f"{name}.weight"], NORM_EPSILON)

    def linear(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def rotate(x: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        return (x * cosines + torch.cat((-high, low), -1) * sines).to(x.dtype)

    def layer(x: torch.Tensor, name: str) -> torch.Tensor:
        normed = norm(x, f"{name}.input_layernorm")
        q, k, v = (linear(normed, f"{name}.self_attn.{p}_proj").unflatten(2, (-1, size)).transpose(1, 2) for p in "qkv")
        heads = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + linear(heads.transpose(1, 2).flatten(2), f"{name}.self_attn.o_proj")
        normed = norm(x, f"{name}.post_attention_layernorm")
        gated = functional.silu(linear(normed, f"{name}.mlp.gate_proj")) * linear(normed, f"{name}.mlp.up_proj")
        return x + linear(gated, f"{name}.mlp.down_proj")

    x = functional.embedding(ids, weights["model.embed_tokens.weight"])
    for name in (f"model.layers.{index}" for index in range(shape.layers)):
        x = checkpoint(layer, x, name, use_reentrant=False) if recompute else layer(x, name)
    logits = linear(norm(x, "model.norm"), "model.embed_tokens" if shape.tied else "lm_head")
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def exact_steps(
    shape: Shape, rows: list[dict[str, list[int]]], steps: int, loss_of: Loss
) -> tuple[list[float], list[float]]:
    """The losses and gradient norms of steps that each take all the rows, in fp32 on the CPU."""
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, padding)
        for key, padding in (("input_ids", 0), ("labels", NO_LABEL))
    )
    weights = {name: values.float().requires_grad_() for name, values in random_weights(shape)}
    optimizer = torch.optim.AdamW(weights.values(), LEARNING_RATE, eps=ADAM_EPSILON, weight_decay=0)
    losses, norms = [], []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(weights, ids, labels)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), MAX_GRAD_NORM).item())
        optimizer.step()
    return losses, norms


def plain_model(shape: Shape, dtype: torch.dtype, recompute: bool) -> Model:
    weights = {
        name: torch.empty(sizes, dtype=dtype).normal_(name.endswith("norm.weight"), 0.02).requires_grad_()
        for name, sizes in shape.tensors().items()
    }
    return list(weights.values()), lambda ids: plain_loss(shape, weights, ids, ids, recompute)


def transformers_model(shape: Shape, dtype: torch.dtype, recompute: bool) -> Model:
    from transformers import Qwen2Config, Qwen2ForCausalLM

    settings = {key: value for key, value in shape.config().items() if key != "model_type"}
    model = Qwen2ForCausalLM(Qwen2Config(**settings, use_cache=False, attn_implementation="sdpa")).to(dtype).train()
    if recompute:
        model.gradient_checkpointing_enable()
    return list(model.parameters()), lambda ids: model(input_ids=ids, labels=ids).loss


def tokens_per_second(
    make: Callable[[], Model], batches: list[torch.Tensor], steps: int, precision: torch.dtype
) -> float:
    device = batches[0].device.type
    with torch.device(device):
        parameters, loss_of = make()
    optimizer = torch.optim.AdamW(parameters, 1e-5, fused=True)
    times = []
    for _ in range(steps):
        for ids in batches:
            with torch.autocast(device, precision, enabled=precision != torch.float32):
                loss = loss_of(ids) / len(batches)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for the device.
        times.append(time.perf_counter())
    tokens: int = sum(ids.numel() for ids in batches)
    return tokens * (steps - WARM_STEPS) / (times[-1] - times[WARM_STEPS - 1])


def measure(shape: Shape, options: argparse.Namespace) -> dict[str, object]:
    """With the first settings that fit, from those of the Trainer's mixed precision down."""
    has_transformers = importlib.util.find_spec("transformers") is not None
    precision = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[options.precision]
    memory = torch.cuda.mem_get_info()[0] if options.device == "cuda" else float("inf")
    ids = torch.randint(shape.vocabulary, (options.rows, options.tokens), device=options.device)
    loop, make = ("transformers", transformers_model) if has_transformers else ("plain torch", plain_model)
    for weights in (torch.float32, precision):
        if 4 * weights.itemsize * shape.parameters() > memory:  # With gradients and two moments.
            continue
        for rows, recompute in ((min(4, options.rows), False), (1, False), (1, True)):
            gc.collect()
            torch.cuda.empty_cache()
            try:
                speed = tokens_per_second(
                    partial(make, shape, weights, recompute), list(ids.split(rows)), options.steps, precision
                )
            except torch.OutOfMemoryError:
                continue
            state = "fp32 state" if weights == torch.float32 else f"{options.precision} state, no fp32 masters"
            return {"speed": speed, "loop": f"{loop}, {state}, {rows} rows at a time{', recomputing' * recompute}"}
    return {"speed": None, "loop": f"{loop} does not fit"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--device", required=True)
    parser.add_argument("--precision", required=True)
    for count in ("rows", "tokens", "steps"):
        parser.add_argument(f"--{count}", type=int, required=True)
    options = parser.parse_args()
    for name in options.shapes:
        print(json.dumps({"shape": name, **measure(SHAPES[name], options)}), flush=True)


if __name__ == "__main__":
    main()
