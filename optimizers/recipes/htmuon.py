"""The baseline with HTMuon's power map. Nobody has published this, and it is untuned on the benchmark."""

from dataclasses import replace

from optimizers import Aspect, Decay, Nesterov, Power
from optimizers.recipes.muon import RECIPE as MUON

HIDDEN = replace(MUON.groups["blocks.*.weight"], stages=[Nesterov(0.95), Power(0.125), Aspect(), Decay(0.05)])
RECIPE = replace(MUON, groups={**MUON.groups, "blocks.*.weight": HIDDEN})
