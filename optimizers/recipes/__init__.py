"""The built-in recipes, one file each, and the way to find a recipe by name."""

import difflib
import importlib
import runpy
from pathlib import Path

from optimizers.checks import RecipeError
from optimizers.recipe import Recipe

RECIPE_NAMES = ("adamw", "muon", "contra", "contra-soft", "newton")


def load_recipe(recipe: str | Recipe) -> Recipe:
    """A built-in recipe by its name, or the `RECIPE` of a Python file."""
    if isinstance(recipe, Recipe):
        return recipe
    if recipe in RECIPE_NAMES:
        return importlib.import_module(f"{__name__}.{recipe.replace('-', '_')}").RECIPE
    if not recipe.endswith(".py"):
        nearest = difflib.get_close_matches(recipe.lower(), RECIPE_NAMES, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise RecipeError(f"unknown recipe {recipe!r}.{hint} Give one of {', '.join(RECIPE_NAMES)}, or a .py file.")
    if not Path(recipe).is_file():
        raise RecipeError(f"the recipe file {recipe} does not exist")
    found = runpy.run_path(recipe).get("RECIPE")
    if not isinstance(found, Recipe):
        raise RecipeError(f"{recipe} must set RECIPE = Recipe(...)")
    return found
