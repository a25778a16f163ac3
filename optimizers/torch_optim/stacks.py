"""Stack the parameters of one group, shape and dtype, give each stack an owner, and step the stacks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

import torch
from torch import Tensor

from optimizers.cpu import run_side_by_side
from optimizers.engine.cpu import CPU_STACK_ENTRIES
from optimizers.engine.optimizer import (
    BoundGroup,
    compiled_by_shape,
    initial_state,
    run_stages,
    store_state,
    upcast,
    where_live,
    working_state,
)
from optimizers.stage import Backend, Stage, State, Step
from optimizers.stages.newton_schulz import fastest_backend
from optimizers.torch_optim.distributed import Distribution, from_local, to_local
from optimizers.torch_optim.routing import Matrices

# These bound the working memory, whatever the size of the model.
GPU_STACK_ENTRIES = 2**25
CPU_STACKS_PER_ROUND, GPU_STACKS_PER_ROUND = 32, 2  # for each rank
# Below this cost, starting threads takes longer than it saves.
MIN_COST_FOR_THREADS = 2**26
# PyTorch's names, so that its checkpoints of Muon load here.
SAVED_AS = {"momentum": "momentum_buffer", "mean": "exp_avg", "square": "exp_avg_sq"}


def direct(stages: list[Stage], lr: Tensor, backend: Backend, x: Tensor, state: State, live: Tensor | None) -> Tensor:
    """X after each stage's `direction`. These stages do not read the weight."""
    update = where_live(live, upcast(x), 0.0)
    step = Step(update, update, lr, working_state(state, live), backend)
    for stage in stages:
        update = stage.direction(update, step)
    store_state(state, step.state, live)
    return update


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None].contiguous() if len(tensors) == 1 else torch.stack(list(tensors))


def as_rows(stack: Tensor) -> Tensor:
    return stack.reshape(len(stack), 1, stack[0].numel())


@dataclass(frozen=True, eq=False)
class ParamInfo:
    index: int  # among the parameters that are stepped
    name: str
    parameter: Tensor


