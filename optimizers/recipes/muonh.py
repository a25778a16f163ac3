"""Muon on a hyperball: record 37, by @kaiyue-wen."""

from optimizers import Decay, Group, Hyperball, LinearCooldown, Nesterov, Recipe, Spectral, normal_sphere_init
from optimizers.recipes.common import auxiliary

RECIPE = Recipe(
    steps=3250,
    init=normal_sphere_init,
    groups={
        "blocks.*.weight": Group([Nesterov(0.95), Spectral(), Hyperball()], lr=LinearCooldown(0.018, 1)),
        **auxiliary(
            LinearCooldown(0.91, 0.85), LinearCooldown(0.0064, 0.85), LinearCooldown(0.0195, 0.85), Decay(0.001)
        ),
    },
)
