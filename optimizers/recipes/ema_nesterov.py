"""Muon inside a lookahead (arXiv:2605.25395): record 39, by @OscarYau525."""

from optimizers import Aspect, Decay, Group, LinearCooldown, Lookahead, Nesterov, Recipe, Span, Spectral, normal_init
from optimizers.recipes.common import standard_auxiliary

LOOKAHEAD = Lookahead(reach=LinearCooldown(0.6), during=Span(499, 2399))

RECIPE = Recipe(
    steps=3150,
    scored_at=3125,
    init=normal_init,
    groups={
        "blocks.*.weight": Group(
            [Nesterov(0.95), Spectral(), Aspect(), Decay(0.025), LOOKAHEAD], lr=LinearCooldown(0.035)
        ),
        **standard_auxiliary(LinearCooldown, LOOKAHEAD),
    },
)
