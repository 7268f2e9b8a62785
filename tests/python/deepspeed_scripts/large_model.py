"""Builds a model of 1 GB under zero.Init, and prints by what share of that this rank's peak of memory rose."""

import re
import sys
from pathlib import Path

import deepspeed
from torch import nn


def resident(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(1024, 8)
        self.mlp = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))


deepspeed.init_distributed()
before = resident("VmRSS")
with deepspeed.zero.Init(config_dict_or_path={"train_batch_size": 4, "zero_optimization": {"stage": 3}}):
    model = nn.Sequential(nn.Embedding(16384, 1024), *(Block() for _ in range(18)), nn.Linear(1024, 16384))
size = 4 * sum(parameter.ds_numel for parameter in model.parameters())
sys.stdout.write(f"{size} {(resident('VmHWM') - before) / size}\n")
