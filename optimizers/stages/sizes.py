"""Stages that set the size of the update or of the weight."""

from dataclasses import dataclass

from torch import Tensor

from optimizers.checks import check_not_negative
from optimizers.matrices import frobenius, ratio
from optimizers.schedules import Setting
from optimizers.stage import Stage, Step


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
        return weight.addcmul(step.weight, step.lr * self.rate, value=-1)
