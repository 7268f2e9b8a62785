"""DeepSpeedEngine, and the optimizer that it hands back."""

from __future__ import annotations

import contextlib
import math
import os
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree

from . import _checkpoints, _native, comm
from ._calls import Calls
from ._checkpoint_files import replace_file
from ._config import Config
from ._guard import Guard
from ._optimizers import optimizer_from
from ._parameters import ZeroParamStatus
from ._planning import Planner
from ._reduction import Reducer
from ._schedules import schedule_from
from ._state import State
from ._units import mark_leaves
from ._update import Updater
from ._utilities import DeepSpeedDataLoader, without_effect

_NORM_EPSILON = 1e-6
_MISSED_GATHER = (
    "A weight was needed in the backward before any output of its module: a result left that module by some other way, "
    "such as a global list. Return it instead, or use stage 2."
)
_NO_OPTIMIZER = (
    "this engine has no optimizer. Pass one to initialize, or name one in the configuration. A Trainer makes such an "
    "engine if evaluate() comes before train(): set eval_on_start instead."
)
_running_scales: list[float] = []  # Of the loss, for each engine.backward() that is running.


class _StageThreeHooks:
    """TRL takes DeepSpeed's hooks off to generate, and puts them back. Ours do nothing while all is gathered."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []
        module.ds_external_parameters = list
        for parameter in module.parameters():  # Quantised ones are not sharded, but TRL asks them too.
            vars(parameter).setdefault("ds_status", ZeroParamStatus.AVAILABLE)
            vars(parameter).setdefault("ds_active_sub_modules", set())

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        """They were never off."""

    _register_hooks_recursively = _register_deepspeed_module


class ZeROOptimizer(torch.optim.Optimizer):
    """The script's optimizer, `optimizer`, only holds the settings. The state is the engine's."""

    def __init__(self, engine: DeepSpeedEngine, optimizer: torch.optim.Optimizer) -> None:
        self._engine = engine
        self.optimizer = optimizer
        self.overflow = False  # The last step was skipped.
        if engine.zero_optimization_stage() == 3:
            self.parameter_offload = _StageThreeHooks(engine.module)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "optimizer"), name)

    @property
    def loss_scale(self) -> float:
        return self._engine._guard.scale

    cur_scale = loss_scale

    @property
    def loss_scaler(self) -> Any:
        return types.SimpleNamespace(cur_scale=self.loss_scale, loss_scale=self.loss_scale)

    @property
    def dynamic_loss_scale(self) -> bool:
        return self._engine._guard.is_dynamic

    def step(self, closure: None = None) -> None:
        self._engine._update()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._engine.zero_grad()

    def backward(self, loss: torch.Tensor, retain_graph: bool = False) -> None:
        self._engine.backward(loss, retain_graph, scale_wrt_gas=False)

    def state_dict(self) -> Any:
        raise _native.NotOffered("optimizer.state_dict()", "engine.save_checkpoint() saves the optimizer's state.")

    def load_state_dict(self, state_dict: Any) -> None:
        raise _native.NotOffered("optimizer.load_state_dict()", "engine.load_checkpoint() loads the optimizer's state.")


class DeepSpeedEngine(nn.Module):
    # The engine logs neither throughput nor events, but scripts report to both.
    tput_timer = types.SimpleNamespace(update_epoch_count=without_effect)
    monitor = types.SimpleNamespace(enabled=False, write_events=without_effect)

    def __init__(
        self,
        model: nn.Module,
        config: Any,
        optimizer: Any = None,
        model_parameters: Any = None,
        training_data: Any = None,
        lr_scheduler: Any = None,
        collate_fn: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        self.module = model
        self._settings = settings = Config(config)
        self.config = settings.values
        local_ranks = comm._connect()
        self.device = _native.device()
        self.global_rank, self.local_rank = dist.get_rank(), comm.get_local_rank()
        self.world_size = self.dp_world_size = dist.get_world_size()
        self.mp_world_size, self.mpu = 1, None
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self.collate_fn = collate_fn
        self._micro_batch, self._accumulation = settings.batch(self.world_size)
        # Set where the caller counts the micro-batches.
        self._boundary: bool | None = None if settings.flag("managed_gradient_accumulation", absent=True) else True
        self._is_scaled = self._has_updated = False
        self._syncs = True
        self._gradient_norm: torch.Tensor | None = None
        settings.tell_of_unused_keys()

        self.client_optimizer = optimizer
        self.basic_optimizer = basic = self._make_optimizer(optimizer, model_parameters)
        optimized = (
            [] if basic is None else [parameter for group in basic.param_groups for parameter in group["params"]]
        )
        mark_leaves(model, settings.get("zero_optimization.leaf_module", {}))
        self._state = state = State(model, optimized, settings.stage, settings.dtype, settings.offload_folder())
        self._planner = Planner(state, settings.offload_folder(), local_ranks)
        state.make_room_for_training = self._planner.make_room_for_training
        state.engine = self
        state.fill()
        self._reducer = Reducer(
            state, self._factor_on_gradients, lambda: self._syncs and self.is_gradient_accumulation_boundary()
        )
        self._calls = Calls(model, state, self._reducer, self._planner)
        self._move_buffers()
        self._guard = Guard(settings, model, self._reducer)

        self.optimizer: Any = _StageThreeHooks(model) if settings.stage == 3 else None
        self.lr_scheduler = lr_scheduler
        self._updater = None
        if basic is not None:
            self._updater = Updater(state, basic)
            self.optimizer = ZeROOptimizer(self, basic)
            if lr_scheduler is None:
                self.lr_scheduler = schedule_from(settings, basic)
            elif callable(lr_scheduler):
                self.lr_scheduler = lr_scheduler(basic)
        self.training_dataloader = None if training_data is None else self.deepspeed_io(training_data)

    def _make_optimizer(self, given: Any, parameters: Any) -> Any:
        if parameters is None:
            parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        if given is None:
            parameters = list(parameters)
            optimizer = optimizer_from(self._settings, parameters) if parameters else None
        else:
            optimizer = given(parameters) if callable(given) else given
        while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):  # accelerate's.
            if isinstance(optimizer, ZeROOptimizer):
                raise ValueError("this optimizer is an earlier engine's, which has its state. Make a new one.")
            optimizer = inner
        if optimizer is not None:
            Updater.check(optimizer)  # While the model is still untouched.
        return optimizer

    def _move_buffers(self) -> None:
        """They keep their types, but for the statistics that torch wants in the type of their layer's weights."""
        self.module.to(self.device)
        for module in self.module.modules():
            if isinstance(module, nn.modules.batchnorm._NormBase) and module.running_mean is not None:
                module.running_mean = module.running_mean.to(self._state.dtype)
                module.running_var = module.running_var.to(self._state.dtype)

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        if name != "module":
            with contextlib.suppress(AttributeError):
                return getattr(self.module, name)
        raise AttributeError(f"neither shardfit's DeepSpeedEngine nor its module has {name!r}")

    @property
    def data_parallel_group(self) -> Any:
        """Not kept, so that its threads end before Python does."""
        return dist.group.WORLD

    def _check_owner(self) -> None:
        if self._state.dissolved:
            raise RuntimeError("a later deepspeed.initialize has taken this engine's parameters. Use that engine.")

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._check_owner()
        settings = self._settings
        if settings.fp16 and settings.flag("fp16.auto_cast"):
            inputs, kwargs = _pytree.tree_map_only(
                torch.Tensor, lambda x: x.half() if x.is_floating_point() else x, (inputs, kwargs)
            )
        if settings.autocast is None and not torch.is_autocast_enabled(self.device.type):
            return self.module(*inputs, **kwargs)
        if settings.autocast is None:
            _native.tell_once(
                "warning: as in DeepSpeed, autocast is off inside the engine. Set torch_autocast or bf16."
            )
        # A cast that autocast keeps would be a whole copy of each weight.
        with torch.autocast(self.device.type, settings.autocast, settings.autocast is not None, cache_enabled=False):
            return self.module(*inputs, **kwargs)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """For a script that calls loss.backward() itself in fp16."""
        self._is_scaled = True
        self._guard.note_loss(loss)
        return loss if self._guard.scale == 1 else loss.float() * self._guard.scale

    def _factor_on_gradients(self) -> float:
        if _running_scales:  # The loss is divided already, perhaps by another engine.
            return self._guard.scale / _running_scales[-1]
        if not self._is_scaled and self._guard.scale != 1:
            raise RuntimeError(
                "in fp16 the loss must be scaled. Call engine.backward(loss), or engine.scale(loss).backward()."
            )
        return 1 / self._accumulation

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True, **unused: Any
    ) -> torch.Tensor:
        self._check_owner()
        if self._updater is None:
            raise RuntimeError(_NO_OPTIMIZER)
        if scale_wrt_gas and self._accumulation > 1:
            loss = loss / self._accumulation
        _running_scales.append(self._guard.scale)
        try:
            with self._calls.backward():
                self.scale(loss).backward(retain_graph=retain_graph)
        except RuntimeError as error:
            if self._state.stage == 3 and "storage of size 0" in str(error):
                raise RuntimeError(_MISSED_GATHER) from error
            raise
        finally:
            _running_scales.pop()
            self._is_scaled = False
        return loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        self._has_updated = False
        if self.is_gradient_accumulation_boundary():
            self._update()
            if self._has_updated and self.lr_scheduler is not None:
                self.lr_scheduler.step(**(lr_kwargs or {}))
        self.micro_steps += 1
        self._is_scaled = False

    def _update(self) -> None:
        self._check_owner()
        if self._updater is None:
            raise RuntimeError(_NO_OPTIMIZER)
        state, groups = self._state, self._updater.groups()
        self._calls.forget_forward()
        self._reducer.take_back_mean()
        self._reducer.refuse_stray_gradients()
        state.adopt_changes()
        state.make_room_for_training()
        try:
            own = [state.native.finish_gradients(self._reducer.is_averaged), self._guard.take_bad_loss()]
            own += [member in self._reducer.used for member in state.trained]
            squares, bad_losses, *users = _native.ops().sum("updates the weights", list(map(float, own)))
            divisor = self._guard.scale * (1 if self._reducer.is_averaged else self.world_size)
            norm = math.sqrt(squares) / divisor
            self._gradient_norm = torch.tensor(norm, device=self.device)
            self.global_steps += 1
            self.global_samples += self.train_batch_size()
            self._has_updated = self._guard.admits(norm, bad_losses > 0, self.global_steps)
            self.optimizer.overflow = not self._has_updated
            self.skipped_steps += not self._has_updated
            if self._has_updated:
                limit = self._settings.clipping
                clipping = min(1.0, limit / (norm + _NORM_EPSILON)) if limit > 0 else 1.0
                used = [
                    member for member, count in zip(state.trained, users, strict=True) if count and member in groups
                ]
                self._updater.apply({member: groups[member] for member in used}, clipping / divisor)
                self.optimizer._opt_called = True
        finally:
            self._reducer.forget_step()
        _native.ops().settle("")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in DeepSpeed, it leaves the micro-batches that step() has counted."""
        if self._updater is not None and self._boundary is None and self.micro_steps % self._accumulation == 0:
            self._reducer.forget_step()
            self._guard.take_bad_loss()

    def is_gradient_accumulation_boundary(self) -> bool:
        return (self.micro_steps + 1) % self._accumulation == 0 if self._boundary is None else self._boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before

    def compile(self, backend: Any = "inductor", compile_kwargs: dict[str, Any] | None = None, **unused: Any) -> None:
        if self._state.stage == 3:
            raise _native.NotOffered("torch.compile at stage 3", "Use stage 2, or leave it out.")
        self.module.compile(**{"backend": backend, **(compile_kwargs or {})})

    def destroy(self) -> None:
        """The model stays usable, and the memory goes with the last reference to it."""

    def empty_partition_cache(self) -> None:
        """Only the planned buffers are kept."""

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[..., Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DeepSpeedDataLoader:
        return DeepSpeedDataLoader(
            dataset,
            batch_size or self._micro_batch,
            sampler=data_sampler or torch.utils.data.DistributedSampler(dataset, shuffle=route == "train"),
            num_workers=2 if num_local_io_workers is None else num_local_io_workers,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=pin_memory and _native.on_gpu(),
            drop_last=self._settings.flag("dataloader_drop_last"),
        )

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        self._check_owner()
        groups = [] if self.basic_optimizer is None else self.basic_optimizer.param_groups
        script = {
            "counts": [self.global_steps, self.global_samples, self.skipped_steps],
            "groups": [{key: value for key, value in group.items() if key != "params"} for group in groups],
            "moments": [] if self._updater is None else list(self._updater.arrays),
            "records": {} if self._updater is None else self._updater.records,
            "loss_scale": self._guard.state() if self._guard.is_dynamic else None,
            "scheduler": None if self.lr_scheduler is None else self.lr_scheduler.state_dict(),
            "client": client_state or {},
        }
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        _checkpoints.save(
            self.module, self._state, Path(save_dir), name, script, save_latest, exclude_frozen_parameters
        )
        return True

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        self._check_owner()
        if custom_load_fn is not None:
            raise _native.NotOffered("load_checkpoint(custom_load_fn=...)")
        folder = _checkpoints.Checkpoint.find(Path(load_dir), tag)
        if folder is None:
            _native.tell(
                f"warning: {load_dir} holds no checkpoint{'' if tag is None else f' {tag}'}, so none is loaded."
            )
            return None, None
        checkpoint = _checkpoints.Checkpoint(folder, self.module, self._state, load_module_strict)
        script = checkpoint.script
        updater = self._updater if load_optimizer_states and not load_module_only and script["groups"] else None
        if updater is not None:
            groups = self.basic_optimizer.param_groups
            if script["moments"] != list(updater.arrays) or len(script["groups"]) != len(groups):
                raise RuntimeError(
                    f"{folder} is of another optimizer: it has {len(script['groups'])} parameter groups and keeps "
                    f"{script['moments']}, but this has {len(groups)} and keeps {list(updater.arrays)}. Pass "
                    "load_optimizer_states=False."
                )
            self._state.make_room_for_training()
        self._reducer.forget_step()
        checkpoint.load(with_moments=updater is not None)

        if updater is not None:
            updater.restore(script["records"], script["groups"])
            if script["loss_scale"] is not None:
                self._guard.restore(script["loss_scale"])
        if not load_module_only:
            self.global_steps, self.global_samples, self.skipped_steps = script["counts"]
            self.micro_steps = self.global_steps * self._accumulation
            if load_lr_scheduler_states and self.lr_scheduler is not None and script["scheduler"] is not None:
                self.lr_scheduler.load_state_dict(script["scheduler"])
        return str(folder), script["client"]

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        self._check_owner()
        return self._state.whole_state_dict(self.module, exclude_frozen_parameters)

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        if self._state.stage == 3 and not self._settings.gathers_on_save:
            _native.tell("warning: no model is saved, because stage3_gather_16bit_weights_on_model_save is not set.")
            return False
        weights = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=exclude_frozen_parameters)
        if dist.get_rank() == 0:
            Path(save_dir).mkdir(parents=True, exist_ok=True)
            replace_file(Path(save_dir) / save_filename, lambda file: torch.save(weights, file))
        return True

    save_fp16_model = save_16bit_model

    def module_state_dict(self, **options: Any) -> Any:
        return self.module.state_dict(**options)

    def get_global_grad_norm(self) -> torch.Tensor | None:
        return self._gradient_norm

    def get_lr(self) -> list[float]:
        return [] if self.basic_optimizer is None else [group["lr"] for group in self.basic_optimizer.param_groups]

    def was_step_applied(self) -> bool:
        return self._has_updated

    def train_batch_size(self) -> int:
        return int(self._micro_batch * self._accumulation * self.world_size)

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation

    def get_batch_info(self) -> tuple[int, int, int]:
        return self.train_batch_size(), self._micro_batch, self._accumulation

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._micro_batch = micro_batch_size

    def set_train_batch_size(self, train_batch_size: int) -> None:
        steps, rest = divmod(train_batch_size, self._micro_batch * self.world_size)
        if rest or steps < 1:
            raise ValueError(
                f"{train_batch_size} is no multiple of {self._micro_batch} samples x {self.world_size} ranks."
            )
        self._accumulation, self.micro_steps = steps, self.global_steps * steps

    def gradient_clipping(self) -> float:
        return self._settings.clipping

    def steps_per_print(self) -> Any:
        return self._settings.get("steps_per_print")

    def wall_clock_breakdown(self) -> bool:
        return False

    def fp16_enabled(self) -> bool:
        return self._settings.fp16

    def bfloat16_enabled(self) -> bool:
        return self._settings.bf16

    def zero_optimization(self) -> bool:
        return self._state.stage > 0

    def zero_optimization_stage(self) -> int:
        return self._state.stage

    def zero_optimization_partition_gradients(self) -> bool:
        return self._state.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self._state.stage == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._settings.gathers_on_save

    def autotp_size(self) -> int:
        return 0
