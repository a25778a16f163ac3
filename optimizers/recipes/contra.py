"""Contra-Muon: record 11, by @nilin."""

from optimizers import Aspect, Contra, Floor, Group, LinearCooldown, Nesterov, NorMuon, Recipe, default_init
from optimizers.recipes.common import standard_auxiliary

RECIPE = Recipe(
    steps=3225,
    init=default_init,
    groups={
        "blocks.*.weight": Group(
            [Nesterov(0.95), Contra(contra=0.2), Aspect(), NorMuon("frobenius"), Floor(0.35)],
            lr=LinearCooldown(0.0375),
        ),
        **standard_auxiliary(LinearCooldown),
    },
)
