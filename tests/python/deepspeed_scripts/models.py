"""Small modules that each use their parameters in a way that hooks tend to miss, and a loop to compare with PyTorch."""

import copy

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 16
SAMPLES = 12  # Of a step: any of 1, 2 and 3 ranks takes them in two micro-batches.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 3 * WIDTH)
        self.down = nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Plain(nn.Module):
    """`side` stands for whatever differs from rank to rank."""

    block = Block

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(self.block() for _ in range(4))
        self.last = nn.Linear(WIDTH, 1)

    def body(self, x, side):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x, side=0):
        return (self.last(self.body(self.first(x), side)).float() - x[..., :1].float()).square().mean()


class TiedAcrossBlocks(Plain):
    def __init__(self):
        super().__init__()
        self.blocks[3].up.weight = self.blocks[0].up.weight


class WeightUsedOutsideItsModule(Plain):
    def body(self, x, side):
        x = x @ self.blocks[2].up.weight[: self.blocks[2].up.weight.shape[1]]
        return super().body(x, side) * self.blocks[0].norm.weight


class Borrower(Block):
    def forward(self, x):
        return super().forward(x) * self.borrowed[0].sigmoid()


class WeightUsedThroughAList(Plain):
    block = Borrower

    def __init__(self):
        super().__init__()
        for i, block in enumerate(self.blocks):
            block.borrowed = [self.blocks[(i + 2) % 4].norm.bias]


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum((0, 1))


class WeightInACustomFunction(Plain):
    def body(self, x, side):
        return super().body(Scale.apply(x, self.blocks[3].norm.weight), side)


class FrozenBlock(Plain):
    def __init__(self):
        super().__init__()
        self.blocks[1].requires_grad_(False)
        self.blocks[2].up.requires_grad_(False)


class UnusedParameters(Plain):
    def __init__(self):
        super().__init__()
        self.blocks[1].spare = nn.Linear(3, 3)
        self.never_called = nn.ModuleList([Block()])


class Skipper(Block):
    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, side):
        return super().forward(self.extra(x) if side else x)


class OneRankSkipsALayer(Plain):
    block = Skipper

    def body(self, x, side):
        for block in self.blocks:
            x = block(x, side)
        return x


class Idler(Block):
    def forward(self, x, side):
        return super().forward(x) if side else x


class OneRankSkipsAllOfABlock(OneRankSkipsALayer):
    block = Idler


class CalledTwice(Plain):
    def call(self, block, x):
        return block(x)

    def body(self, x, side):
        for i in (0, 1, 2, 1, 3, 3):
            x = self.call(self.blocks[i], x)
        return x


class CalledTwiceCheckpointed(CalledTwice):
    def call(self, block, x):
        return checkpoint(block, x, use_reentrant=False)


class CalledTwiceReentrant(CalledTwice):
    def call(self, block, x):
        return checkpoint(block, x, use_reentrant=True)


class TwoBlocksInOneCheckpoint(Plain):
    def body(self, x, side):
        x = checkpoint(lambda x: self.blocks[1](self.blocks[0](x)), x, use_reentrant=False)
        return checkpoint(lambda x: self.blocks[3](self.blocks[2](x)), x, use_reentrant=True)


class Box:
    __slots__ = ("inside",)


class Boxer(Block):
    def forward(self, x):
        box = Box()
        box.inside = {"states": [super().forward(x)]}
        return box


class OutputInACustomObject(Plain):
    block = Boxer

    def body(self, x, side):
        for block in self.blocks:
            x = block(x).inside["states"][0]
        return x


class Router(Block):
    def forward(self, x):
        result = super().forward(x)
        self.balance = self.up(x).square().mean()
        return result


class AuxiliaryLossAsAttribute(Plain):
    block = Router

    def forward(self, x, side=0):
        return super().forward(x) + sum(vars(block).pop("balance") for block in self.blocks)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(9, WIDTH))

    def forward(self, count):
        return self.rows[:count]


class OutputIsAViewOfAWeight(Plain):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(Table() for _ in range(4))

    def body(self, x, side):
        rows = [table(x.shape[1]) for table in self.tables]
        return super().body(x * rows[0] * rows[1] + rows[2] * rows[3], side)


class OutputChangedInPlace(Plain):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True))))


