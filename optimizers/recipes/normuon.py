"""NorMuon (arXiv:2510.05491): record 10, by @lliu606 and @zhenghaoxu-gatech."""

from optimizers import Aspect, Decay, Group, LinearCooldown, Nesterov, NorMuon, Recipe, Spectral, normal_init
from optimizers.recipes.common import standard_auxiliary

RECIPE = Recipe(
    steps=3300,
    scored_at=3250,
    init=normal_init,
    groups={
        "blocks.*.weight": Group(
            [Nesterov(0.95), Spectral(), Aspect(), NorMuon(), Decay(0.025)], lr=LinearCooldown(0.035)
        ),
        **standard_auxiliary(LinearCooldown),
    },
)
