"""Products and norms of stacked matrices. A norm has the shape `[count, 1, 1]`."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

import torch
from torch import Tensor

Norm: TypeAlias = Literal["frobenius", "schatten4"]

SMALLEST_DIVISOR = 1e-10
GRAM_BAND = 192


def pays_to_band(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling() and x.size(-2) > 2 * GRAM_BAND


def matmul(x: Tensor, y: Tensor) -> Tensor:
    """XY, of two stacks or two matrices. `@` wraps the bmm in views, which cost more than a small product does."""
    return x.bmm(y) if x.ndim == 3 else x @ y


def symmetric_blocks(x: Tensor, y: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """The rows, columns and values of blocks that tile a symmetric XYᵀ. Only the lower ones are multiplied."""
    for top in range(0, x.size(-2), GRAM_BAND):
        rows, above, up_to = slice(top, top + GRAM_BAND), slice(top), slice(top + GRAM_BAND)
        band = x[..., rows, :] @ y[..., up_to, :].mT
        yield rows, up_to, band
        yield above, rows, band[..., above].mT


def symmetric_product(x: Tensor, y: Tensor) -> Tensor:
    """XYᵀ, where that is known to be symmetric. On a CPU, arithmetic is the whole cost, and half is saved."""
    product = x.new_empty(*x.shape[:-1], x.size(-2))
    for rows, columns, block in symmetric_blocks(x, y):
        product[..., rows, columns] = block
    return product


def commuting_product(x: Tensor, y: Tensor) -> Tensor:
    """XY, where that is known to be symmetric, as for two functions of one symmetric matrix."""
    return symmetric_product(x, y.mT) if pays_to_band(x) else matmul(x, y)


def gram(x: Tensor) -> Tensor:
    """XXᵀ"""
    return commuting_product(x, x.mT)


def lerp_to_gram_(mean: Tensor, x: Tensor, weight: float | Tensor) -> None:
    """mean ← lerp(mean, XXᵀ, weight)"""
    if pays_to_band(x):
        for rows, columns, block in symmetric_blocks(x, x):
            mean[..., rows, columns].lerp_(block, weight)
    else:
        mean.lerp_(gram(x), weight)


def is_tall(x: Tensor) -> bool:
    return x.size(-2) > x.size(-1)


def small_gram(x: Tensor) -> Tensor:
    """The smaller of XXᵀ and XᵀX."""
    return gram(x.mT if is_tall(x) else x)


def row_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))


def frobenius(x: Tensor) -> Tensor:
    """‖X‖. Summing by rows first keeps the digits that one long float32 sum loses on a CPU."""
    return row_norms(row_norms(x).mT)


def inner(x: Tensor, y: Tensor) -> Tensor:
    """⟨X, Y⟩"""
    return (x * y).sum(-1, keepdim=True).sum(-2, keepdim=True)


def trace(x: Tensor) -> Tensor:
    return x.diagonal(dim1=-2, dim2=-1).sum(-1, dtype=torch.promote_types(x.dtype, torch.float32))[..., None, None]


def schatten4(x: Tensor) -> Tensor:
    """S(X) = sqrt(‖XXᵀ‖), a tighter bound on the largest singular value than ‖X‖."""
    return frobenius(small_gram(x)).sqrt()


def measure(x: Tensor, norm: Norm) -> Tensor:
    return frobenius(x) if norm == "frobenius" else schatten4(x)


def ratio(wanted: Tensor, norm: Tensor) -> Tensor:
    """wanted / norm, finite for a zero matrix."""
    return wanted / norm.clamp(min=SMALLEST_DIVISOR)


def identities(like: Tensor, *stack: int, size: int) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device).repeat(*stack, 1, 1)


def off_zero(x: Tensor) -> Tensor:
    """X and a speck, far below its rounding. As a product nears I it would turn denormal, which is slow on a CPU."""
    return x + torch.finfo(x.dtype).tiny ** 0.25 if x.is_cpu else x
