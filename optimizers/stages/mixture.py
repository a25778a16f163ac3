"""Muon, Contra-Muon and Soft-Muon as Nilin's note states them, with none of the records' rescaling."""

from dataclasses import dataclass

from torch import Tensor

from optimizers.backends import NS12, Iteration, open_space
from optimizers.checks import check_not_negative
from optimizers.schedules import Setting
from optimizers.stage import Stage, Step


@dataclass(frozen=True, kw_only=True)
class Mixture(Stage):
    """lerp((1 + contra)·Xₙ − contra·X₀, Σ wⱼXⱼ, soft), where X₀ = M/σ₁.

    With neither `contra` nor `weights` it is Muon's Xₙ, from X₀ = M/‖M‖. An M with a norm below `eps` fades out.
    """

    contra: Setting | None = None
    weights: tuple[float, ...] = ()
    soft: Setting = 1
    iteration: Iteration = NS12
    eps: float = 1e-15

    def __post_init__(self) -> None:
        check_not_negative(self, eps=self.eps)
        if self.weights:
            self.iteration.check_weights(self.weights)

    def direction(self, update: Tensor, step: Step) -> Tensor:
        space = open_space(update, step.backend)
        first = space.start / space.norm(space.start, "frobenius").clamp(min=max(self.eps, 1e-15))
        if self.contra is not None or self.weights:
            # At norm 1, σ₁ is at least 1/√n; only a fading M is held up by this floor.
            first = first / space.top(first).clamp(min=0.5 * min(update.shape[-2:]) ** -0.5)
        iterates = space.iterates(first, self.iteration)
        mixed = iterates[-1] if self.contra is None else iterates[-1].lerp(first, -self.contra)
        if self.weights:
            mixed = mixed.lerp(iterates.weighted(self.weights), self.soft)
        return space.to_matrix(mixed)
