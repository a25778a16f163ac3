"""SOAP before Muon on every hidden matrix: record 46, by @ypwang61 on the work of many."""

from optimizers import (
    Adam, Aspect, CautiousDecay, Group, Knots, Lookahead, Nesterov, RadialBrake, RadiusPin, Ramp, Recipe, RowFloor,
    Soap, Span, Spectral, Stage, Switch, TailAverage, TrustGate, signed_gains_init,
)  # fmt: skip
from optimizers.recipes.common import power_cooldowns, uncorrected_vectors

EMBED_RATE, HEAD_RATE, VECTOR_RATE, HIDDEN_RATE = power_cooldowns(end=2900)
LOOKAHEAD = Lookahead(reach=EMBED_RATE, during=Span(299, 1949))  # 0.3 times that rate, over its peak of 0.3
TAIL = (TailAverage(rate=1 / 150, blend=0.6, during=Span(2400, 2899)), LOOKAHEAD)
MOMENTUM = Nesterov(Knots(((0, 0.85), (300, 0.95), (2700, 0.95), (2900, 0.85))))
GATE = TrustGate(floor=Ramp(0.45, 0, start=1375, end=1625), cap=Switch(0.85, 1, at_step=1625))
RADIUS = (RadialBrake(), RowFloor(0.3825), RadiusPin(), CautiousDecay(0.025))
AUXILIARY = {
    "embed.weight": Group([Adam(0.8, 0.99), LOOKAHEAD], lr=EMBED_RATE),
    "proj.weight": Group([Adam(0.8, 0.99), *TAIL], lr=HEAD_RATE),
    **uncorrected_vectors(VECTOR_RATE, *TAIL),
}


def hidden(*gate: Stage) -> Group:
    direction = [MOMENTUM, Soap(period=1), *gate, Spectral(norm="schatten4"), Aspect()]
    return Group([*direction, *RADIUS, *TAIL], lr=HIDDEN_RATE)


RECIPE = Recipe(
    steps=2900,
    scored_at=2690,
    init=signed_gains_init,
    groups={"blocks.*.attn.proj.weight": hidden(GATE), "blocks.*.weight": hidden(), **AUXILIARY},
)
