"""The engine against one-process PyTorch, on two ranks. The last check leaves it unusable."""

import argparse
import copy
import gc
import json
import math
import random
import re
import shutil
import types
import weakref
from pathlib import Path

import deepspeed
import harness
import models
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.utils import safe_get_full_grad, safe_get_full_optimizer_state
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from harness import check, folder, raises, told, variables
from models import Plain, assert_alike, config, masters, micro_batches, start, train
from torch import nn
from torch.testing import assert_close

STAGES = (0, 1, 2, 3)
Gathered = deepspeed.zero.GatheredParameters


def follows_pytorch(model, stage, make_optimizer=models.adamw):
    engine, twin = start(model, stage, make_optimizer)
    train(engine, range(3))
    twin.train(range(3))
    assert_alike(engine, twin)
    assert_close(engine.get_global_grad_norm(), twin.norm, rtol=1e-4, atol=0)
    return engine, twin


@check(model=models.TRAPS, stage=(2, 3))
def trap(model, stage):
    follows_pytorch(model(), stage)


@check(stage=STAGES, tier=("", "host", "disk"))
def placement(stage, tier):
    with variables(offload=tier, offload_dir=folder() / "offload"), told() as messages:
        follows_pytorch(models.FrozenBlock(), stage)
    if dist.get_rank() == 0:
        sizes = re.search(r"optimizer state(.*)", messages.getvalue())[1]
        assert [size != "-" for size in re.split(r"\s\s+", sizes.strip())] == [tier == x for x in ("", "host", "disk")]


@check(stage=(0, 1, 2))
def ranks_may_differ_below_stage_3(stage):
    follows_pytorch(models.DifferentOrders(), stage)


@check()
def ranks_may_differ_within_a_leaf():
    model = models.DifferentOrders()
    deepspeed.utils.set_z3_leaf_modules(model, [models.DifferentOrders])
    follows_pytorch(model, 3)


@check()
def parameter_of_several_groups():
    model = Plain()
    model.blocks[1] = nn.Sequential(nn.Linear(16, 2300), nn.Linear(2300, 2001), nn.Linear(2001, 16))
    follows_pytorch(model, 3, lambda model: torch.optim.SGD(model.parameters(), 0.1))


OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
    "coupled_adam": lambda model: torch.optim.Adam(model.parameters(), 1e-2, eps=1e-4, weight_decay=0.1),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.1, lr_decay=0.1, initial_accumulator_value=0.1),
    "nadam": lambda model: torch.optim.NAdam(model.parameters(), 1e-2, eps=1e-4),
    "cpu_adam": lambda model: DeepSpeedCPUAdam(model.parameters(), 1e-2, eps=1e-4, weight_decay=0.1),
}


@check(name=OPTIMIZERS, stage=(1, 3))
def optimizer(name, stage):
    engine, twin = follows_pytorch(models.UnusedParameters(), stage, OPTIMIZERS[name])
    engine.save_checkpoint(folder() / "optimizers")
    engine, _ = start(models.UnusedParameters(), 3 - stage, OPTIMIZERS[name])
    engine.load_checkpoint(folder() / "optimizers")
    train(engine, [3])
    twin.train([3])
    assert_alike(engine, twin)


@check()
def optimizer_keeps_its_earlier_state():
    model, twin = Plain(), Plain()
    twin.load_state_dict(model.state_dict())
    own, twin = models.Twin(model, models.adamw(model)), models.Twin(twin, models.adamw(twin))
    own.train([0])
    engine = deepspeed.initialize(model=model, optimizer=own.optimizer, config=config(2))[0]
    train(engine, [1])
    twin.train([0, 1])
    assert_alike(engine, twin)


@check()
def optimizer_that_is_not_elementwise_is_refused():
    model = Plain()
    with raises(NotImplementedError, "does not offer the optimizer Adafactor"):
        start(model, 3, lambda model: torch.optim.Adafactor(model.parameters()))
    assert model.first.weight.shape == (16, 16)


