"""Stages that follow the path of the weights. They go last, in the order in which they stand here.

A shift serves the next gradient, so its schedule starts one step before the first step that feels it.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from optimizers.schedules import Setting
from optimizers.stage import RecipeError, Stage, State, Step, check_decay_rates, check_not_negative, when


def row_flags(weight: Tensor) -> Tensor:
    return weight.new_zeros(*weight.shape[:2], 1)


@dataclass(frozen=True)
class MasterCopy(Stage):
    """Step a float32 copy z of a bf16 weight (@jn2clark). It is held as z − bf16(z), so shifts of W move z too."""

    during: Setting = 1

    rowwise = True

    def init_state(self, weight: Tensor) -> State:
        return {"rounded_off": torch.zeros_like(weight)}

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        master = weight + step.state["rounded_off"]
        step.state["rounded_off"] = (master - step.as_stored(master)) * self.during
        return master


@dataclass(frozen=True)
class OuterStep(Stage):
    """MuLoCo's outer step of Nesterov momentum (arXiv:2502.07314), on the steps on which `during` is 1.

    Δ = W − A;  B ← μB + rate·Δ;  W ← A + rate·Δ + μB;  A ← W. A starts as the weight that the first step finds.
    """

    rate: Setting
    momentum: Setting
    during: Setting

    rowwise = True
    narrow_state = ("outer_start", "outer_momentum")

    def __post_init__(self) -> None:
        check_decay_rates(self, self.momentum)
        check_not_negative(self, rate=self.rate)

    def init_state(self, weight: Tensor) -> State:
        return {"outer_start": weight, "outer_momentum": torch.zeros_like(weight), "has_outer_start": row_flags(weight)}

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        state = step.state
        start = when(state["has_outer_start"], state["outer_start"], step.weight)
        move = self.rate * (step.as_stored(weight) - start)
        momentum = step.as_stored(self.momentum * state["outer_momentum"] + move)
        weight = when(self.during, start + move + self.momentum * momentum, weight)
        state["outer_momentum"] = when(self.during, momentum, state["outer_momentum"])
        state["outer_start"] = when(self.during, weight, start)
        state["has_outer_start"].fill_(1)
        return weight


@dataclass(frozen=True)
class TailAverage(Stage):
    """A ← lerp(A, W, rate), from the weight at which `during` begins. Then validation sees lerp(W, A, blend)."""

    rate: Setting
    blend: float
    during: Setting = 1

    rowwise = True
    for_validation: ClassVar = ("blend",)

    def __post_init__(self) -> None:
        if isinstance(self.rate, int | float) and not 0 <= self.rate <= 1:
            raise RecipeError(f"TailAverage.rate must be from 0 to 1, not {self.rate}")

    def init_state(self, weight: Tensor) -> State:
        return {"average": weight, "has_average": row_flags(weight)}

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        begun = step.state["has_average"].clamp_(min=self.during)
        step.state["average"] = when(begun, step.state["average"].lerp(weight, self.rate * self.during), weight)
        return weight

    def evaluated(self, weight: Tensor, state: State) -> Tensor:
        return weight.lerp(state["average"], self.blend * state["has_average"])


@dataclass(frozen=True)
class Lookahead(Stage):
    """E ← lerp(E, Wₜ₊₁ − Wₜ, 1 − β); train on from Wₜ₊₁ + reach · E. The shift stays, and validation sees Wₜ₊₁."""

    reach: Setting
    beta: Setting = 0.99
    during: Setting = 1

    rowwise = True
    narrow_state = ("velocity", "unshifted")

    def __post_init__(self) -> None:
        check_decay_rates(self, self.beta)

    def init_state(self, weight: Tensor) -> State:
        return {"velocity": torch.zeros_like(weight), "unshifted": weight, "has_shifted": row_flags(weight)}

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        weight = step.as_stored(weight)
        velocity = step.state["velocity"].lerp_(weight - self.unshifted(step.weight, step.state), 1 - self.beta)
        step.state["unshifted"] = weight
        step.state["has_shifted"].fill_(1)
        return weight + step.as_stored(velocity) * (self.reach * self.during)

    def unshifted(self, weight: Tensor, state: State) -> Tensor:
        return when(state["has_shifted"], state["unshifted"], weight)


@dataclass(frozen=True)
class Anchor(Stage):
    """Take the next gradient at W + reach · (W − A), and step from W (@jn2clark). A is the `TailAverage`."""

    reach: Setting

    rowwise = True
    narrow_state = ("anchored",)
    needs = (TailAverage,)

    def init_state(self, weight: Tensor) -> State:
        return {"anchored": weight, "has_anchor": row_flags(weight)}

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        step.state["anchored"] = weight = step.as_stored(weight)
        step.state["has_anchor"].fill_(1)
        return weight + (weight - step.state.get("average", weight)) * self.reach

    def unshifted(self, weight: Tensor, state: State) -> Tensor:
        return when(state["has_anchor"], state["anchored"], weight)

    def origin(self, weight: Tensor, state: State) -> Tensor:
        return self.unshifted(weight, state)
