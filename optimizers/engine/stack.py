"""Run a group's stages on one stack of matrices, and keep its state."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from optimizers.engine.collectives import Shard
from optimizers.recipe import Group
from optimizers.schedules import Clock, Schedule, value_at
from optimizers.stage import Backend, RecipeError, Stage, State, Step


class BoundGroup:
    """A group whose learning rate and schedules are 0-d tensors, so that a new value compiles nothing."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.lr, self.stages = torch.zeros((), dtype=torch.float32, device=device), list(map(copy.copy, group.stages))
        self.settings = {self.lr: group.lr}
        for settings in map(vars, self.stages):
            tensors = {key: torch.zeros_like(self.lr) for key, one in settings.items() if isinstance(one, Schedule)}
            self.settings |= {tensor: settings[key] for key, tensor in tensors.items()}
            settings |= tensors

    def set_clock(self, clock: Clock) -> None:
        for tensor, setting in self.settings.items():
            tensor.fill_(value_at(setting, clock))


def upcast(tensor: Tensor, copy: bool = False) -> Tensor:
    return tensor.to(torch.float32 if tensor.is_floating_point() and tensor.itemsize < 4 else tensor.dtype, copy=copy)


def initial_state(stages: Sequence[Stage], weight: Tensor) -> State:
    state: State = {}
    for stage in stages:
        for key, value in stage.init_state(upcast(weight)).items():
            dtype = weight.dtype if key in stage.narrow_state else value.dtype
            state[key] = value.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return state


def where_live(live: Tensor | None, new: Tensor, old: Tensor | float) -> Tensor:
    """None means all."""
    return new if live is None else new.where(live.view([-1] + [1] * (new.ndim - 1)), old)


def working_state(stored: State, live: Tensor | None) -> State:
    return {key: upcast(value, copy=live is not None) for key, value in stored.items()}


def store_state(stored: State, changed: State, live: Tensor | None) -> None:
    for key, value in changed.items():
        if key not in stored or value.shape != stored[key].shape:
            raise RecipeError(f"the state {key!r} is not as init_state declared it")
        if live is not None:
            stored[key].copy_(where_live(live, value, stored[key]))
        elif value is not stored[key]:
            stored[key] = torch.empty_like(stored[key]).copy_(value)


def run_stages(
    stages: list[Stage], lr: Tensor, backend: Backend, grad: Tensor, weight: Tensor, state: State, live: Tensor | None
) -> None:
    """W ← constrain(W − lr · direction(G)), in place, for the matrices that are `live`."""
    update = where_live(live, upcast(grad), 0.0)
    step = Step(update, upcast(weight), lr, working_state(state, live), backend, weight.dtype)
    for stage in reversed(stages):
        step.weight = stage.origin(step.weight, step.state)
    for stage in stages:
        update = stage.direction(update, step)
    for stage in reversed(stages):
        stage.after_direction(step)
        update = stage.map_back(update, step)
    step.update, moved = update, step.weight.addcmul(update, lr, value=-1)
    for stage in stages:
        moved = stage.constrain(moved, step)
    store_state(state, step.state, live)
    weight.copy_(where_live(live, moved, weight))


@cache
def compiled_by_shape(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph for each shape, and for each set of hooks on a model."""
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # that advice would change the mathematics
    settings = {"recompile_limit": 1024, "accumulated_recompile_limit": 1024, "skip_nnmodule_hook_guards": False}
    return torch._dynamo.config.patch(settings)(torch.compile(function, fullgraph=True, dynamic=False))


class Stack:
    """Shards of one group, shape and dtype, which their owner steps as one tensor `[count, out, in]`."""

    def __init__(self, shards: list[Shard], group: BoundGroup, backend: Backend, names: list[str]) -> None:
        self.shards, self.group, self.backend = shards, group, backend
        self.shape = (len(shards), *torch.atleast_2d(shards[0].weight()).shape)
        self.positions = torch.tensor([names.index(shard.name) for shard in shards], device=group.lr.device)
        self.state = initial_state(group.stages, self.weight())

    def weight(self) -> Tensor:
        return torch.stack([shard.weight() for shard in self.shards]).reshape(self.shape)

    def summed_grads(self) -> list[Tensor]:
        return [shard.grad() if shard.slot is None else shard.slot for shard in self.shards]

    def hand_over(self, weight: Tensor) -> None:
        targets = [shard.weight() if shard.slot is None else shard.slot for shard in self.shards]
        torch._foreach_copy_(targets, weight.view(-1, *targets[0].shape).unbind())

    def step(self, run: Callable[..., None], live: Tensor | None) -> None:
        grad, weight = torch.stack(self.summed_grads()).reshape(self.shape), self.weight()
        run(self.group.stages, self.group.lr, self.backend, grad, weight, self.state, live)
        self.hand_over(weight)
