"""An ordinary DeepSpeed script: a small transformer learns to reverse a row of digits, from its last checkpoint."""

import argparse

import deepspeed
import torch
from torch import nn

DIGITS, LENGTH, WIDTH = 10, 8, 64
CONFIG = {
    "train_batch_size": 96,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
    "zero_optimization": {"stage": 3},
}


class Reverser(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.digits = nn.Embedding(DIGITS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 128, 0, batch_first=True) for _ in range(2))
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        states = self.digits(rows) + self.positions
        for layer in self.layers:
            states = layer(states)
        return nn.functional.cross_entropy(self.head(states).transpose(1, 2), rows.flip(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--local_rank", type=int)
    steps = parser.parse_args().steps

    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        model = Reverser()
    engine, *_ = deepspeed.initialize(model=model, config=CONFIG)
    engine.load_checkpoint("saves/deepspeed")

    while engine.global_steps < steps:
        torch.manual_seed(engine.global_steps)
        own = torch.randint(DIGITS, (engine.train_batch_size(), LENGTH)).chunk(engine.world_size)[engine.global_rank]
        for rows in own.split(engine.train_micro_batch_size_per_gpu()):
            loss = engine(rows.to(engine.device))
            engine.backward(loss)
            engine.step()
        if engine.global_rank == 0:
            print(f"step {engine.global_steps}: loss {loss.item():.4f}")
    engine.save_checkpoint("saves/deepspeed")


if __name__ == "__main__":
    main()
