"""The `muon` recipe, at the learning rate from which every variant starts."""

from dataclasses import replace

from optimizers import Aspect, Decay, Group, LinearCooldown, Nesterov, Spectral
from optimizers.recipes.muon import RECIPE as MUON

HIDDEN = Group([Nesterov(0.95), Spectral(), Aspect(), Decay(0.05)], lr=LinearCooldown(0.035))
RECIPE = replace(MUON, groups={**MUON.groups, "blocks.*.weight": HIDDEN})
