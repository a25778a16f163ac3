"""`paper_muon.py`, with Newton-Muon as the paper has it."""

from paper_muon import RECIPE as MUON

from optimizers.recipes.common import with_newton

RECIPE = with_newton(MUON, period=32)
