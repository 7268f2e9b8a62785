"""Where a rank keeps its state: on the device, but for what the activations leave no room for.

Nothing describes an arbitrary module's activations, and running it twice could change it. So they are measured in the
first forward, while gradients and optimizer state take no memory yet, and an allowance is added for the backward. A
larger batch is planned for in proportion before it runs, and then measured too. A rank does all this by itself.

Only calls of one form are in proportion: of the same module, with the same arguments. Tokens, pixels and the cache that
`generate` passes back take very different activations for each element.
"""

from __future__ import annotations

import dataclasses
import functools
import gc
import math
import os
import shutil
import weakref
from collections.abc import Hashable
from pathlib import Path

import torch
import torch.distributed as dist

from . import _native, comm
from ._native import BLOCK, Kind
from ._state import State

_MARGIN = 1.25  # For workspaces and fragments, and so that not every slightly larger batch needs a plan.
_GPU_SLACK = 512 << 20  # For what CUDA's libraries take later.
_MEASURED_FORWARDS = 8  # Before one backward, at most.
_OFFLOAD_ORDER = (Kind.MOMENTS, Kind.GRADIENTS, Kind.MASTERS, Kind.FROZEN)
_WEIGHTS = (Kind.MASTERS, Kind.FROZEN)
_DEVICE, _HOST, _DISK = range(3)

_Spreads = dict[Kind, list[int]]  # Elements in each tier.
_planners: weakref.WeakSet[Planner] = weakref.WeakSet()


class DoesNotFit(MemoryError):
    """The state needs more memory or disk than there is."""


def _size(count: float) -> str:
    return str(_native.ops().format_bytes(int(count)))


def _limit(variable: str) -> int | None:
    sizes = os.environ.get(variable, "").split(",")
    if sizes == [""]:
        return None
    index = 0 if len(sizes) == 1 else int(os.environ.get("LOCAL_RANK", 0))
    size: int = _native.ops().parse_bytes(sizes[index].strip()) if index < len(sizes) else -1
    if size < 0:
        raise ValueError(f"{variable} is {','.join(sizes)!r}. Give a size such as 24GiB, or one for each local rank.")
    return size


@functools.cache
def _share_of_ram(local_ranks: int) -> int:
    """Read before the first engine takes any. The rest is for the page cache and for other programs."""
    share = int(_native.ops().available_memory() * (0.9 if _native.on_gpu() else 0.8) / local_ranks)
    _native.ops().settle("reads its free memory")
    return share


@dataclasses.dataclass
class _Measurement:
    batches: dict[Hashable, int]  # Elements of the inputs, for each form of call.
    trains: bool
    baseline: int
    last: int
    peak: int = 0
    largest_rise: int = 0  # From one module to the next, in the forward.
    forwards: int = 0


