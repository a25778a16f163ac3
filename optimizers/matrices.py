"""Products and norms of stacked matrices. A norm has the shape `[count, 1, 1]`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from optimizers import cpu

Norm: TypeAlias = Literal["frobenius", "schatten4"]

SMALLEST_DIVISOR = 1e-10


@cpu.shortcut(cpu.product_in_bands)
def symmetric_product(x: Tensor, y: Tensor) -> Tensor:
    """XY, where that is known to be symmetric."""
    return x @ y


def gram(x: Tensor) -> Tensor:
    """XXᵀ"""
    return symmetric_product(x, x.mT)


@cpu.shortcut(cpu.lerp_in_bands_)
def lerp_to_gram_(mean: Tensor, x: Tensor, weight: float | Tensor) -> Tensor:
    """mean ← lerp(mean, XXᵀ, weight)"""
    return mean.lerp_(gram(x), weight)


def is_tall(x: Tensor) -> bool:
    return x.size(-2) > x.size(-1)


def small_gram(x: Tensor) -> Tensor:
    """The smaller of XXᵀ and XᵀX."""
    return symmetric_product(x.mT, x) if is_tall(x) else symmetric_product(x, x.mT)


def row_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))


def frobenius(x: Tensor) -> Tensor:
    """‖X‖

    Summing by rows first keeps the digits that one long float32 sum loses on a CPU.
    """
    return row_norms(row_norms(x).mT)


def inner(x: Tensor, y: Tensor) -> Tensor:
    """⟨X, Y⟩"""
    return (x * y).sum(-1, keepdim=True).sum(-2, keepdim=True)


def trace(x: Tensor) -> Tensor:
    return x.diagonal(dim1=-2, dim2=-1).sum(-1, dtype=torch.promote_types(x.dtype, torch.float32))[..., None, None]


def schatten4(x: Tensor) -> Tensor:
    """S(X) = sqrt(‖XXᵀ‖), a tighter bound on σ₁ than ‖X‖.

    The fourth powers are summed in float64, since they leave float32's range for entries near 1e10 or 1e-10.
    """
    return frobenius(small_gram(x).double()).sqrt().to(torch.promote_types(x.dtype, torch.float32))


def measure(x: Tensor, norm: Norm) -> Tensor:
    return frobenius(x) if norm == "frobenius" else schatten4(x)


def ratio(wanted: Tensor, norm: Tensor) -> Tensor:
    """wanted / norm, finite for a zero matrix."""
    return wanted / norm.clamp(min=SMALLEST_DIVISOR)


def identities(like: Tensor, *stack: int, size: int) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device).repeat(*stack, 1, 1)


def off_zero(x: Tensor) -> Tensor:
    """Against denormals.

    As a product nears I its other entries would become denormal, which is slow on a CPU. The speck is below rounding.
    """
    return x + torch.finfo(x.dtype).tiny ** 0.25 if x.is_cpu else x


@contextmanager
def tf32_allowed() -> Iterator[None]:
    """For a GPU's float32 products within this block. The switch is process-wide, so no refresh may run beside it."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"  # reading allow_tf32 can raise
    try:
        yield
    finally:
        matmul.fp32_precision = before
