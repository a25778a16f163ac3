"""The built-in recipes, one file each, and the way to find a recipe by name."""

import difflib
import importlib
import sys
import zlib
from pathlib import Path
from types import ModuleType

from optimizers.checks import RecipeError
from optimizers.recipe import Recipe

RECIPE_NAMES = ("adamw", "muon", "contra", "contra-soft", "newton")


def load_recipe_file(path: Path) -> Recipe:
    if not path.is_file():
        raise RecipeError(f"the recipe file {path} does not exist")
    # torch.compile looks up a stage's globals by importing its module, so the file has to become one.
    module = ModuleType(f"recipe_{zlib.crc32(bytes(path.resolve())):08x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    if not isinstance(getattr(module, "RECIPE", None), Recipe):
        raise RecipeError(f"{path} must set RECIPE = Recipe(...)")
    return module.RECIPE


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
    return load_recipe_file(Path(recipe))
