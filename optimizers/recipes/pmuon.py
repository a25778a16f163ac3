"""Muon after a mild whitening on both sides: record 18, by @zzp1012."""

from optimizers import (
    Aspect, Decay, Group, LinearCooldown, Nesterov, Recipe, Spectral, TrackedBases, TwoSidedPower, Unrotate,
    normal_init,
)  # fmt: skip
from optimizers.recipes.common import standard_auxiliary

WHITENING = [TrackedBases(0.95), TwoSidedPower(0.3, normalized=True), Unrotate()]

RECIPE = Recipe(
    steps=3250,
    scored_at=3225,
    init=normal_init,
    groups={
        "blocks.*.weight": Group(
            [Nesterov(0.95), *WHITENING, Spectral(), Aspect(), Decay(0.025)], lr=LinearCooldown(0.035)
        ),
        **standard_auxiliary(LinearCooldown),
    },
)
