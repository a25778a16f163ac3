"""Plain Muon on small matrices on a CPU, where a call costs more than its arithmetic.

This is the mathematics of the stages `Nesterov`, `Mixture` and a size, in as few calls as it can take.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optimizers.cpu import BAND_ROWS
from optimizers.matrices import identities, off_zero
from optimizers.stage import Backend, Stage, Step
from optimizers.stages.moments import Nesterov
from optimizers.stages.newton_schulz import run_length
from optimizers.stages.spectral import Mixture
from optimizers.torch_optim.shapes import Matrices

MOST_ENTRIES = 2**19  # of a matrix, for which one long sum keeps enough digits


def is_small_muon(stages: Sequence[Stage], matrices: Matrices, backend: Backend) -> bool:
    momentum, spectrum, *_ = stages
    is_muon = isinstance(spectrum, Mixture) and spectrum.contra is None and not spectrum.weights
    rows, columns = matrices.shapes[0]
    is_small = min(rows, columns) <= 2 * BAND_ROWS and rows * columns <= MOST_ENTRIES and matrices.is_even
    return isinstance(momentum, Nesterov) and is_muon and is_small and backend == "float32"


class SmallMuon:
    def __init__(self, stages: Sequence[Any], matrices: Matrices, dtype: torch.dtype) -> None:
        self.momentum, spectrum, *sizes, _ = stages
        self.matrices, self.eps = matrices, max(spectrum.eps, 1e-15)
        ones = torch.ones(1, *matrices.shapes[0], dtype=dtype, device="cpu")
        self.identity = off_zero(identities(ones, size=min(ones.shape[1:])))
        self.is_tall = ones.size(1) > ones.size(2)
        coefficients, length = spectrum.iteration.coefficients(), run_length(spectrum.iteration, ones)
        self.runs = [coefficients[at : at + length] for at in range(0, len(coefficients), length)]
        for stage in sizes:
            ones = stage.direction(ones, Step(ones, ones, ones, {}, "float32"))
        self.size = float(ones[0, 0, 0])

    def update(self, grads: list[Tensor], buffer: Tensor) -> Tensor:
        """Without its size."""
        grad, momentum = torch.stack(grads).to(buffer.dtype), float(self.momentum.momentum)
        [x] = self.matrices.split(grad.lerp_(buffer.view(grad.shape).lerp_(grad, 1 - momentum), momentum))
        x = x.mT if self.is_tall else x
        x = x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=self.eps))
        for (a, b, c), *later in self.runs:
            square = x.bmm(x.mT)
            factor = z = square.baddbmm(square, square, beta=b, alpha=c).add_(self.identity, alpha=a)
            for a, b, c in later:
                square = z.bmm(square).bmm(z)
                z = square.baddbmm(square, square, beta=b, alpha=c).add_(self.identity, alpha=a)
                factor = z.bmm(factor)
            x = x.mT.bmm(factor.mT).mT if self.is_tall else factor.bmm(x)
        return self.matrices.join([x.mT if self.is_tall else x], grad.shape)
