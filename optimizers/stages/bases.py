"""Work in the eigenbases of a left and a right statistic. One stage rotates in, some work there, and one rotates back.

Shampoo is by Vineet Gupta, Tomer Koren and Yoram Singer, and KL-SOAP by Wu Lin and others (arXiv:2509.03378).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimizers.matrices import gram, identities, lerp_to_gram_, row_norms
from optimizers.schedules import Setting
from optimizers.stage import (
    ROTATION,
    Stage,
    State,
    Step,
    check_counts,
    check_decay_rates,
    check_not_negative,
    check_positive,
    when,
)
from optimizers.stages.decompositions import (
    CHOLESKY_FROM_STEP,
    descending_eigenvectors,
    eigendecompose,
    orthogonal_factor,
)

SIDES = ("left", "right")


class Side(NamedTuple):
    values: Tensor  # `[count, 1, n]`
    basis: Tensor


class Rotation(NamedTuple):
    left: Side
    right: Side
    before: Tensor  # the update, before it was rotated

    def into(self, x: Tensor) -> Tensor:
        return self.left.basis.mT @ x @ self.right.basis


@dataclass(frozen=True)
class Unrotate(Stage):
    """Q_L·U·Q_Rᵀ: back from the eigenbases."""

    def direction(self, update: Tensor, step: Step) -> Tensor:
        left, right, _ = step.notes[ROTATION]
        return left.basis @ update @ right.basis.mT


@dataclass(frozen=True)
class Bases(Stage):
    """Q_Lᵀ·U·Q_R, in the eigenbases of L ← lerp(L, GGᵀ, 1 − β) and R ← lerp(R, GᵀG, 1 − β), made on every step."""

    beta: Setting

    eager = True
    feeds = (Unrotate,)

    def __post_init__(self) -> None:
        check_decay_rates(self, self.beta)

    def init_state(self, weight: Tensor) -> State:
        sizes = zip(SIDES, weight.shape[1:], strict=True)
        return {f"{side}_statistic": weight.new_zeros(len(weight), size, size) for side, size in sizes}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        left, right = self.side("left", update, step.grad, step), self.side("right", update.mT, step.grad.mT, step)
        step.notes[ROTATION] = rotation = Rotation(left, right, update)
        return rotation.into(update)

    def side(self, side: str, update: Tensor, grad: Tensor, step: Step) -> Side:
        """Of the rows. The right side is given the transposes."""
        values, basis = eigendecompose(lerp_to_gram_(step.state[f"{side}_statistic"], grad, 1 - self.beta))
        return Side(values[:, None], basis)


Unrotate.needs = (Bases,)


@dataclass(frozen=True)
class TrackedBases(Bases):
    """PMuon's bases (@zzp1012), by one QR round a step. On each side, with S = UUᵀ or UᵀU:

    K ← βK + S;  C = S + βK + ridge·I;  Q ← qr(C·Q), from Q = I. The eigenvalues are diag(QᵀCQ), at least `ridge`.
    """

    ridge: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        check_not_negative(self, ridge=self.ridge)

    def init_state(self, weight: Tensor) -> State:
        sizes = zip(SIDES, weight.shape[1:], strict=True)
        bases = {f"{side}_vectors": identities(weight, len(weight), size=size) for side, size in sizes}
        return super().init_state(weight) | bases

    def side(self, side: str, update: Tensor, grad: Tensor, step: Step) -> Side:
        square = gram(update)
        ahead = square + self.beta * step.state[f"{side}_statistic"].mul_(self.beta).add_(square)
        ahead.diagonal(dim1=-2, dim2=-1).add_(self.ridge)
        basis = orthogonal_factor(ahead @ step.state[f"{side}_vectors"], CHOLESKY_FROM_STEP)
        step.state[f"{side}_vectors"] = basis
        return Side((basis * (ahead @ basis)).sum(-2, keepdim=True).clamp(min=self.ridge), basis)


@dataclass(frozen=True)
class KLBases(Bases):
    """KL-Shampoo's bases: each side is estimated from G after the other side's eigenvalues, l or r, have whitened it.

    With P = Q_Lᵀ·G·Q_R and X = G·Q_R·diag(r)^(−1/2):
    L ← lerp(L, XXᵀ/in, 1 − β);  lᵢ ← lerp(lᵢ, meanⱼ(Pᵢⱼ²/rⱼ), 1 − β).
    The right side is alike. l and r start at 0.1, and stay above 6.25e-8. After each step, Q_L ← qr(L·Q_L).
    The first step gives U = 0, and sets L = GGᵀ/in and Q_L to its eigenvectors.
    """

    eager = False

    def init_state(self, weight: Tensor) -> State:
        state = super().init_state(weight) | {"has_vectors": weight.new_zeros(len(weight), 1, 1)}
        for side, size in zip(SIDES, weight.shape[1:], strict=True):
            state[f"{side}_vectors"] = weight.new_zeros(len(weight), size, size)
            state[f"{side}_values"] = weight.new_full((len(weight), 1, size), 0.1)
        return state

    def direction(self, update: Tensor, step: Step) -> Tensor:
        state, has_vectors = step.state, step.state["has_vectors"]
        left, right = (Side(state[f"{side}_values"], state[f"{side}_vectors"]) for side in SIDES)
        step.notes[ROTATION] = rotation = Rotation(left, right, update * has_vectors)
        half_rotated = step.grad @ right.basis, step.grad.mT @ left.basis
        rotated = left.basis.mT @ half_rotated[0]
        turns = zip(SIDES, (step.grad, step.grad.mT), half_rotated, (rotated, rotated.mT), (right, left), strict=True)
        for side, grad, half, whole, other in turns:
            whitened = when(has_vectors, half * other.values.rsqrt(), grad) / grad.size(-1) ** 0.5
            state[f"{side}_statistic"].lerp_(gram(whitened), 1 - self.beta * has_vectors)
            estimate = (whole.square() / other.values).mean(-1)[:, None]
            values = state[f"{side}_values"].lerp(estimate, (1 - self.beta) * has_vectors)
            state[f"{side}_values"] = values.clamp(min=6.25e-8)
        return rotated if update is step.grad else rotation.into(update)

    def refresh_due(self, t: int) -> bool:
        return True

    def refresh(self, t: int, state: State) -> None:
        for side in SIDES:
            statistic, basis = state[f"{side}_statistic"], state[f"{side}_vectors"]
            basis.copy_(orthogonal_factor(statistic @ basis, t) if t else descending_eigenvectors(statistic))
        state["has_vectors"].fill_(1)


@dataclass(frozen=True)
class InBases(Stage):
    """A stage that stands between `Bases` and `Unrotate`."""

    needs = (Bases,)
    feeds = (Unrotate,)


@dataclass(frozen=True)
class TwoSidedPower(InBases):
    """L^−power·U·R^−power. An eigenvalue λ > 0 gives the gain d = λ^−power, and any other gives 0.

    If `normalized`, each side's gains are multiplied by sqrt(n)/(‖d‖ + 1e-6).
    """

    power: Setting
    normalized: bool = False

    def __post_init__(self) -> None:
        check_not_negative(self, power=self.power)

    def gains(self, values: Tensor) -> Tensor:
        gains = (values**-self.power).where(values > 0, 0)
        return gains * (gains.size(-1) ** 0.5 / (row_norms(gains) + 1e-6)) if self.normalized else gains

    def direction(self, update: Tensor, step: Step) -> Tensor:
        left, right, _ = step.notes[ROTATION]
        return self.gains(left.values).mT * update * self.gains(right.values)


@dataclass(frozen=True)
class RotatedAdam(InBases):
    """B/(√V + ε), from the means of U and U² with no bias correction. B turns with the bases, and V does not."""

    beta1: Setting
    beta2: Setting
    eps: float = 1e-8

    def __post_init__(self) -> None:
        check_decay_rates(self, self.beta1, self.beta2)
        check_positive(self, eps=self.eps)

    def init_state(self, weight: Tensor) -> State:
        return {key: torch.zeros_like(weight) for key in ("unrotated_mean", "square_in_bases")}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        # To carry B from each basis to the next is to keep it unrotated, which takes half the products.
        rotation: Any = step.notes[ROTATION]
        mean = rotation.into(step.state["unrotated_mean"].lerp_(rotation.before, 1 - self.beta1))
        return mean / step.state["square_in_bases"].lerp_(update.square(), 1 - self.beta2).sqrt().add_(self.eps)


@dataclass(frozen=True)
class Sinkhorn(Stage):
    """diag(r)^(1/2)·U·diag(c)^(1/2), with equal energy in all rows and in all columns (@lliu606, @zhenghaoxu-gatech).

    With E = U² + ε and from c = 1, `rounds` times:  r = (1/out)/(E·c + ε);  c = (1/in)/(Eᵀ·r + ε).
    """

    rounds: int = 10
    eps: float = 1e-8

    def __post_init__(self) -> None:
        check_counts(rounds=self.rounds)
        check_positive(self, eps=self.eps)

    def direction(self, update: Tensor, step: Step) -> Tensor:
        energy, column_scales = update.square() + self.eps, torch.ones_like(update[:, :1])
        for _ in range(self.rounds):
            row_scales = (1 / update.size(-2)) / (column_scales @ energy.mT + self.eps)
            column_scales = (1 / update.size(-1)) / (row_scales @ energy + self.eps)
        return row_scales.mT.sqrt() * update * column_scales.sqrt()
