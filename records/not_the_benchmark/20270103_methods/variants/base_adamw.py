"""The `muon` recipe, with AdamW for the hidden matrices."""

from dataclasses import replace

from optimizers import Adam, Decay, Group, LinearCooldown, Warmup
from optimizers.recipes.muon import RECIPE as MUON

HIDDEN = Group([Adam(0.9, 0.95), Decay(0.05)], lr=Warmup(LinearCooldown(0.0015), steps=250))
RECIPE = replace(MUON, groups={**MUON.groups, "blocks.*.weight": HIDDEN})
