"""Steps in each stage and tier, for the stand-in for CUDA's libraries. No value means anything there."""

import os

import deepspeed
import torch
from torch import nn

deepspeed.init_distributed("cpu:gloo,cuda:nccl")  # Objects would not survive the card.
for stage, tier in ((0, "host"), (2, ""), (3, ""), (3, "disk")):
    os.environ["SHARDFIT_OFFLOAD"] = tier
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {"stage": stage},
        "optimizer": {"type": "AdamW"},
    }
    engine = deepspeed.initialize(model=model, config=config)[0]
    for rows in (8, 64):
        engine.backward(engine(torch.ones(rows, 64, device=engine.device)).sum())
        engine.step()
    assert engine.global_steps == 2 and model[0].weight.is_cuda
