"""AdamW on the older model of Track 1's record 4, as Zhehang Du and Weijie Su ran it."""

from optimizers.recipes.paper import paper_adam, paper_recipe

RECIPE = paper_recipe(0.0036, hidden=paper_adam(0.16 * 0.0036))
