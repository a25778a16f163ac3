"""SOAP (Vyas and others) as the records use it, and the other stages that work in an eigenbasis of the gradient."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from optimizers.matrices import (
    SMALLEST_DIVISOR,
    frobenius,
    gram,
    identities,
    inner,
    lerp_to_gram_,
    schatten4,
)
from optimizers.schedules import Setting
from optimizers.stage import (
    BEFORE_SOAP,
    GRAMS,
    RESIDUAL,
    Stage,
    State,
    Step,
    check_counts,
    check_decay_rates,
    check_not_negative,
    when,
)
from optimizers.stages.decompositions import descending_eigenvectors, orthogonal_factor


class SoapInput(NamedTuple):
    update: Tensor
    residual: Tensor | None
    size: Tensor  # S(update)
    least_size: float


@dataclass(frozen=True)
class Soap(Stage):
    """Divide M by its running size in the eigenbases of L = mean(GGᵀ) and R = mean(GᵀG).

    P = Q_Lᵀ·M·Q_R;  V ← lerp(V, P², 1 − β);  D = sqrt(max(V, 1e-16)), at least floor · rms(D);
    N = lerp(M, Q_L·(P/D)·Q_Rᵀ, blend), rescaled to S(M). M passes unchanged until there are bases.

    After step 0 the bases are eigenvectors. Every `period` steps from then on, Q's columns are sorted
    by diag(QᵀLQ), V with them, and Q becomes the orthogonal factor of L·Q.
    """

    period: int
    blend: Setting = 1
    floor: Setting | None = None
    beta: Setting = 0.9
    least_size: float = 0  # S counts as at least this

    def __post_init__(self) -> None:
        check_counts(period=self.period)
        check_decay_rates(self, self.beta)
        check_not_negative(self, floor=self.floor, least_size=self.least_size)

    def init_state(self, weight: Tensor) -> State:
        count, rows, columns = weight.shape
        state = {"rotated_square": torch.zeros_like(weight), "has_bases": weight.new_zeros(count, 1, 1)}
        for side, size in (("left", rows), ("right", columns)):
            state |= {key: weight.new_zeros(count, size, size) for key in (f"{side}_gram", f"{side}_basis")}
        return state

    def direction(self, update: Tensor, step: Step) -> Tensor:
        state, notes = step.state, step.notes
        # The bases start at zero, which leaves V at zero too: the first step needs no graph of its own.
        left, right = state["left_basis"], state["right_basis"]
        rotated = left.mT @ update @ right
        size = state["rotated_square"].lerp_(rotated.square(), 1 - self.beta).clamp(min=1e-16).sqrt_()
        if self.floor is not None:
            size = size.maximum(self.floor * size.square().mean((-2, -1), keepdim=True).sqrt())
        kept = 1 - self.blend * state["has_bases"]
        even = (left @ rotated.div_(size) @ right.mT).lerp_(update, kept)

        least = max(self.least_size, SMALLEST_DIVISOR)
        before = SoapInput(update, notes.get(RESIDUAL), schatten4(update).clamp(min=self.least_size), least)
        notes[BEFORE_SOAP], scale = before, before.size / schatten4(even).clamp(min=least)
        if (residual := before.residual) is not None:
            notes[RESIDUAL] = (left @ (left.mT @ residual @ right / size) @ right.mT).lerp_(residual, kept) * scale
        return even.mul_(scale)

    def after_direction(self, step: Step) -> None:
        means = step.state["left_gram"], step.state["right_gram"]
        if GRAMS in step.notes:
            for mean, product in zip(means, step.notes[GRAMS], strict=True):
                mean.lerp_(product, 1 - self.beta)
        else:
            for mean, grad in zip(means, (step.grad, step.grad.mT), strict=True):
                lerp_to_gram_(mean, grad, 1 - self.beta)

    def refresh_due(self, t: int) -> bool:
        return t % self.period == 0

    def refresh(self, t: int, state: State) -> None:
        for side, axis in (("left", -2), ("right", -1)):
            statistic, basis = state[f"{side}_gram"], state[f"{side}_basis"]
            if t == 0:
                basis.copy_(descending_eigenvectors(statistic))
                continue
            product = statistic @ basis  # it serves both the sort and the factorisation
            order = (basis * product).sum(-2, keepdim=True).argsort(dim=-1, descending=True, stable=True)
            basis.copy_(orthogonal_factor(product.gather(-1, order.expand_as(product)), t))
            square = state["rotated_square"]
            square.copy_(square.gather(axis, order.movedim(-1, axis).expand_as(square)))
        state["has_bases"].fill_(1)


def cosine(x: Tensor, y: Tensor) -> Tensor:
    return inner(x, y) / (frobenius(x) * frobenius(y)).clamp(min=1e-8)


@dataclass(frozen=True)
class TrustGate(Stage):
    """lerp(M, N, g), rescaled to S(M), where SOAP made N of M.

    g = clamp((cos(N, M) − 0.2)/0.8, 0, 1) · clamp(cos(N, G)/max(cos(M, G), 1e-8), 0, 1), kept from `floor` to `cap`.
    """

    floor: Setting
    cap: Setting
    during: Setting = 1

    needs = (Soap,)

    def __post_init__(self) -> None:
        check_not_negative(self, floor=self.floor, cap=self.cap)

    def direction(self, update: Tensor, step: Step) -> Tensor:
        notes = step.notes
        if BEFORE_SOAP not in notes:
            return update
        before: SoapInput = notes[BEFORE_SOAP]
        plain = before.update
        alike = ((cosine(update, plain) - 0.2) / 0.8).clamp(0, 1)
        descends = (cosine(update, step.grad) / cosine(plain, step.grad).clamp(min=1e-8)).clamp(0, 1)
        trust = when(self.during, (alike * descends).clamp(min=self.floor).clamp(max=self.cap), torch.ones_like(alike))
        blend = plain.lerp(update, trust)
        scale = before.size / schatten4(blend).clamp(min=before.least_size)
        if before.residual is not None:
            notes[RESIDUAL] = before.residual.lerp(notes[RESIDUAL], trust) * scale
        return blend.mul_(scale)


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
        step.notes[GRAMS] = products = gram(step.grad), gram(step.grad.mT)
        for side, product in zip(("left", "right"), products, strict=True):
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
