"""Newton-Muon's preconditioner (Zhehang Du and Weijie Su, arXiv:2604.01472)."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from optimizers.matrices import identities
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
)
from optimizers.stages.covariance import InputCovariance


@dataclass(frozen=True)
class Newton(Stage):
    """G ← G·P, where P is the damped inverse of the covariance of the layer's inputs. It goes before momentum.

    K starts as 0.001·I and P as I. When `period` divides t + 1, with C = mean(zzᵀ) over that step's tokens:
    K ← lerp(K, C, 1 − β);  P = (K + (ridge · trace(K)/n + 1e-8)·I)⁻¹.
    With `blocks`, K is block-diagonal and each block has its own ridge.
    """

    period: int
    blocks: int = 1
    beta: Setting = 0.95
    ridge: Setting = 0.2

    def __post_init__(self) -> None:
        check_counts(period=self.period, blocks=self.blocks)
        check_decay_rates(self, self.beta)
        check_not_negative(self, ridge=self.ridge)

    def init_state(self, weight: Tensor) -> State:
        count, _, inputs = weight.shape
        if inputs % self.blocks:
            raise RecipeError(f"{self}: {inputs} inputs do not divide into {self.blocks} blocks")
        identity = identities(weight, count, self.blocks, size=inputs // self.blocks)
        return {"covariance": 0.001 * identity, "inverse_covariance": identity}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        by_block = update.unflatten(-1, (self.blocks, -1)).transpose(1, 2)
        step.notes[RAW_GRAD] = step.grad
        step.grad = (by_block @ step.state["inverse_covariance"]).transpose(1, 2).flatten(-2)
        return step.grad

    def measurement(self) -> InputCovariance:
        return InputCovariance(self.period, self.blocks)

    def absorb(self, measured: Tensor, state: State) -> None:
        covariance = state["covariance"].lerp(measured, 1 - self.beta)
        identity = identities(covariance, size=covariance.size(-1))
        ridge = self.ridge * covariance.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None] + 1e-8
        factor, info = torch.linalg.cholesky_ex(covariance + ridge * identity)
        good = (info == 0)[..., None, None] & ridge.isfinite()
        if not good.all():
            warnings.warn("Newton-Muon: a Cholesky factorisation failed, so that refresh is skipped", stacklevel=1)
        inverse = torch.cholesky_inverse(factor.where(good, identity))
        state["covariance"] = covariance.where(good, state["covariance"])
        state["inverse_covariance"] = inverse.where(good, state["inverse_covariance"])
