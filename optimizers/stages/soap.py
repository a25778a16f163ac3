"""SOAP (Vyas and others), in the form that the records put before Muon's iteration."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from optimizers.checks import check_counts, check_decay_rates
from optimizers.matrices import identities, lerp_to_gram_, ratio, schatten4
from optimizers.schedules import Setting
from optimizers.stage import Stage, State, Step


def descending_eigenvectors(symmetric: Tensor) -> Tensor:
    try:
        return torch.linalg.eigh(symmetric).eigenvectors.flip(-1)
    except torch.linalg.LinAlgError:
        warnings.warn("SOAP: an eigendecomposition failed, so those bases start as the identity", stacklevel=1)
        return identities(symmetric, len(symmetric), size=symmetric.size(-1))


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

    def __post_init__(self) -> None:
        check_counts(period=self.period)
        check_decay_rates(self, self.beta)

    def init_state(self, weight: Tensor) -> State:
        count, rows, columns = weight.shape
        state = {"rotated_square": torch.zeros_like(weight), "has_bases": weight.new_zeros(count, 1, 1)}
        for side, size in (("left", rows), ("right", columns)):
            state |= {key: weight.new_zeros(count, size, size) for key in (f"{side}_gram", f"{side}_basis")}
        return state

    def direction(self, update: Tensor, step: Step) -> Tensor:
        state = step.state
        lerp_to_gram_(state["left_gram"], step.grad, 1 - self.beta)
        lerp_to_gram_(state["right_gram"], step.grad.mT, 1 - self.beta)

        # The bases start at zero, which leaves V at zero too: the first step needs no graph of its own.
        left, right = state["left_basis"], state["right_basis"]
        rotated = left.mT @ update @ right
        size = state["rotated_square"].lerp_(rotated.square(), 1 - self.beta).clamp(min=1e-16).sqrt_()
        if self.floor is not None:
            size = size.maximum(self.floor * size.square().mean((-2, -1), keepdim=True).sqrt())
        even = (left @ rotated.div_(size) @ right.mT).lerp_(update, 1 - self.blend * state["has_bases"])
        return even.mul_(ratio(schatten4(update), schatten4(even)))

    def refresh_due(self, t: int) -> bool:
        return t % self.period == 0

    def refresh(self, t: int, state: State) -> None:
        for side, axis in (("left", -2), ("right", -1)):
            statistic, basis = state[f"{side}_gram"], state[f"{side}_basis"]
            if t == 0:
                basis.copy_(descending_eigenvectors(statistic))
                continue
            # (L·Q)ᵀ: LAPACK wants columns contiguous, and so they are here.
            columns = basis.mT @ statistic
            order = (basis.mT * columns).sum(-1, keepdim=True).argsort(dim=-2, descending=True, stable=True)
            reflectors = torch.geqrf(columns.gather(-2, order.expand_as(columns)).mT)
            basis.copy_(torch.linalg.householder_product(*reflectors))
            square = state["rotated_square"]
            square.copy_(square.gather(axis, order.movedim(-2, axis).expand_as(square)))
        state["has_bases"].fill_(1)
