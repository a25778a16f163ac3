"""The processes of a run. Without a process group there is one, and nothing is sent."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renames these two, and warns on the old names.
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    connected: bool = False

    @staticmethod
    def current() -> "Ranks":
        return Ranks(dist.get_rank(), dist.get_world_size(), True) if dist.is_initialized() else Ranks()

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.connected:
            dist.all_reduce(tensor)
        return tensor

    def sum_each(self, tensors: list[Tensor]) -> list[Tensor]:
        """The sum of each tensor over the ranks, in one collective."""
        flat = self.sum_(torch.cat([tensor.reshape(-1) for tensor in tensors]))
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        if self.connected:
            dist.broadcast(tensor, source)
        return tensor
