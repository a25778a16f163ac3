"""Toner on Muon: the MuonT of Mohamadi, Wen, Wang and Li, from their own comparison. It is not a record."""

from optimizers import (
    Aspect, Decay, Group, LinearCooldown, Nesterov, Recipe, Spectral, Tone, TonedDecay, Toner, normal_init,
)  # fmt: skip
from optimizers.recipes.common import auxiliary

RECIPE = Recipe(
    steps=3250,
    init=normal_init,
    groups={
        "blocks.*.weight": Group(
            [Nesterov(0.95), Toner(), Spectral(), Aspect(), Tone(), TonedDecay(0.05)], lr=LinearCooldown(0.035355)
        ),
        **auxiliary(LinearCooldown(0.7), LinearCooldown(0.004), LinearCooldown(0.015), Decay(0.001), beta2=0.96464),
    },
)
