"""Fit Soft-Muon's weights to a curve of singular values."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

from optimizers.stage import RecipeError
from optimizers.stages.newton_schulz import NS12, Iteration

Curve: TypeAlias = Callable[[Any], Any]

LOWEST = 1e-3
POINTS = 600


def fitting_points() -> Tensor:
    return LOWEST ** torch.linspace(1, 0, POINTS, dtype=torch.float64, device="cpu")


def iterate_curves(values: Tensor, iteration: Iteration = NS12) -> Tensor:
    """Row k holds what Xₖ makes of these singular values of X₀."""
    rows = [values]
    for _ in range(iteration.count):
        rows.append(iteration.a * rows[-1] + iteration.b * rows[-1] ** 3 + iteration.c * rows[-1] ** 5)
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
