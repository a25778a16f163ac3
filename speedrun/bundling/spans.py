"""Edit source text at the positions of its syntax tree, so that comments and layout stay."""

import ast
from itertools import accumulate
from typing import NamedTuple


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

    def edited(self, edits: list[Edit]) -> str:
        """The edits must not overlap."""
        parts, done = [], 0
        for start, end, text in sorted(edits):
            parts += [self.read(done, start), text]
            done = end
        return "".join([*parts, self.read(done, len(self.data))])


def last_line(node: ast.expr | ast.stmt) -> int:
    assert node.end_lineno is not None
    return node.end_lineno
