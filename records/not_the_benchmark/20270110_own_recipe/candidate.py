"""What the second step of the plan leaves of `simple.py`, with SOAP added. It is now the recipe `lean`."""

from optimizers import load_recipe

RECIPE = load_recipe("lean")
