"""Who owns each part of the parameters, and how gradients and weights travel between the ranks."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optimizers.recipe import Recipe

BUCKET_BYTES = 40 * 2**20
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)  # torch 2.13 has new names
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def sum_over_ranks(tensor: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def broadcast(tensor: Tensor, source: int) -> Tensor:
    if dist.is_initialized():
        dist.broadcast(tensor, source)
    return tensor


@dataclass(eq=False)
class Shard:
    """A parameter or some of its rows, and the rank that steps them."""

    name: str
    parameter: Tensor
    rows: Any
    owner: int
    slot: Tensor | None = None  # its place in a bucket, if there is a process group

    def weight(self) -> Tensor:
        return self.parameter.detach()[self.rows]

    def grad(self) -> Tensor:
        return torch.zeros_like(self.weight()) if self.parameter.grad is None else self.parameter.grad[self.rows]


def assign_shards(parameters: dict[str, Tensor], recipe: Recipe, ranks: int) -> list[list[Shard]]:
    """The shards of every stack, dealt out to the ranks in turn.

    They go kind by kind and the largest first, so the work is even.
    """
    kinds, stacks, owners = defaultdict(list), defaultdict(list), itertools.cycle(range(ranks))
    for name, parameter in sorted(parameters.items(), key=lambda item: -item[1].numel()):
        kinds[recipe.group_of(name), parameter.shape, parameter.dtype].append(name)
    for (group, shape, dtype), names in kinds.items():
        cuts: list[Any] = [...]
        if len(shape) == 2 and len(names) < ranks and all(stage.rowwise for stage in group.stages):
            height = math.ceil(shape[0] / ranks)
            cuts = [slice(top, top + height) for top in range(0, shape[0], height)]
        for shard in (Shard(name, parameters[name], rows, next(owners)) for name in names for rows in cuts):
            stacks[group, shape, dtype, shard.owner, shard.weight().shape].append(shard)
    return list(stacks.values())


class Bucket:
    """Shards that travel together: gradients to their owners, then weights back.

    Each owner has a row of the buffer. With few owners most rows would be padding, so then each row travels alone.
    """

    def __init__(self, rows: dict[int, list[Shard]]) -> None:
        self.shards = [shard for row in rows.values() for shard in row]
        self.owners = sorted(rows) if 2 * len(rows) <= world_size() else list(range(world_size()))
        sizes = {owner: [shard.weight().numel() for shard in row] for owner, row in rows.items()}
        length = math.ceil(max(map(sum, sizes.values())) / 128) * 128  # NCCL is fastest on aligned addresses
        self.buffer = self.shards[0].parameter.new_zeros(len(self.owners), length)
        flat = [part for at, row in sizes.items() for part in self.buffer[self.owners.index(at), : sum(row)].split(row)]
        self.slots = [part.view_as(shard.weight()) for shard, part in zip(self.shards, flat, strict=True)]
        for shard, slot in zip(self.shards, self.slots, strict=True):
            shard.slot = slot
        self.holds, self.requests = "", list[Any]()

    def send_grads(self) -> None:
        if self.holds != "grads":
            self.release()
            torch._foreach_copy_(self.slots, [shard.grad().detach() for shard in self.shards])
            if len(self.owners) < world_size():
                self.requests = [dist.reduce(self.buffer[at], to, async_op=True) for at, to in enumerate(self.owners)]
            else:
                self.requests = [reduce_scatter(self.buffer[rank()], self.buffer.view(-1), async_op=True)]
            self.holds = "grads"

    def send_weights(self) -> None:
        if len(self.owners) < world_size():
            self.requests = [dist.broadcast(self.buffer[at], by, async_op=True) for at, by in enumerate(self.owners)]
        else:
            self.requests = [all_gather(self.buffer.view(-1), self.buffer[rank()], async_op=True)]
        self.holds = "weights"

    def release(self) -> None:
        """Wait for what was sent, and put weights into the model. On a GPU the stream waits, not the host."""
        while self.requests:
            self.requests.pop().wait()
        if self.holds == "weights":
            torch._foreach_copy_([shard.weight() for shard in self.shards], self.slots)
        self.holds = ""


def make_buckets(layout: list[list[Shard]], names: list[str]) -> list[Bucket]:
    """Each holds matrices of one size, or vectors. They are in the forward pass's order."""
    kinds: dict[object, dict[int, list[Shard]]] = defaultdict(lambda: defaultdict(list))
    for shard in sorted(itertools.chain(*layout), key=lambda shard: names.index(shard.name)):
        kinds[shard.parameter.dtype, shard.parameter.ndim == 2 and shard.parameter.numel()][shard.owner].append(shard)
    buckets = []
    for rows in kinds.values():
        size, depth = sum(shard.weight().nbytes for row in rows.values() for shard in row), max(map(len, rows.values()))
        share = math.ceil(depth / math.ceil(size / BUCKET_BYTES))
        for top in range(0, depth, share):
            buckets.append(Bucket({owner: row[top : top + share] for owner, row in rows.items() if row[top:]}))
    return sorted(buckets, key=lambda bucket: min(names.index(shard.name) for shard in bucket.shards))
