"""Decide how far to trust SOAP."""

from dataclasses import dataclass

import torch
from torch import Tensor

from optimizers.checks import check_not_negative
from optimizers.matrices import frobenius, inner, schatten4
from optimizers.schedules import Setting
from optimizers.stage import Stage, Step, when
from optimizers.stages.soap import Soap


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
        if "before_soap" not in notes:
            return update
        plain = notes["before_soap"]
        alike = ((cosine(update, plain) - 0.2) / 0.8).clamp(0, 1)
        descends = (cosine(update, step.grad) / cosine(plain, step.grad).clamp(min=1e-8)).clamp(0, 1)
        trust = when(self.during, (alike * descends).clamp(min=self.floor).clamp(max=self.cap), torch.ones_like(alike))
        blend = plain.lerp(update, trust)
        scale = notes["size_before_soap"] / schatten4(blend).clamp(min=notes["least_size"])
        if "residual" in notes:
            notes["residual"] = notes["residual_before_soap"].lerp(notes["residual"], trust) * scale
        return blend.mul_(scale)