class Counting(torch.optim.Optimizer):
    """Counts its steps in the group, as Apex's do, or in a dictionary of its own."""

    def __init__(self, model, place):
        super().__init__(model.parameters(), {"lr": 0.1})
        self.place = place

    def step(self):
        for group in self.param_groups:
            counts = {"group": group, "attribute": vars(self), "state": self.state}[self.place]
            counts["count"] = counts.get("count", 0) + 1
            for parameter in group["params"]:
                parameter.data -= group["lr"] / counts["count"] * parameter.grad


@check(place=("group", "attribute", "state"))
def optimizer_whose_count_would_be_lost_is_refused(place):
    with raises(NotImplementedError, "Counting, which keeps 'count'"):
        start(Plain(), 2, lambda model: Counting(model, place))


@check()
def second_optimizer_gets_the_mean_at_stage_0():
    engine, twin = start(
        models.OneRankSkipsALayer(), 0, lambda model: torch.optim.SGD(model.last.parameters(), 0.1), gradient_clipping=0
    )
    train(engine, [0])
    twin.backward(0)
    assert_close(*([value.grad for value in model.blocks.parameters()] for model in (engine, twin.model)))


@check(stage=(1, 3), precision=("fp32", "fp16"))
def one_loss_trains_two_engines(stage, precision):
    dtype, tolerance = (torch.float16, 2e-3) if precision == "fp16" else (torch.float32, 1e-6)
    parts = [nn.Linear(16, 16), Plain()]
    twin = copy.deepcopy(nn.ModuleList(parts))
    first, second = (
        start(part, stage, fp16={"enabled": precision == "fp16", "loss_scale": scale})[0]
        for part, scale in zip(parts, (16, 128), strict=True)
    )
    for batch in micro_batches(0, dist.get_rank()):
        second.backward(second(first(batch.to(dtype))))
    for batch in (batch for rank in range(2) for batch in micro_batches(0, rank)):
        (twin[1](twin[0](batch)) / 4).backward()
    assert_close(safe_get_full_grad(first.weight), twin[0].weight.grad, rtol=0, atol=tolerance)


@check(stage=(0, 3))
def script_counts_the_micro_batches(stage):
    engine, twin = start(Plain(), stage, managed_gradient_accumulation=False)
    for step in range(2):
        for batch in micro_batches(step, dist.get_rank()):
            engine.backward(engine(batch))
        engine.step()
    twin.train(range(2))
    assert_alike(engine, twin)


@check()
def schedules_of_the_file():
    expected = {
        "WarmupLR": ({"warmup_max_lr": 1}, [0, 0, 0.5, 0.7925, 1, 1, 1, 1]),
        "WarmupDecayLR": ({"warmup_max_lr": 1, "total_num_steps": 8}, [0, 0, 0.5, 0.7925, 1, 1, 0.75, 0.5]),
        "WarmupCosineLR": ({"total_num_steps": 8}, [0, 0, 0.5, 0.7925, 1, 0.8536, 0.5, 0.1465]),
    }
    for name, (parameters, rates) in expected.items():
        scheduler = {"type": name, "params": {"warmup_num_steps": 4, **parameters}}
        settings = config(0, optimizer={"type": "Adam", "params": {"lr": 1}}, scheduler=scheduler)
        engine, _, _, schedule = deepspeed.initialize(model=Plain(), config=settings)
        for rate in rates:
            assert math.isclose(engine.get_lr()[0], rate, abs_tol=1e-4), name
            schedule.step()


