"""Muon on the older model of Track 1's record 4, as Zhehang Du and Weijie Su ran it."""

from optimizers.recipes.paper import paper_muon, paper_recipe

RECIPE = paper_recipe(0.0036, hidden=paper_muon(0.0036))
