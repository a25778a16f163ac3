"""Sinkhorn's scaling in SOAP's bases: record 26, by @lliu606 and @zhenghaoxu-gatech."""

from optimizers import (
    Bases, Decay, Group, LinearCooldown, Nesterov, NorMuon, Normalize, Recipe, Sinkhorn, Stage, Unrotate, normal_init,
)  # fmt: skip
from optimizers.recipes.common import standard_auxiliary


def hidden(*more: Stage) -> Group:
    stages = [Nesterov(0.95), Bases(0.95), Sinkhorn(), Unrotate(), Normalize(), *more, Decay(0.025)]
    return Group(stages, lr=LinearCooldown(0.04))


RECIPE = Recipe(
    steps=3125,
    scored_at=3090,
    validated_finely_from=3080,
    init=normal_init,
    groups={
        "blocks.*.mlp.*.weight": hidden(NorMuon(least_square=1e-20)),
        "blocks.*.weight": hidden(),
        **standard_auxiliary(LinearCooldown),
    },
)
