"""Aurora (Tilde Research) with Contra-Muon: record 17, by @liyang2019.

The record names a contra strength of 0.4, and applies half of that.
"""

from optimizers import Aspect, Aurora, Contra, Floor, Group, LinearCooldown, Nesterov, Recipe, normal_init
from optimizers.recipes.common import standard_auxiliary

RECIPE = Recipe(
    steps=3200,
    scored_at=3175,
    init=normal_init,
    groups={
        "blocks.*.weight": Group(
            [Nesterov(0.95), Aurora(), Contra(contra=0.2), Aspect(), Floor(0.35)], lr=LinearCooldown(0.0375)
        ),
        **standard_auxiliary(LinearCooldown),
    },
)
