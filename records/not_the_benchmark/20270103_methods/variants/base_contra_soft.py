"""The `muon` recipe, with record 20's contra-to-soft schedule."""

from dataclasses import replace

from optimizers import Aspect, ContraToSoft, Decay, Group, LinearCooldown, Nesterov, Ramp
from optimizers.recipes.contra_soft import SOFT_WEIGHTS
from optimizers.recipes.muon import RECIPE as MUON

# Record 20's milestones, at the same shares of this longer run.
SCHEDULE = ContraToSoft(
    norm="schatten4", contra=Ramp(0.2, 0, end=2138), soft=Ramp(0, 0.8, start=2673, end=3109), weights=SOFT_WEIGHTS
)
HIDDEN = Group([Nesterov(0.95), SCHEDULE, Aspect(), Decay(0.05)], lr=LinearCooldown(0.025))
RECIPE = replace(MUON, groups={**MUON.groups, "blocks.*.weight": HIDDEN})
