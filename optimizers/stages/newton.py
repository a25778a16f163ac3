"""Stages that multiply by a power of the covariance of a layer's inputs.

Newton-Muon is by Zhehang Du and Weijie Su (arXiv:2604.01472), and Toner by Mohamadi, Wen, Wang and Li (2026).
"""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from optimizers.matrices import frobenius, identities, inner, ratio, trace
from optimizers.schedules import Setting
from optimizers.stage import (
    RAW_GRAD,
    RecipeError,
    Stage,
    State,
    Step,
    check_counts,
    check_decay_rates,
    check_not_negative,
    check_positive,
)
from optimizers.stages.covariance import InputCovariance
from optimizers.stages.roots import inverse_powers, powers_by_eigenvalues


def times_blocks(x: Tensor, factor: Tensor) -> Tensor:
    """X·F, for a block-diagonal F `[count, blocks, n, n]`."""
    by_block = x.unflatten(-1, (factor.size(1), -1)).transpose(1, 2)
    return (by_block @ factor).transpose(1, 2).flatten(-2)


def mean_eigenvalue(x: Tensor) -> Tensor:
    return trace(x) / x.size(-1)


@dataclass(frozen=True)
class Newton(Stage):
    """U·P, where P is the damped inverse of the covariance of the layer's inputs. Later stages see G·P as the gradient.

    K starts as 0.001·I and P as I. When `period` divides t + 1, with C = mean(zzᵀ) over that step's tokens:
    K ← lerp(K, C, 1 − β);  P = (K + (ridge · trace(K)/n + 1e-8)·I)^−power.
    With `blocks`, K is block-diagonal and each block has its own ridge. As published, it goes before momentum.
    """

    period: int
    blocks: int = 1
    beta: Setting = 0.95
    ridge: Setting = 0.2
    power: float = 1
    stride: int = 1  # between the positions that count, after a sequence's first 32

    @property
    def shared_state(self) -> tuple[str, ...]:
        return "covariance", "inverse_covariance"

    def __post_init__(self) -> None:
        check_counts(period=self.period, blocks=self.blocks, stride=self.stride)
        check_decay_rates(self, self.beta)
        check_not_negative(self, ridge=self.ridge)
        check_positive(self, power=self.power)

    def init_state(self, weight: Tensor) -> State:
        count, _, inputs = weight.shape
        if inputs % self.blocks:
            raise RecipeError(f"{self}: {inputs} inputs do not divide into {self.blocks} blocks")
        identity = identities(weight, count, self.blocks, size=inputs // self.blocks)
        return {"covariance": 0.001 * identity, "inverse_covariance": identity}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        factor, step.notes[RAW_GRAD] = step.state["inverse_covariance"], step.grad
        whitened = times_blocks(update, factor)
        step.grad = whitened if update is step.grad else times_blocks(step.grad, factor)
        return whitened

    def measurement(self) -> InputCovariance:
        return InputCovariance(self.period, self.blocks, self.stride)

    def absorb(self, measured: Tensor, state: State) -> None:
        covariance = state["covariance"].lerp(measured, 1 - self.beta)
        identity = identities(covariance, size=covariance.size(-1))
        ridge = self.ridge * mean_eigenvalue(covariance) + 1e-8
        factor, info = torch.linalg.cholesky_ex(covariance + ridge * identity)
        good = (info == 0)[..., None, None] & ridge.isfinite()
        if not good.all():
            warnings.warn("Newton-Muon: a Cholesky factorisation failed, so that refresh is skipped", stacklevel=1)
        if self.power == 1:
            inverse = torch.cholesky_inverse(factor.where(good, identity))
        else:
            [inverse] = powers_by_eigenvalues(covariance.where(good, identity), [self.power], ridge)
        state["covariance"] = covariance.where(good, state["covariance"])
        state["inverse_covariance"] = inverse.where(good, state["inverse_covariance"])


@dataclass(frozen=True)
class Toner(Newton):
    """U·R(power), where R(q) = (K/mean(λ) + ridge·I)^−q for the eigenvalues λ of K. K is `Newton`'s, but starts at 0.

    It keeps two more factors. R(outer_power), with the norm of I, is for `Tone`. R(decay_power), with the trace
    of I, is for `TonedDecay` and `TangentDecay`. As published, it goes after momentum.
    """

    period: int = 1
    ridge: float = 0.001  # not a Setting: the host counts the rounds of the roots from it
    power: float = 0.5
    stride: int = 16
    outer_power: float = 0.125
    decay_power: float = 0.25

    @property
    def shared_state(self) -> tuple[str, ...]:
        return "covariance", "inverse_covariance", "outer_factor", "decay_factor"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, ridge=self.ridge, outer_power=self.outer_power, decay_power=self.decay_power)

    def init_state(self, weight: Tensor) -> State:
        identity = super().init_state(weight)["inverse_covariance"]
        return dict.fromkeys(self.shared_state, identity) | {"covariance": torch.zeros_like(identity)}

    def absorb(self, measured: Tensor, state: State) -> None:
        covariance = state["covariance"].lerp_(measured, 1 - self.beta)
        unit = (covariance + covariance.mT).div_(2 * mean_eigenvalue(covariance).clamp(min=1e-30))
        powers = self.power, self.outer_power, self.decay_power
        state["inverse_covariance"], outer, decay = inverse_powers(unit, powers, self.ridge)
        state["outer_factor"] = outer * (outer.size(-1) ** 0.5 / frobenius(outer))
        state["decay_factor"] = decay / mean_eigenvalue(decay)


@dataclass(frozen=True)
class Tone(Stage):
    """U times `Toner`'s outer factor. If it `keeps_norm`, the product is rescaled to ‖U‖."""

    keeps_norm: bool = False

    needs = (Toner,)

    def direction(self, update: Tensor, step: Step) -> Tensor:
        toned = times_blocks(update, step.state["outer_factor"])
        return toned * ratio(frobenius(update), frobenius(toned)) if self.keeps_norm else toned


@dataclass(frozen=True)
class TonedDecay(Stage):
    """W′ − lr · rate · W·P, for the old W and `Toner`'s decay factor P: most decay along the inputs that vary least."""

    rate: Setting

    needs = (Toner,)

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        return weight.addcmul(times_blocks(step.weight, step.state["decay_factor"]), step.lr * self.rate, value=-1)


@dataclass(frozen=True)
class TangentDecay(Stage):
    """W′ − lr · rate · (Z − W′·⟨Z, W′⟩/max(‖W′‖², 1e-30)), with Z = W′·P. To first order it keeps the norm."""

    rate: Setting
    during: Setting = 1

    needs = (Toner,)

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        toned = times_blocks(weight, step.state["decay_factor"])
        along = inner(toned, weight) / frobenius(weight).square().clamp(min=1e-30)
        return weight.addcmul(toned - along * weight, step.lr * self.rate * self.during, value=-1)
