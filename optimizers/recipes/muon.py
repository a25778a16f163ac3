"""Muon, the baseline: record 36, by @konstmish."""

from optimizers import Aspect, Decay, Group, LinearCooldown, Nesterov, Recipe, Spectral, normal_init
from optimizers.recipes.common import auxiliary

RECIPE = Recipe(
    steps=3250,
    init=normal_init,
    groups={
        "blocks.*.weight": Group([Nesterov(0.95), Spectral(), Aspect(), Decay(0.05)], lr=LinearCooldown(0.025)),
        **auxiliary(LinearCooldown(0.7), LinearCooldown(0.004), LinearCooldown(0.015), Decay(0.001)),
    },
)
