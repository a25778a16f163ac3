"""What both forms of a script hold: the recipe as it is written, the changes to it, its stages and the engine."""

import ast
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from inspect import isclass, isfunction
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

from optimizers import RECIPE_NAMES, Recipe, Schedule, Stage, load_recipe
from optimizers.engine.extensions import extensions_for
from optimizers.engine.optimizer import Engine
from optimizers.settings import differences, list_entries
from speedrun.bundle.linker import RECIPES, Linker
from speedrun.bundle.modules import Defined, Library, Module
from speedrun.bundle.recipe_file import EVERY_VARIABLE, SECRET_VARIABLES, RecipeFile
from speedrun.errors import Refusal
from speedrun.presets import PROXY

if TYPE_CHECKING:
    from speedrun.run.config import Config

ENGINE = tuple(f"optimizers.engine.{name}" for name in ("collectives", "optimizer"))
EXTENSIONS = ("optimizers.engine", "optimizers.torch_optim", "speedrun.bundle")


def written_recipe(config: "Config") -> Recipe:
    """Before `--set`, and before it was fitted to the run."""
    return config.recipe_file.recipe if config.recipe_file else load_recipe(config.recipe_name.split()[0])


def module_of(recipe_name: str) -> str:
    return RECIPES + recipe_name.replace("-", "_")


def public_variables(file: RecipeFile) -> dict[str, str | None]:
    """A log is published, so a variable that may hold a secret is never written into it."""
    if EVERY_VARIABLE in file.variables:
        raise Refusal(f"{file.path.name} reads the whole environment, which no log can hold. Read variables by name.")
    return {name: value for name, value in file.variables.items() if not SECRET_VARIABLES.search(name)}


def write_opening(file: RecipeFile) -> Module:
    """What the recipe file found when it was loaded: variables, and seeded generators."""
    lines = ["import os", "from optimizers.inits import seed_everything", *["seed_everything(0)"] * file.has_drawn]
    for name, value in public_variables(file).items():
        lines.append(f"os.environ.pop({name!r}, None)" if value is None else f"os.environ[{name!r}] = {value!r}")
    return Module("speedrun.opening", "\n".join(lines))


def write_load_recipe(file: RecipeFile) -> Module:
    """For the built-in recipes that the user's code names."""
    nodes = (node for module in file.modules.values() for node in ast.walk(module.tree))
    words = [*(node.value for node in nodes if isinstance(node, ast.Constant)), *file.variables.values()]
    named = {name: f"RECIPE_{at}" for at, name in enumerate(RECIPE_NAMES) if name in words}
    imports = "".join(f"from {module_of(name)} import RECIPE as {alias}\n" for name, alias in named.items())
    table = ", ".join(f'"{name}": {alias}' for name, alias in named.items())
    return Module("speedrun.built_in", f"{imports}def load_recipe(name):\n    return {{{table}}}[name]")


def write_changes(config: "Config", module: str) -> Module | None:
    if not (changes := differences(written_recipe(config), config.recipe)):
        return None
    writer = Writer(module)
    items = [f"{route!r}: {writer.write(value)}" for route, value in changes.items()]
    reasons = [" ".join(config.recipe_name.split()[1:]), "carried over to the proxy" * (config.preset == PROXY)]
    why = "; ".join(filter(None, reasons)) or f"periods that fit a run of {config.steps} steps"
    source = f"from optimizers.settings import with_changes\nfrom {module} import RECIPE as WRITTEN\n{writer.imports()}"
    table = bracketed("{", items, "}", packed=False)
    return Module("speedrun.changes", f"{source}# Changed: {why}\nCHANGED = with_changes(WRITTEN, {table})")


def write_builder(extensions: Sequence[type[Engine]]) -> Module:
    bases = [kind for kind in extensions if not any(kind in other.__bases__ for other in extensions)] or [Engine]
    imports = "".join(f"from {kind.__module__} import {kind.__name__}\n" for kind in bases)
    if len(bases) == 1:
        return Module("speedrun.builder", f"{imports}build_optimizer = {bases[0].__name__}")
    names = ", ".join(kind.__name__ for kind in bases)
    body = f'class ShardedOptimizer({names}):\n    """The engine, with what the stages of this run need."""\n'
    return Module("speedrun.builder", f"{imports}{body}build_optimizer = ShardedOptimizer")


def numbered(titles: Sequence[str], texts: Sequence[str]) -> list[str]:
    return [f"# ==== {at}. {title} ====\n{texts[at - 1]}" for at, title in enumerate(titles, start=1)]


class Parts(NamedTuple):
    basics: str
    stages: str  # with the recipe
    engine: str
    extensions: str
    others: list[Module]


