"""The `muon` recipe, with the two factors and the decay of Toner."""

from dataclasses import replace

from optimizers import Aspect, Group, LinearCooldown, Nesterov, Spectral, Tone, TonedDecay, Toner
from optimizers.recipes.muon import RECIPE as MUON

HIDDEN = Group([Nesterov(0.95), Toner(), Spectral(), Aspect(), Tone(), TonedDecay(0.05)], lr=LinearCooldown(0.035))
RECIPE = replace(MUON, groups={**MUON.groups, "blocks.*.weight": HIDDEN})
