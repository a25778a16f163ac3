"""The `muon` recipe, with the contra-to-soft schedule of record 20."""

from dataclasses import replace

from optimizers import Aspect, ContraToSoft, Decay, Group, LinearCooldown, Nesterov, Ramp
from optimizers.recipes.contra_soft import SOFT_WEIGHTS
from optimizers.recipes.muon import RECIPE as MUON

# The milestones of record 20, at the same shares of this longer run.
SCHEDULE = ContraToSoft(
    norm="schatten4", contra=Ramp(0.2, 0, end=2138), soft=Ramp(0, 0.8, start=2673, end=3109), weights=SOFT_WEIGHTS
)
HIDDEN = Group([Nesterov(0.95), SCHEDULE, Aspect(), Decay(0.05)], lr=LinearCooldown(0.035))
RECIPE = replace(MUON, groups={**MUON.groups, "blocks.*.weight": HIDDEN})
