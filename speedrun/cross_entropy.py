"""The output layer and its cross-entropy, a chunk of tokens at a time, so that all the logits are never held.

Each chunk's gradients are taken while its logits are at hand. Nothing is computed twice.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The logits of a chunk: 2 GB in bf16 keeps a GPU's products large, and 4 MB stays in a CPU's cache.
GPU_CHUNK, CPU_CHUNK = 2**30, 2**20
FEWEST_ROWS = 64  # with fewer, reading the weight costs more than the cache saves


def capped(logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor | None]:
    """z·s in at least float32, and s = cap / sqrt(z² + cap²). The derivative is s³."""
    z = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if cap is None:
        return z, None
    shrink = torch.addcmul(z.new_ones(()), z, z, value=cap**-2).rsqrt_()
    return z * shrink, shrink


def score_chunk(
    x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, cap: float | None, sums: list[Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The summed loss and its gradient in x. The gradients in the weight and the bias are added to `sums`, if any."""
    z, shrink = capped(F.linear(x, weight, bias), cap)
    z = z - z.amax(-1, keepdim=True) if cap is None else z  # a capped logit cannot overflow
    odds = z.exp()
    total = odds.sum(-1, keepdim=True)
    loss = (total.log() - z.gather(-1, targets[:, None])).sum()
    if not sums:
        return loss, None
    if torch.compiler.is_compiling():  # fused, a comparison is free and a scatter is not
        error = odds / total - (torch.arange(z.size(-1), device=z.device) == targets[:, None]).to(z.dtype)
    else:
        error = odds.div_(total).scatter_add_(-1, targets[:, None], torch.full_like(total, -1))
    error = (error if shrink is None else error.mul_(shrink.pow_(3))).to(x.dtype)
    sums[0].add_(error.T @ x)
    if bias is not None:
        sums[1].add_(error.sum(0, dtype=sums[1].dtype))
    return loss, error @ weight


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, targets: Tensor, loss: Any, learns: bool) -> Tensor:
        given = [weight] if bias is None else [weight, bias]
        sums = [torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float32)) for p in given if learns]
        weight, bias = weight.detach().to(x.dtype), bias if bias is None else bias.detach().to(x.dtype)
        count = math.ceil(len(x) / max(FEWEST_ROWS, (CPU_CHUNK if x.is_cpu else GPU_CHUNK) // len(weight)))
        chunks = zip(x.detach().chunk(count), targets.chunk(count), strict=True)
        scores = [loss.score(rows, weight, bias, wanted, loss.cap, sums) for rows, wanted in chunks]
        if learns:
            ctx.save_for_backward(torch.cat([grad for _, grad in scores]), *sums)
        return torch.stack([summed for summed, _ in scores]).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("the chunked loss has no second derivative; take the logits with model(inputs)")
        grads = [saved * grad for saved in ctx.saved_tensors]
        return *grads, *[None] * (6 - len(grads))


class CrossEntropy(nn.Module):
    def __init__(self, cap: float | None) -> None:
        super().__init__()
        self.cap = cap
        self.score: Callable[..., tuple[Tensor, Tensor | None]] = score_chunk

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor | None) -> Tensor:
        if targets is None:
            return capped(F.linear(x, weight.type_as(x), bias if bias is None else bias.type_as(x)), self.cap)[0]
        return ChunkedLoss.apply(x.flatten(0, -2), weight, bias, targets.flatten(), self, torch.is_grad_enabled())
