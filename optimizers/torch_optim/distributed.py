"""DDP and FSDP2: bring a stack to its owner and the result back, and agree on which parameters take a step.

State is kept with the parameter, whole under DDP and sharded under FSDP2, so `state_dict`
needs no other rank and PyTorch's checkpoints work as they do for its own optimizers.
"""

import inspect
import math
import traceback
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from optimizers.late_read import LateRead
from optimizers.stage import RecipeError
from optimizers.torch_optim.places import class_names

Pending: TypeAlias = Callable[[], Tensor]  # waits for a collective, and gives its result

NO_GRAD = -1.0  # stands for the norm of a missing gradient


# ---- Tensors that may be DTensors ----


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")  # importing DTensor would cost every user half a second


def to_local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def full_tensor(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def from_local(local: Tensor, like: Any) -> Tensor:
    """Wrap this rank's part of a tensor that is distributed as `like` is."""
    if not is_dtensor(like):
        return local
    from torch.distributed.tensor import DTensor

    strides = [math.prod(like.shape[axis + 1 :]) for axis in range(like.ndim)]
    return DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=tuple(strides))


def distribute_like(whole: Tensor, like: Any, axis: int | None = None) -> Tensor:
    """Keep only this rank's part of a tensor that every rank holds. It is sharded as `like` is, or along `axis`."""
    if not is_dtensor(like):
        return whole
    from torch.distributed.tensor import Shard, distribute_tensor

    placements = [Shard(axis) if axis is not None and one.is_shard() else one for one in like.placements]
    return distribute_tensor(whole, like.device_mesh, placements, src_data_rank=None)


# ---- Moving a stack between the ranks ----


def after(work: Any, result: Callable[[], Tensor]) -> Pending:
    def finish() -> Tensor:
        work.wait()
        return result()

    return finish


@dataclass(frozen=True)
class Distribution:
    """How the ranks of a process group hold a stack. With no group, this rank works alone."""

    group: Any = None

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def world_size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def by_rows(self, rows: int) -> "Distribution":
        """That of state with this many rows, for a parameter that is held in this way."""
        return self

    def gather(self, local: Tensor, owner: int) -> Pending:
        """Start making the stack whole on its owner."""
        raise NotImplementedError

    def send_back(self, result: Tensor | None, local: Tensor, owner: int) -> Pending:
        """Start giving each rank its part of the owner's result. It may overwrite `local`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Replicated(Distribution):
    """Each rank holds the whole stack, as under DDP."""

    def gather(self, local: Tensor, owner: int) -> Pending:
        return lambda: local

    def send_back(self, result: Tensor | None, local: Tensor, owner: int) -> Pending:
        whole = local if result is None else result
        if self.group is None:
            return lambda: whole
        whole = whole.contiguous()
        return after(dist.broadcast(whole, group=self.group, group_src=owner, async_op=True), lambda: whole)


@dataclass(frozen=True)
class Sharded(Distribution):
    """Each rank holds one chunk of the `length` entries along an axis, as under FSDP2. Some may be short or empty."""

    axis: int = 1
    length: int = 0

    @property
    def chunk(self) -> int:
        return math.ceil(self.length / self.world_size)

    def by_rows(self, rows: int) -> Distribution:
        return Sharded(self.group, 1, rows)

    def padded(self, x: Tensor, length: int) -> Tensor:
        return F.pad(x, [0, 0] * (x.ndim - 1 - self.axis) + [0, length - x.size(self.axis)]).contiguous()

    def gather(self, local: Tensor, owner: int) -> Pending:
        sent = self.padded(local, self.chunk)
        parts = [torch.empty_like(sent) for _ in range(self.world_size)] if self.rank == owner else None
        work = dist.gather(sent, parts, group=self.group, group_dst=owner, async_op=True)
        return after(work, lambda: torch.cat(parts, self.axis).narrow(self.axis, 0, self.length) if parts else sent)

    def send_back(self, result: Tensor | None, local: Tensor, owner: int) -> Pending:
        part = local.new_empty(*local.shape[: self.axis], self.chunk, *local.shape[self.axis + 1 :])
        parts = None
        if result is not None:
            chunks = self.padded(result, self.chunk * self.world_size).split(self.chunk, self.axis)
            parts = [chunk.contiguous() for chunk in chunks]
        work = dist.scatter(part, parts, group=self.group, group_src=owner, async_op=True)
        return after(work, lambda: part.narrow(self.axis, 0, local.size(self.axis)))


def distribution_of(name: str, parameter: Any, replicas: Replicated, under_fsdp: bool = True) -> Distribution:
    if not is_dtensor(parameter):
        return replicas
    mesh, placements = parameter.device_mesh, parameter.placements
    sharded = [(axis, placement) for axis, placement in enumerate(placements) if not placement.is_replicate()]
    is_named_tp = any(word.lower() in ("tp", "tensor", "tensor_parallel") for word in mesh.mesh_dim_names or ())
    if is_named_tp or len(sharded) > 1 or (sharded and not (under_fsdp and type(sharded[0][1]).__name__ == "Shard")):
        raise RecipeError(f"{name} is placed as {placements}: tensor parallelism is not supported. Use FSDP2 or DDP.")
    if not sharded:
        return Replicated()
    axis, shard = sharded[0]
    return Sharded(mesh.get_group(axis), 1 + shard.dim % parameter.ndim, parameter.size(shard.dim))


def is_built_by_zero() -> bool:
    """Whether a ZeroRedundancyOptimizer is among the callers. It gives each rank other parameters, or none."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any("ZeroRedundancyOptimizer" in class_names(caller) for caller in callers)


