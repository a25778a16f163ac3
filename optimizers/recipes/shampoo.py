"""Shampoo with Adam's length: record 35, by @rohan-anil.

Upstream's table calls it one-sided, but its script chooses no side. The bias corrections cancel in the graft.
"""

from optimizers import (
    Bases, Decay, Graft, Group, LinearCooldown, Momentum, Recipe, TwoSidedPower, Unrotate, normal_init,
)  # fmt: skip
from optimizers.recipes.common import standard_auxiliary

WHITENING = [Bases(0.9), TwoSidedPower(0.25), Unrotate()]

RECIPE = Recipe(
    steps=3375,
    init=normal_init,
    groups={
        "blocks.*.weight": Group([Momentum(0.9), *WHITENING, Graft(0.9, 0.9), Decay(0.1)], lr=LinearCooldown(0.01)),
        **standard_auxiliary(LinearCooldown),
    },
)