class OptimizerText:
    """`import_line` and `recipe` let another module name the run's recipe."""

    def __init__(self, config: "Config", trainer_file: Path | None, more_extensions: list[type[Engine]]) -> None:
        self.file: RecipeFile | None = config.recipe_file
        self.library = library = Library(self.file.modules if self.file else {}, trainer_file)
        self.source = self.file.module.name if self.file else module_of(config.recipe_name.split()[0])
        self.builder = write_builder([*more_extensions, *extensions_for(config.recipe)])
        library.stand_ins["optimizers", "build_optimizer"] = self.builder
        self.opening = write_opening(self.file) if self.file else None
        if self.file:
            library.stand_ins["optimizers.recipes", "load_recipe"] = write_load_recipe(self.file)
        self.changes = library.modules["speedrun.changes"] = write_changes(config, self.source)
        module, self.recipe = (self.changes.name, "CHANGED") if self.changes else (self.source, "RECIPE")
        self.import_line = f"from {module} import {self.recipe}\n"

    def link(self, linker: Linker, *roots: Module, pinned: Module | None = None) -> None:
        own = [self.opening, self.file.module] if self.file and self.opening else []
        linker.keep(*own, *roots)
        bases = (module for module in linker.our_modules() if module.name.startswith(RECIPES))
        names = {
            Defined(module, "RECIPE"): f"{module.name.removeprefix(RECIPES).upper()}_RECIPE"
            for module in bases
            if module.name != self.source
        }
        linker.choose_names(names, pinned)

    def recipe_texts(self, linker: Linker, modules: list[Module]) -> Iterator[str]:
        yield linker.our_text([*modules, *filter(None, [self.opening])])
        if self.file:
            yield from linker.users_text(self.file.module, done=set())
        if self.changes:
            yield linker.our_text([self.changes])

    def parts(self, linker: Linker) -> Parts:
        left = [module for module in linker.our_modules() if module not in (self.opening, self.changes, self.builder)]

        def take(*prefixes: str) -> list[Module]:
            taken = [module for prefix in prefixes for module in left if module.name.startswith(prefix)]
            left[:] = [module for module in left if module not in taken]
            return taken

        stages, engine = take("optimizers.stages", RECIPES, "speedrun.built_in"), take(*ENGINE)
        extensions = [*sorted(take(*EXTENSIONS), key=linker.our_modules().index), self.builder]
        basics, recipe = linker.our_text(take("optimizers")), "\n\n".join(self.recipe_texts(linker, stages))
        return Parts(basics, recipe, linker.our_text(engine), linker.our_text(extensions), left)


LINE_LENGTH = 112  # leaves room for the indents of what holds a value


class Unwritable(Refusal):
    pass


def bracketed(opening: str, items: list[str], closing: str, packed: bool = True) -> str:
    if len(flat := opening + ", ".join(items) + closing) <= LINE_LENGTH - 24 and "\n" not in flat:
        return flat
    lines: list[str] = []
    for item in items:
        if packed and lines and "\n" not in lines[-1] + item and len(lines[-1] + item) < LINE_LENGTH - 8:
            lines[-1] += f" {item},"
        else:
            lines.append(f"{item},")
    return "\n    ".join([opening, *"\n".join(lines).split("\n")]) + f"\n{closing}"


def is_rebuilt_by_its_fields(value: Any) -> bool:
    try:
        return repr(vars(replace(value))) == repr(vars(value))
    except (TypeError, ValueError):
        return False


class Writer:
    """Expressions, and the imports that they need."""

    def __init__(self, recipe_module: str | None = None) -> None:
        self.recipe_module = recipe_module
        self.aliases: dict[tuple[str, str], str] = {}

    def name(self, module: str, name: str) -> str:
        if (module, name) not in self.aliases:
            is_free = name not in (*self.aliases.values(), "RECIPE", "WRITTEN", "CONFIG")
            self.aliases[module, name] = name if is_free else f"{name}_{len(self.aliases)}"
        return self.aliases[module, name]

    def imports(self) -> str:
        return "".join(f"from {module} import {name} as {alias}\n" for (module, name), alias in self.aliases.items())

    def arguments(self, value: Any) -> list[str]:
        """Every number and word, and whatever else is not the default."""
        given = {field: getattr(value, field.name) for field in fields(value) if field.init}
        return [
            f"{field.name}={self.write(part)}"
            for field, part in given.items()
            if part is not field.default or isinstance(part, int | float | str)
        ]

    def write(self, value: Any) -> str:
        try:
            return self.write_afresh(value)
        except Unwritable:
            if (found := self.find_in_recipe_file(value)) is None:
                raise
            return found

    def write_afresh(self, value: Any) -> str:
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
        if type(value) in (NoneType, bool, int, str):
            return repr(value)
        if isinstance(value, Path):
            return f"{self.name('pathlib', 'Path')}({str(value)!r})"
        if type(value) is list:
            return bracketed("[", [self.write(item) for item in value], "]")
        if type(value) is tuple:
            items = [self.write(item) for item in value]
            return f"({items[0]},)" if len(items) == 1 else bracketed("(", items, ")")
        if isinstance(value, Mapping):
            return bracketed("{", [f"{self.write(key)}: {self.write(item)}" for key, item in value.items()], "}")
        if isclass(value) or isfunction(value):
            module, name = value.__module__, value.__name__
            if getattr(sys.modules.get(module), name, None) is value:
                return self.name(module, name)
        elif is_dataclass(value) and is_rebuilt_by_its_fields(value):
            return bracketed(f"{self.write(type(value))}(", self.arguments(value), ")")
        elif isinstance(value, Stage | Schedule) and type(value).__init__ is object.__init__ and not vars(value):
            return f"{self.write(type(value))}()"
        raise Unwritable(f"the setting {value!r} cannot go into the run's script. Define it in a recipe file.")

    def find_in_recipe_file(self, value: object) -> str | None:
        """The way to a lambda, or the like, from the RECIPE of the file that made it."""
        if self.recipe_module is None:
            return None
        for entry in list_entries(sys.modules[self.recipe_module].RECIPE):
            if entry.value is value:
                in_brackets = (1, 3) if "stages" in entry.route[2:3] else (1,)
                steps = (f"[{to!r}]" if at in in_brackets else f".{to}" for at, to in enumerate(entry.route))
                return self.name(self.recipe_module, "RECIPE") + "".join(steps)
        return None