def find_replicas(parameters: Sequence[Tensor], group: Any) -> Replicated:
    """The group, if its ranks hold the same parameters. Stages of a pipeline, or separate models, do not.

    A rank with no parameters takes part too, or the others would wait for it.
    """
    if group is False or not dist.is_initialized() or any(is_dtensor(parameter) for parameter in parameters):
        return Replicated()
    group = group or dist.group.WORLD
    device = parameters[0].device if parameters else dist.distributed_c10d._get_object_coll_device(group)
    samples = [parameter.detach().flatten()[:: parameter.numel() // 64 + 1].to(device) for parameter in parameters]
    described = str([parameter.shape for parameter in parameters]) + str(samples and torch.cat(samples).tolist())
    # One collective gives the largest checksum and minus the smallest.
    extremes = torch.tensor([1, -1], device=device) * zlib.crc32(described.encode())
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    return Replicated(group) if extremes.sum() == 0 else Replicated()


def process_groups_of(parameters: Sequence[Any], replicas: Replicated) -> list[Any]:
    """The process groups that together reach every rank which trains these parameters."""
    meshes = dict.fromkeys(parameter.device_mesh for parameter in parameters if is_dtensor(parameter))
    groups = [replicas.group, *(group for mesh in meshes for group in mesh.get_all_groups())]
    return [group for group in dict.fromkeys(groups) if group is not None]


def all_reduce(tensor: Tensor, process_groups: Sequence[Any], op: Any = dist.ReduceOp.SUM) -> Tensor:
    for group in process_groups:
        dist.all_reduce(tensor, op, group)
    return tensor


# ---- Which parameters take a step ----


def grad_norms(grads: Sequence[Tensor | None], device: torch.device) -> Tensor:
    present = [grad for grad in grads if grad is not None]
    dtype = torch.float64 if any(grad.dtype == torch.float64 for grad in present) else torch.float32
    found = iter(torch._foreach_norm(present, dtype=dtype) if present else ())
    missing = torch.full((), NO_GRAD, dtype=dtype, device=device)
    norms = torch.stack([missing if grad is None else next(found).to(device) for grad in grads])
    return norms.float().nan_to_num(math.inf, math.inf)  # a maximum over ranks may drop a NaN


class GradCheck:
    """A parameter is `live` if every rank has its gradient and all gradients on all ranks are finite.

    The engine sums the gradients itself, so there one rank's gradient is enough. Here DDP or FSDP2 has reduced them
    already, and each rank updates its own momentum, which needs its own gradient. The answer stays on the device.
    """

    def __init__(self, grads: Sequence[Tensor | None], device: torch.device, process_groups: Sequence[Any]) -> None:
        norms = grad_norms(grads, device)
        self.faults: LateRead | None = None
        if norms.is_cpu and not process_groups and max(norms.tolist()) < math.inf:  # the same, in fewer calls
            self.max_norms, self.live = norms, norms >= 0
            return
        extremes = all_reduce(torch.stack([norms, -norms]), process_groups, dist.ReduceOp.MAX)
        self.max_norms, min_norms = extremes[0], -extremes[1]
        self.live = (min_norms >= 0) & (self.max_norms.max() < math.inf)
        partly_missing = (min_norms < 0) & (self.max_norms >= 0)
        unequal = self.live & (min_norms < 0.99 * self.max_norms)
        self.faults = LateRead(torch.stack([self.max_norms == math.inf, partly_missing, unequal]))

    def first_faults(self) -> list[int | None]:
        """The index of the first gradient that is not finite, that some ranks lack, and that differs among them."""
        rows = [[]] * 3 if self.faults is None else self.faults.tolist()
        return [row.index(True) if True in row else None for row in rows]
