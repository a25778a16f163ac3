"""The best public claim, "#395 + row gains from #398". Whether it was accepted is not known.

Each line of a list is one idea, with the pull request that brought it. `--set STAGE=off` leaves it out.
"""

from optimizers import (
    Adam, Anchor, Anneal, CautiousDecay, Eigenbasis, Group, Knots, Lookahead, MasterCopy, Nesterov, RadialBrake,
    RadiusPin, Ramp, Recipe, Residual, RoundedMoments, RowFloor, RowGains, Shampoo, Soap, Span, Stage, Switch,
    TailAverage, TrustGate, TwoMemories, signed_gains_init,
)  # fmt: skip
from optimizers.recipes.common import power_cooldowns, uncorrected_vectors

# The horizon is brought forward on the way (341, @jn2clark). Adam's rates are those of 395 (@newstzpz).
EMBED_RATE, HEAD_RATE, VECTOR_RATE, HIDDEN_RATE = (
    Switch(early, late, at_step=1400).scaled(factor)
    for early, late, factor in zip(
        power_cooldowns(2900), power_cooldowns(2840), (1, 1.5, 1.5, 0.0325 / 0.0375), strict=True
    )
)
HEAT = HIDDEN_RATE.scaled(1 / 0.0325)
EARLY, LATE = Span(0, 1000), Span(1000)

GATED: list[Stage] = [TrustGate(floor=0.45, cap=0.85, during=EARLY)]
PINNED = [RadiusPin(), CautiousDecay(0.025)]
PINNED_THEN_LEARNT = [
    RadiusPin(during=EARLY),
    CautiousDecay(0.025, during=EARLY),
    RowGains(rate=HEAT.scaled(0.04), during=LATE),  # 398, @yukicoder0509
]


def trajectory(blend: float) -> list[Stage]:
    return [
        TailAverage(rate=1 / 100, blend=blend, during=Span(2040, 2839)),  # 341, @jn2clark
        Lookahead(reach=EMBED_RATE, during=Span(299, 1889)),
        Anchor(reach=Ramp(0, 0.45, start=2099, end=2199)),  # 377, @jn2clark
    ]


def hidden(gate: list[Stage], radius: list[Stage], blend: float) -> Group:
    stages = [
        Nesterov(Knots(((0, 0.85), (300, 0.95), (2640, 0.95), (2840, 0.85)))),
        TwoMemories(fast=0.85, slow=0.98, fast_share=0.4385, during=Span(1001)),  # 339, @orange4664
        Residual(share=0.375),  # 388, @congxie1108
        Soap(period=1, least_size=1e-8),
        *gate,
        Shampoo(rounds=Switch(8, 10, at_step=1450)),  # 388, @congxie1108
        Anneal(heat=HEAT, during=Span(514)),  # 384, @jn2clark
        RadialBrake(),
        RowFloor(0.3825),
        *radius,
        *trajectory(blend),
    ]
    return Group(stages, lr=HIDDEN_RATE)


def block(number: str, blend: float) -> dict[str, Group]:
    return {
        f"blocks.{number}.attn.proj.weight": hidden(GATED, PINNED_THEN_LEARNT, blend),
        f"blocks.{number}.mlp.proj.weight": hidden([], PINNED, blend),
        f"blocks.{number}.*.weight": hidden([], PINNED_THEN_LEARNT, blend),
    }


EMBEDDING = [
    Adam(0.8, 0.99, wide=True),
    RoundedMoments(during=EARLY),
    MasterCopy(during=LATE),  # 377, @jn2clark
]
HEAD = [
    Eigenbasis(period=8, during=LATE),  # 384, @jn2clark
    Adam(0.8, 0.99),
]

RECIPE = Recipe(
    steps=2450,
    scored_at=2430,
    validated_finely_from=2400,
    init=signed_gains_init,
    groups={
        **block("0", blend=0.8),
        **block("*", blend=0.55),
        "embed.weight": Group([*EMBEDDING, *trajectory(blend=0)], lr=EMBED_RATE),
        "proj.weight": Group([*HEAD, *trajectory(blend=0.5)], lr=HEAD_RATE),
        **uncorrected_vectors(VECTOR_RATE, *trajectory(blend=1)),
    },
)
