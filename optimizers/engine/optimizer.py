"""The step that every recipe takes: a group's stages on one stack, and all the stacks on any number of ranks."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimizers.engine.collectives import Bucket, Shard, assign_shards, make_buckets, rank, sum_over_ranks, world_size
from optimizers.recipe import Group, Recipe
from optimizers.schedules import SETTING_TYPES, Clock, Schedule, value_at
from optimizers.stage import Backend, RecipeError, Stage, State, Step


def settings_of(stage: Stage) -> list[str]:
    return [key for key, one in getattr(stage, "__dataclass_fields__", {}).items() if one.type in SETTING_TYPES]


class BoundGroup:
    """A group whose schedules, and if `compiled` all its Settings, are 0-d tensors: a new value compiles nothing."""

    def __init__(self, group: Group, device: torch.device, compiled: bool = False) -> None:
        self.lr, self.stages = torch.zeros((), dtype=torch.float32, device=device), list(map(copy.copy, group.stages))
        self.settings, self.t = {self.lr: group.lr}, torch.zeros_like(self.lr, dtype=torch.int64)
        for stage, settings in zip(self.stages, map(vars, self.stages), strict=True):
            tensors = {key: torch.zeros_like(self.lr) for key, one in settings.items() if isinstance(one, Schedule)}
            self.settings |= {tensor: settings[key] for key, tensor in tensors.items()}
            numbers = [key for key in settings_of(stage) if compiled and isinstance(settings[key], int | float)]
            settings |= tensors | {key: self.lr.new_full((), settings[key], dtype=torch.float64) for key in numbers}

    def set_clock(self, clock: Clock) -> None:
        self.t.fill_(clock.t)
        for tensor, setting in self.settings.items():
            tensor.fill_(value_at(setting, clock))


def upcast(x: Tensor, copy: bool = False) -> Tensor:
    return x.float() if x.itemsize < 4 and x.is_floating_point() else x.clone() if copy else x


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
    stages: list[Stage],
    lr: Tensor,
    backend: Backend,
    grad: Tensor,
    weight: Tensor,
    state: State,
    live: Tensor | None,
    **step_fields: Any,
) -> dict[str, Tensor]:
    """W ← constrain(W − lr · direction(G)), in place, for the matrices that are `live`."""
    update = where_live(live, upcast(grad), 0.0)
    step = Step(update, upcast(weight), lr, working_state(state, live), backend, weight.dtype, **step_fields)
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
    return step.reports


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
        self.state, self.step_fields = initial_state(group.stages, self.weight()), {"t": group.t}

    def weight(self) -> Tensor:
        return torch.stack([shard.weight() for shard in self.shards]).reshape(self.shape)

    def summed_grads(self) -> list[Tensor]:
        return [shard.grad() if shard.slot is None else shard.slot for shard in self.shards]

    def hand_over(self, weight: Tensor) -> None:
        targets = [shard.weight() if shard.slot is None else shard.slot for shard in self.shards]
        torch._foreach_copy_(targets, weight.view(-1, *targets[0].shape).unbind())

    def step(self, run: Callable[..., Any], live: Tensor | None) -> None:
        grad, weight, group = torch.stack(self.summed_grads()).reshape(self.shape), self.weight(), self.group
        self.reports = run(group.stages, group.lr, self.backend, grad, weight, self.state, live, **self.step_fields)
        self.hand_over(weight)


class Engine:
    """Each matrix has one owner, which gets its summed gradient, holds its state and sends back its weight.

    A parameter with no gradient is left alone. If a gradient is not finite, nothing changes and `finite` is false.
    """

    shows_other_weights = False  # to validation

    def __init__(self, recipe: Recipe, model: nn.Module, steps: int, backend: Backend, compiled: bool) -> None:
        self.recipe, self.steps, self.t, self.device = recipe, steps, 0, next(model.parameters()).device
        self.parameters: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.run = compiled_by_shape(run_stages) if compiled else run_stages
        self.groups = {group: BoundGroup(group, self.device, compiled) for group in recipe.groups.values()}
        self.layout, names = self.assign_shards(), list(self.parameters)
        own = ((shards, recipe.group_of(shards[0].name)) for shards in self.layout if shards[0].owner == rank())
        self.stacks = [Stack(shards, self.groups[group], backend, names) for shards, group in own]
        self.buckets = make_buckets(self.layout, names) if dist.is_initialized() else []
        self.finite, self.passes, self.passes_done = torch.ones((), device=self.device).bool(), 0, Counter[str]()

    def assign_shards(self) -> list[list[Shard]]:
        return assign_shards(self.parameters, self.recipe, world_size())

    def overlap(self, model: nn.Module, parts: Sequence[nn.Module], passes: int) -> None:
        """Hide the collectives behind the passes.

        Gradients leave during the last of a step's `passes`, and each part gets its weights when it is called.
        """
        self.passes = passes
        for name, parameter in self.parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(self.count_pass, name))
        outside = set(model.parameters()).difference(*(part.parameters() for part in parts))
        for part, read in [(model, outside), *((part, set(part.parameters())) for part in parts)]:
            if needed := [bucket for bucket in self.buckets if any(s.parameter in read for s in bucket.shards)]:
                part.register_forward_pre_hook(partial(self.receive, "weights", needed))

    def count_pass(self, name: str, parameter: Tensor) -> None:
        self.passes_done[name] += 1
        if self.passes_done[name] > self.passes:
            raise RuntimeError(f"a step has over the {self.passes} backward passes that `overlap` was told of")
        for bucket in reversed(self.buckets):  # all ranks must send them in one order
            if bucket.holds != "grads" and any(self.passes_done[s.name] < self.passes for s in bucket.shards):
                break
            bucket.send_grads()

    def receive(self, what: str, buckets: list[Bucket], *hook_arguments: object) -> None:
        for bucket in buckets:
            if bucket.holds == what:
                bucket.release()

    @torch.no_grad()
    def step(self) -> None:
        """Sum the gradients over the ranks and update the weights. It leaves `.grad` as it is."""
        for group in self.groups.values():
            group.set_clock(Clock(self.t, self.steps, self.recipe.steps))
        live = self.sum_grads()
        for bucket in self.buckets:  # each leaves while the next is worked on
            self.step_stacks([stack for stack in self.stacks if stack.shards[0] in bucket.shards], live)
            bucket.send_weights()
        if not self.buckets:
            self.step_stacks(self.stacks, live)
        if not self.passes:
            self.receive("weights", self.buckets)
        self.t += 1

    def sum_grads(self) -> Tensor:
        """The ranks also agree on which parameters are live. The answer stays on the device."""
        for bucket in reversed(self.buckets):
            bucket.send_grads()
        self.receive("grads", self.buckets)
        self.passes_done.clear()
        votes = torch.ones(len(self.parameters) + 1, device=self.device)
        for index in (index for index, p in enumerate(self.parameters.values()) if p.grad is None):
            votes[index].zero_()
        norms = [norm.float() for stack in self.stacks for norm in torch._foreach_norm(stack.summed_grads())]
        votes[-1].add_(torch.stack(norms).sum() if norms else 0)
        self.finite = sum_over_ranks(votes)[-1].isfinite()
        return (votes[:-1] > 0) & self.finite

    def step_stacks(self, stacks: list[Stack], live: Tensor) -> None:
        for stack in stacks:
            stack.step(self.run, live[stack.positions])

    def finish_step(self) -> None:
        """Wait for all that the last step left under way."""
        self.receive("weights", self.buckets)

    def zero_grad(self) -> None:
        self.receive("grads", self.buckets)
        self.passes_done.clear()
        for parameter in self.parameters.values():
            parameter.grad = None

    def warm_up(self, backward: Callable[[], object]) -> None:
        """Compile what a run needs, changing no weight or state.

        `backward` makes the passes of one step.
        """
        backward()
        self.zero_grad()
        self.step()  # with no gradients, every graph runs and every result is masked
        self.finish_step()
        self.t -= 1

    @contextmanager
    def evaluation(self, raw: bool = False) -> Iterator[None]:
        """In this block the model holds the weights that validation should see.

        If `raw`, they are no average.
        """
        self.finish_step()
        yield
