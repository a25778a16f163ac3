"""The table of results in a clone of modded-nanogpt: read its rows, and add one."""

import re
from pathlib import Path
from typing import NamedTuple

from speedrun.disk import write_whole
from speedrun.errors import Refusal
from speedrun.logs.rules import TRACK_FOLDER

ROW = re.compile(r"\| *(\d+) *\| *(\d+)[^|]*\| *(\d\.\d+) *\(n *= *(\d+)\)([^|]*)\|")


class Row(NamedTuple):
    """A result, as far as the pairwise test needs it."""

    name: str
    step: int
    mean: float
    runs: int
    is_significant: bool = True


class Leaderboard:
    def __init__(self, clone: Path) -> None:
        self.path = clone / TRACK_FOLDER / "README.md"
        if not self.path.is_file():
            raise Refusal(
                f"{clone} is not a clone of modded-nanogpt: it has no {TRACK_FOLDER}/README.md. Give --upstream."
            )
        self.lines = self.path.read_bytes().decode().split("\n")
        first = next((at for at, line in enumerate(self.lines) if re.match(r"\| *# *\| *Steps", line)), None)
        if first is None:
            raise Refusal(f"{self.path} has no table of results that starts with `| # | Steps`.")
        self.end = next((at for at, line in enumerate(self.lines) if at > first and line[:1] != "|"), len(self.lines))
        table = self.lines[first : self.end]
        self.numbers = [int(found[1]) for line in table if (found := re.match(r"\| *(\d+) *\|", line))]
        self.rows = {
            int(found[1]): Row(f"#{found[1]}", int(found[2]), float(found[3]), int(found[4]), "✓" in found[5])
            for found in filter(None, map(ROW.match, table))
        }

    def number_for(self, wanted: int | None) -> int:
        if wanted in self.numbers:
            raise Refusal(f"{self.path} has a row {wanted} already. Leave out --number to take the next.")
        return wanted or max(self.numbers, default=0) + 1

    def row(self, number: int) -> Row:
        if number not in self.rows:
            raise Refusal(f"{self.path} has no row {number} with a mean and a number of runs.")
        return self.rows[number]

    def is_best(self, step: int) -> bool:
        return all(step < row.step for row in self.rows.values() if row.is_significant)

    def add(self, row: str) -> None:
        line_end = "\r" * self.lines[self.end - 1].endswith("\r")
        write_whole(self.path, "\n".join([*self.lines[: self.end], row + line_end, *self.lines[self.end :]]))
