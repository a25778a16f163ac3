"""The `muon` recipe, with the Contra-Muon of record 11."""

from dataclasses import replace

from optimizers import Aspect, Contra, Decay, Group, LinearCooldown, Nesterov
from optimizers.recipes.muon import RECIPE as MUON

HIDDEN = Group([Nesterov(0.95), Contra(contra=0.2), Aspect(), Decay(0.05)], lr=LinearCooldown(0.035))
RECIPE = replace(MUON, groups={**MUON.groups, "blocks.*.weight": HIDDEN})
