"""Modules as lists of top-level statements, and what each name in them stands for."""

import ast
import re
import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple, TypeAlias

from speedrun.bundling.scopes import bound_by
from speedrun.bundling.spans import Text, last_line

PROJECT = ("optimizers", "speedrun", "train_gpt")
# A script may import Python's own modules and these. The rules bar libraries of optimizers.
LIBRARIES = ("torch", "numpy", "triton", "scipy", "einops")
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)
# What a file does to find its neighbours, or when it is run by itself, is no part of a recipe.
NOT_OF_THE_RUN = re.compile(r"sys\.path\b|if __name__ == '__main__':")


class Import(NamedTuple):
    module: str
    attribute: str | None = None
    submodule: str = ""  # `import a.b` binds a, and loads a.b


@dataclass(frozen=True, eq=False)
class Statement:
    source: str  # with the comments above it
    binds: frozenset[str]
    has_effects: bool  # so it is kept whether or not a name leads to it


class Module:
    def __init__(self, name: str, source: str, package: str = "", label: str = "") -> None:
        self.name, self.label = name, label or name
        self.is_project = name.partition(".")[0] in PROJECT
        self.statements: list[Statement] = []
        self.imports: dict[str, list[Import]] = {}
        self.stars: list[str] = []
        tree, text = ast.parse(source), Text(source + "\n")
        self.docstring = ast.get_docstring(tree) or ""
        for before, node, after in zip([None, *tree.body], tree.body, [*tree.body[1:], None], strict=False):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self.add_import(node, package)
            elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                top = last_line(before) if before else 0
                shares_a_line = top == node.lineno or (after is not None and after.lineno == last_line(node))
                span = text.span(node) if shares_a_line else text.lines(top, last_line(node))
                self.add_statement(node, text.read(*span).strip() + "\n")
        self.defined = {name for statement in self.statements for name in statement.binds}

    def add_import(self, node: ast.Import | ast.ImportFrom, package: str) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                name = alias.asname or alias.name.partition(".")[0]
                found = Import(alias.name) if alias.asname else Import(name, submodule=alias.name)
            else:
                name = alias.asname or alias.name
                found = Import(resolve_name("." * node.level + (node.module or ""), package), alias.name)
            if name == "*":
                self.stars.append(found.module)
            else:
                self.imports.setdefault(name, []).append(found)

    def add_statement(self, node: ast.stmt, source: str) -> None:
        binds = bound_by(node)
        earlier = {name for statement in self.statements for name in statement.binds}
        # A decorator of the file's own may register what it decorates.
        registers = any(ast.unparse(call).split(".")[0] in earlier for call in getattr(node, "decorator_list", ()))
        has_effects = not self.is_project and (registers or not (isinstance(node, DEFINITIONS) and binds))
        if not (has_effects and NOT_OF_THE_RUN.match(ast.unparse(node))):
            self.statements.append(Statement(source, binds, has_effects))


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


def may_be_imported(module: str) -> bool:
    return module.partition(".")[0] in (*LIBRARIES, *sys.stdlib_module_names)


def is_installed(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


class Library:
    """The modules whose text a script may take: the project's, recipe files, and their uninstalled neighbours."""

    def __init__(self) -> None:
        self.modules: dict[str, Module | None] = {}
        self.imports: dict[Imported, list[Import]] = {}

    def open(self, name: str) -> Module | None:
        if name not in self.modules:
            self.modules[name] = self.read(name)
        return self.modules[name]

    @staticmethod
    def read(name: str) -> Module | None:
        if may_be_imported(name):
            return None
        loaded = vars(sys.modules[name]) if name in sys.modules else {}
        if "__source__" in loaded:  # a recipe file, as it was when it ran
            return read_module(name, decode_source(loaded["__source__"]), label=Path(loaded["__file__"]).name)
        spec = loaded.get("__spec__") or find_spec(name)
        if spec is None or not (origin := spec.origin or "").endswith(".py"):
            return None
        if name.partition(".")[0] not in PROJECT and is_installed(origin):
            return None
        return read_module(name, decode_source(Path(origin).read_bytes()), spec.parent or "", Path(origin).name)

    def attribute(self, module: Module, name: str) -> Symbol | Module | None:
        """`module.name`, which may be a submodule."""
        is_submodule = f"{module.name}.{name}" in sys.modules and name not in module.defined
        return self.open(f"{module.name}.{name}") if is_submodule else self.resolve(module, name)

    def resolve(self, module: Module, name: str) -> Symbol | Module | None:
        """What a top-level name stands for; None for a builtin."""
        if name in module.defined:
            return Defined(module, name)
        starred = [Import(star, name) for star in module.stars if exports(star, name)]
        if not (imports := module.imports.get(name, starred)):
            return None
        source, attribute, _ = imports[-1]
        if (inlined := self.open(source)) is not None:
            return inlined if attribute is None else self.attribute(inlined, attribute)
        symbol = Imported(f"{source}.{attribute}" if attribute else source, name)
        self.imports.setdefault(symbol, []).extend(found for found in imports if found[:2] == imports[-1][:2])
        return symbol


def exports(module: str, name: str) -> bool:
    names = vars(import_module(module))
    return name in names["__all__"] if "__all__" in names else name in names and not name.startswith("_")
