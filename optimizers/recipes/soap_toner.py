"""Toner on record 46: the submission "SOAP-Muon + Toner". Whether it was accepted is not known."""

from optimizers import Aspect, Group, Recipe, Soap, Span, Spectral, Stage, TangentDecay, Tone, Toner, signed_gains_init
from optimizers.recipes.soap_muon import AUXILIARY, GATE, HIDDEN_RATE, MOMENTUM, RADIUS, TAIL


def hidden(*gate: Stage) -> Group:
    whitened = [MOMENTUM, Toner(beta=0.938), Soap(period=1), *gate]
    direction = [*whitened, Spectral(norm="schatten4"), Aspect(), Tone(keeps_norm=True)]
    return Group([*direction, *RADIUS, TangentDecay(0.08, during=Span(0, 1950)), *TAIL], lr=HIDDEN_RATE)


RECIPE = Recipe(
    steps=2900,
    scored_at=2650,
    init=signed_gains_init,
    groups={"blocks.*.attn.proj.weight": hidden(GATE), "blocks.*.weight": hidden(), **AUXILIARY},
)
