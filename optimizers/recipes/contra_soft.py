"""Contra-Muon fading into Soft-Muon, with SOAP on the MLP and v: record 20, by Yash Pande and @nilin."""

from optimizers import (
    Aspect, ContraToSoft, Floor, Group, Nesterov, NorMuon, Ramp, Recipe, Soap, Stage, default_init,
)  # fmt: skip
from optimizers.recipes.common import auxiliary, power_cooldowns

EMBED_RATE, HEAD_RATE, VECTOR_RATE, HIDDEN_RATE = power_cooldowns(end=3105)

# As published for σ^0.1, on X₀ … X₁₁ of NS12. They follow that curve from about σ = 0.01 up.
SOFT_WEIGHTS = (
    0.1091613623, 0.07085664498, 0.05210528973, 0.05457295795, 0.05011334061, 0.03334622198,
    0.05022104481, 0.1053727358, 0.1187323776, 0.1185061091, 0.1185059576, 0.1185059576,
)  # fmt: skip


def hidden(*preconditioner: Stage) -> Group:
    spectrum = ContraToSoft(
        norm="schatten4",
        contra=Ramp(0.2, 0, end=2000),
        soft=Ramp(0, 0.8, start=2500, end=2908),
        weights=SOFT_WEIGHTS,
    )
    stages = [Nesterov(0.95), *preconditioner, spectrum, Aspect(), NorMuon("schatten4"), Floor(0.3825)]
    return Group(stages, lr=HIDDEN_RATE)


RECIPE = Recipe(
    steps=3040,
    scored_at=3030,
    init=default_init,
    groups={
        "blocks.*.mlp.*.weight": hidden(Soap(period=10)),
        "blocks.*.attn.v.weight": hidden(Soap(period=10, blend=0.95, floor=0.55)),
        "blocks.*.weight": hidden(),
        **auxiliary(EMBED_RATE, HEAD_RATE, VECTOR_RATE),
    },
)
