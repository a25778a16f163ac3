"""Agree among the ranks on which parameters take a step. The answer stays on the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optimizers.engine.collectives import LateRead

MISSING = -1.0


def norms_of(grads: Sequence[Tensor | None], device: torch.device) -> Tensor:
    present = [grad for grad in grads if grad is not None]
    wide = torch.float64 if any(grad.dtype == torch.float64 for grad in present) else torch.float32
    found = iter(torch._foreach_norm(present, dtype=wide) if present else ())
    missing = torch.full((), MISSING, dtype=wide, device=device)
    norms = torch.stack([missing if grad is None else next(found).to(device) for grad in grads])
    return norms.float().nan_to_num(math.inf, math.inf)  # a maximum over ranks may drop a NaN


class Verdict:
    """A parameter is `live` if every rank has its gradient and all gradients on all ranks are finite."""

    def __init__(self, grads: Sequence[Tensor | None], device: torch.device, groups: Sequence[Any]) -> None:
        norms = norms_of(grads, device)
        extremes = torch.stack([norms, -norms])
        for group in groups:
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        self.highest, lowest = extremes[0], -extremes[1]
        self.finite = self.highest.max() < math.inf
        self.live = (lowest >= 0) & self.finite
        one_sided = (lowest < 0) & (self.highest >= 0)
        unequal = self.live & (lowest < 0.99 * self.highest)
        self.report = LateRead(torch.stack([self.highest == math.inf, one_sided, unequal]))

    def first_faults(self) -> list[int | None]:
        """The first parameter whose gradient is not finite; that some ranks lack; that differs among them."""
        rows: Any = self.report.tolist()
        return [row.index(True) if True in row else None for row in rows]
