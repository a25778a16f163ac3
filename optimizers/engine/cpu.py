"""Fit the engine to a CPU: a back end for each size, stacks that stay in the cache, and stacks for each core."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optimizers.cpu import run_side_by_side
from optimizers.engine.collectives import Shard
from optimizers.engine.extensions import Refreshing
from optimizers.engine.optimizer import Stack
from optimizers.recipe import Recipe
from optimizers.stages.moments import Adam
from optimizers.stages.newton_schulz import fastest_backend
from optimizers.stages.sizes import Decay

CPU_STACK_ENTRIES, FUSED_FROM_ENTRIES = 2**20, 2**18


def cut_to_size(shard: Shard) -> list[Shard]:
    rows = range(len(shard.parameter))[slice(None) if shard.rows is ... else shard.rows]
    height = math.ceil(len(rows) / math.ceil(shard.weight().numel() / CPU_STACK_ENTRIES))
    cuts = [slice(top, min(top + height, rows.stop)) for top in rows[::height]]
    return [Shard(shard.name, shard.parameter, cut, shard.owner) for cut in cuts]


def is_large_adamw(stack: Stack) -> bool:
    stages: list[Any] = stack.group.stages
    if list(map(type, stages)) not in ([Adam], [Adam, Decay]) or not stages[0].corrected:
        return False
    weight = stack.shards[0].weight()
    is_plain = weight.dtype == torch.float32 and all(one.weight().is_contiguous() for one in stack.shards)
    return is_plain and weight.numel() >= FUSED_FROM_ENTRIES


def fused_adamw(stack: Stack) -> None:
    """`Adam` and `Decay` in one pass over the memory, by torch's kernel. The corrections go into its lr and its ε."""
    adam, *decay = map(vars, stack.group.stages)
    state, lr, betas = stack.state, float(stack.group.lr), {key: float(adam[key]) for key in ("beta1", "beta2")}
    for key, beta in (("mean_mass", adam["beta1"]), ("square_mass", adam["beta2"])):
        state[key].mul_(beta).add_(1 - beta)
    for at, (shard, grad) in enumerate(zip(stack.shards, stack.summed_grads(), strict=True)):
        weight, root = shard.weight(), float(state["square_mass"][at, 0]) ** 0.5
        gain = root / float(state["mean_mass"][at, 0])
        mean, square = (state[key][at].view_as(weight) for key in ("mean", "square"))
        rates = {
            "lr": lr * gain,
            "eps": adam["eps"] * root,
            "weight_decay": sum(float(one["rate"]) for one in decay) / gain,
        }
        settings: dict[str, Any] = betas | rates | {"amsgrad": False, "maximize": False}
        torch._fused_adamw_([weight], [grad.contiguous()], [mean], [square], [], [torch.tensor(math.inf)], **settings)
        if shard.slot is not None:
            shard.slot.copy_(weight)


class OnCpu(Refreshing):
    """With no `backend`, each stack gets the fastest. On a GPU, or compiled, nothing else changes."""

    def __init__(self, recipe: Recipe, model: nn.Module, steps: int, backend: Any, compiled: bool) -> None:
        is_cpu = next(model.parameters()).is_cpu
        self.is_eager_cpu = is_cpu and not compiled
        self.refreshes_at_once = is_cpu  # the forward pass needs the same cores, so there is nothing to gain
        super().__init__(recipe, model, steps, backend, compiled)
        for stack in self.stacks:
            stack.backend = backend or fastest_backend(torch.atleast_2d(stack.shards[0].weight()))

    def assign_shards(self) -> list[list[Shard]]:
        if not self.is_eager_cpu:
            return super().assign_shards()
        layout = []
        for shards in super().assign_shards():
            is_rowwise = all(stage.rowwise for stage in self.recipe.group_of(shards[0].name).stages)
            if is_rowwise and shards[0].parameter.ndim == 2 and shards[0].weight().numel() > CPU_STACK_ENTRIES:
                layout += [[part] for shard in shards for part in cut_to_size(shard)]
            else:
                depth = max(1, CPU_STACK_ENTRIES // shards[0].weight().numel())
                layout += [shards[top : top + depth] for top in range(0, len(shards), depth)]
        return layout

    def step_stacks(self, stacks: list[Stack], live: Tensor) -> None:
        if not self.is_eager_cpu:
            return super().step_stacks(stacks, live)
        are_all_live = bool(live.all())  # looking at a mask costs a CPU less than applying it

        def step(stack: Stack) -> None:
            if are_all_live and is_large_adamw(stack):
                fused_adamw(stack)
            else:
                stack.step(self.run, None if are_all_live else live[stack.positions])

        return self.for_each(stacks, step)

    def start_refresh(self, stacks: list[Stack], t: int) -> None:
        if self.refreshes_at_once:
            self.for_each(stacks, partial(self.refresh, t))
        else:
            super().start_refresh(stacks, t)

    def for_each(self, stacks: list[Stack], work: Callable[[Stack], None]) -> None:
        entries = sum(math.prod(stack.shape) for stack in stacks)
        run_side_by_side(work, stacks, self.is_eager_cpu and entries > CPU_STACK_ENTRIES)