@check(stage=STAGES, precision=("bf16", "fp16"))
def sixteen_bits(stage, precision):
    """Against PyTorch in the same type, with fp32 masters."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    scale = 256 if precision == "fp16" else 1
    engine, twin = start(models.FrozenBlock(), stage, **{precision: {"enabled": True, "loss_scale": scale}})
    for step in range(2):
        narrow = copy.deepcopy(twin.model).to(dtype)
        # Two masters that differ in their last bit may round apart, and the step would then differ by far more.
        narrow.load_state_dict(models.masters(engine), strict=False)
        train(engine, [step])
        pairs = [
            pair for pair in zip(twin.model.parameters(), narrow.parameters(), strict=True) if pair[0].requires_grad
        ]
        for wide, _ in pairs:
            wide.grad = torch.zeros_like(wide)
        for batch in (batch for rank in range(2) for batch in micro_batches(step, rank)):
            gradients = torch.autograd.grad(narrow(batch.to(dtype)) / 2 * scale, [value for _, value in pairs])
            for (wide, _), gradient in zip(pairs, gradients, strict=True):
                wide.grad += gradient.float() / (2 * scale)
        nn.utils.clip_grad_norm_(twin.model.parameters(), 0.5)
        twin.optimizer.step()
    for value in twin.model.parameters():
        value.data = value.data if value.requires_grad else value.data.to(dtype).float()
    assert_alike(engine, twin)


@check()
def fp16_lowers_its_scale_without_failing():
    engine, _ = start(Plain(), 3, fp16={"enabled": True, "initial_scale_power": 24, "hysteresis": 1})
    with told():
        train(engine, range(12))
    assert 4 <= engine.skipped_steps < 12
    assert engine.optimizer.loss_scale == 2 ** (24 - engine.skipped_steps)
    with raises(RuntimeError, "the loss must be scaled"):
        engine(micro_batches(0, 0)[0].half()).backward()


@check(stage=(1, 3), model=(Plain, models.CalledTwiceReentrant))
def plain_backward(stage, model):
    engine, twin = start(model(), stage)
    for batch in micro_batches(0, dist.get_rank()):
        engine.optimizer.zero_grad()
        engine(batch).backward()
        gradient = safe_get_full_grad(engine.blocks[1].up.weight)
        engine.step()
    twin.backward(0)
    assert_close(gradient, twin.model.blocks[1].up.weight.grad)
    twin.train([0])
    assert_alike(engine, twin)
    moment = safe_get_full_optimizer_state(engine.first.weight, "exp_avg")
    assert_close(moment, twin.optimizer.state[twin.model.first.weight]["exp_avg"])


@check(tier=("", "host"))
def script_clips_and_edits_gradients_at_stage_0(tier):
    with variables(offload=tier), told():
        engine, twin = start(models.UnusedParameters(), 0, gradient_accumulation_steps=1, gradient_clipping=0)
        for step in range(2):
            for batch in micro_batches(step, dist.get_rank()):
                engine.backward(engine(batch) / 2)
            twin.backward(step)
            for model in () if tier else (engine.module, twin.model):
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                model.first.bias.grad = None
                model.last.weight.grad = -model.last.weight.grad
            engine.step()
            twin.optimizer.step()
    assert_alike(engine, twin)
    engine.first.bias.grad = torch.ones(16)
    with raises(NotImplementedError, "set by hand"):
        engine.step()


@check()
def compiled_below_stage_3():
    engine, twin = start(Plain(), 2)
    engine.compile(backend="eager")
    train(engine, range(2))
    twin.train(range(2))
    assert_alike(engine, twin)


@check()
def gradient_passes_through_an_engine_without_an_optimizer():
    twin = Plain()
    engine = deepspeed.initialize(model=copy.deepcopy(twin).requires_grad_(False), config=config(3))[0]
    batches = [micro_batches(0, 0)[0].requires_grad_() for _ in range(2)]
    for model, batch in zip((engine, twin), batches, strict=True):
        model(batch).backward()
    assert_close(batches[0].grad, batches[1].grad)
    assert engine.first.weight.numel() == 0


@check()
def two_forwards_and_a_penalty_outside_the_model():
    engine, twin = start(Plain(), 3, gradient_accumulation_steps=1)
    engine.backward(sum(map(engine, micro_batches(0, dist.get_rank()))) / 2 + engine.blocks[2].up.weight.square().sum())
    engine.step()
    twin.backward(0)
    twin.model.blocks[2].up.weight.square().sum().backward()
    nn.utils.clip_grad_norm_(twin.model.parameters(), 0.5)
    twin.optimizer.step()
    assert_alike(engine, twin)
    assert all(value.numel() == 0 for value in engine.parameters())


@check(stage=(2, 3))
def buffers_are_each_ranks_own(stage):
    model = Plain()
    model.blocks.append(nn.BatchNorm1d(5))
    engine, twin = start(model, stage)
    for batch in micro_batches(0, dist.get_rank()):
        twin.model(batch)
    train(engine, [0])
    engine.save_checkpoint(folder() / "buffers")
    model.blocks[4].reset_running_stats()
    engine.load_checkpoint(folder() / "buffers")
    assert_close(model.blocks[4].running_mean, twin.model.blocks[4].running_mean)


@check()
def ranks_run_for_different_lengths_while_all_is_gathered():
    engine, twin = follows_pytorch(Plain(), 3)
    batch = micro_batches(9, 0)[0]
    with Gathered(engine.parameters()), torch.inference_mode():
        for _ in range(1 + 2 * dist.get_rank()):
            assert_close(engine(batch), twin.model(batch))
    with torch.inference_mode():
        assert_close(engine(batch), twin.model(batch))
    train(engine, [3])
    twin.train([3])
    assert_alike(engine, twin)


@check(stage=(2, 3))
def edits_last_in_bf16(stage):
    engine, _ = start(Plain(), stage, lambda model: torch.optim.AdamW(model.parameters(), lr=0), bf16={"enabled": True})
    expected = masters(engine)
    expected["blocks.1.up.weight"][0] = 3
    with Gathered(set(engine.blocks[1].parameters()), modifier_rank=1):
        if stage < 3 or dist.get_rank() == 1:
            engine.blocks[1].up.weight.data[0] = 3
        kept = engine.blocks[1].up.weight.data
    train(engine, [0])
    assert_close(masters(engine), expected, rtol=0, atol=0)
    assert kept[1].isfinite().all()


@check(stage=(0, 1, 2), tier=("", "host"))
def edits_through_data_last_in_bf16(stage, tier):
    with variables(offload=tier), told():
        engine, _ = start(
            Plain(), stage, lambda model: torch.optim.AdamW(model.parameters(), 0), bf16={"enabled": True}
        )
        expected, kept = masters(engine), engine.last.weight.data.view(-1)
        for step in range(2):
            engine.blocks[1].up.weight.data[step].fill_(3)
            kept[step] = 5
            expected["blocks.1.up.weight"][step], expected["last.weight"][0, step] = 3, 5
            train(engine, [step])
    assert_close(masters(engine), expected, rtol=0, atol=0)


@check()
def edit_through_data_between_forward_and_backward_is_no_error():
    engine, twin = start(Plain(), 2, gradient_accumulation_steps=1, gradient_clipping=0)
    for model in (engine, twin.model):
        loss = model(micro_batches(0, 0)[0])
        model.last.weight.data.mul_(2)
        loss.backward()
    assert_close(safe_get_full_grad(engine.first.weight), twin.model.first.weight.grad)


@check(stage=(2, 3))
def edit_through_data_that_autograd_has_saved_is_no_error(stage):
    class Saves(Plain):
        def body(self, x, side):
            weight = self.blocks[0].norm.weight
            x = x * weight.data * weight.data[0]
            weight.data.clamp_(-2, 2)
            return super().body(x, side)

    follows_pytorch(Saves(), stage)


@check()
def copies_kept_from_a_gather_are_the_scripts_own():
    engine, twin = start(Plain(), 3)
    with Gathered(engine.parameters()):
        kept = [engine.first.weight.data, *engine.module.state_dict().values()]
    for step in range(2):
        engine.module.state_dict()
        for values in kept:
            values.mul_(0.5)
        train(engine, [step])
    twin.train(range(2))
    assert_alike(engine, twin)


@check()
def moving_a_sharded_model_is_no_edit():
    engine, twin = start(Plain(), 3)
    engine.module.to(engine.device).bfloat16().float()
    for value in engine.parameters():
        value.data = value.data.contiguous()
    train(engine, [0])
    twin.train([0])
    assert_alike(engine, twin)


@check()
def edit_lasts_when_a_neighbour_is_set():
    engine, _ = start(Plain(), 2, bf16={"enabled": True})
    engine.blocks[1].up.weight.data.fill_(3)
    deepspeed.utils.safe_set_full_fp32_param(engine.blocks[1].up.bias, torch.ones(48))
    assert (masters(engine)["blocks.1.up.weight"] == 3).all()


EDITS = {
    "data": lambda weight: weight.data.clamp_(-0.01, 0.01),
    "detached": lambda weight: weight.detach().clamp_(-0.01, 0.01),
    "itself": lambda weight: weight.clamp_(-0.01, 0.01),
    "view": lambda weight: weight.view(-1).clamp_(-0.01, 0.01),
    "assigned": lambda weight: setattr(weight, "data", weight.data.clamp(-0.01, 0.01)),
}


@check(edit=EDITS, then=("forward", "save"))
def edit_of_a_sharded_parameter_is_refused(edit, then):
    engine, _ = follows_pytorch(Plain(), 3)
    with torch.no_grad():
        EDITS[edit](engine.blocks[2].up.weight)
    with raises(RuntimeError, r"blocks\.2\.up\.weight was changed in place while it was sharded.*GatheredParameters"):
        train(engine, [3]) if then == "forward" else engine.save_checkpoint(folder() / "edited")


@check()
def edit_after_init_is_named():
    with deepspeed.zero.Init(config_dict_or_path=config(3)):
        model = Plain()
    model.last.weight.data.zero_()
    with told() as messages:
        deepspeed.initialize(model=model, config=config(3))
    assert ("a change to last.weight had no effect" in messages.getvalue()) == (dist.get_rank() == 0)


@check()
def replaced_data_is_trained_below_stage_3():
    engine, twin = start(Plain(), 2)
    for model in (engine.module, twin.model):
        model.first.weight.data = torch.eye(16)
    train(engine, range(2))
    twin.train(range(2))
    assert_close(engine.first.weight, twin.model.first.weight)


class Initialised(models.Attention):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.last = nn.Linear(16, 1)
        row = self.first.weight.data[2]
        nn.init.normal_(self.last.weight, std=self.first.weight.shape[0] ** -0.5)
        self.spare = nn.Linear(5, 5)
        row.zero_()
        self.scale.data.mul_(2)

    def body(self, x, side):
        return super().body(x, side) * self.temperature


@check(stage=(2, 3))
def init_builds_the_model_of_rank_0(stage):
    twin = Initialised()
    torch.manual_seed(dist.get_rank())
    with deepspeed.zero.Init(config_dict_or_path=config(3)):
        model = Initialised()
    assert all(value.shape == (0,) and isinstance(value, nn.Parameter) for value in model.parameters())
    assert (model.first.weight.ds_shape, model.first.weight.ds_numel) == ((16, 16), 256)
    with Gathered([model.last.bias, torch.ones(1), model.last.bias], modifier_rank=1):
        model.last.bias.data.fill_(dist.get_rank())
    twin.last.bias.data.fill_(1)
    engine = deepspeed.initialize(model=model, optimizer=models.adamw(model), config=config(stage))[0]
    twin = models.Twin(twin, models.adamw(twin))
    assert_alike(engine, twin, tolerance=0)
    train(engine, range(2))
    twin.train(range(2))
    assert_alike(engine, twin)


@check(stage=(2, 3))
def second_engine_takes_over(stage):
    first = deepspeed.initialize(model=Plain(), config=config(stage))[0]
    torch.manual_seed(0)
    twin = Plain()
    second = deepspeed.initialize(model=first.module, optimizer=models.adamw(first.module), config=config(3))[0]
    twin = models.Twin(twin, models.adamw(twin))
    train(second, range(2))
    twin.train(range(2))
    assert_alike(second, twin)
    with raises(RuntimeError, "a later deepspeed.initialize"):
        first(torch.ones(1))


@check(stage=(2, 3))
def engine_goes_with_its_model(stage):
    engine, _ = follows_pytorch(Plain(), stage)
    if stage == 2:
        assert_close(copy.deepcopy(engine.module)(torch.ones(1, 1, 16)), engine(torch.ones(1, 1, 16)))
    state = weakref.ref(engine._state)
    del engine
    gc.collect()
    assert state() is None


@check()
def unfreezing_is_refused():
    engine, _ = start(models.FrozenBlock(), 2, lambda model: torch.optim.AdamW(model.parameters()))
    engine.blocks[1].requires_grad_(True)
    with raises(RuntimeError, "blocks.1.norm.weight is to be trained now"):
        train(engine, [0])


@check(stage=(0, 3))
def steps_that_are_not_finite(stage):
    engine, twin = start(Plain(), stage)
    poison = [1.0]
    engine.blocks[2].norm.register_forward_pre_hook(lambda module, inputs: inputs[0] * poison[0])
    poison[0] = math.inf if dist.get_rank() == 1 else 1.0
    with told() as messages:
        train(engine, [7, 8])
        assert engine.optimizer.overflow
        bad, poison[0] = poison[0], 1.0
        train(engine, [0])
        poison[0] = bad
        with raises(FloatingPointError, r"3 steps in a row.*input of blocks\.2\.norm \(LayerNorm\), on rank 1"):
            train(engine, range(3))
    assert ("step 2 is skipped: the loss is not finite" in messages.getvalue()) == (dist.get_rank() == 0)
    twin.train([0])
    assert_alike(engine, twin)


def sizes_in(line):
    units = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
    return [float(number) * units[unit] if unit else 0 for number, unit in re.findall(r"([\d.]+) (\w*B)|-", line)]


def rows_of(table):
    return {line[2:26].strip(): sizes_in(line[26:]) for line in table.splitlines()[2:10]}


@check(stage=(1, 3))
def only_the_shortfall_is_offloaded(stage):
    """Rank 0 alone is short of memory, and its batch grows in the middle of a step."""
    model = Plain()
    model.blocks.append(nn.Sequential(*(nn.Linear(*shape) for shape in ((16, 512), (512, 1024), (1024, 16)))))
    for _ in range(2):  # The first product of a size takes memory for good.
        with told() as messages:
            train(start(copy.deepcopy(model), stage)[0], [0])
    limit = int(rows_of(messages.getvalue()).get("total", [2**30])[0]) - 2**20
    with variables(device_memory=f"{limit},1GiB", host_memory="60MiB", offload_dir=folder()), told() as messages:
        engine, twin = start(model, stage, lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
        train(engine, [0])
        table = messages.getvalue()
        for micro, length in enumerate((5, 200)):
            engine.backward(engine(micro_batches(1, dist.get_rank(), length)[micro]))
            engine.step()
    twin.train([0])
    twin.optimizer.zero_grad()
    for rank in range(2):
        for micro, length in enumerate((5, 200)):
            (twin.model(micro_batches(1, rank, length)[micro]) / 4).backward()
    nn.utils.clip_grad_norm_(twin.model.parameters(), 0.5)
    twin.optimizer.step()
    assert_alike(engine, twin)
    if dist.get_rank() == 0:
        rows = rows_of(table)
        assert "are an estimate" in table
        assert min(rows["optimizer state"][:2]) > 0, table
        assert rows["weights"][1:] == rows["gradients"][1:] == [0, 0], table
        assert 0.99 * limit < rows["total"][0] <= 1.01 * limit, table
        assert "a new plan for rank 0, for a larger batch" in messages.getvalue()


class Cached(Plain):
    def forward(self, x, side=0, cache=None):
        return super().forward(x, side)


def cache_of(elements):
    return types.SimpleNamespace(keys=torch.zeros(()).expand(elements))


@check()
def cache_is_not_taken_for_a_larger_batch():
    with variables(device_memory="64MiB", host_memory="64MiB"):
        engine, _ = follows_pytorch(Cached(), 3)
        with told() as messages, torch.no_grad():
            for elements in (0, 2**30, 2**30 + 1):
                engine(micro_batches(0, 0)[0], cache=cache_of(elements))
    assert messages.getvalue() == ""


@check()
def room_that_a_larger_batch_did_not_need_is_given_back():
    model = Cached()
    model.blocks.append(nn.Sequential(nn.Linear(16, 2**14), nn.Linear(2**14, 16)))
    with variables(device_memory="64MiB", host_memory="64MiB"), told() as messages:
        engine, twin = start(model, 1, lambda model: torch.optim.SGD(model.parameters(), 0.1))
        for batch, elements in zip(micro_batches(0, dist.get_rank()), (1, 2**30), strict=True):
            engine.backward(engine(batch, cache=cache_of(elements)))
            engine.step()
    twin.train([0])
    assert_alike(engine, twin)
    if dist.get_rank() == 0:
        _, last_table = messages.getvalue().split("for a larger batch")[1].split("shardfit's plan")
        assert rows_of(last_table)["optimizer state"][1:] == [0, 0], last_table


def resident():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@check()
def large_tensors_keep_their_values_and_leave_no_holes():
    """Small ones that outlive them pin the holes in malloc's heap, as autograd's nodes do."""
    start(Plain(), 3)
    chance, before, live, small, peak = random.Random(0), resident(), {}, [], 0
    for number in range(600):
        slot = chance.randrange(12)
        if slot in live:
            value, values = live.pop(slot)
            assert values.min() == values.max() == value
            del values
        size = chance.choice((2**17, 2**19, 2**20)) + number * chance.randrange(2000)
        live[slot] = number, torch.full((size,), float(number))
        small.append(torch.ones(1000))
        peak = max(peak, sum(values.nbytes for _, values in live.values()))
        assert resident() - before < peak * 17 / 16 + 2**23
    (batch,) = torch.utils.data.DataLoader([live[0][1]], num_workers=1)
    assert batch.min() == batch.max() == live[0][0]


@check()
def state_that_cannot_fit_is_refused():
    with variables(device_memory="10KiB"), raises(MemoryError, "needs .* on the device before any activations"):
        start(Plain(), 2)


@check(stage=STAGES)
def checkpoint_for_other_ranks(stage):
    """resume_checks.py goes on from these."""
    engine, twin = start(models.TiedAcrossBlocks(), stage)
    root = folder() / f"stage{stage}"
    assert engine.load_checkpoint(root) == (None, None)
    train(engine, range(2))
    assert engine.save_checkpoint(root, client_state={"arguments": argparse.Namespace(seed=3)})
    assert (root / "latest").read_text() == "global_step2"
    assert engine.save_16bit_model(root)
    dist.barrier()
    twin.train(range(2))
    assert_close(get_fp32_state_dict_from_zero_checkpoint(root), twin.model.state_dict())
    assert_close(torch.load(root / "pytorch_model.bin"), twin.model.state_dict())


class SavesOnlyItsHead(Plain):
    """As TRL's value head does over an adapter."""

    def state_dict(self, **options):
        return self.last.state_dict(prefix="last.", **options)


