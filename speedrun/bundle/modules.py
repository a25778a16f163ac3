"""The modules whose text a script may take, the user's recipe file among them, and what their names stand for."""

import ast
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from speedrun import ROOT
from speedrun.bundle.syntax import Text, bound_by, in_one_scope, last_line, mentions

PROJECT = ("optimizers", "speedrun", "train_gpt", "older_gpt")
# A script may import Python's own modules and these. The rules bar libraries of optimizers.
LIBRARIES = ("torch", "numpy", "triton", "scipy", "einops")


def may_be_imported(module: str) -> bool:
    return module.partition(".")[0] in (*LIBRARIES, *sys.stdlib_module_names)


def is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def is_users_module(names: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a Python file, or a folder of them, that no package has installed."""
    name = str(names.get("__name__"))
    if may_be_imported(name) or name.partition(".")[0] in PROJECT:
        return False
    place = names.get("__file__") or next(iter(names.get("__path__", ())), None)
    is_python = isinstance(place, str) and (place.endswith(".py") or not names.get("__file__"))
    return is_python and not is_installed(str(place)) and not str(place).startswith(sysconfig.get_path("stdlib"))


class Import(NamedTuple):
    """One name that an import statement binds."""

    name: str
    module: str
    attribute: str | None = None
    submodule: str = ""  # `import a.b` binds a, and loads a.b

    @property
    def path(self) -> str:
        return f"{self.module}.{self.attribute}" if self.attribute else self.module

    def written_as(self, name: str) -> str:
        if self.attribute:
            return f"from {self.module} import {self.attribute}" + f" as {name}" * (name != self.attribute)
        return f"import {self.submodule or name}" if name == self.module else f"import {self.module} as {name}"


def exported_by(module: str) -> list[str]:
    names = vars(sys.modules[module]) if module in sys.modules else {}
    return list(names.get("__all__", [name for name in names if not name.startswith("_")]))


def imports_of(node: ast.Import | ast.ImportFrom, package: str) -> Iterator[Import]:
    for alias in node.names:
        if isinstance(node, ast.Import):
            top = alias.name.partition(".")[0]
            yield Import(alias.asname, alias.name) if alias.asname else Import(top, top, submodule=alias.name)
        else:
            module = resolve_name("." * node.level + (node.module or ""), package or "__main__")
            for attribute in exported_by(module) if alias.name == "*" else [alias.name]:
                yield Import(alias.asname or attribute, module, attribute)


@dataclass(frozen=True, eq=False)
class Statement:
    source: str  # with the comments above it
    binds: frozenset[str]
    gap: str  # a blank line, if one is above it


class Module:
    def __init__(self, name: str, source: str, package: str = "", path: Path | None = None) -> None:
        self.name, self.source, self.path, self.label = name, source, path, path.name if path else name
        self.is_ours = name.partition(".")[0] in PROJECT
        self.tree = ast.parse(source)
        nodes = [node for statement in self.tree.body for node in in_one_scope(statement)]
        self.import_nodes = {
            node: list(imports_of(node, package)) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)
        }
        self.imports = {found.name: found for imports in self.import_nodes.values() for found in imports}
        self.defined = bound_by(*self.tree.body, imports=False) | self.declared_global()
        self.statements = list(self.split()) if self.is_ours else []

    def declared_global(self) -> frozenset[str]:
        return frozenset(name for node in ast.walk(self.tree) if isinstance(node, ast.Global) for name in node.names)

    def split(self) -> Iterator[Statement]:
        text, top = Text(self.source + "\n"), 0
        for node in self.tree.body:
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            if node not in self.import_nodes and not is_docstring:
                source = text.read(*text.lines(top, last_line(node)))
                yield Statement(source.strip() + "\n", bound_by(node), "\n" * source.startswith("\n"))
            top = last_line(node)

    def rebinds(self) -> set[str]:
        """The top-level names, of any module, that this one's code gives new values: as in `helper.GAIN = 2`."""
        stores = (n for n in ast.walk(self.tree) if isinstance(n, ast.Attribute) and not isinstance(n.ctx, ast.Load))
        return {
            node.attr for node in stores if ast.unparse(node).split(".")[0] in self.imports
        } | self.declared_global()

    def reads_before_defining(self, name: str) -> bool:
        """As in `from optimizers import *` and then `Adam = partial(Adam, …)`."""
        for statement in self.tree.body:
            is_read = any(
                m.name == name and isinstance(getattr(m.node, "ctx", None), ast.Load) for m in mentions(statement)
            )
            if is_read or name in bound_by(statement, imports=False):
                return is_read and not isinstance(statement, ast.FunctionDef)
        return False


read_module = cache(Module)  # for the variants of a sweep


@dataclass(frozen=True)
class Defined:
    module: Module
    name: str


@dataclass(frozen=True)
class Imported:
    """Something that the script imports, under the name that its user gave it."""

    path: str
    name: str


Symbol: TypeAlias = Defined | Imported


class Library:
    """The project's modules, the user's, and those that are written for one script."""

    def __init__(self, users: Mapping[str, Module], trainer_file: Path | None = None) -> None:
        trainer_file = trainer_file or ROOT / "train_gpt.py"
        self.modules: dict[str, Module | None] = dict(users)
        self.modules["train_gpt"] = read_module("train_gpt", decode_source(trainer_file.read_bytes()))
        self.rebound = {name for module in users.values() for name in module.rebinds()}
        words = (re.findall(r"\w+", module.source) for module in users.values())
        self.mentioned = {word for found in words for word in found}
        self.stand_ins: dict[tuple[str, str], Module] = {}  # the module that defines a name of ours for this script

    def open(self, name: str) -> Module | None:
        if name not in self.modules:
            self.modules[name] = self.read(name)
        return self.modules[name]

    @staticmethod
    def read(name: str) -> Module | None:
        is_ours = name.partition(".")[0] in PROJECT
        if not is_ours and not is_users_module(getattr(sys.modules.get(name), "__dict__", {})):
            return None
        if (spec := find_spec(name)) is None or spec.origin is None:
            return None
        path = Path(spec.origin)
        return read_module(name, decode_source(path.read_bytes()), spec.parent or "", path)

    def attribute(self, module: Module, name: str) -> Symbol | Module | None:
        """`module.name`, which may be a submodule."""
        inner = f"{module.name}.{name}"
        is_submodule = name not in module.defined and (inner in sys.modules or inner in self.modules)
        return self.open(inner) if is_submodule else self.resolve(module, name)

    def source_of(self, found: Import) -> Symbol | Module | None:
        if (inlined := self.open(found.module)) is None:
            return Imported(found.path, found.name)
        return inlined if found.attribute is None else self.attribute(inlined, found.attribute)

    def resolve(self, module: Module, name: str) -> Symbol | Module | None:
        """What a top-level name stands for; None for a builtin.

        A user's name for something of another module is a variable of its own, unless the two can never differ.
        """
        if name in module.defined:
            return Defined(self.stand_ins.get((module.name, name), module), name)
        if (found := module.imports.get(name)) is None:
            return None
        source = self.source_of(found)
        if module.is_ours or isinstance(source, Module):
            return source
        is_copy = self.open(found.module) is not None and (name != found.attribute or name in self.rebound)
        every = (one for imports in module.import_nodes.values() for one in imports if one.name == name)
        return Defined(module, name) if is_copy or any(self.source_of(one) != source for one in every) else source
