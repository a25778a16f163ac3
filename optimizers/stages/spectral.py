"""Muon and its relatives: one pass of a Newton-Schulz iteration, and a weighted sum of its iterates."""

from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from optimizers.backends import NS12, Iterates, Iteration, Space, open_space
from optimizers.checks import check_choice
from optimizers.matrices import SMALLEST_DIVISOR, Norm, frobenius, ratio
from optimizers.schedules import Setting
from optimizers.stage import Stage, Step


@dataclass(frozen=True, kw_only=True)
class Spectral(Stage):
    """Muon (Keller Jordan and others): the last iterate Xₙ, whose singular values are near 1.

    X₀ is M / (‖M‖ + 1e-7), or M / max(S(M), 1e-7) with the Schatten-4 norm. A subclass weighs the
    iterates differently by overriding `combine`.
    """

    norm: Norm = "frobenius"
    iteration: Iteration = NS12

    def __post_init__(self) -> None:
        check_choice("norm", self.norm, get_args(Norm))

    def direction(self, update: Tensor, step: Step) -> Tensor:
        space = open_space(update, step.backend)
        return space.to_matrix(self.combine(space.iterates(self.first_iterate(space), self.iteration), space))

    def first_iterate(self, space: Space) -> Tensor:
        size = space.norm(space.start, self.norm)
        return space.start / (size + 1e-7 if self.norm == "frobenius" else size.clamp(min=1e-7))

    def combine(self, iterates: Iterates, space: Space) -> Tensor:
        return iterates[-1]

    def fit(self, x: Tensor, size: Tensor, space: Space) -> Tensor:
        """X, rescaled to the norm `size`."""
        return x * ratio(size, space.norm(x, self.norm))


def estimate_top_singular_value(matrix: Tensor) -> Tensor:
    """‖Mv‖ after five rounds of u = unit(Mv), v = unit(Mᵀu), from a unit v of equal entries."""

    def unit(vector: Tensor) -> Tensor:
        return vector / frobenius(vector).clamp(min=SMALLEST_DIVISOR)

    right = unit(torch.ones_like(matrix[:, :1]))
    for _ in range(5):
        right = unit(unit(right @ matrix.mT) @ matrix)
    return frobenius(right @ matrix.mT)


@dataclass(frozen=True, kw_only=True)
class Contra(Spectral):
    """Contra-Muon (Nilin): Xₙ − contra · M/σ₁, rescaled to the norm of Xₙ. It damps the top directions."""

    contra: Setting

    def combine(self, iterates: Iterates, space: Space) -> Tensor:
        top = estimate_top_singular_value(space.matrix).clamp(min=SMALLEST_DIVISOR)
        damped = iterates[-1] - space.start * (self.contra / top)
        return self.fit(damped, space.norm(iterates[-1], self.norm), space)


@dataclass(frozen=True, kw_only=True)
class ContraToSoft(Spectral):
    """fit(lerp(fit(Xₙ − contra · X₀), fit(Σ wⱼXⱼ), soft)), where fit rescales to the norm of Xₙ (Nilin).

    With contra = 0 it is Muon at soft = 0 and Soft-Muon at soft = 1. The weights belong to one iteration.
    """

    contra: Setting
    soft: Setting
    weights: tuple[float, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.iteration.check_weights(self.weights)

    def combine(self, iterates: Iterates, space: Space) -> Tensor:
        size = space.norm(iterates[-1], self.norm)
        damped = iterates[-1] - self.contra * iterates[0]
        softened = iterates.weighted(self.weights)
        blend = self.fit(damped, size, space).lerp(self.fit(softened, size, space), self.soft)
        return self.fit(blend, size, space)