@check()
def gathered_model_has_all_that_deepspeed_gives():
    model = SavesOnlyItsHead()
    model.first.register_buffer("kept", torch.ones(2))
    model.first.register_buffer("passing", torch.ones(2), persistent=False)
    engine, twin = start(model, 3)
    weights = engine._zero3_consolidated_16bit_state_dict()
    if dist.get_rank() == 0:
        assert_close(weights, nn.Module.state_dict(twin.model))


@check()
def parameter_that_is_not_sharded_answers_trl():
    model = Plain()
    model.first.codes = nn.Parameter(torch.ones(4, dtype=torch.uint8), requires_grad=False)
    start(model, 3)
    assert model.first.codes.ds_status == deepspeed.zero.ZeroParamStatus.AVAILABLE
    assert all(value.ds_active_sub_modules == set() for value in model.parameters())


@check()
def checkpoint_is_whole_or_refused():
    engine, _ = start(models.FrozenBlock(), 3)
    root, first = folder() / "damaged", dist.get_rank() == 0
    (root / "tag").mkdir(parents=True, exist_ok=True)
    (root / "tag/notes.txt").touch()
    engine.save_checkpoint(root, "tag")
    train(engine, [0])
    engine.save_checkpoint(root, "tag", exclude_frozen_parameters=True)
    saved = masters(engine)
    train(engine, [1])
    with raises(Exception, "pickle|lambda"):
        engine.save_checkpoint(root, "tag", client_state={"bad": None if first else lambda: 0})
    dist.barrier()
    (own,) = (root / "tag").glob("shardfit-*")
    assert (root / "tag/notes.txt").exists()
    with raises(RuntimeError, "It lacks blocks.1.down.bias"):
        engine.load_checkpoint(root)
    engine.load_checkpoint(root, load_module_strict=False)
    assert_close(masters(engine), saved, rtol=0, atol=0)

    if first:
        shutil.copytree(own, root / "unfinished" / own.name)
        with (own / "shardfit/state-00001.safetensors").open("r+b") as file:
            file.seek(-2, 2)
            file.write(b"no")
    with raises(RuntimeError, "state-00001.safetensors is missing, or has changed"):
        engine.load_checkpoint(root, load_module_strict=False)
    with raises(Exception, "never completed"):
        engine.load_checkpoint(root, "unfinished")


