"""The eigendecomposition and the QR decomposition, from which stages take their bases."""

import warnings
from contextlib import suppress

import torch
from torch import Tensor

from optimizers import cpu
from optimizers.matrices import identities, row_norms

CHOLESKY_FROM_STEP = 10  # before it, a Gram matrix has seldom reached full rank
CHOLESKY_UP_TO_SIDE = 768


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


def cholesky_q(z: Tensor) -> Tensor:
    """The same up to signs, by three batched rounds of LLᵀ = ZᵀZ + δI and Z ← Z·L⁻ᵀ in float64 (@mohamad-amin).

    A matrix whose Q is not orthogonal to within 1e-3 is done again by Householder's method.
    """
    side, columns = z.size(-1), z.mT.double()
    identity = identities(columns, size=side)
    columns = columns / row_norms(columns).clamp(min=1e-300)
    for shift in (11 * side * (2 * side**2 + side) * 2**-53, 0, 0):
        factor = torch.linalg.cholesky_ex(columns @ columns.mT + shift * identity).L
        columns = torch.linalg.solve_triangular(factor, columns, upper=False)
    basis = columns.mT.to(z.dtype)
    failed = ~((basis.mT @ basis - identity).abs().amax((-2, -1)) < 1e-3)
    if failed.any():
        basis[failed] = householder_q(z[failed])
    return basis


def prefers_cholesky(z: Tensor, t: int) -> bool:
    """A GPU takes Householder's method one matrix at a time; on a CPU that method is the faster."""
    return z.is_cuda and t >= CHOLESKY_FROM_STEP and z.size(-1) <= CHOLESKY_UP_TO_SIDE


@cpu.shortcut(lambda z, t: cpu.householder_q_by_panels(z))
def orthogonal_factor(z: Tensor, t: int) -> Tensor:
    """Q of Z = QR at step `t`, up to the signs of its columns. It may use up `z`."""
    return cholesky_q(z) if prefers_cholesky(z, t) else householder_q(z)
