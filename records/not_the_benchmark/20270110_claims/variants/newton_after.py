"""The `muon` recipe, with Newton-Muon after momentum, with no blocks, less damping and a shorter memory."""

from dataclasses import replace

from optimizers import Aspect, Decay, Group, LinearCooldown, Nesterov, Newton, Spectral
from optimizers.recipes.muon import RECIPE as MUON

NEWTON = Newton(period=32, beta=0.5, ridge=0.01)
HIDDEN = Group([Nesterov(0.95), NEWTON, Spectral(), Aspect(), Decay(0.05)], lr=LinearCooldown(0.035))
RECIPE = replace(MUON, groups={**MUON.groups, "blocks.*.weight": HIDDEN})
