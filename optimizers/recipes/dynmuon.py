"""DynMuon (arXiv:2605.17109): record 28, by @fangzhou_wu."""

from optimizers import (
    Aspect, Decay, Group, LinearCooldown, Recipe, Scale, SeriesPower, Sigmoid, SummedNesterov, normal_init,
)  # fmt: skip
from optimizers.recipes.common import standard_auxiliary

MEAN_LOSS = Scale(1 / 524288)  # the benchmark's batch; the size of the momentum matters here
POWER = Sigmoid(0.25, -0.25, middle=128, width=128)

RECIPE = Recipe(
    steps=3200,
    scored_at=3175,
    init=normal_init,
    groups={
        "blocks.*.weight": Group(
            [MEAN_LOSS, SummedNesterov(0.95), SeriesPower(power=POWER), Aspect(), Decay(0.025)], lr=LinearCooldown(0.02)
        ),
        **standard_auxiliary(LinearCooldown),
    },
)
