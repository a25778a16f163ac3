"""Muown (arXiv:2605.10797): record 23, by @fhueb and @kcc-lion."""

from optimizers import (
    Cooldown, Group, POLAR_EXPRESS, Ramp, Recipe, RootWidth, RowDirections, Scale, Schedule, Spectral, SummedNesterov,
    normal_init,
)  # fmt: skip
from optimizers.recipes.common import auxiliary


def rate(peak: float) -> Schedule:
    return Cooldown(peak, end=3165, power=0.9)


def hidden(length: float) -> Group:
    rows = RowDirections(length, grown=Ramp(0, 1, start=1, end=3165, exponent=1.2))
    stages = [rows, SummedNesterov(0.95), Spectral(iteration=POLAR_EXPRESS), RootWidth(), Scale(0.2)]
    return Group(stages, lr=rate(0.00325))


RECIPE = Recipe(
    steps=3090,
    scored_at=3075,
    init=normal_init,
    groups={
        "blocks.*.mlp.proj.weight": hidden(length=8.32),
        "blocks.*.weight": hidden(length=2.496),
        **auxiliary(rate(0.6), rate(0.009375), rate(0.03)),
    },
)
