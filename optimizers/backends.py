"""Newton-Schulz iterations, and the two ways to evaluate them.

Every iterate of M, and every weighted sum of iterates, has the singular vectors of M. A `Space` holds
such matrices in a form of its own that can be added and scaled, so a stage states its sum once.
"""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from optimizers.checks import check_counts
from optimizers.matrices import (
    Norm,
    frobenius,
    gram,
    is_tall,
    pays_to_band,
    row_norms,
    schatten4,
    small_gram,
    symmetric_product,
)
from optimizers.stage import Backend

# Measured on a CPU: products win below this many entries in a matrix, and eigenvalues from there up.
EIGEN_FROM = 128 * 128
SLAB_COLUMNS = 768


@dataclass(frozen=True)
class Iteration:
    """`count` times X ← aX + (bA + cA²)X with A = XXᵀ, which maps each σ to aσ + bσ³ + cσ⁵."""

    a: float
    b: float
    c: float
    count: int

    def __post_init__(self) -> None:
        check_counts(count=self.count)


NS12 = Iteration(2, -1.5, 0.5, count=12)
NS5 = Iteration(3.4445, -4.775, 2.0315, count=5)


class Space:
    """M's iterates as plain matrices. Products are taken in `dtype`; sums of iterates keep the precision of M."""

    def __init__(self, matrix: Tensor, dtype: torch.dtype) -> None:
        self.matrix = self.start = matrix  # `start` is M in this space's form
        self.dtype = dtype

    def iterates(self, first: Tensor, iteration: Iteration) -> list[Tensor]:
        """X₀ … Xₙ, from X₀."""
        iterates, x = [first], first.to(self.dtype)
        for _ in range(iteration.count):
            square = small_gram(x)
            factor = torch.baddbmm(square, square, square, beta=iteration.b, alpha=iteration.c)
            left, right = (x, factor) if is_tall(x) else (factor, x)
            x = torch.baddbmm(x, left, right, beta=iteration.a)
            iterates.append(x.to(first.dtype))
        return iterates

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return frobenius(x) if norm == "frobenius" else schatten4(x.to(self.dtype))

    def to_matrix(self, x: Tensor) -> Tensor:
        return x


def double_gram(wide: Tensor) -> Tensor:
    """XXᵀ in float64, summed over slabs of columns so that no float64 copy of X leaves the cache."""
    return reduce(Tensor.add_, (gram(slab.double()) for slab in wide.split(SLAB_COLUMNS, dim=-1)))


class EigenSpace(Space):
    """Gains g `[count, 1, n]` that stand for U·diag(g)·Uᵀ·M, where MMᵀ = U·diag(λ)·Uᵀ.

    That matrix has σ² = g²λ, so iterates and norms cost nothing. NS12 tells apart values of λ/λ₁ down
    to about 1e-8, which is why the Gram matrix must be float64.
    """

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix
        # eigh raises on NaN. Without them it passes, and the product with M hands them on.
        square = double_gram(matrix.mT if is_tall(matrix) else matrix).nan_to_num_(0, 0, 0)
        values, vectors = torch.linalg.eigh(square, UPLO="U")  # MKL is a little faster from this triangle
        self.values, self.vectors = values.clamp(min=0)[:, None], vectors.to(matrix.dtype)
        self.start = torch.ones_like(self.values)

    def iterates(self, first: Tensor, iteration: Iteration) -> list[Tensor]:
        iterates = [first]
        for _ in range(iteration.count):
            square = iterates[-1].square() * self.values
            iterates.append(iterates[-1] * (iteration.a + square * (iteration.b + square * iteration.c)))
        return iterates

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        square = x.square() * self.values
        return (square.sum(-1, keepdim=True) if norm == "frobenius" else row_norms(square)).sqrt()

    def to_matrix(self, x: Tensor) -> Tensor:
        scaled = self.vectors * x.to(self.vectors.dtype)
        factor = symmetric_product(scaled, self.vectors) if pays_to_band(scaled) else scaled @ self.vectors.mT
        return self.matrix @ factor if is_tall(self.matrix) else factor @ self.matrix


def open_space(matrix: Tensor, backend: Backend) -> Space:
    if backend == "eigen":
        return EigenSpace(matrix)
    return Space(matrix, torch.bfloat16 if backend == "bfloat16" else matrix.dtype)


def fastest_backend(stack: Tensor) -> Backend:
    if not stack.is_cpu:
        return "bfloat16"
    return "eigen" if stack.size(-2) * stack.size(-1) >= EIGEN_FROM else "float32"
