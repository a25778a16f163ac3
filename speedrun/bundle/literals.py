"""Write settings back as Python expressions."""

import math
import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from inspect import isclass, isfunction
from pathlib import Path
from types import NoneType
from typing import Any

from optimizers import Schedule, Stage
from optimizers.settings import list_entries
from speedrun.errors import Refusal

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