class Planner:
    def __init__(self, state: State, offload_folder: Path | None, local_ranks: int) -> None:
        if _planners:
            gc.collect()  # An engine that the script has dropped holds its memory until then.
        self._state = state
        self._folder = offload_folder
        self._local_ranks = local_ranks
        self._ram = _share_of_ram(local_ranks)
        self._forced = os.environ.get("SHARDFIT_OFFLOAD", "")
        if self._forced not in ("", "host", "disk") or (self._forced == "disk" and offload_folder is None):
            raise ValueError(f"--offload is {self._forced!r}. Give host, or disk together with --offload-dir.")

        self._elements: dict[Kind, int] = {kind: state.native.elements(kind) for kind in _OFFLOAD_ORDER}
        self._all_kinds = _OFFLOAD_ORDER if state.trained else _WEIGHTS
        self._placed: _Spreads = {}
        self._activations = 0
        self._is_settled = False  # Until then `_activations` is only room for the first forward.
        self._has_spoken = False
        # A batch and its activations, with gradients or without, and by the form of the call.
        self._largest: dict[bool, dict[Hashable, tuple[int, int]]] = {False: {}, True: {}}
        self._measurement: _Measurement | None = None
        self._taken_by_others = self._allocated()

        comm._on_all_ranks(lambda: self._fit(self._all_kinds, 0))  # What cannot work ends here.
        self._plan_blindly(_WEIGHTS)
        _planners.add(self)

    def _bytes(self, spreads: _Spreads, tier: int) -> int:
        return sum(self._state.native.bytes(kind, spread)[tier] for kind, spread in spreads.items())

    def _need(self, spreads: _Spreads, tier: int) -> int:
        return self._bytes(spreads, tier) + int([*self._state.native.overhead(), 0][tier])

    def _allocated(self) -> int:
        """What tensors take on the device, without this engine's state."""
        if _native.on_gpu():
            return int(torch.cuda.memory_allocated()) - self._bytes(self._placed, _DEVICE)
        return int(_native.ops().heap_in_use())

    def _room(self) -> list[float]:
        """For this engine and its activations, in each tier."""
        others = [planner for planner in _planners if planner is not self and not planner._state.dissolved]
        taken = [sum(planner._need(planner._placed, tier) for planner in others) for tier in (_DEVICE, _HOST)]
        device_limit, host_limit = _limit("SHARDFIT_DEVICE_MEMORY"), _limit("SHARDFIT_HOST_MEMORY")
        if _native.on_gpu():
            capacity = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - _GPU_SLACK
            device = min(capacity, math.inf if device_limit is None else device_limit) - self._taken_by_others
            host = self._ram
        else:  # Both tiers are the same RAM.
            device = self._ram if device_limit is None else min(self._ram, device_limit)
            host = self._ram if self._forced else self._ram - device
            device -= taken[_DEVICE]
        if host_limit is not None:
            host = min(host, host_limit // self._local_ranks)
        disk = 0
        if self._folder is not None:
            existing = next(folder for folder in (self._folder, *self._folder.absolute().parents) if folder.exists())
            disk = shutil.disk_usage(existing).free // self._local_ranks + self._bytes(self._placed, _DISK)
        return [device, max(host - taken[_HOST], self._need({}, _HOST)), disk]

    def _can_offload(self, kind: Kind) -> bool:
        """Below stage 3 the module computes with the frozen weights, and in fp32 with the masters, where they lie."""
        state = self._state
        return state.stage == 3 or kind not in _WEIGHTS or (kind == Kind.MASTERS and state.dtype != torch.float32)

    def _push_down(self, spreads: _Spreads, tier: int, room: float) -> None:
        for kind in filter(self._can_offload, spreads):
            spread = spreads[kind]
            before, need = list(spread), self._need(spreads, tier)
            each = {Kind.MOMENTS: 8, Kind.FROZEN: self._state.dtype.itemsize}.get(kind, 4)
            while spread[tier] > 0 and (shortfall := self._need(spreads, tier) - room) > 0:  # Offload may take buffers.
                moved = min(spread[tier], math.ceil(shortfall / each / BLOCK) * BLOCK)
                spread[tier] -= moved
                spread[tier + 1] += moved
            if self._need(spreads, tier) >= need and not self._forced:
                spread[:] = before

    def _fit(self, kinds: tuple[Kind, ...], activations: float) -> _Spreads:
        """The activations are an estimate, so they alone never refuse a run."""
        room = self._room()
        spreads = {kind: [self._elements[kind], 0, 0] for kind in _OFFLOAD_ORDER if kind in kinds}
        below = room[_HOST] - self._need({}, _HOST) + room[_DISK] - 4 * 8 * BLOCK
        least = self._need(spreads, _DEVICE) - max(below, 0)  # With the other tiers full.
        self._push_down(
            spreads, _DEVICE, 0 if self._forced else min(max(room[_DEVICE] - activations, least), room[_DEVICE])
        )
        if self._folder is not None:
            self._push_down(spreads, _HOST, 0 if self._forced == "disk" else room[_HOST])

        remedies = (
            "Use more ranks" + (", or stage 3, which shards the weights too." if self._state.stage < 3 else "."),
            "Use more ranks, or give --offload-dir.",
            "Free some space there, or give another --offload-dir.",
        )
        for tier, place in enumerate(("on the device", "in host memory", f"in {self._folder}")):
            if (need := self._need(spreads, tier)) > room[tier]:
                raise DoesNotFit(
                    f"rank {dist.get_rank()} needs {_size(need)} {place} before any activations, and has "
                    f"{_size(max(room[tier], 0))}. {remedies[tier]}"
                )
        return spreads

    def _move_to(self, spreads: _Spreads) -> bool:
        """What gives device memory back goes first."""
        changed = [kind for kind in spreads if spreads[kind] != self._placed.get(kind)]
        for kind in sorted(changed, key=lambda kind: spreads[kind][_DEVICE] - self._placed.get(kind, [0])[_DEVICE]):
            size = sum(self._state.native.bytes(kind, spreads[kind]))
            is_tight = 3 * size > _native.ops().available_memory() / self._local_ranks
            self._state.native.place(kind, spreads[kind], self._folder is not None and is_tight)
            self._placed[kind] = spreads[kind]
        return bool(changed)

    def _plan_blindly(self, kinds: tuple[Kind, ...]) -> None:
        """Before a measurement, half of the device stays free."""
        self._is_settled = False
        self._move_to(self._fit((*kinds, *self._placed), max(self._room()[_DEVICE] / 2, self._activations)))

    def make_room_for_training(self) -> None:
        """For whatever needs gradients or moments before the first forward has ended."""
        if Kind.MOMENTS not in self._placed:
            self._plan_blindly(self._all_kinds)

    def _plan(self, activations: float, trains: bool) -> None:
        kinds = (*(self._all_kinds if trains else _WEIGHTS), *self._placed)
        is_first = not self._is_settled or any(kind not in self._placed for kind in kinds)
        if not is_first and activations <= self._activations:
            return
        self._activations = max(self._activations, math.ceil(activations * _MARGIN))
        room = self._room()[_DEVICE]
        still_fits = not is_first and self._need(self._placed, _DEVICE) + self._activations <= room
        has_moved = not still_fits and self._move_to(self._fit(kinds, self._activations))
        self._is_settled = True

        rank = dist.get_rank()
        if is_first and (has_moved or not self._has_spoken):
            _native.tell(self._table(room))
        elif has_moved or (trains and not is_first):
            offloaded = self._bytes(self._placed, _HOST) + self._bytes(self._placed, _DISK)
            _native.tell(
                f"note: a new plan for rank {rank}, for a larger batch: an estimate of {_size(self._activations)} for "
                f"activations, and {_size(offloaded) if offloaded else 'nothing'} offloaded.",
                on_any_rank=has_moved,
            )
        self._has_spoken = True
        if (shortfall := self._need(self._placed, _DEVICE) + activations - room) > 0:
            _native.tell(
                f"warning: rank {rank} may be {_size(shortfall)} short of device memory, with all offloaded that can "
                "be. Use a smaller micro-batch, or activation checkpointing.",
                on_any_rank=True,
            )

    def _table(self, room: float) -> str:
        state = self._state

        def line(label: str, sizes: list[float]) -> str:
            return f"  {label:<24}" + "".join(f"{_size(size) if size else '-':>12}" for size in sizes)

        def of_kinds(*kinds: Kind) -> list[float]:
            spreads = {kind: spread for kind, spread in self._placed.items() if kind in kinds}
            return [self._bytes(spreads, tier) for tier in range(3)]

        counts = [sum(member.shape.numel() for member in members) for members in (state.members, state.trained)]
        precision = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[state.dtype]
        totals: list[float] = [self._need(self._placed, tier) for tier in range(3)]
        return "\n".join(
            [
                f"shardfit's plan for rank 0 of {dist.get_world_size()}: ZeRO stage {state.stage}, {precision}, "
                f"{counts[0]:,} parameters, {counts[1]:,} of them trained",
                f"  {'':<24}{'device':>12}{'host':>12}{'disk':>12}",
                line("weights", of_kinds(*_WEIGHTS)),
                line("gradients", of_kinds(Kind.GRADIENTS)),
                line("optimizer state", of_kinds(Kind.MOMENTS)),
                line("gathering and staging", [self._need({}, tier) for tier in range(3)]),
                line("activations (estimate)", [self._activations, 0, 0]),
                line("total", [totals[_DEVICE] + self._activations, *totals[_HOST:]]),
                line("available", [max(room, 0)]),
                "  The activations are an estimate, from this batch's forward. A larger batch makes a new plan.",
            ]
        )

    def before_forward(self, form: Hashable, batch: int) -> None:
        trains = torch.is_grad_enabled() and bool(self._state.trained)
        largest = self._largest[trains]
        known, activations = largest.get(form, (-1, 0))
        if (measurement := self._measurement) is not None and measurement.trains == trains:
            measurement.batches[form] = max(batch, measurement.batches.get(form, 0))
        if batch <= known or measurement is not None:
            return
        baseline = self._taken_by_others = self._allocated()
        if known >= 0:
            self._plan(activations * batch / max(known, 1), trains)
        elif self._is_settled and trains and all(batch > other for other, _ in largest.values()):
            self._plan_blindly(_WEIGHTS)
        self._measurement = _Measurement({form: batch}, trains, baseline, last=baseline)

    def sample(self) -> None:
        if (measurement := self._measurement) is not None:
            now = self._allocated()
            measurement.peak = max(measurement.peak, now - measurement.baseline)
            if torch._C._current_graph_task_id() < 0:
                measurement.largest_rise = max(measurement.largest_rise, now - measurement.last)
            measurement.last = now

    def after_forward(self, awaits_backward: bool) -> None:
        if (measurement := self._measurement) is None:
            return
        # A backward holds the gradients of an operation's result and of its input, and those of one bundle.
        state = self._state
        bundles = [sum(member.shape.numel() for member in bundle.members) for bundle in state.bundles if bundle.trained]
        gradients = max(bundles) * state.dtype.itemsize if measurement.trains else 0
        self._record(measurement, measurement.peak + (1 + measurement.trains) * measurement.largest_rise + gradients)
        measurement.forwards += 1
        if not (measurement.trains and awaits_backward) or measurement.forwards == _MEASURED_FORWARDS:
            self._end(measurement)

    def after_backward(self) -> None:
        if (measurement := self._measurement) is not None:
            self._record(measurement, measurement.peak + measurement.largest_rise)
            self._end(measurement)

    def _record(self, measurement: _Measurement, activations: int) -> None:
        largest = self._largest[measurement.trains]
        for form, batch in measurement.batches.items():
            known_batch, known_activations = largest.get(form, (0, 0))
            largest[form] = (max(batch, known_batch), max(activations, known_activations))
        self._plan(activations, measurement.trains)

    def _end(self, measurement: _Measurement) -> None:
        """Gives back the room that a proportion has asked for in vain."""
        self._measurement = None
        measured = max(activations for largest in self._largest.values() for _, activations in largest.values())
        if self._activations > 2 * measured:
            self._activations, self._is_settled = 0, False
            self._plan(measured, measurement.trains)
