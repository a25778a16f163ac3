"""Cut a top-level statement into the pieces that a script keeps or leaves out, and find what each one uses."""

import ast
import re
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from optimizers import RECIPE_NAMES
from speedrun.bundling.modules import Defined, Imported, Library, Module, Symbol
from speedrun.bundling.scopes import Mention, mentions
from speedrun.bundling.spans import Text, last_line
from speedrun.refusal import Refusal

# Classes of other libraries call methods that no line of ours names, such as `forward`. These do not.
INERT_BASES = ("abc.ABC", "typing.Protocol")


class Use(NamedTuple):
    symbol: Symbol
    start: int
    end: int
    hidden: frozenset[str]


@dataclass(eq=False)
class Piece:
    """A method that is kept only if some code names it or, with no `method`, the rest of a statement."""

    method: str | None
    start: int
    end: int
    uses: list[Use] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    builtins: set[str] = field(default_factory=set)


@cache  # for the variants of a sweep
def read_syntax(source: str) -> tuple[ast.Module, dict[ast.AST, ast.AST], list[Mention]]:
    """The tree, each node's parent, and the top-level names in it."""
    tree = ast.parse(source)
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    return tree, parents, list(mentions(tree))


class Parsed:
    def __init__(self, source: str, module: Module, library: Library) -> None:
        self.module, self.library, self.text = module, library, Text(source)
        self.tree, self.parents, mentioned = read_syntax(source)
        self.pieces = [*self.optional_methods(), Piece(None, 0, len(self.text.data))]
        for mention in mentioned:
            self.note(mention)
        for node in self.parents:
            if isinstance(node, ast.Attribute):
                self.piece_at(node).attributes.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and not module.is_project:
                self.piece_at(node).attributes.add(node.value)  # for getattr

    def optional_methods(self) -> list[Piece]:
        """The project's `__post_init__` methods only check settings, which passed when the recipe was made."""
        node = self.tree.body[0]
        if not (self.module.is_project and isinstance(node, ast.ClassDef)):
            return []
        bases = (self.library.resolve(self.module, ast.unparse(base).partition(".")[0]) for base in node.bases)
        if any(isinstance(base, Imported) and base.path not in INERT_BASES for base in bases):
            return []
        return [
            Piece(method.name, *self.text.lines(last_line(before), last_line(method)))
            for before, method in zip(node.body, node.body[1:], strict=False)
            if isinstance(method, ast.FunctionDef) and (method.name == "__post_init__" or method.name[:2] != "__")
        ]

    def piece_at(self, node: ast.expr | ast.stmt) -> Piece:
        position = self.text.line_starts[node.lineno - 1]
        return next(piece for piece in self.pieces if piece.start <= position < piece.end)

    def refuse(self, node: ast.AST, way_out: str) -> Refusal:
        return Refusal(f"{self.module.label}: `{ast.unparse(node)}` cannot go into the run's script. {way_out}")

    def note(self, mention: Mention) -> None:
        node: ast.expr | ast.stmt = mention.node
        found = self.library.resolve(self.module, mention.name)
        while isinstance(found, Module):
            if not isinstance(outer := self.parents[node], ast.Attribute):
                raise self.refuse(outer, f"Import the names that you need from {found.name}.")
            node, found = outer, self.library.attribute(found, outer.attr)
        if found is None:
            if node is not mention.node:
                raise self.refuse(node, "That module has no such name.")
            self.piece_at(node).builtins.add(mention.name)
            return
        if isinstance(found, Defined) and (found.module.name, found.name) == ("optimizers.recipes", "load_recipe"):
            node, found = self.built_in_recipe(self.parents[node])
        start, end = self.text.span(node)
        if isinstance(node, ast.stmt):  # the name after def, class or global
            place = re.compile(rb"\s(%b)\b" % re.escape(mention.name.encode())).search(self.text.data, start)
            start, end = place.span(1) if place else (start, start)
        self.piece_at(node).uses.append(Use(found, start, end, mention.hidden))

    def built_in_recipe(self, call: ast.AST) -> tuple[ast.expr, Defined]:
        match call:
            case ast.Call(args=[ast.Constant(value=str(name))]) if name in RECIPE_NAMES:
                module = self.library.open(f"optimizers.recipes.{name.replace('-', '_')}")
                assert module is not None
                return call, Defined(module, "RECIPE")
        raise self.refuse(call, "Write out the name of a built-in recipe.")
