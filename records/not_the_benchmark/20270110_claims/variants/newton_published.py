"""The `muon` recipe, with Newton-Muon as published: before momentum, and in four blocks for `mlp.proj`."""

from dataclasses import replace

from optimizers import Aspect, Decay, Group, LinearCooldown, Nesterov, Spectral
from optimizers.recipes.common import with_newton
from optimizers.recipes.muon import RECIPE as MUON

HIDDEN = Group([Nesterov(0.95), Spectral(), Aspect(), Decay(0.05)], lr=LinearCooldown(0.035))
RECIPE = with_newton(replace(MUON, groups={**MUON.groups, "blocks.*.weight": HIDDEN}), period=64)
