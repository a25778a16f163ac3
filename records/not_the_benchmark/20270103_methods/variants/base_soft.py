"""The `muon` recipe, with record 20's Soft-Muon throughout."""

from dataclasses import replace

from optimizers import Aspect, ContraToSoft, Decay, Group, LinearCooldown, Nesterov
from optimizers.recipes.contra_soft import SOFT_WEIGHTS
from optimizers.recipes.muon import RECIPE as MUON

SOFT = ContraToSoft(norm="schatten4", contra=0, soft=1, weights=SOFT_WEIGHTS)
HIDDEN = Group([Nesterov(0.95), SOFT, Aspect(), Decay(0.05)], lr=LinearCooldown(0.025))
RECIPE = replace(MUON, groups={**MUON.groups, "blocks.*.weight": HIDDEN})
