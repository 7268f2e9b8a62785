"""For deepspeed_parts.py. Prints, for each setup, how far the engine's losses are from those of PyTorch alone."""

import contextlib
import json
import os
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

STEPS, SAMPLES, WIDTH = 4, 64, 128
SETUPS = [  # Precision, stage, and where all goes that can be offloaded.
    ("fp32", 0, "host"),
    ("fp32", 1, ""),
    ("bf16", 2, "host"),
    ("fp32", 3, ""),
    ("fp32", 3, "disk"),
    ("fp16", 3, ""),
]


def make_model() -> nn.Module:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(4)]
    blocks[1].requires_grad_(False)
    return nn.Sequential(*blocks)


def loss_of(model: nn.Module, step: int, part: slice) -> torch.Tensor:
    samples = torch.randn(SAMPLES, WIDTH, generator=torch.Generator().manual_seed(step))[part]
    weight = next(model.parameters())
    return (model(samples.to(weight.device, weight.dtype)).float() - 1).square().mean()


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 2e-3, eps=1e-4)


def plain_losses(device: str) -> torch.Tensor:
    model = make_model().to(device)
    optimizer = make_optimizer(model)
    losses = []
    for step in range(STEPS):
        loss = loss_of(model, step, slice(None))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def engine_losses(precision: str, stage: int, folder: str) -> torch.Tensor:
    """With a checkpoint half-way, and on a stream that is not the default one."""
    config: dict[str, Any] = {"train_batch_size": SAMPLES, "gradient_accumulation_steps": 2, "gradient_clipping": 0}
    config["zero_optimization"] = {"stage": stage}
    if precision != "fp32":
        config[precision] = {"enabled": True, "loss_scale": 128}
    losses = []
    with torch.cuda.stream(torch.cuda.Stream()) if torch.cuda.is_available() else contextlib.nullcontext():
        for steps in (range(STEPS // 2), range(STEPS // 2, STEPS)):
            with deepspeed.zero.Init(enabled=stage == 3):
                model = make_model()
            engine, *_ = deepspeed.initialize(model=model, optimizer=make_optimizer(model), config=config)
            if steps.start > 0:
                engine.load_checkpoint(folder)
            for step in steps:
                for micro in range(2):
                    part = slice(2 * dist.get_rank() + micro, None, 2 * dist.get_world_size())
                    losses.append(engine.backward(loss_of(engine, step, part)).detach())
                    engine.step()
            engine.save_checkpoint(folder)
        sums = torch.stack(losses).view(STEPS, 2).sum(1)
        dist.all_reduce(sums)
        return sums.cpu() / dist.get_world_size()


def main() -> None:
    deepspeed.init_distributed()
    expected = plain_losses(deepspeed.get_accelerator().current_device_name()).cpu()
    errors = {}
    for precision, stage, tier in SETUPS:
        os.environ["SHARDFIT_OFFLOAD"] = tier
        losses = engine_losses(precision, stage, os.environ["SHARDFIT_OFFLOAD_DIR"])
        errors[f"{precision}, stage {stage}, on the {tier or 'device'}"] = (losses / expected - 1).abs().max().item()
    if dist.get_rank() == 0:
        print(json.dumps(errors))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
