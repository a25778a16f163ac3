"""Muon on the paper's model, with a weight decay to tune. The paper has none, and half of this learning rate."""

from optimizers import Decay, Group
from optimizers.recipes.paper import paper_muon, paper_recipe

MUON = paper_muon(0.0072)
RECIPE = paper_recipe(0.0036, hidden=Group([*MUON.stages, Decay(0.5)], lr=MUON.lr))
