"""Newton-Schulz iterations, and the two ways to evaluate them.

Every iterate of M, and every weighted sum of iterates, has the singular vectors of M. A `Space` holds
such matrices in a form of its own that can be added and scaled, so a stage states its sum once.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from optimizers import cpu
from optimizers.matrices import (
    Norm,
    frobenius,
    gram,
    identities,
    inner,
    is_tall,
    off_zero,
    row_norms,
    schatten4,
    small_gram,
    symmetric_product,
    trace,
)
from optimizers.stage import Backend, RecipeError, check_counts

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
    opening: tuple[tuple[float, float, float], ...] = ()  # other (a, b, c) for the first of those times

    def __post_init__(self) -> None:
        check_counts(count=self.count)
        if not all(isinstance(one, tuple | list) and len(one) == 3 for one in self.opening):
            raise RecipeError(f"an iteration's `opening` must hold triples (a, b, c), not {self.opening!r}")

    def coefficients(self) -> list[tuple[float, float, float]]:
        return [*self.opening, *[(self.a, self.b, self.c)] * self.count][: self.count]

    def check_weights(self, weights: Sequence[float]) -> None:
        if not 1 <= len(weights) <= self.count + 1:
            raise RecipeError(f"{len(weights)} weights do not fit the iterates X₀ … X{self.count}")


NS12 = Iteration(2, -1.5, 0.5, count=12)
NS5 = Iteration(3.4445, -4.775, 2.0315, count=5)
# By Noah Amsel and others, with the coefficients of record 23.
POLAR_EXPRESS = Iteration(1.875, -1.25, 0.375, count=12, opening=(
    (8.2051, -22.9019, 16.4607), (4.0664, -2.8612, 0.5184), (3.9096, -2.8234, 0.5250), (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985), (1.8726, -1.2307, 0.3585), (1.8564, -1.2132, 0.3568),
))  # fmt: skip


def act(factor: Tensor, x: Tensor) -> Tensor:
    """X, multiplied on its shorter side."""
    return x.bmm(factor.mT) if is_tall(x) else factor.bmm(x)


@cpu.shortcut(cpu.quadratic_in_bands)
def quadratic(square: Tensor, b: float, c: float) -> Tensor:
    return torch.baddbmm(square, square, square, beta=b, alpha=c)  # bA + cA²


class Iterates:
    """X₀ … Xₙ, to be read like a list. Xₖ is kept as a small factor and an earlier iterate until it is asked for."""

    def __init__(self, first: Tensor) -> None:
        self.terms: list[tuple[Tensor | None, Tensor]] = [(None, first)]

    def __len__(self) -> int:
        return len(self.terms)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self[:])

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        factor, x = self.terms[index]
        return (x if factor is None else act(factor, x)).to(self.terms[0][1].dtype)

    def weighted(self, weights: Sequence[float]) -> Tensor:
        """Σ wₖXₖ. Factors of the same iterate are added first, which saves their products."""
        total, pending = weights[0] * self[0], None
        for index in range(1, len(weights)):
            factor, x = self.terms[index]
            if factor is None:
                total = total.add_(x, alpha=weights[index])
                continue
            share = factor.to(total.dtype) * weights[index]
            pending = share if pending is None else pending.add_(share)
            if index + 1 == len(weights) or self.terms[index + 1][0] is None:
                total, pending = total.add_(act(pending.to(x.dtype), x)), None
        return total


def run_length(iteration: Iteration, x: Tensor) -> int:
    """How many iterates to take from one Gram matrix. Its rounding grows a² times with each, so it is made afresh."""
    if max(x.shape[-2:]) <= 1.5 * min(x.shape[-2:]):
        return 1  # products with X cost no more than those with its Gram matrix
    most_growth = 64 if x.is_cpu and x.dtype != torch.bfloat16 else 16  # a GPU may have been set to TF32
    return max(1, int(math.log2(most_growth) / math.log2(max([2, *(abs(a) for a, _, _ in iteration.coefficients())]))))


class Space:
    """M's iterates as plain matrices. Products are taken in `dtype`; sums of iterates keep the precision of M."""

    def __init__(self, matrix: Tensor, dtype: torch.dtype) -> None:
        self.matrix, self.start, self.dtype = matrix, matrix, dtype  # `start` is M in this space's form

    def iterates(self, first: Tensor, iteration: Iteration) -> Iterates:
        """X₀ … Xₙ, from X₀, in runs that stay on the small side: Z = aI + bA + cA²;  F ← ZF;  A ← ZAZ;  Xₖ = FX."""
        iterates, x = Iterates(first), first.to(self.dtype)
        length, identity = run_length(iteration, x), identities(x, size=min(x.shape[-2:]))
        factor = z = square = identity = off_zero(identity) if length > 1 else identity
        for index, (a, b, c) in enumerate(iteration.coefficients()):
            begins, ends = index % length == 0, (index + 1) % length == 0 or index + 1 == iteration.count
            square = small_gram(x) if begins else symmetric_product(symmetric_product(z, square), z)
            z = quadratic(square, b, c).add_(identity, alpha=a)
            factor = z if begins else symmetric_product(z, factor)
            iterates.terms.append((None, x := act(factor, x)) if ends else (factor, x))
        return iterates

    def top(self, x: Tensor) -> Tensor:
        """σ₁ of an X of norm about 1, to within 1%: the mean of σ², weighted by its 256th power."""
        power = square = small_gram(x.to(self.dtype))
        for _ in range(4):
            power = power / trace(power).clamp(min=1e-30).to(self.dtype)
            power = symmetric_product(power, power)
            power = symmetric_product(power, power)
        return (inner(square.to(x.dtype), power.to(x.dtype)) / trace(power).clamp(min=1e-30)).sqrt()

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return frobenius(x) if norm == "frobenius" else schatten4(x.to(self.dtype))

    def to_matrix(self, x: Tensor) -> Tensor:
        return x


