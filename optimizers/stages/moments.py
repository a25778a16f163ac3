"""Stages that keep running means of the update."""

from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from optimizers.checks import check_choice, check_decay_rates
from optimizers.matrices import Norm, measure, ratio
from optimizers.schedules import Setting
from optimizers.stage import Stage, State, Step


@dataclass(frozen=True)
class Nesterov(Stage):
    """B ← lerp(B, G, 1 − μ), then lerp(G, B, μ)."""

    momentum: Setting = 0.95

    rowwise = True

    def __post_init__(self) -> None:
        check_decay_rates(self, self.momentum)

    def init_state(self, weight: Tensor) -> State:
        return {"momentum": torch.zeros_like(weight)}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        return update.lerp(step.state["momentum"].lerp_(update, 1 - self.momentum), self.momentum)


@dataclass(frozen=True)
class Adam(Stage):
    """m̂ / (√v̂ + ε), from the bias-corrected means of G and G² (Kingma and Ba). With `Decay`, it is AdamW.

    The correction 1 − βⁿ is kept as the running mean of 1, so it counts only the steps with a gradient.
    """

    beta1: Setting
    beta2: Setting
    eps: float = 1e-10

    rowwise = True
    narrow_state = ("mean", "square")  # as published: bf16 moments for a bf16 embedding

    def __post_init__(self) -> None:
        check_decay_rates(self, self.beta1, self.beta2)

    def init_state(self, weight: Tensor) -> State:
        moments = {key: torch.zeros_like(weight) for key in ("mean", "square")}
        return moments | {key: weight.new_zeros(*weight.shape[:2], 1) for key in ("mean_mass", "square_mass")}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        mean = step.state["mean"].lerp_(update, 1 - self.beta1)
        square = step.state["square"].lerp_(update.square(), 1 - self.beta2)
        mean_mass = step.state["mean_mass"].mul_(self.beta1).add_(1 - self.beta1)
        square_mass = step.state["square_mass"].mul_(self.beta2).add_(1 - self.beta2)
        return mean / (square / square_mass).sqrt_().add_(self.eps).mul_(mean_mass)


@dataclass(frozen=True)
class NorMuon(Stage):
    """V ← lerp(V, v, 1 − β); U / sqrt(max(V, 1e-10)), rescaled to the `norm` that U had.

    v is the mean of U² along each row if out ≥ in, else along each column.
    """

    norm: Norm = "frobenius"
    beta: Setting = 0.95

    def __post_init__(self) -> None:
        check_choice("norm", self.norm, get_args(Norm))
        check_decay_rates(self, self.beta)

    @staticmethod
    def mean_squares(x: Tensor) -> Tensor:
        return x.square().mean(-1 if x.size(-2) >= x.size(-1) else -2, keepdim=True)

    def init_state(self, weight: Tensor) -> State:
        return {"neuron_square": torch.zeros_like(self.mean_squares(weight))}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        square = step.state["neuron_square"].lerp_(self.mean_squares(update), 1 - self.beta)
        even = update * square.clamp(min=1e-10).rsqrt()
        return even.mul_(ratio(measure(update, self.norm), measure(even, self.norm)))