class BlockBypassed(Plain):
    def body(self, x, side):
        for block in self.blocks:
            x = x + block.down(block.up.forward(x))
        return x


class GradientPenalty(Plain):
    def forward(self, x, side=0):
        x = x.clone().requires_grad_()
        loss = super().forward(x)
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


class Recurrent(Plain):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.LSTM(WIDTH, WIDTH, batch_first=True) for _ in range(3))

    def body(self, x, side):
        for block in self.blocks:
            x = block(x)[0]
        return x


class Attention(Plain):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0, batch_first=True)
        self.blocks = nn.ModuleList(
            [nn.TransformerEncoder(layer, 2), nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))]
        )


class GathersInItsForward(Plain):
    def body(self, x, side):
        with deepspeed.zero.GatheredParameters(self.blocks[3].norm.weight):
            x = x * self.blocks[3].norm.weight
        return super().body(x, side)


class ChangesWeightsInItsForward(Plain):
    def __init__(self):
        super().__init__()
        self.blocks[1].requires_grad_(False)

    def body(self, x, side):
        with torch.no_grad():
            self.blocks[1].up.weight.data = self.blocks[1].up.weight.data.clamp(-0.1, 0.1)
            self.blocks[1].down.weight.clamp_(-0.05, 0.05)
        self.blocks[1].up.bias.data[::2].clamp_(-0.05, 0.05)
        return super().body(x, side)


class DifferentOrders(Plain):
    def body(self, x, side):
        for i in (0, 2, 1, 3) if side else range(4):
            x = self.blocks[i](x)
        return x


TRAPS = [
    *(TiedAcrossBlocks, WeightUsedOutsideItsModule, WeightUsedThroughAList, WeightInACustomFunction, FrozenBlock),
    *(UnusedParameters, OneRankSkipsALayer, OneRankSkipsAllOfABlock, CalledTwice, CalledTwiceCheckpointed),
    *(CalledTwiceReentrant, TwoBlocksInOneCheckpoint, OutputInACustomObject, AuxiliaryLossAsAttribute),
    *(OutputIsAViewOfAWeight, OutputChangedInPlace, BlockBypassed, GradientPenalty, Recurrent, Attention),
    *(GathersInItsForward, ChangesWeightsInItsForward),
]


def adamw(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": trained[::2]}, {"params": trained[1::2], "lr": 3e-3, "weight_decay": 0, "betas": (0.8, 0.9)}]
    return torch.optim.AdamW(groups, lr=1e-2, weight_decay=0.1, eps=1e-4)


def config(stage, **others):
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    batch = {"train_batch_size": SAMPLES, "gradient_accumulation_steps": 2}
    return {**batch, "gradient_clipping": 0.5, "zero_optimization": zero, **others}


def micro_batches(step, rank, length=5):
    samples = torch.randn(SAMPLES, length, WIDTH, generator=torch.Generator().manual_seed(step))
    return samples.chunk(dist.get_world_size())[rank].chunk(2)


def start(model, stage, make_optimizer=adamw, **others):
    """An engine, and a twin of the model for PyTorch alone."""
    twin = copy.deepcopy(model)
    engine = deepspeed.initialize(model=model, optimizer=make_optimizer(model), config=config(stage, **others))[0]
    return engine, Twin(twin, make_optimizer(twin))


def train(engine, steps, length=5):
    dtype = next(engine.parameters()).dtype
    for step in steps:
        for batch in micro_batches(step, dist.get_rank(), length):
            engine.backward(engine(batch.to(dtype), side=dist.get_rank()))
            engine.step()


class Twin:
    def __init__(self, model, optimizer):
        self.model = model
        self.optimizer = optimizer

    def backward(self, step, length=5):
        self.optimizer.zero_grad()
        for rank in range(dist.get_world_size()):
            for batch in micro_batches(step, rank, length):
                (self.model(batch, side=rank) / (2 * dist.get_world_size())).backward()

    def train(self, steps, length=5):
        for step in steps:
            self.backward(step, length)
            self.norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            self.optimizer.step()


def masters(engine):
    return {name: deepspeed.utils.safe_get_full_fp32_param(value) for name, value in engine.module.named_parameters()}


def assert_alike(engine, twin, tolerance=1e-5):
    expected = {name: value.detach() for name, value in twin.model.named_parameters()}
    torch.testing.assert_close(masters(engine), expected, atol=tolerance, rtol=0)