@dataclass(frozen=True)
class StackKey:
    """What the parameters of a stack have in common."""

    group: BoundGroup
    matrices: Matrices | None  # None for AdamW
    distribution: Distribution
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class ParamStack:
    """Parameters that are stepped as one tensor.

    Unlike in the engine's `Stack`, every rank holds state. Momentum and decay work entry by entry, so each rank
    runs them on its own part. Only the stages between them run on the owner.
    """

    def __init__(self, key: StackKey, infos: list[ParamInfo], backend: Backend | None, compiled: bool | None) -> None:
        self.key, self.infos, self.backend, self.owner = key, infos, backend, 0
        compiled = key.device.type == "cuda" if compiled is None else compiled
        self.direct: Callable[..., Tensor] = compiled_by_shape(direct) if compiled else direct
        self.run_stages = compiled_by_shape(run_stages) if compiled else run_stages
        self.positions = torch.tensor([info.index for info in infos], device=key.device)
        self.cost = len(infos) * key.matrices.cost if key.matrices else 0
        self.state = initial_state(key.group.stages, as_rows(stacked(self.weights())))
        self.views: dict[ParamInfo, State] = {}  # those that `optimizer.state` was given

    def weights(self) -> list[Tensor]:
        return [to_local(info.parameter) for info in self.infos]

    def state_views(self, slot: int) -> State:
        """Views of one parameter's state. Those with PyTorch's names are shaped and sharded as the parameter is."""
        parameter, views = self.infos[slot].parameter, {}
        for key, value in self.state.items():
            if key in SAVED_AS:
                views[SAVED_AS[key]] = from_local(value[slot].view(to_local(parameter).shape), parameter)
            else:
                views[key] = value[slot]
        return views

    def link_state(self, state: MutableMapping[Tensor, Any], grads: Sequence[Tensor | None]) -> None:
        """Make `optimizer.state` hold views of this stack's state, from each parameter's first gradient on.

        What was loaded or replaced there is copied in. What was removed starts again from zero.
        """
        for slot, info in enumerate(self.infos):
            found, views = state.get(info.parameter, {}), self.views.get(info)
            if views is None and not found and grads[info.index] is None:
                continue
            if views is None or any(found.get(key) is not view for key, view in views.items()):
                views = self.views[info] = self.state_views(slot)
                for key, view in views.items():
                    if key in found:
                        view.copy_(found[key])
                    else:
                        view.zero_()
                state[info.parameter].update(views)

    def stack_grads(self, grads: Sequence[Tensor | None]) -> Tensor:
        """One gradient for each parameter of this stack. Zeros stand for None."""
        pairs = zip(grads, self.infos, strict=True)
        return stacked([torch.zeros_like(to_local(info.parameter)) if grad is None else grad for grad, info in pairs])

    def apply_momentum(self, grad: Tensor, live: Tensor | None) -> Tensor:
        """The group's first stage."""
        group = self.key.group
        return self.direct(group.stages[:1], group.lr, "float32", as_rows(grad), self.state, live).view(grad.shape)

    def apply_spectrum(self, whole: Tensor) -> Tensor:
        """The stages between momentum and decay, which need whole matrices."""
        assert self.key.matrices is not None
        stages = self.key.group.stages[1:-1]
        iterations = max(getattr(getattr(stage, "iteration", None), "count", 0) for stage in stages)

        def mapped(x: Tensor) -> Tensor:
            return self.direct(stages, self.key.group.lr, self.backend or fastest_backend(x, iterations), x, {}, None)

        return self.key.matrices.apply(mapped, whole)

    def update_weights(self, update: Tensor, live: Tensor | None) -> None:
        """Decay, which is the last stage, and the step. For AdamW `update` is the gradient, and all stages run."""
        group, weights = self.key.group, self.weights()
        stages, state = (group.stages, self.state) if self.key.matrices is None else (group.stages[-1:], {})
        weight = stacked(weights).detach()
        self.run_stages(stages, group.lr, "float32", as_rows(update), as_rows(weight), state, live)
        if len(weights) > 1 or not weights[0].is_contiguous():  # otherwise `weight` is a view, and this is done
            torch._foreach_copy_(weights, list(weight))


