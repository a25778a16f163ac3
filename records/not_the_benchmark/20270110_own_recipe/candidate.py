"""What the second step of the plan leaves of `simple.py`, with SOAP added."""

from dataclasses import replace

from optimizers import Aspect, Decay, Group, LinearCooldown, Nesterov, Soap, Spectral, Tone, Toner
from optimizers.recipes.toner import RECIPE as TONER

STAGES = [Nesterov(0.95), Toner(), Soap(period=1), Spectral(), Aspect(), Tone(), Decay(0.05)]
RECIPE = replace(TONER, groups={**TONER.groups, "blocks.*.weight": Group(STAGES, lr=LinearCooldown(0.035))})
