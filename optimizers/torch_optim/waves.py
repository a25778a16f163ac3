"""Cut the parameters into batches, deal them out to the ranks, and run one step of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import product

from torch import Tensor

from optimizers.cpu import run_side_by_side
from optimizers.engine.cpu import CPU_STACK_ENTRIES
from optimizers.stage import Backend
from optimizers.torch_optim.batch import Batch, Kind, Member
from optimizers.torch_optim.sharing import Sharing

# These bound the working memory, whatever the size of the model.
GPU_STACK_ENTRIES = 2**25
CPU_WAVE_STACKS = 32


def cost(batch: Batch) -> int:
    return len(batch.members) * (batch.kind.matrices.cost if batch.kind.matrices else 0)


def cut(kind: Kind, members: list[Member]) -> Iterator[list[Member]]:
    most_entries = CPU_STACK_ENTRIES if kind.device.type == "cpu" else GPU_STACK_ENTRIES
    sharers = kind.sharing.count if kind.matrices else 1
    depth = max(1, most_entries // kind.shape.numel())
    parts = min(len(members), sharers * math.ceil(len(members) / (sharers * depth)))
    return (members[part::parts] for part in range(parts))


def choose_owners(costs: list[int], ranks: int) -> list[int]:
    """Each in turn to the rank with the least to do; then swaps, for as long as one relieves the busiest."""
    loads, owners = [0] * ranks, []
    for each in costs:
        owners.append(loads.index(min(loads)))
        loads[owners[-1]] += each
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


def deal(batches: list[Batch], sharing: Sharing) -> Iterator[list[Batch]]:
    """Waves of batches that are worked on at once, the costliest first."""
    batches = sorted(batches, key=cost, reverse=True)
    size = sharing.count * (CPU_WAVE_STACKS if batches[0].kind.device.type == "cpu" else 2)
    for start in range(0, len(batches), size):
        wave = batches[start : start + size]
        for batch, owner in zip(wave, choose_owners([*map(cost, wave)], sharing.count), strict=True):
            batch.owner = owner
        yield wave


class Waves:
    def __init__(self, kinds: Mapping[Kind, list[Member]], backend: Backend | None, compiled: bool | None) -> None:
        self.batches = [Batch(kind, part, backend, compiled) for kind in kinds for part in cut(kind, kinds[kind])]
        self.eager_cpu = not compiled and all(kind.device.type == "cpu" for kind in kinds)
        by_ranks = defaultdict(list)
        for batch in self.batches:
            if batch.kind.matrices:
                by_ranks[Sharing(batch.kind.sharing.group)].append(batch)
        self.waves = [wave for sharing, batches in by_ranks.items() for wave in deal(batches, sharing)]

    def step(self, gradient: Callable[[Batch], Tensor], live: Tensor) -> None:
        all_live = self.eager_cpu and bool(live.all())  # on a CPU, looking at the mask costs less than using it
        masks = {batch: None if all_live else live.to(batch.kind.device)[batch.positions] for batch in self.batches}
        for wave in self.waves:
            self.step_wave(wave, gradient, masks)
        for batch in self.batches:
            if not batch.kind.matrices:
                batch.move(gradient(batch), masks[batch])

    def step_wave(
        self, wave: list[Batch], gradient: Callable[[Batch], Tensor], masks: Mapping[Batch, Tensor | None]
    ) -> None:
        if all(batch.kind.sharing.group is None for batch in wave):
            grads = {batch: gradient(batch) for batch in wave}

            def step_alone(batch: Batch) -> None:
                batch.move(batch.reshape_spectrum(batch.average(grads.pop(batch), masks[batch])), masks[batch])

            self.work_on(wave, step_alone)
            return
        parts = {batch: batch.average(gradient(batch), masks[batch]) for batch in wave}
        arriving = {batch: batch.kind.sharing.collect(parts[batch], batch.owner) for batch in wave}
        wholes = {batch: wait() for batch, wait in arriving.items()}
        own = {batch: wholes[batch] for batch in wave if batch.owner == batch.kind.sharing.rank}
        self.work_on(list(own), lambda batch: own.update({batch: batch.reshape_spectrum(own[batch])}))
        arriving = {batch: batch.kind.sharing.hand_back(own.get(batch), parts[batch], batch.owner) for batch in wave}
        for batch, wait in arriving.items():
            batch.move(wait(), masks[batch])

    def work_on(self, batches: list[Batch], work: Callable[[Batch], None]) -> None:
        # Below that cost, starting threads takes longer than it saves.
        run_side_by_side(work, batches, self.eager_cpu and sum(map(cost, batches)) > 2**26)
