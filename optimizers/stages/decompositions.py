"""The eigendecomposition and the QR decomposition, from which stages take their bases."""

import warnings
from contextlib import suppress

import torch
from torch import Tensor

from optimizers import cpu
from optimizers.matrices import identities

CHOLESKY_FROM_STEP = 10  # before it, a Gram matrix has seldom reached full rank
BATCHED_UP_TO_SIDE = 768  # torch's batched Cholesky is made for small matrices
BAND_ROWS = 768
PROBES = 16  # they all miss an error of 1e-3 in one entry of QᵀQ with a chance below 1e-17


def eigendecompose(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues, the smallest first, and the eigenvectors. If that fails, it is repeated in float64."""
    for dtype in (symmetric.dtype, torch.float64):
        with suppress(torch.linalg.LinAlgError):
            values, vectors = torch.linalg.eigh(symmetric.to(dtype))
            if (values.sum() + vectors.sum()).isfinite():
                return values.to(symmetric.dtype), vectors.to(symmetric.dtype)
    warnings.warn("an eigendecomposition failed, so that basis is the identity for now", stacklevel=1)
    identity = identities(symmetric, *symmetric.shape[:-2], size=symmetric.size(-1))
    return symmetric.diagonal(dim1=-2, dim2=-1).flip(-1), identity.flip(-1)


def descending_eigenvectors(symmetric: Tensor) -> Tensor:
    return eigendecompose(symmetric)[1].flip(-1)


def householder_q(z: Tensor) -> Tensor:
    """Q of the QR decomposition of a square Z."""
    return torch.linalg.householder_product(*torch.geqrf(z))


def cholesky_batches(stack: Tensor) -> tuple[Tensor, ...]:
    return stack.split(len(stack) if stack.size(-1) <= BATCHED_UP_TO_SIDE else 1)


def lower_gram(x: Tensor) -> Tensor:
    """The lower triangle of XXᵀ, which is all that Cholesky reads. Most of the upper one is left unset."""
    square = x.new_empty(len(x), x.size(1), x.size(1))
    for end in range(BAND_ROWS, x.size(1) + BAND_ROWS, BAND_ROWS):
        torch.bmm(x[:, end - BAND_ROWS : end], x[:, :end].mT, out=square[:, end - BAND_ROWS : end, :end])
    return square


def cholesky_rounds(z: Tensor) -> Tensor:
    """Twice LLᵀ = ZᵀZ + δ·diag(ZᵀZ) and Z ← Z·L⁻ᵀ, in float64.

    The first δ is just above the rounding of ZᵀZ, so that L exists. That round leaves a condition number of about
    √δ/σₙ, for the σₙ that Z has with columns of norm 1. From there the second, with δ = 0, reaches Q.
    """
    columns = z.mT.to(torch.float64, copy=True)
    for shift in (8 * z.size(-1) * 2**-53, 0):
        (square := lower_gram(columns)).diagonal(dim1=-2, dim2=-1).mul_(1 + shift)
        torch.linalg.solve_triangular(torch.linalg.cholesky_ex(square).L, columns, upper=False, out=columns)
    return columns.mT


def is_orthogonal(q: Tensor) -> Tensor:
    """Whether QᵀQ leaves a few fixed N(0, 1) vectors within 1e-4. That costs far less than QᵀQ itself."""
    generator = torch.Generator(q.device).manual_seed(0)
    probes = torch.randn(q.size(-1), PROBES, generator=generator, dtype=q.dtype, device=q.device)
    return torch.linalg.vector_norm(q.mT @ (q @ probes) - probes, torch.inf, dim=(-2, -1)) < 1e-4


def cholesky_q(z: Tensor) -> Tensor:
    """The same Q up to signs, mostly from large products (shifted Cholesky-QR, after @mohamad-amin).

    A matrix whose Q is not orthogonal is done again by Householder's method.
    """
    basis = torch.empty_like(z)
    for part, found in zip(cholesky_batches(z), cholesky_batches(basis), strict=True):
        found.copy_(cholesky_rounds(part))
    failed = ~is_orthogonal(basis)
    if failed.any():
        basis[failed] = householder_q(z[failed])
    return basis


def prefers_cholesky(z: Tensor, t: int) -> bool:
    """A GPU takes Householder's method a few columns at a time; on a CPU that method is the faster."""
    return z.is_cuda and t >= CHOLESKY_FROM_STEP


@cpu.shortcut(lambda z, t: cpu.householder_q_by_panels(z))
def orthogonal_factor(z: Tensor, t: int) -> Tensor:
    """Q of Z = QR at step `t`, up to the signs of its columns. It may use up `z`."""
    return cholesky_q(z) if prefers_cholesky(z, t) else householder_q(z)
