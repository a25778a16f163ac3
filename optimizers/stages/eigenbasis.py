"""Stages that work in the eigenbasis of the gradient's covariance (@jn2clark)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from optimizers.bases import descending_eigenvectors
from optimizers.checks import check_counts, check_decay_rates, check_not_negative
from optimizers.matrices import frobenius, gram, identities
from optimizers.schedules import Setting
from optimizers.stage import Stage, State, Step, when
from optimizers.stages.soap import Soap


@dataclass(frozen=True)
class Anneal(Stage):
    """As the rate cools, move the update out of the directions in which the gradient is large.

    In SOAP's bases, entry ij is multiplied by ρ^(power · σᵢⱼ), and then ‖U‖ is restored. ρ = max(heat, floor), and
    σᵢⱼ is the z-score, within ±2, of ln (QᵀLQ)ᵢᵢ + ln (QᵀRQ)ⱼⱼ, for slow means L of GGᵀ and R of GᵀG.
    """

    heat: Setting  # the rate, as a share of its peak
    floor: Setting = 0.3
    power: Setting = 0.25
    beta: Setting = 0.99
    during: Setting = 1

    branches_on = ("during",)
    needs = (Soap,)

    def __post_init__(self) -> None:
        check_decay_rates(self, self.beta)
        check_not_negative(self, heat=self.heat, floor=self.floor)

    def init_state(self, weight: Tensor) -> State:
        count, rows, columns = weight.shape
        sides = {"left_slow_gram": rows, "right_slow_gram": columns, "has_slow_grams": 1}
        return {key: weight.new_zeros(count, size, size) for key, size in sides.items()}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        state, logs = step.state, []
        if not self.during or "left_basis" not in state:
            return update
        for side, grad in (("left", step.grad), ("right", step.grad.mT)):
            step.notes[f"{side}_gram"] = product = gram(grad)  # SOAP takes it from here
            mean = state[f"{side}_slow_gram"].lerp_(product, 1 - self.beta * state["has_slow_grams"])
            basis = state[f"{side}_basis"]
            logs.append((basis * (mean @ basis)).sum(-2, keepdim=True).clamp(min=1e-30).log())
        state["has_slow_grams"].fill_(1)
        level = logs[0].mT + logs[1]
        deviation, centre = torch.std_mean(level, dim=(-2, -1), keepdim=True)
        score = ((level - centre) / deviation.clamp(min=1e-6)).clamp(-2, 2)
        heat = (torch.zeros_like(centre) + self.heat).clamp(min=self.floor)
        left, right = state["left_basis"], state["right_basis"]
        cooled = left @ (left.mT @ update @ right * (score * self.power * heat.log()).exp()) @ right.mT
        return when(state["has_bases"], cooled * (frobenius(update) / frobenius(cooled).clamp(min=1e-30)), update)


@dataclass(frozen=True)
class Eigenbasis(Stage):
    """Run the stages after it on G·Q, and turn their update back by Qᵀ.

    Q holds the eigenvectors of C = mean(GᵀG/out). It is renewed before each step whose number `period` divides, and
    with J = Q_oldᵀ·Q, Adam's moments become m·J and v·(J ⊙ J).
    """

    period: int
    beta: Setting = 0.95
    during: Setting = 1

    branches_on = ("during",)

    def __post_init__(self) -> None:
        check_counts(period=self.period)
        check_decay_rates(self, self.beta)

    def init_state(self, weight: Tensor) -> State:
        basis = identities(weight, len(weight), size=weight.size(-1))
        return {"eigenbasis": basis, "column_gram": 0 * basis, "has_column_gram": weight.new_zeros(len(weight), 1, 1)}

    def covariance(self, grad: Tensor, state: State) -> Tensor:
        return state["column_gram"].lerp(gram(grad.mT) / grad.size(-2), 1 - self.beta * state["has_column_gram"])

    def prepare_due(self, t: int) -> bool:
        return bool(self.during) and t % self.period == 0

    def prepare(self, grad: Tensor, state: State) -> None:
        basis = descending_eigenvectors(self.covariance(grad, state))
        turn = state["eigenbasis"].mT @ basis
        state["eigenbasis"] = basis
        if "mean" in state:
            state["mean"], state["square"] = state["mean"] @ turn, state["square"] @ turn.square()

    def direction(self, update: Tensor, step: Step) -> Tensor:
        if not self.during:
            return update
        step.state["column_gram"] = self.covariance(step.grad, step.state)
        step.state["has_column_gram"].fill_(1)
        return update @ step.state["eigenbasis"]

    def map_back(self, update: Tensor, step: Step) -> Tensor:
        return update @ step.state["eigenbasis"].mT if self.during else update
