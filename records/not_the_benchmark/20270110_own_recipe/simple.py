"""`toner` with the contra-to-soft schedule, at the shares of the run that record 20 has."""

from dataclasses import replace

from optimizers import Aspect, ContraToSoft, Group, LinearCooldown, Nesterov, Ramp, Tone, TonedDecay, Toner
from optimizers.recipes.contra_soft import SOFT_WEIGHTS
from optimizers.recipes.toner import RECIPE as TONER

SPECTRUM = ContraToSoft(
    norm="schatten4", contra=Ramp(0.2, 0, end=2138), soft=Ramp(0, 0.8, start=2673, end=3109), weights=SOFT_WEIGHTS
)
HIDDEN = Group([Nesterov(0.95), Toner(), SPECTRUM, Aspect(), Tone(), TonedDecay(0.05)], lr=LinearCooldown(0.035))
RECIPE = replace(TONER, groups={**TONER.groups, "blocks.*.weight": HIDDEN})
