"""Stages that keep running means of the update."""

from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from optimizers.matrices import Norm, frobenius, measure, ratio
from optimizers.schedules import Setting
from optimizers.stage import (
    MOMENTUM,
    Stage,
    State,
    Step,
    check_choice,
    check_decay_rates,
    check_not_negative,
    check_positive,
    when,
)


@dataclass(frozen=True)
class Momentum(Stage):
    """B ← lerp(B, G, 1 − μ), then B itself."""

    momentum: Setting = 0.95

    rowwise = True

    def __post_init__(self) -> None:
        check_decay_rates(self, self.momentum)

    def init_state(self, weight: Tensor) -> State:
        return {"momentum": torch.zeros_like(weight)}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        return step.state["momentum"].lerp_(update, 1 - self.momentum).clone()


@dataclass(frozen=True)
class Nesterov(Momentum):
    """B ← lerp(B, G, 1 − μ), then lerp(G, B, μ)."""

    def direction(self, update: Tensor, step: Step) -> Tensor:
        step.notes[MOMENTUM] = self.momentum
        return update.lerp(step.state["momentum"].lerp_(update, 1 - self.momentum), self.momentum)


@dataclass(frozen=True)
class SummedNesterov(Nesterov):
    """B ← μB + G, then G + μB: `Nesterov`, 1/(1 − μ) times as large."""

    def direction(self, update: Tensor, step: Step) -> Tensor:
        return super().direction(update, step) / (1 - self.momentum)


@dataclass(frozen=True)
class TwoMemories(Stage):
    """In Nesterov's sum, replace B by lerp(S, F, fast_share), for a fast and a slow mean of G (@orange4664).

    Both start from B.
    """

    fast: Setting
    slow: Setting
    fast_share: Setting
    during: Setting = 1

    rowwise = True
    needs = (Nesterov,)

    def __post_init__(self) -> None:
        check_decay_rates(self, self.fast, self.slow)

    def init_state(self, weight: Tensor) -> State:
        return {key: torch.zeros_like(weight) for key in ("fast_mean", "slow_mean")}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        state = step.state
        if MOMENTUM not in step.notes:
            return update
        for key, beta in (("fast_mean", self.fast), ("slow_mean", self.slow)):
            state[key] = when(self.during, state[key].lerp(step.grad, 1 - beta), state["momentum"])
        memory = state["slow_mean"].lerp(state["fast_mean"], self.fast_share)
        return update + (memory - state["momentum"]) * step.notes[MOMENTUM]


@dataclass(frozen=True)
class Adam(Stage):
    """m̂ / (√v̂ + ε), from the bias-corrected means of G and G² (Kingma and Ba). With `Decay`, it is AdamW."""

    beta1: Setting
    beta2: Setting
    eps: float = 1e-10
    corrected: bool = True
    wide: bool = False  # float32 moments even for a bf16 embedding, which as published has bf16 ones

    rowwise = True

    @property
    def narrow_state(self) -> tuple[str, ...]:
        return () if self.wide else ("mean", "square")

    def __post_init__(self) -> None:
        check_decay_rates(self, self.beta1, self.beta2)
        check_not_negative(self, eps=self.eps)

    def init_state(self, weight: Tensor) -> State:
        moments = {key: torch.zeros_like(weight) for key in ("mean", "square")}
        return moments | {key: weight.new_zeros(*weight.shape[:2], 1) for key in ("mean_mass", "square_mass")}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        mean = step.state["mean"].lerp_(update, 1 - self.beta1)
        square = step.state["square"].lerp_(update.square(), 1 - self.beta2)
        if not self.corrected:
            return mean / square.sqrt().add_(self.eps)
        # The correction 1 − βⁿ is kept as the running mean of 1, so it counts only the steps with a gradient.
        mean_mass = step.state["mean_mass"].mul_(self.beta1).add_(1 - self.beta1)
        square_mass = step.state["square_mass"].mul_(self.beta2).add_(1 - self.beta2)
        return mean / (square / square_mass).sqrt_().add_(self.eps).mul_(mean_mass)


def side_adam_state(prefix: str, like: Tensor) -> State:
    """For a stage that runs Adam beside the update, as on a gain. The prefix keeps it apart from `Adam`'s own."""
    return {prefix + key: value for key, value in Adam(0, 0).init_state(like).items()}


def side_adam(prefix: str, adam: Adam, grad: Tensor, step: Step) -> Tensor:
    state = {key[len(prefix) :]: value for key, value in step.state.items() if key.startswith(prefix)}
    return adam.direction(grad, Step(grad, step.weight, step.lr, state, step.backend))


@dataclass(frozen=True)
class Graft(Stage):
    """U · ‖A‖/(‖U‖ + 1e-16), where A is the update that Adam makes of G (Naman Agarwal and others)."""

    beta1: Setting
    beta2: Setting
    eps: float = 1e-15

    def __post_init__(self) -> None:
        check_decay_rates(self, self.beta1, self.beta2)
        check_not_negative(self, eps=self.eps)

    def init_state(self, weight: Tensor) -> State:
        return side_adam_state("graft_", weight)

    def direction(self, update: Tensor, step: Step) -> Tensor:
        length = frobenius(side_adam("graft_", Adam(self.beta1, self.beta2, self.eps), step.grad, step))
        return update * (length / (frobenius(update) + 1e-16))


@dataclass(frozen=True)
class RoundedMoments(Stage):
    """Round the moments of a wide `Adam` to the weight's dtype, as storing them in it would."""

    during: Setting = 1

    rowwise = True
    needs = (Adam,)

    def direction(self, update: Tensor, step: Step) -> Tensor:
        for key in (key for key in ("mean", "square") if key in step.state):
            step.state[key] = when(self.during, step.as_stored(step.state[key]), step.state[key])
        return update


@dataclass(frozen=True)
class NorMuon(Stage):
    """V ← lerp(V, v, 1 − β); U / sqrt(max(V, least_square)), rescaled to the `norm` that U had.

    v is the mean of U² along each row if out ≥ in, else along each column.
    """

    norm: Norm = "frobenius"
    beta: Setting = 0.95
    least_square: float = 1e-10

    def __post_init__(self) -> None:
        check_choice("norm", self.norm, get_args(Norm))
        check_positive(self, least_square=self.least_square)
        check_decay_rates(self, self.beta)

    @staticmethod
    def mean_squares(x: Tensor) -> Tensor:
        return x.square().mean(-1 if x.size(-2) >= x.size(-1) else -2, keepdim=True)

    def init_state(self, weight: Tensor) -> State:
        return {"neuron_square": torch.zeros_like(self.mean_squares(weight))}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        square = step.state["neuron_square"].lerp_(self.mean_squares(update), 1 - self.beta)
        even = update * square.clamp(min=self.least_square).rsqrt()
        return even.mul_(ratio(measure(update, self.norm), measure(even, self.norm)))
