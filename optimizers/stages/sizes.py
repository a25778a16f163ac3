"""Stages that set the size of the update, of the weight, or of their rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from optimizers.matrices import frobenius, inner, ratio, row_norms
from optimizers.schedules import Setting
from optimizers.stage import (
    GAIN_GRAD,
    RAW_GRAD,
    Stage,
    State,
    Step,
    check_decay_rates,
    check_not_negative,
    check_positive,
    when,
)
from optimizers.stages.moments import Adam, side_adam, side_adam_state


@dataclass(frozen=True)
class Aspect(Stage):
    """U · sqrt(max(1, out/in))"""

    def direction(self, update: Tensor, step: Step) -> Tensor:
        rows, columns = update.shape[-2:]
        return update * (rows / columns) ** 0.5 if rows > columns else update


@dataclass(frozen=True)
class RootWidth(Stage):
    """U · sqrt(max(out, in)), which gives an orthogonal U entries of size 1."""

    def direction(self, update: Tensor, step: Step) -> Tensor:
        return update * max(update.shape[-2:]) ** 0.5


@dataclass(frozen=True)
class Normalize(Stage):
    """U, rescaled to the norm sqrt(out), which is that of rows of norm 1."""

    def direction(self, update: Tensor, step: Step) -> Tensor:
        return update * (update.size(-2) ** 0.5 / frobenius(update).clamp(min=1e-20))


@dataclass(frozen=True)
class Scale(Stage):
    """U · factor"""

    factor: Setting

    rowwise = True

    def direction(self, update: Tensor, step: Step) -> Tensor:
        return update * self.factor


@dataclass(frozen=True)
class Floor(Stage):
    """If ‖U‖ < share · ‖W‖, scale U up to that norm."""

    share: Setting

    def __post_init__(self) -> None:
        check_not_negative(self, share=self.share)

    def direction(self, update: Tensor, step: Step) -> Tensor:
        return update * ratio(self.share * frobenius(step.weight), frobenius(update)).clamp(min=1)


@dataclass(frozen=True)
class Decay(Stage):
    """Decoupled weight decay: W ← (1 − lr · rate) · W − lr · U, wherever it stands among the stages."""

    rate: Setting

    rowwise = True

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        return weight.addcmul(step.weight, step.lr * torch.as_tensor(self.rate, dtype=step.lr.dtype), value=-1)


@dataclass(frozen=True)
class Hyperball(Stage):
    """Rescale U to ‖W‖, and then the new weight too (Kaiyue Wen and others). So lr is a share of the norm."""

    def direction(self, update: Tensor, step: Step) -> Tensor:
        return update * ratio(frobenius(step.weight), frobenius(update))

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        return weight * ratio(frobenius(step.weight), frobenius(weight))


def at_least_tiny(norm: Tensor) -> Tensor:
    return norm.clamp(min=1e-8)


@dataclass(frozen=True)
class RadialBrake(Stage):
    """With a = ⟨U, W⟩/max(‖W‖², 1e-12): if a < 0, so that the step lengthens W, U − share · a · W."""

    share: Setting = 0.5

    def direction(self, update: Tensor, step: Step) -> Tensor:
        outward = inner(update, step.weight) / frobenius(step.weight).square().clamp(min=1e-12)
        return update.addcmul(step.weight, self.share * outward.clamp(max=0), value=-1)


@dataclass(frozen=True)
class RowFloor(Stage):
    """Lift each row of U to at least `share` times the norm of that row of W."""

    share: Setting

    rowwise = True

    def __post_init__(self) -> None:
        check_not_negative(self, share=self.share)

    def direction(self, update: Tensor, step: Step) -> Tensor:
        wanted = self.share * at_least_tiny(row_norms(step.weight))
        return update * (wanted / at_least_tiny(row_norms(update))).clamp(min=1)


@dataclass(frozen=True)
class RadiusPin(Stage):
    """Rescale the new weight to ‖W‖ − lr · ⟨U, W⟩/‖W‖: only the part of the step along W changes its norm."""

    during: Setting = 1

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        radius = at_least_tiny(frobenius(step.weight))
        wanted = at_least_tiny(radius - step.lr * inner(step.update, step.weight) / radius)
        return when(self.during, weight * (wanted / at_least_tiny(frobenius(weight))), weight)


@dataclass(frozen=True)
class CautiousDecay(Stage):
    """Multiply the new weight by 1 − lr · rate, but only where U ⊙ W > 0, so that the step shrinks it too."""

    rate: Setting
    during: Setting = 1

    rowwise = True

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        shrinks = step.update * step.weight > 0
        return weight.addcmul(weight * shrinks, step.lr * self.rate * self.during, value=-1)


@dataclass(frozen=True)
class RowGains(Stage):
    """Give each row back its old norm r, then learn that norm with Adam (@yukicoder0509).

    With h = ⟨G_i, W_i⟩/r on the row just rescaled, W_i ← W_i · (1 − rate · ĥ/(√v̂ + 1e-12)).
    """

    rate: Setting
    beta: Setting = 0.99
    during: Setting = 1

    rowwise = True

    def __post_init__(self) -> None:
        check_decay_rates(self, self.beta)
        check_not_negative(self, rate=self.rate)

    def init_state(self, weight: Tensor) -> State:
        return {key: weight.new_zeros(*weight.shape[:2], 1) for key in ("gain_mean", "gain_square", "gain_mass")}

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        norms = at_least_tiny(row_norms(step.weight))
        pinned = weight * (norms / at_least_tiny(row_norms(weight)))
        slope = (step.notes.get(RAW_GRAD, step.grad) * pinned).sum(-1, keepdim=True) / norms
        state, share = step.state, (1 - self.beta) * self.during
        mean, square = state["gain_mean"].lerp_(slope, share), state["gain_square"].lerp_(slope.square(), share)
        mass = state["gain_mass"].mul_(1 - share).add_(share).clamp(min=1e-12)
        return when(self.during, pinned * (1 - self.rate * mean / mass / ((square / mass).sqrt() + 1e-12)), weight)


@dataclass(frozen=True)
class RowDirections(Stage):
    """Muown (arXiv:2605.10797): a row of W is g·D. Adam moves the gain g, and the later stages turn the unit vector D.

    With h = ⟨Gᵢ, Dᵢ⟩, they get (g/ρ)·(G − h·D). The new row is g·unit(ρ·D − lr·U), after g ← g − lr·Adam(h).
    The length ρ is lerp(ρ₀, length, grown). Both g and ρ₀ start as the row's norm or, for a zero row, as sqrt(0.33).
    """

    length: Setting
    grown: Setting = 1
    beta1: Setting = 0.9
    beta2: Setting = 0.95

    rowwise = True

    def __post_init__(self) -> None:
        check_decay_rates(self, self.beta1, self.beta2)
        check_positive(self, length=self.length)
        check_not_negative(self, grown=self.grown)

    def init_state(self, weight: Tensor) -> State:
        rows = torch.zeros_like(weight[..., :1])
        return {"row_gain": rows, "first_length": rows} | side_adam_state("row_adam_", rows)

    def unit_rows_and_length(self, step: Step) -> tuple[Tensor, Tensor]:
        gain, first = step.state["row_gain"], step.state["first_length"]
        return step.weight / gain.where(gain != 0, 1), first + (self.length - first) * self.grown

    def direction(self, update: Tensor, step: Step) -> Tensor:
        state, norms = step.state, row_norms(step.weight)
        for key in ("row_gain", "first_length"):  # which is 0 until the first step
            state[key] = when(state["first_length"], state[key], norms.where(norms > 1e-12, 0.33**0.5))
        unit_rows, length = self.unit_rows_and_length(step)
        step.notes[GAIN_GRAD] = slope = (update * unit_rows).sum(-1, keepdim=True)
        return (update - slope * unit_rows) * (state["row_gain"] / length)

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        unit_rows, length = self.unit_rows_and_length(step)
        turned = length * unit_rows + (weight - step.weight)
        move = side_adam("row_adam_", Adam(self.beta1, self.beta2, eps=1e-8), step.notes[GAIN_GRAD], step)
        step.state["row_gain"] = step.state["row_gain"] - step.lr * move
        return turned * (step.state["row_gain"] / row_norms(turned).clamp(min=1e-12))
