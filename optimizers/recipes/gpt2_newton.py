"""Newton-Muon as its paper ran it (Zhehang Du and Weijie Su, arXiv:2604.01472)."""

from optimizers.recipes.common import with_newton
from optimizers.recipes.paper import paper_muon, paper_recipe

RECIPE = with_newton(paper_recipe(0.004, hidden=paper_muon(0.004)), period=32)