def split_into_stacks(key: StackKey, infos: list[ParamInfo]) -> list[list[ParamInfo]]:
    """Stacks of bounded size. If there are enough matrices, each rank can own equally many stacks."""
    max_entries = CPU_STACK_ENTRIES if key.device.type == "cpu" else GPU_STACK_ENTRIES
    ranks = key.distribution.world_size if key.matrices else 1
    depth = max(1, max_entries // key.shape.numel())
    count = min(len(infos), ranks * math.ceil(len(infos) / (ranks * depth)))
    return [infos[start::count] for start in range(count)]


def choose_owners(costs: list[int], ranks: int) -> list[int]:
    """Give each stack to the rank with the least work. Then swap pairs for as long as that relieves the busiest."""
    loads, owners = [0] * ranks, []
    for cost in costs:
        owners.append(loads.index(min(loads)))
        loads[owners[-1]] += cost
    while True:
        busiest = loads.index(max(loads))
        pairs = product((at for at, owner in enumerate(owners) if owner == busiest), range(len(costs)))
        useful = ((a, b) for a, b in pairs if 0 < costs[a] - costs[b] < loads[busiest] - loads[owners[b]])
        if (swap := next(useful, None)) is None:
            return owners
        given, taken = swap
        loads[busiest] -= costs[given] - costs[taken]
        loads[owners[taken]] += costs[given] - costs[taken]
        owners[given], owners[taken] = owners[taken], busiest


def split_into_rounds(stacks: list[ParamStack]) -> Iterator[list[ParamStack]]:
    """A round is the stacks of one process group that are worked on at once. The costliest come first."""
    stacks = sorted(stacks, key=lambda stack: stack.cost, reverse=True)
    key = stacks[0].key
    size = key.distribution.world_size * (CPU_STACKS_PER_ROUND if key.device.type == "cpu" else GPU_STACKS_PER_ROUND)
    for start in range(0, len(stacks), size):
        yield stacks[start : start + size]


Masks: TypeAlias = Mapping[ParamStack, Tensor | None]  # which parameters of each stack are live; None means all


class StackRunner:
    """All the stacks of an optimizer, and the order in which every rank steps them."""

    def __init__(
        self, by_key: Mapping[StackKey, list[ParamInfo]], backend: Backend | None, compiled: bool | None
    ) -> None:
        self.stacks: list[ParamStack] = []
        for key, infos in by_key.items():
            self.stacks += [ParamStack(key, part, backend, compiled) for part in split_into_stacks(key, infos)]
        self.eager_cpu = not compiled and all(key.device.type == "cpu" for key in by_key)
        by_process_group = defaultdict(list)
        for stack in self.stacks:
            if stack.key.matrices:
                by_process_group[stack.key.distribution.group].append(stack)
        self.rounds = [part for stacks in by_process_group.values() for part in split_into_rounds(stacks)]
        for stacks in self.rounds:
            owners = choose_owners([stack.cost for stack in stacks], stacks[0].key.distribution.world_size)
            for stack, owner in zip(stacks, owners, strict=True):
                stack.owner = owner

    def step(self, grad_of: Callable[[ParamStack], Tensor], live: Tensor) -> None:
        """`grad_of` is called a round at a time, so that the stacked gradients never all exist at once."""
        all_live = self.eager_cpu and bool(live.all())  # on a CPU, looking at the mask costs less than using it
        masks = {stack: None if all_live else live.to(stack.key.device)[stack.positions] for stack in self.stacks}
        for stacks in self.rounds:
            if stacks[0].key.distribution.group is None:
                self.step_alone(stacks, grad_of, masks)
            else:
                self.step_on_owners(stacks, grad_of, masks)
        for stack in self.stacks:
            if not stack.key.matrices:
                stack.update_weights(grad_of(stack), masks[stack])

    def step_alone(self, stacks: list[ParamStack], grad_of: Callable[[ParamStack], Tensor], masks: Masks) -> None:
        grads = {stack: grad_of(stack) for stack in stacks}

        def step(stack: ParamStack) -> None:
            update = stack.apply_spectrum(stack.apply_momentum(grads.pop(stack), masks[stack]))
            stack.update_weights(update, masks[stack])

        self.run_each(step, stacks)

    def step_on_owners(self, stacks: list[ParamStack], grad_of: Callable[[ParamStack], Tensor], masks: Masks) -> None:
        local = {stack: stack.apply_momentum(grad_of(stack), masks[stack]) for stack in stacks}
        # All collectives start before the first is waited for, so that they overlap.
        pending = {stack: stack.key.distribution.gather(local[stack], stack.owner) for stack in stacks}
        gathered = {stack: wait() for stack, wait in pending.items()}
        updates = {}

        def find_update(stack: ParamStack) -> None:
            updates[stack] = stack.apply_spectrum(gathered[stack])

        self.run_each(find_update, [stack for stack in stacks if stack.owner == stack.key.distribution.rank])
        pending = {
            stack: stack.key.distribution.send_back(updates.get(stack), local[stack], stack.owner) for stack in stacks
        }
        for stack, wait in pending.items():
            stack.update_weights(wait(), masks[stack])

    def run_each(self, work: Callable[[ParamStack], None], stacks: list[ParamStack]) -> None:
        run_side_by_side(work, stacks, self.eager_cpu and sum(stack.cost for stack in stacks) > MIN_COST_FOR_THREADS)
