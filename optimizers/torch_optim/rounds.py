"""Stack the parameters of one group, shape and dtype, give each stack an owner, and step the stacks in rounds."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import TypeVar

from torch import Tensor

from optimizers.cpu import run_side_by_side
from optimizers.engine.cpu import CPU_STACK_ENTRIES
from optimizers.stage import State
from optimizers.torch_optim.stacks import ParamInfo, ParamStack, StackKey

# These bound the working memory, whatever the size of the model.
GPU_STACK_ENTRIES = 2**25
CPU_STACKS_PER_ROUND, GPU_STACKS_PER_ROUND = 32, 2  # for each rank
# Below this cost, starting threads takes longer than it saves.
MIN_COST_FOR_THREADS = 2**26

Stack = TypeVar("Stack", bound=ParamStack)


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


class StackRunner:
    """All the stacks of an optimizer, and the order in which every rank steps them."""

    def __init__(
        self,
        by_key: Mapping[StackKey, list[ParamInfo]],
        make_stack: Callable[[StackKey, list[ParamInfo]], ParamStack],
        compiled: bool | None,
    ) -> None:
        self.stacks = [make_stack(key, part) for key, infos in by_key.items() for part in split_into_stacks(key, infos)]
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

    def step(self, grads: Sequence[Tensor | None], live: Tensor, t: int) -> None:
        """The gradients are stacked a round at a time, so that their copies never all exist at once."""
        all_live = self.eager_cpu and all(live.tolist())  # on a CPU, looking at the mask costs less than using it
        masks = {stack: None if all_live else live.to(stack.key.device)[stack.positions] for stack in self.stacks}

        def step_alone(stack: ParamStack) -> None:
            stack.step_alone(stack.own_grads(grads), masks[stack], t)

        for stacks in self.rounds:
            if stacks[0].key.distribution.group is None:
                self.run_each(step_alone, stacks)
                continue
            local = {stack: stack.start(stack.own_grads(grads), masks[stack]) for stack in stacks}
            for stack, results in self.on_owners(local, lambda stack, whole: stack.work(whole, masks[stack], t)):
                stack.finish(results, masks[stack])
        for stack in self.stacks:
            if not stack.key.matrices:
                step_alone(stack)

    def on_owners(
        self, local: Mapping[Stack, State], work: Callable[[Stack, State], State]
    ) -> Iterator[tuple[Stack, State]]:
        """Make each stack's tensors whole on its owner, which works on them. Yield this rank's part of the results."""
        # All collectives start before the first is waited for, so that they overlap.
        pending = {
            stack: {name: stack.distribution_of(name).gather(part, stack.owner) for name, part in parts.items()}
            for stack, parts in local.items()
        }
        gathered = {stack: {name: wait() for name, wait in waits.items()} for stack, waits in pending.items()}
        results: dict[Stack, State] = {stack: {} for stack in local}

        def work_on(stack: Stack) -> None:
            results[stack] = work(stack, gathered.pop(stack))

        self.run_each(work_on, [stack for stack in local if stack.owner == stack.key.distribution.rank])
        pending = {
            stack: {
                name: stack.distribution_of(name).send_back(results[stack].get(name), parts[name], stack.owner)
                for name in stack.returned
                if name in parts
            }
            for stack, parts in local.items()
        }
        for stack, waits in pending.items():
            yield stack, {name: wait() for name, wait in waits.items()}

    def run_each(self, work: Callable[[Stack], None], stacks: list[Stack]) -> None:
        run_side_by_side(work, stacks, self.eager_cpu and sum(stack.cost for stack in stacks) > MIN_COST_FOR_THREADS)
