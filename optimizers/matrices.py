"""Products and norms of stacked matrices. A norm has the shape `[count, 1, 1]`."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor

Norm: TypeAlias = Literal["frobenius", "schatten4"]

SMALLEST_DIVISOR = 1e-10
GRAM_BAND = 192


def gram(x: Tensor) -> Tensor:
    """XXᵀ. On a CPU, where arithmetic is the whole cost, only the lower triangle of bands is multiplied."""
    rows = x.size(-2)
    if not x.is_cpu or torch.compiler.is_compiling() or rows <= 2 * GRAM_BAND:
        return x @ x.mT
    product = x.new_empty(*x.shape[:-1], rows)
    for top in range(0, rows, GRAM_BAND):
        bottom = top + GRAM_BAND
        band = x[..., top:bottom, :] @ x[..., :bottom, :].mT
        product[..., top:bottom, :bottom] = band
        product[..., :top, top:bottom] = band[..., :top].mT
    return product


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
