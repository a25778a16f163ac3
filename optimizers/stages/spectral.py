"""Muon and its relatives: one pass of a Newton-Schulz iteration, and a weighted sum of its iterates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from optimizers.matrices import SMALLEST_DIVISOR, Norm, frobenius, ratio
from optimizers.schedules import Setting
from optimizers.stage import Stage, Step, check_choice, check_not_negative
from optimizers.stages.newton_schulz import NS12, Iterates, Iteration, Space, open_space


@dataclass(frozen=True, kw_only=True)
class Spectral(Stage):
    """Muon (Keller Jordan and others): the last iterate Xₙ, whose singular values are near 1."""

    norm: Norm = "frobenius"
    iteration: Iteration = NS12

    def __post_init__(self) -> None:
        check_choice("norm", self.norm, get_args(Norm))

    def direction(self, update: Tensor, step: Step) -> Tensor:
        space = open_space(update, step.backend)
        return space.to_matrix(self.combine(space.iterates(self.first_iterate(space), self.iteration), space))

    def first_iterate(self, space: Space) -> Tensor:
        """X₀ = M / (‖M‖ + 1e-7), or M / max(S(M), 1e-7) with the Schatten-4 norm."""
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


def soften(
    damped: Tensor,
    iterates: Iterates,
    weights: Sequence[float],
    soft: Setting,
    fit: Callable[..., Tensor] = lambda x: x,
) -> Tensor:
    """From Contra-Muon's update to Soft-Muon's: lerp(fit(damped), fit(Σ wⱼXⱼ), soft)."""
    return fit(damped).lerp(fit(iterates.weighted(weights)), soft)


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

        def fit(x: Tensor) -> Tensor:
            return self.fit(x, size, space)

        return fit(soften(iterates[-1] - self.contra * iterates[0], iterates, self.weights, self.soft, fit))


@dataclass(frozen=True, kw_only=True)
class Mixture(Stage):
    """lerp((1 + contra)·Xₙ − contra·X₀, Σ wⱼXⱼ, soft), where X₀ = M/σ₁.

    With neither `contra` nor `weights` it is Muon's Xₙ, from X₀ = M/‖M‖. An M with a norm below `eps` fades out.
    """

    contra: Setting | None = None
    weights: tuple[float, ...] = ()
    soft: Setting = 1
    iteration: Iteration = NS12
    eps: float = 1e-15

    def __post_init__(self) -> None:
        check_not_negative(self, eps=self.eps)
        if self.weights:
            self.iteration.check_weights(self.weights)

    def direction(self, update: Tensor, step: Step) -> Tensor:
        space = open_space(update, step.backend)
        first = space.start / space.norm(space.start, "frobenius").clamp(min=max(self.eps, 1e-15))
        if self.contra is not None or self.weights:
            # At norm 1, σ₁ is at least 1/√n; only a fading M is held up by this floor.
            first = first / space.top(first).clamp(min=0.5 * min(update.shape[-2:]) ** -0.5)
        iterates = space.iterates(first, self.iteration)
        damped = iterates[-1] if self.contra is None else iterates[-1].lerp(first, -self.contra)
        return space.to_matrix(soften(damped, iterates, self.weights, self.soft) if self.weights else damped)
