"""Python's syntax: where code names something at the top level of its module, and edits that keep the layout."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import NamedTuple

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
NAMED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
ONE_LINE = 140  # characters


class Mention(NamedTuple):
    node: ast.Name | ast.Global | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    name: str
    hidden: frozenset[str]  # local names at that place, which it must not be renamed to


def in_one_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if isinstance(node, COMPREHENSIONS):
        yield from (inner.target for inner in ast.walk(node) if isinstance(inner, ast.NamedExpr))
    elif not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        for child in ast.iter_child_nodes(node):
            yield from in_one_scope(child)


def bound_by(*nodes: ast.AST, imports: bool = True) -> frozenset[str]:
    """The names that these statements bind in their own scope."""
    bound, declared_global = set(), set()
    for node in (inner for outer in nodes for inner in in_one_scope(outer)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound.add(node.id)
        elif isinstance(node, ast.alias) and imports:
            bound.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*NAMED, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
            bound.add(node.name)
        elif isinstance(node, ast.Global):
            declared_global.update(node.names)
    return frozenset(bound - declared_global)


def mentions(
    node: ast.AST, local: frozenset[str] = frozenset(), members: frozenset[str] = frozenset()
) -> Iterator[Mention]:
    """`local` are the names of the enclosing functions; `members` are those of a class, which its methods skip."""
    hidden = local | members
    if isinstance(node, ast.Name):
        if node.id not in hidden:
            yield Mention(node, node.id, hidden)
        return
    if isinstance(node, ast.Global):
        yield from (Mention(node, name, hidden) for name in node.names)
    if isinstance(node, NAMED) and node.name not in hidden:
        yield Mention(node, node.name, hidden)

    inside: list[ast.AST] = []
    if isinstance(node, FUNCTIONS):
        inside = [node.body] if isinstance(node, ast.Lambda) else list(node.body)
        arguments = [*node.args.posonlyargs, *node.args.args, node.args.vararg, *node.args.kwonlyargs, node.args.kwarg]
        own = bound_by(*inside) | {argument.arg for argument in arguments if argument}
        for child in inside:
            yield from mentions(child, local | own)
    elif isinstance(node, COMPREHENSIONS):
        first, inside = node.generators[0], list(ast.iter_child_nodes(node))
        yield from mentions(first.iter, local, members)
        own = bound_by(*(generator.target for generator in node.generators))
        for child in [*(child for child in inside if child is not first), *first.ifs]:
            yield from mentions(child, local | own)
    elif isinstance(node, ast.ClassDef):
        inside, so_far = list(node.body), frozenset[str]()
        for statement in node.body:
            # In `share: float = share`, the value is still the module's.
            value = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
            before, so_far = so_far, so_far | bound_by(statement)
            for child in [statement] if value is None else ast.iter_child_nodes(statement):
                yield from mentions(child, local, before if child is value else so_far)
    for child in ast.iter_child_nodes(node):
        if child not in inside:
            yield from mentions(child, local, members)


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Text:
    """Positions are counted in bytes of UTF-8, as `ast` counts its columns."""

    def __init__(self, source: str) -> None:
        self.data = source.encode()
        self.line_starts = [0, *accumulate(map(len, self.data.splitlines(keepends=True)))]

    def span(self, node: ast.expr | ast.stmt) -> tuple[int, int]:
        assert node.end_col_offset is not None
        start = self.line_starts[node.lineno - 1] + node.col_offset
        return start, self.line_starts[last_line(node) - 1] + node.end_col_offset

    def lines(self, after: int, through: int) -> tuple[int, int]:
        return self.line_starts[after], self.line_starts[through]

    def read(self, start: int, end: int) -> str:
        return self.data[start:end].decode()

    def edited(self, edits: list[Edit], first: int = 0, last: int | None = None) -> str:
        """The text between two positions. The edits must lie there, and must not overlap."""
        parts, done = [], first
        for start, end, text in sorted(edits):
            parts += [self.read(done, start), text]
            done = end
        return "".join([*parts, self.read(done, len(self.data) if last is None else last)])


def last_line(node: ast.expr | ast.stmt) -> int:
    assert node.end_lineno is not None
    return node.end_lineno


def as_comment(text: str) -> str:
    return "\n".join(f"# {line}".rstrip() for line in text.splitlines())


def without_annotations(function: ast.FunctionDef) -> str:
    """The line that opens it."""
    arguments = ast.parse(ast.unparse(function)).body[0].args  # type: ignore[attr-defined]
    for argument in ast.walk(arguments):
        vars(argument).update({"annotation": None} if isinstance(argument, ast.arg) else {})
    return f"def {function.name}({ast.unparse(arguments)}):"


def condensed_opening(node: ast.FunctionDef | ast.ClassDef, text: Text) -> Edit:
    """A short function of one statement takes one line. The first line of a docstring becomes a comment."""
    start, (first, *rest) = text.span(node)[0], node.body
    end = start + len(re.split(rb"(?<=:)(?:  #.*)?\n|(?<=:) \.\.\.", text.data[start : text.span(first)[1]])[0])
    opening = without_annotations(node) if isinstance(node, ast.FunctionDef) else text.read(start, end)
    summary = f"  # {docstring.splitlines()[0]}" if (docstring := ast.get_docstring(node)) else ""
    if docstring and not rest:
        return Edit(start, text.span(first)[1], f"{opening} ...{summary}")
    body = rest if docstring else node.body
    whole = text.read(*text.lines(body[0].lineno - 1, last_line(body[-1]))).strip()
    is_short = (
        len(opening + whole) + node.col_offset < ONE_LINE and "\n" not in whole and not (summary and "#" in whole)
    )
    is_stub = isinstance(body[0], ast.Expr) and isinstance(body[0].value, ast.Constant)
    if is_short and isinstance(body[0], ast.Return | ast.Expr | ast.Assign) and not is_stub:
        return Edit(start, text.lines(0, last_line(node))[1] - 1, f"{opening} {whole}{summary}")
    return Edit(start, text.span(first)[1], opening + summary) if docstring else Edit(start, end, opening)


@cache
def condensed(source: str) -> str:
    """The same code in fewer lines, with no type annotations but those of fields."""
    text, edits, nodes = Text(source), [], list(ast.walk(ast.parse(source)))
    classes = (node for node in nodes if isinstance(node, ast.ClassDef))
    records = (node for node in classes if node.decorator_list or "NamedTuple" in map(ast.unparse, node.bases))
    fields = {member for node in records for member in node.body}
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            edits.append(condensed_opening(node, text))
        elif isinstance(node, ast.AnnAssign) and node not in fields and "ClassVar" not in ast.unparse(node.annotation):
            span = text.span(node.target)[1], text.span(node.annotation)[1]
            edits.append(Edit(*(span if node.value else text.lines(node.lineno - 1, last_line(node))), ""))
    return text.edited(edits)
