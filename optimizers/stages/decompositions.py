"""The eigendecomposition and the QR decomposition, from which stages take their bases."""

import warnings
from contextlib import suppress

import torch
from torch import Tensor

from optimizers import cpu
from optimizers.matrices import identities, row_norms

CHOLESKY_FROM_STEP = 10  # before it, a Gram matrix has seldom reached full rank
BATCHED_UP_TO_SIDE = 768  # torch's batched Cholesky is made for small matrices
BAND_ROWS = 768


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


def lower_gram(x: Tensor) -> Tensor:
    """The lower triangle of XXᵀ. Little of the upper one is computed."""
    square = x.new_empty(len(x), x.size(1), x.size(1))
    for end in range(BAND_ROWS, x.size(1) + BAND_ROWS, BAND_ROWS):
        square[:, end - BAND_ROWS : end, :end] = x[:, end - BAND_ROWS : end] @ x[:, :end].mT
    return square.tril_()


def cholesky_rounds(z: Tensor) -> Tensor:
    """Twice LLᵀ = ZᵀZ + δI and Z ← Z·L⁻ᵀ, in float64 and from columns of norm 1.

    The first δ is just above the rounding of ZᵀZ, so that L exists. That round leaves a condition number of about
    √δ/σₙ, from which the second, with δ = 0, reaches Q.
    """
    columns = z.mT.double()
    columns = columns / row_norms(columns).clamp(min=1e-300)
    for shift in (8 * z.size(-1) * 2**-53, 0):
        (square := lower_gram(columns)).diagonal(dim1=-2, dim2=-1).add_(shift)
        columns = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(square).L, columns, upper=False)
    return columns.mT.to(z.dtype)


def cholesky_q(z: Tensor) -> Tensor:
    """The same Q up to signs, mostly from large products (shifted Cholesky-QR, after @mohamad-amin).

    A matrix whose Q is not orthogonal to within 1e-4 is done again by Householder's method.
    """
    basis = torch.cat([cholesky_rounds(part) for part in z.split(len(z) if z.size(-1) <= BATCHED_UP_TO_SIDE else 1)])
    (error := lower_gram(basis.mT)).diagonal(dim1=-2, dim2=-1).sub_(1)
    failed = ~(torch.linalg.vector_norm(error, torch.inf, dim=(-2, -1)) < 1e-4)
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