@check()
def configuration_and_data_from_arguments():
    path = folder() / f"config{dist.get_rank()}.json"
    path.write_text(
        "\ufeff// Typed by hand.\r\n"
        + json.dumps(config(1, optimizer={"type": "SGD", "params": {"lr": 1}}))[:-1]
        + ",}"
    )
    arguments = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args(["--deepspeed_config", str(path)])
    engine, optimizer, loader, _ = deepspeed.initialize(arguments, Plain(), training_data=range(24))
    assert isinstance(optimizer.optimizer, torch.optim.SGD)
    assert engine.config["zero_optimization"]["stage"] == 1
    samples = [None, None]
    dist.all_gather_object(samples, [batch.tolist() for batch in loader])
    assert sorted(x for batches in samples for batch in batches for x in batch) == list(range(24))
    assert len(samples[0][0]) == 3


@check()
def modules_are_replaced_by_name_as_deepspeed_chat_does():
    from deepspeed.compression.helper import recursive_getattr, recursive_setattr

    model = Plain()
    for name in ("first", "blocks.2.up"):
        recursive_setattr(model, name, nn.Sequential(recursive_getattr(model, name), nn.Tanh()))
    assert [type(module[1]) for module in (model.first, model.blocks[2].up)] == [nn.Tanh] * 2
    follows_pytorch(model, 3)


