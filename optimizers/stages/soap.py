"""SOAP (Vyas and others), in the form that the records put before Muon's iteration."""

from dataclasses import dataclass

import torch
from torch import Tensor

from optimizers.bases import descending_eigenvectors, orthogonal_factor
from optimizers.checks import check_counts, check_decay_rates, check_not_negative
from optimizers.matrices import SMALLEST_DIVISOR, lerp_to_gram_, schatten4
from optimizers.schedules import Setting
from optimizers.stage import Stage, State, Step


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

        notes["before_soap"], notes["least_size"] = update, max(self.least_size, SMALLEST_DIVISOR)
        notes["size_before_soap"] = schatten4(update).clamp(min=self.least_size)
        scale = notes["size_before_soap"] / schatten4(even).clamp(min=notes["least_size"])
        if "residual" in notes:
            notes["residual_before_soap"] = residual = notes["residual"]
            notes["residual"] = (left @ (left.mT @ residual @ right / size) @ right.mT).lerp_(residual, kept) * scale
        return even.mul_(scale)

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        for key, grad in (("left_gram", step.grad), ("right_gram", step.grad.mT)):
            if key in step.notes:  # a later stage has formed the product
                step.state[key].lerp_(step.notes[key], 1 - self.beta)
            else:
                lerp_to_gram_(step.state[key], grad, 1 - self.beta)
        return weight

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
