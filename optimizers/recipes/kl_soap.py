"""KL-SOAP (arXiv:2509.03378) on a hyperball: record 25, by @chenchenygu, on record 19 by @kaiyue-wen."""

from optimizers import Cooldown, Group, Hyperball, KLBases, Recipe, RotatedAdam, Unrotate, uniform_sphere_init
from optimizers.recipes.common import standard_auxiliary

RECIPE = Recipe(
    steps=3040,
    init=uniform_sphere_init,
    groups={
        "blocks.*.weight": Group(
            [KLBases(0.9), RotatedAdam(0.95, 0.9), Unrotate(), Hyperball()],
            lr=Cooldown(0.018, end=3125, fraction=1, power=1.5, floor=0.017),
        ),
        **standard_auxiliary(lambda peak: Cooldown(peak, end=3125, fraction=0.4, power=1.5, floor=0.04)),
    },
)