@check()
def what_is_not_offered_is_named():
    from deepspeed.moe.layer import MoE
    from deepspeed.pipe import PipelineModule

    for action, kind, pattern in [
        (lambda: MoE(4), NotImplementedError, r"expert parallelism \(deepspeed.moe.layer.MoE\)"),
        (PipelineModule, NotImplementedError, "pipeline parallelism"),
        (lambda: deepspeed.init_inference(Plain()), NotImplementedError, "init_inference"),
        (lambda: __import__("deepspeed.ops.transformer"), ImportError, "does not offer deepspeed.ops.transformer"),
        (lambda: deepspeed.zero.TiledLinear, AttributeError, "does not offer deepspeed.zero.TiledLinear"),
        (lambda: start(Plain(), 3, tensor_parallel={"autotp_size": 2}), NotImplementedError, "autotp_size"),
        (lambda: start(Plain(), 3, gradient_cliping=1), ValueError, 'Did you mean "gradient_clipping"'),
        (lambda: start(Plain(), 3, train_micro_batch_size_per_gpu=4), ValueError, "4 x 2 x 2"),
        (lambda: start(Plain(), 4), ValueError, "stage: expected a whole number from 0 to 3"),
    ]:
        with raises(kind, pattern):
            action()


@check()
def different_orders_stop_before_any_update():
    engine, _ = start(models.DifferentOrders(), 3)
    with raises(RuntimeError, r"diverged.*rank 0 gathers blocks\.1 .*, but rank 1 gathers blocks\.2 "):
        train(engine, [0])
    assert engine.global_steps == 0


if __name__ == "__main__":
    harness.main()
