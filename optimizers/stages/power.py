"""HTMuon (Tianyu Pang and others)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from optimizers.matrices import frobenius, identities, is_tall
from optimizers.schedules import Setting
from optimizers.stage import RecipeError, Stage, Step, check_counts, check_decay_rates
from optimizers.stages.newton_schulz import NS12, EigenSpace, Iteration, Space, act

ROOT_RIDGE = 1e-5  # above rounding: the iteration diverges on a negative eigenvalue


@dataclass(frozen=True)
class Power(Stage):
    """U·diag(σ^power)·Vᵀ for M = U·diag(σ)·Vᵀ, by a float64 eigendecomposition, for which the host waits.

    A σ below 1e-7 of the largest is float32's rounding, and counts as zero.
    """

    power: Setting = 0.125

    def __post_init__(self) -> None:
        check_decay_rates(self, self.power)

    def direction(self, update: Tensor, step: Step) -> Tensor:
        space = EigenSpace(update.double())
        is_real = space.values > 1e-14 * space.values.amax(-1, keepdim=True)
        gains = (space.values.log() * ((self.power - 1) / 2)).exp().where(is_real, 0)
        return space.to_matrix(gains).to(update.dtype)


def square_root(square: Tensor, rounds: int) -> Tensor:
    """A^(1/2) for eigenvalues in (0, 3). From Y = A and Z = I, each round: T = (3I − ZY)/2;  Y ← YT;  Z ← TZ."""
    inverse = identities(square, size=square.size(-1))
    root, three_halves = square + ROOT_RIDGE * inverse, 1.5 * inverse
    for index in range(rounds):
        t = three_halves.sub(inverse.bmm(root) if index else root, alpha=0.5)
        root = root.bmm(t)
        if index < rounds - 1:
            inverse = t.bmm(inverse) if index else t
    return root


@dataclass(frozen=True)
class IteratedPower(Stage):
    """`Power` by products alone, for power = 2⁻ʲ: polar(M)·(MᵀM)^(power/2), by j + 1 square roots.

    The first root is polar(M)ᵀ·M. Each other takes `rounds` of a coupled Newton-Schulz iteration. The products
    are float32 on a CPU and float64 on a GPU, where float32 may have been set to TF32.
    """

    power: float = 0.125
    rounds: int = 15
    iteration: Iteration = NS12

    def __post_init__(self) -> None:
        check_counts(rounds=self.rounds)
        if not 0 < self.power < 1 or not math.log2(self.power).is_integer():
            raise RecipeError(f"square roots give the powers 0.5, 0.25, 0.125 and so on, not {self.power}")

    def direction(self, update: Tensor, step: Step) -> Tensor:
        if step.backend == "eigen":  # the same iterations, on each σ as a matrix of one entry
            spectrum = EigenSpace(update)
            sigma = spectrum.values.sqrt().clamp(min=1e-30)
            top = sigma.amax(-1, keepdim=True).clamp(min=1e-22)
            mapped = self.map_unit((sigma / top).view(-1, 1, 1)).view_as(sigma)
            return spectrum.to_matrix(mapped * top**self.power / sigma)
        matrix = update if update.is_cpu else update.double()
        size = frobenius(matrix).clamp(min=1e-15)
        top = size * Space(matrix, matrix.dtype).top(matrix / size).clamp(min=torch.finfo(matrix.dtype).eps)
        return (self.map_unit(matrix / top) * top**self.power).to(update.dtype)

    def map_unit(self, unit: Tensor) -> Tensor:
        """Of matrices whose largest σ is about 1."""
        polar = Space(unit, unit.dtype).iterates(unit, self.iteration)[-1]
        root = polar.mT @ unit if is_tall(unit) else unit @ polar.mT
        for _ in range(round(-math.log2(self.power))):
            root = square_root((root + root.mT) / 2, self.rounds)
        return act(root, polar)
