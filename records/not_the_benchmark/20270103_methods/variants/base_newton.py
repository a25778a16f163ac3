"""The `muon` recipe, with Newton-Muon's preconditioner."""

from optimizers.recipes.common import with_newton
from optimizers.recipes.muon import RECIPE as MUON

RECIPE = with_newton(MUON, period=6)
