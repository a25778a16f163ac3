"""Load a recipe file, and note all that its script must repeat: its modules, and what it took from outside."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from optimizers import RECIPE_NAMES, Recipe, load_recipe
from optimizers.recipes import recipe_module_name
from speedrun.bundle.modules import Module, is_users_module
from speedrun.errors import Refusal
from speedrun.logs.script import is_training_script

EVERY_VARIABLE = "*"
# These differ between the ranks, so a script must read them when it runs.
LAUNCHERS_VARIABLES = re.compile(r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)")
SECRET_VARIABLES = re.compile(r"TOKEN(?!S|IZER)|SECRET|PASSW|CREDENTIAL|AUTH|(^|_)(API)?KEY|PROXY|_URL$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class RecipeFile:
    path: Path
    recipe: Recipe  # as it is written
    modules: dict[str, Module]  # its own first, and then the user's other modules that it imported
    variables: dict[str, str | None]  # of the environment, which it read; None if one was not set
    has_drawn: bool  # random numbers, from the seed 0

    @property
    def module(self) -> Module:
        return next(iter(self.modules.values()))


@contextmanager
def noting_variables(is_users: Callable[[Mapping[str, Any]], bool]) -> Iterator[dict[str, str | None]]:
    """The variables of the environment that the user's code reads. `is_users` judges a frame by its globals."""
    found: dict[str, str | None] = {}
    usual: Any = type(os.environ)

    def note(name: str) -> None:
        frame: Any = sys._getframe(2)
        while frame.f_globals.get("__name__") in ("os", "collections.abc", __name__):
            frame = frame.f_back
        if is_users(frame.f_globals) and not LAUNCHERS_VARIABLES.fullmatch(name):
            found.setdefault(name, before.get(name))

    class Noting(usual):
        def __getitem__(self, name: str) -> str:
            note(name)
            return super().__getitem__(name)

        def __iter__(self) -> Iterator[str]:
            note(EVERY_VARIABLE)
            return super().__iter__()

    before, os.environ.__class__ = dict(os.environ), Noting
    try:
        yield found
    finally:
        os.environ.__class__ = usual


def read_module(name: str) -> Module:
    loaded = vars(sys.modules[name])
    path = Path(loaded["__file__"]) if loaded.get("__file__") else None  # a folder with no __init__.py has none
    source = loaded.get("__source__") or (path.read_bytes() if path else b"")
    return Module(name, decode_source(source), loaded.get("__package__") or "", path)


def refuse_training_script(recipe: str) -> None:
    """Loading a recipe file runs it, and a training script would start to train."""
    if recipe not in RECIPE_NAMES and (path := Path(recipe)).is_file() and is_training_script(path):
        raise Refusal(
            f"{recipe} is a training script or its log, not a recipe. To run it as it is:\n"
            f"  speedrun reproduce {shlex.quote(recipe)} --seeds N --out DIR"
        )


last_loaded: list[RecipeFile] = []


def is_current(file: RecipeFile, path: Path) -> bool:
    paths = {module.path: module.source for module in file.modules.values() if module.path}
    return (
        file.module.name == recipe_module_name(path)
        and file.path == path
        and all(one.is_file() and decode_source(one.read_bytes()) == source for one, source in paths.items())
        and all(os.getenv(name) == value for name, value in file.variables.items())
    )


def read_recipe_file(path: Path) -> RecipeFile:
    """The modules of an earlier file are forgotten first: this one may have other modules of the same names."""
    if last_loaded and is_current(last_loaded[0], path):
        return last_loaded[0]
    earlier = last_loaded.pop().modules if last_loaded else {}
    for name in (*earlier, recipe_module_name(path)):
        sys.modules.pop(name, None)
    before = set(sys.modules)

    def is_users(names: Mapping[str, Any]) -> bool:
        return names.get("__name__") not in before and is_users_module(names)

    # What the file prints must not land in a script or a report on standard output.
    with noting_variables(is_users) as variables, redirect_stdout(sys.stderr):
        recipe = load_recipe(str(path))
    helpers = [name for name, module in list(sys.modules.items()) if is_users(getattr(module, "__dict__", {}))]
    modules = {name: read_module(name) for name in (recipe_module_name(path), *sorted(helpers))}
    last_loaded.append(
        RecipeFile(path, recipe, modules, variables, vars(sys.modules[recipe_module_name(path)])["__has_drawn__"])
    )
    return last_loaded[0]
