"""NorMuon on a hyperball, inside MuLoCo's outer step: record 13, by @bentherien."""

from optimizers import (
    Aspect, Every, Group, Hyperball, LinearCooldown, Nesterov, NorMuon, OuterStep, Recipe, Spectral,
    uniform_sphere_init,
)  # fmt: skip
from optimizers.recipes.common import standard_auxiliary

OUTER = OuterStep(rate=0.7, momentum=0.5, during=Every(30))

RECIPE = Recipe(
    steps=3210,
    init=uniform_sphere_init,
    groups={
        "blocks.*.weight": Group(
            [Nesterov(0.95), Spectral(), Aspect(), NorMuon(), Hyperball(), OUTER], lr=LinearCooldown(0.018, 1)
        ),
        **standard_auxiliary(lambda peak: LinearCooldown(peak, 0.4), OUTER),
    },
)