def double_gram(wide: Tensor) -> Tensor:
    """XXᵀ in float64, summed over slabs of columns so that no float64 copy of X leaves the cache."""
    return reduce(Tensor.add_, (gram(slab.double()) for slab in wide.split(SLAB_COLUMNS, dim=-1)))


def decompose(square: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of a Gram matrix."""
    try:
        return torch.linalg.eigh(square, UPLO="U")  # MKL is a little faster from this triangle
    except torch.linalg.LinAlgError:
        warnings.warn("an eigendecomposition failed, so the SVD takes its place", stacklevel=1)
        vectors, values, _ = torch.linalg.svd(square)
        return values, vectors


class EigenSpace(Space):
    """Gains g `[count, 1, n]` that stand for U·diag(g)·Uᵀ·M, where MMᵀ = U·diag(λ)·Uᵀ.

    That matrix has σ² = g²λ, so iterates and norms cost nothing. NS12 tells apart values of λ/λ₁ down
    to about 1e-8, which is why the Gram matrix must be float64.
    """

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix
        # eigh raises on NaN. Without them it passes, and the product with M hands them on.
        square = double_gram(matrix.mT if is_tall(matrix) else matrix).nan_to_num_(0, 0, 0)
        values, vectors = decompose(square)
        self.values, self.vectors = values.clamp(min=0)[:, None], vectors.to(matrix.dtype)
        self.start = torch.ones_like(self.values)

    def iterates(self, first: Tensor, iteration: Iteration) -> Iterates:
        iterates, x = Iterates(first), first
        for a, b, c in iteration.coefficients():
            square = x.square() * self.values
            x = x * (a + square * (b + square * c))
            iterates.terms.append((None, x))
        return iterates

    def top(self, x: Tensor) -> Tensor:
        return (x.square() * self.values).amax(-1, keepdim=True).sqrt()

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        square = x.square() * self.values
        return (square.sum(-1, keepdim=True) if norm == "frobenius" else row_norms(square)).sqrt()

    def to_matrix(self, x: Tensor) -> Tensor:
        scaled = self.vectors * x.to(self.vectors.dtype)
        return act(symmetric_product(scaled, self.vectors.mT), self.matrix)


@cpu.shortcut(lambda matrix, backend: EigenSpace(matrix) if backend == "eigen" else None)
def open_space(matrix: Tensor, backend: Backend) -> Space:
    return Space(matrix, torch.bfloat16 if backend == "bfloat16" else matrix.dtype)


def fastest_backend(stack: Tensor, iterations: int = NS12.count) -> Backend:
    if not stack.is_cpu:
        return "bfloat16"
    short, long = sorted(stack.shape[-2:])
    pays = short * long >= EIGEN_FROM if iterations > 6 else short >= 512 and long >= 2 * short
    return "eigen" if pays else "float32"
