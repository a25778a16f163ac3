"""Toner and SOAP before Muon. It ties with `frontier` on the proxy, and is untried on the benchmark."""

from dataclasses import replace

from optimizers import Aspect, Decay, Group, LinearCooldown, Nesterov, Soap, Spectral, Tone, Toner
from optimizers.recipes.toner import RECIPE as TONER

STAGES = [Nesterov(0.95), Toner(), Soap(period=1), Spectral(), Aspect(), Tone(), Decay(0.05)]
RECIPE = replace(TONER, groups={**TONER.groups, "blocks.*.weight": Group(STAGES, lr=LinearCooldown(0.035))})
