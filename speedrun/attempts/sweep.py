"""The variants of a sweep."""

import math
import re
import zlib
from itertools import product

from optimizers import Recipe, Stage
from optimizers.keys import list_entries
from speedrun.attempts.folder import slug
from speedrun.refusal import Refusal

MOST_VARIANTS = 256


def split_values(text: str, separator: str = ",") -> list[str]:
    """At the separators that are outside brackets."""
    values, depth = [""], 0
    for letter in text:
        depth += (letter in "([{") - (letter in ")]}")
        if letter == separator and not depth:
            values.append("")
        else:
            values[-1] += letter
    return [value.strip() for value in values if value.strip()]


def read_variant(text: str) -> tuple[str, tuple[str, ...]]:
    """A recipe with changes of its own after it, as the ranking names a variant. A file's path may hold spaces."""
    found = re.fullmatch(r"(.*\.py|\S+)\s+(\S.*=.*)", text.strip()) if not text.endswith(".py") else None
    return (found[1], tuple(split_values(found[2], " "))) if found else (text.strip(), ())


def grid_points(axes: list[str]) -> list[tuple[str, ...]]:
    choices = []
    for axis in axes:
        key, _, values = axis.partition("=")
        if not split_values(values):
            raise Refusal(f"--grid {axis!r} is not of the form KEY=VALUE,VALUE,…")
        choices.append([f"{key.strip()}={value}" for value in split_values(values)])
    if (size := math.prod(map(len, choices))) > MOST_VARIANTS:
        raise Refusal(f"the grid has {size} points, and a sweep takes at most {MOST_VARIANTS}.")
    return list(product(*choices))


def ablations(recipe: Recipe, named: list[str]) -> list[tuple[str, ...]]:
    """Each named stage left out in turn or, with none named, each stage of the hidden matrices."""
    stages = [entry for entry in list_entries(recipe) if isinstance(entry.value, Stage)]
    hidden = [f"hidden.{entry.name}" for entry in stages if entry.group.partition(".")[0] == "hidden"]
    return [(f"{key}=off",) for key in dict.fromkeys(named or hidden or [entry.name for entry in stages])]


def variant_folder(name: str) -> str:
    readable = slug(name.replace("*=", "=x"))
    return readable if re.fullmatch(r"[\w.= -]{1,60}", name) else f"{readable}-{zlib.crc32(name.encode()):08x}"
