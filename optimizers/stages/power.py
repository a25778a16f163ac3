"""HTMuon (Tianyu Pang and others)."""

from dataclasses import dataclass

from torch import Tensor

from optimizers.backends import EigenSpace
from optimizers.checks import check_decay_rates
from optimizers.schedules import Setting
from optimizers.stage import Stage, Step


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
