"""Leave out the branches that a run can never take."""

import ast
import re
from collections.abc import Mapping
from functools import cache
from typing import TypeAlias

from speedrun.bundling.spans import Edit, Text, last_line

# The truth of some conditions throughout a run, by their text without `self.` or `plan.`.
# A function that is false does nothing, and nor does a loop that only calls it.
Facts: TypeAlias = Mapping[str, bool]


def truth_of(test: ast.expr, facts: Facts) -> bool | None:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return False if truth_of(test.values[0], facts) is False else None
    return facts.get(ast.unparse(test).removeprefix("self.").removeprefix("plan."))


def fold_statement(node: ast.If, holds: bool, text: Text) -> Edit | None:
    whole = text.lines(node.lineno - 1, last_line(node))
    if any(text.read(*text.span(part)).startswith("elif") for part in (node, *node.orelse[:1])):
        return None
    if holds:
        kept = text.read(*text.lines(last_line(node.test), last_line(node.body[-1])))
    else:
        kept = (
            text.read(*text.lines(last_line(node.body[-1]), last_line(node))).partition("else:")[2].partition("\n")[2]
        )
    return Edit(*whole, re.sub(r"(?m)^    ", "", kept))


def next_fold(source: str, facts: Facts) -> str | None:
    text = Text(source)
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.For(body=[ast.Assign(value=ast.Call(func=called))]) if truth_of(called, facts) is False:
                return text.edited([Edit(*text.lines(node.lineno - 1, last_line(node)), "")])
        if isinstance(node, ast.If | ast.IfExp) and (holds := truth_of(node.test, facts)) is not None:
            if isinstance(node, ast.IfExp):
                return text.edited([Edit(*text.span(node), text.read(*text.span(node.body if holds else node.orelse)))])
            if edit := fold_statement(node, holds, text):
                return text.edited([edit])
    return None


def fold(source: str, facts: Facts) -> str:
    """The source with each `if` on a fact replaced by the branch that is taken."""
    named = tuple((fact, holds) for fact, holds in facts.items() if fact.split()[0] in source)
    return fold_named(source, named) if named else source


@cache  # for the variants of a sweep
def fold_named(source: str, facts: tuple[tuple[str, bool], ...]) -> str:
    while (folded := next_fold(source, dict(facts))) is not None:
        source = folded
    return source
