"""Give each stack of matrices to one rank, and bring its result back.

State is never given away. It stays with the parameter, whole under DDP and sharded under FSDP2, so `state_dict`
needs no other rank and PyTorch's checkpoints work as they do for its own optimizers.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from optimizers.stage import RecipeError

Pending: TypeAlias = Callable[[], Tensor]  # waits for a collective, and gives its result


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")  # importing DTensor would cost every user half a second


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_distributed(tensor) else tensor


def whole_of(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def shaped_like(local: Tensor, like: Any) -> Tensor:
    """This rank's part of a tensor that is spread as `like` is."""
    if not is_distributed(like):
        return local
    from torch.distributed.tensor import DTensor

    strides = [math.prod(like.shape[axis + 1 :]) for axis in range(like.ndim)]
    return DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=tuple(strides))


def spread(whole: Tensor, like: Any, axis: int | None = None) -> Tensor:
    """A tensor that every rank holds, kept only in part: over the ranks of `like`, along its axis or this one."""
    if not is_distributed(like):
        return whole
    from torch.distributed.tensor import Shard, distribute_tensor

    placements = [Shard(axis) if axis is not None and one.is_shard() else one for one in like.placements]
    return distribute_tensor(whole, like.device_mesh, placements, src_data_rank=None)


def after(work: Any, result: Callable[[], Tensor]) -> Pending:
    def finish() -> Tensor:
        work.wait()
        return result()

    return finish


@dataclass(frozen=True)
class Sharing:
    """The ranks of `group` each hold the whole tensor. With no group, this rank works alone."""

    group: Any = None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def count(self) -> int:
        return 1 if self.group is None else self.group.size()

    def collect(self, local: Tensor, owner: int) -> Pending:
        """Start making the stack whole on its owner."""
        return lambda: local

    def hand_back(self, result: Tensor | None, local: Tensor, owner: int) -> Pending:
        """Start giving each rank its part of the owner's result. It may overwrite `local`."""
        part = local if result is None else result
        if self.group is None:
            return lambda: part
        part = part.contiguous()
        return after(dist.broadcast(part, group=self.group, group_src=owner, async_op=True), lambda: part)


@dataclass(frozen=True)
class Sharded(Sharing):
    """Each rank holds one chunk of the `length` entries along an axis of the stack. The last may be short or empty."""

    axis: int = 1
    length: int = 0

    @property
    def chunk(self) -> int:
        return math.ceil(self.length / self.count)

    def padded(self, x: Tensor, length: int) -> Tensor:
        return F.pad(x, [0, 0] * (x.ndim - 1 - self.axis) + [0, length - x.size(self.axis)]).contiguous()

    def collect(self, local: Tensor, owner: int) -> Pending:
        sent = self.padded(local, self.chunk)
        parts = [torch.empty_like(sent) for _ in range(self.count)] if self.rank == owner else None
        work = dist.gather(sent, parts, group=self.group, group_dst=owner, async_op=True)
        return after(work, lambda: torch.cat(parts, self.axis).narrow(self.axis, 0, self.length) if parts else sent)

    def hand_back(self, result: Tensor | None, local: Tensor, owner: int) -> Pending:
        part, parts = local.new_empty(*local.shape[: self.axis], self.chunk, *local.shape[self.axis + 1 :]), None
        if result is not None:
            chunks = self.padded(result, self.chunk * self.count).split(self.chunk, self.axis)
            parts = [chunk.contiguous() for chunk in chunks]
        work = dist.scatter(part, parts, group=self.group, group_src=owner, async_op=True)
        return after(work, lambda: part.narrow(self.axis, 0, local.size(self.axis)))


def sharing_of(name: str, parameter: Any, replicas: Sharing, under_fsdp: bool = True) -> Sharing:
    if not is_distributed(parameter):
        return replicas
    mesh, placements = parameter.device_mesh, parameter.placements
    cuts = [(axis, placement) for axis, placement in enumerate(placements) if not placement.is_replicate()]
    is_named_tp = any(word.lower() in ("tp", "tensor", "tensor_parallel") for word in mesh.mesh_dim_names or ())
    if is_named_tp or len(cuts) > 1 or (cuts and not (under_fsdp and type(cuts[0][1]).__name__ == "Shard")):
        raise RecipeError(f"{name} is placed as {placements}: tensor parallelism is not supported. Use FSDP2 or DDP.")
    if not cuts:
        return Sharing()
    axis, shard = cuts[0]
    return Sharded(mesh.get_group(axis), 1 + shard.dim % parameter.ndim, parameter.size(shard.dim))


def find_replicas(parameters: Sequence[Tensor], group: Any) -> Sharing:
    """The group, if its ranks hold the same parameters. Stages of a pipeline, or separate models, do not."""
    if group is False or not dist.is_initialized() or any(is_distributed(parameter) for parameter in parameters):
        return Sharing()
    group = group or dist.group.WORLD
    device = parameters[0].device
    samples = [parameter.detach().flatten()[:: parameter.numel() // 64 + 1].to(device) for parameter in parameters]
    described = str([parameter.shape for parameter in parameters]) + str(torch.cat(samples).tolist())
    extremes = torch.tensor([1, -1], device=device) * zlib.crc32(described.encode())
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    return Sharing(group) if extremes.sum() == 0 else Sharing()


def agreeing_groups(parameters: Sequence[Any], replicas: Sharing) -> list[Any]:
    """The process groups that together reach every rank which trains these parameters."""
    meshes = dict.fromkeys(parameter.device_mesh for parameter in parameters if is_distributed(parameter))
    groups = [replicas.group, *(group for mesh in meshes for group in mesh.get_all_groups())]
    return [group for group in dict.fromkeys(groups) if group is not None]
