"""Muon and its relatives: stages that map the singular values of the update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias, get_args

import torch
from torch import Tensor

from optimizers.matrices import SMALLEST_DIVISOR, Norm, frobenius, identities, is_tall, ratio, row_norms, small_gram
from optimizers.schedules import Setting
from optimizers.stage import (
    BEFORE_AURORA,
    RecipeError,
    Stage,
    Step,
    check_choice,
    check_counts,
    check_decay_rates,
    check_not_negative,
)
from optimizers.stages.newton_schulz import NS12, EigenSpace, Iterates, Iteration, Space, act, open_space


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
    """Contra-Muon (Nilin): Xₙ − contra · M/σ₁, rescaled to the norm of Xₙ. It damps the top directions.

    After `Aurora`, that M is the one that Aurora was given.
    """

    contra: Setting

    def direction(self, update: Tensor, step: Step) -> Tensor:
        if BEFORE_AURORA not in step.notes:
            return super().direction(update, step)
        last = Spectral(norm=self.norm, iteration=self.iteration).direction(update, step)
        return self.combine(Iterates(last), Space(step.notes[BEFORE_AURORA], last.dtype))

    def combine(self, iterates: Iterates, space: Space) -> Tensor:
        top = estimate_top_singular_value(space.matrix).clamp(min=SMALLEST_DIVISOR)
        damped = iterates[-1] - space.start * (self.contra / top)
        return self.fit(damped, space.norm(iterates[-1], self.norm), space)


@dataclass(frozen=True)
class Aurora(Stage):
    """Scale the rows of a tall M, or the columns of a wide one, so that polar(M) has even ones (Tilde Research).

    Each row is divided by its norm, and then `rounds` times by the norm of that row of Xₙ. A norm is at least 1e-7.
    """

    rounds: int = 1
    iteration: Iteration = NS12

    def __post_init__(self) -> None:
        check_counts(rounds=self.rounds)

    def direction(self, update: Tensor, step: Step) -> Tensor:
        if update.size(-2) == update.size(-1):
            return update
        step.notes[BEFORE_AURORA], tall = update, update if is_tall(update) else update.mT
        tall = tall / row_norms(tall).clamp(min=1e-7)
        for _ in range(self.rounds):
            tall = tall / row_norms(Spectral(iteration=self.iteration).direction(tall, step)).clamp(min=1e-7)
        return tall if is_tall(update) else tall.mT


@dataclass(frozen=True, kw_only=True)
class SeriesPower(Spectral):
    """DynMuon's σ^power (arXiv:2605.17109): s^power·(I + δE + δ(δ − 1)E²/2)·Xₙ, with δ = power/2 and s = ‖M‖ + 1e-7.

    E = NNᵀ − I on the shorter side of N = M/s, and Xₙ is of N. This series of (NNᵀ)^δ is far from it for a small σ.
    """

    power: Setting

    def direction(self, update: Tensor, step: Step) -> Tensor:
        size, half = frobenius(update) + 1e-7, self.power / 2
        unit, identity = update / size, identities(update, size=min(update.shape[-2:]))
        excess = small_gram(unit) - identity
        series = identity + half * excess + half * (half - 1) / 2 * (excess @ excess)
        return act(series, super().direction(unit, step)) * size**self.power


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


ROOT_RIDGE = 1e-5  # above rounding: the iteration diverges on a negative eigenvalue


@dataclass(frozen=True)
class Power(Stage):
    """U·diag(σ^power)·Vᵀ for M = U·diag(σ)·Vᵀ, by a float64 eigendecomposition, for which the host waits.

    A σ below 1e-7 of the largest is float32's rounding, and counts as zero.
    """

    power: Setting = 0.125

    eager = True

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


Curve: TypeAlias = Callable[[Any], Any]

LOWEST = 1e-3
POINTS = 600


def fitting_points() -> Tensor:
    return LOWEST ** torch.linspace(1, 0, POINTS, dtype=torch.float64, device="cpu")


def iterate_curves(values: Tensor, iteration: Iteration = NS12) -> Tensor:
    """Row k holds what Xₖ makes of these singular values of X₀."""
    rows = [values]
    for a, b, c in iteration.coefficients():
        rows.append(a * rows[-1] + b * rows[-1] ** 3 + c * rows[-1] ** 5)
    return torch.stack(rows)


def sample(curve: Curve) -> Tensor:
    """One σ at a time, as a 0-d tensor, which functions from math, numpy and torch all take."""
    wanted = torch.tensor([float(curve(value)) for value in fitting_points()], dtype=torch.float64, device="cpu")
    if not wanted.isfinite().all():
        raise RecipeError(f"the curve must be finite for σ from {LOWEST} to 1")
    return wanted


def misfit(weights: Sequence[float], curve: Curve, iteration: Iteration = NS12) -> float:
    """The largest |Σ wₖXₖ(σ) − curve(σ)| for σ in [0.001, 1]."""
    iterates = iterate_curves(fitting_points(), iteration)[: len(weights)]
    return float((iterates.new_tensor(weights) @ iterates - sample(curve)).abs().max())


def fit_weights(curve: Curve, iteration: Iteration = NS12) -> tuple[float, ...]:
    """The weights of X₀ … Xₙ, at least 0 and with the sum 1, that have the smallest `misfit`."""
    from scipy.optimize import linprog  # half a second, which no other job needs to pay

    iterates, wanted = iterate_curves(fitting_points(), iteration).T, sample(curve)
    # The unknowns are the weights and then the error e, with −e ≤ Σ wₖXₖ − curve ≤ e at each point.
    bounds = torch.nn.functional.pad(torch.cat([iterates, -iterates]), (0, 1), value=-1)
    count = iteration.count + 1
    solved = linprog([0] * count + [1], bounds.numpy(), torch.cat([wanted, -wanted]).numpy(), [[1] * count + [0]], [1])
    if not solved.success:
        raise RecipeError(f"no weights of {iteration} could be fitted: {solved.message}")
    weights = solved.x[:-1].clip(min=0)
    return tuple((weights / weights.sum()).tolist())


@cache
def power_weights(power: float, iteration: Iteration = NS12) -> tuple[float, ...]:
    """The weights that follow σ^power."""
    if not 0 < power < 1:
        raise RecipeError(f"power must be above 0 and below 1, not {power}")
    return fit_weights(lambda value: value**power, iteration)
