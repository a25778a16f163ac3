"""Inverse powers (C + δI)^−q of covariances: from their eigenvalues or, on a GPU, from products.

A GPU takes tens of milliseconds to decompose one large matrix. But if A = LLᵀ and U = polar(L), then A^(−1/2) is
L⁻ᵀ·Uᵀ, and U needs only products. They may be TF32: L⁻ᵀ whitens in float32, and U's rounding only turns the result a
little. Each further square root is far better conditioned. Nothing is kept from an earlier step, so no error can grow.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from optimizers.late_read import LateRead
from optimizers.matrices import identities, symmetric_product, tf32_allowed
from optimizers.schedules import Setting
from optimizers.stages.decompositions import cholesky_batches, eigendecompose

POLAR_TOLERANCE = 1e-4
LOWEST_AIM = 0.1  # a round that aimed at a smaller σ would take σ = 1 close to 0, and lose its digits


def powers_by_eigenvalues(covariance: Tensor, powers: Sequence[float], ridge: Setting) -> list[Tensor]:
    """A negative eigenvalue is rounding, and counts as 0."""
    values, vectors = eigendecompose(covariance)
    damped = values.clamp(min=0)[..., None, :] + ridge
    return [symmetric_product(vectors * damped**-power, vectors.mT) for power in powers]


def polar_scales(lowest: float) -> Iterator[float]:
    """The s of each round of σ ← (3sσ − s³σ³)/2 that takes [lowest, 1] to 1 (Jie Chen and Edmond Chow, 2014)."""
    while 1 - lowest > POLAR_TOLERANCE:
        aim = max(lowest, LOWEST_AIM)
        yield (scale := math.sqrt(3 / (1 + aim + aim**2)))
        lowest = (3 * scale * lowest - (scale * lowest) ** 3) / 2


@tf32_allowed()
def polar(x: Tensor, lowest: float, highest: float) -> Tensor:
    """Of square matrices whose σ² lie within these bounds."""
    x = x / math.sqrt(highest)
    for scale in polar_scales(math.sqrt(lowest / highest)):
        x = torch.baddbmm(x, x @ x.mT, x, beta=1.5 * scale, alpha=-0.5 * scale**3)
    return x


@tf32_allowed()
def root_in_bounds(x: Tensor, lowest: float, highest: float) -> Tensor:
    """Of matrices whose eigenvalues lie within these bounds. From Y = X and Z = I, the same rounds take ZY to I."""
    root, inverse = (x + x.mT).div_(2 * highest), identities(x, len(x), size=x.size(-1))
    scales = list(polar_scales(math.sqrt(lowest / highest)))
    for index, scale in enumerate(scales):
        product, beta, alpha = inverse @ root if index else root, 1.5 * scale, -0.5 * scale**3
        root = torch.baddbmm(root, root, product, beta=beta, alpha=alpha)
        if index == 0:
            inverse = inverse.mul_(beta).add_(product, alpha=alpha)
        elif index < len(scales) - 1:
            inverse = torch.baddbmm(inverse, product, inverse, beta=beta, alpha=alpha)
    return root.mul_(math.sqrt(highest))


def powers_by_products(covariance: Tensor, powers: Sequence[float], ridge: float) -> list[Tensor] | None:
    """For a stack whose mean eigenvalues are at most 1, and powers 2⁻ʲ. None if a Cholesky factorisation fails."""
    identity = identities(covariance, size=(side := covariance.size(-1)))
    lowest, highest = ridge / 2, 1.01 * (side + ridge)  # with room for rounding
    factor, info = torch.linalg.cholesky_ex(covariance.add(identity, alpha=ridge))
    failure = LateRead(info)  # read when the GPU has all the products below to do
    solve = partial(torch.linalg.solve_triangular, factor.mT, upper=True)  # X ↦ L⁻ᵀ·X
    found = {1.0: symmetric_product(inverse := solve(identity), inverse.mT)} if 1 in powers else {}
    found[power := 0.5] = solve(polar(factor, lowest, highest).mT)
    while power > min(powers):
        found[power / 2], power = root_in_bounds(found[power], highest**-power, lowest**-power), power / 2
    return None if any(failure.tolist()) else [found[power] for power in powers]


def prefers_products(covariance: Tensor) -> bool:
    return covariance.is_cuda


def inverse_powers(covariance: Tensor, powers: Sequence[float], ridge: Setting) -> list[Tensor]:
    """(C + ridge·I)^−q for each of the powers, where C's mean eigenvalue is at most 1."""
    are_roots = all(0 < power <= 1 and math.log2(power).is_integer() for power in powers)
    if not (prefers_products(covariance) and are_roots and not isinstance(ridge, Tensor)):
        return powers_by_eigenvalues(covariance, powers, ridge)
    found = [
        powers_by_products(part, powers, ridge) or powers_by_eigenvalues(part, powers, ridge)
        for part in cholesky_batches(covariance.flatten(0, -3))
    ]
    return [torch.cat(factors).view_as(covariance) for factors in zip(*found, strict=True)]
