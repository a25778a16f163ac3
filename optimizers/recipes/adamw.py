"""AdamW everywhere: record 2, by @kellerjordan0."""

from optimizers import Adam, Decay, Group, LinearCooldown, Recipe, Schedule, Warmup, default_init
from optimizers.recipes.common import standard_auxiliary


def rate(peak: float) -> Schedule:
    return Warmup(LinearCooldown(peak), steps=250)


RECIPE = Recipe(
    steps=5625,
    init=default_init,
    groups={
        "blocks.*.weight": Group([Adam(0.9, 0.95), Decay(0.1)], lr=rate(0.0015)),
        **standard_auxiliary(rate),
    },
)
