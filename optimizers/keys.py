"""A name for every setting of a recipe, such as `hidden.Nesterov.momentum`."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass

from optimizers.checks import RecipeError
from optimizers.recipe import Recipe

GROUP_NAMES = [
    (r"^proj\.weight$", "head"),
    (r"\.weight$", ""),
    (r"^blocks\.(\d+)(.*)", r"blocks\2.block\1"),
    (r"^blocks", "hidden"),
    (r"^\*(?=.*\.(bias|gains)$)", "vectors"),
    (r"\.?\*|[^\w.]", ""),
    (r"^\.", ""),
]
WHOLE_RECIPE = ("steps", "scored_at", "validated_finely_from", "init")


@dataclass(frozen=True, eq=False)
class Entry:
    group: str  # empty for a setting of the whole recipe
    name: str  # within the group
    value: object
    route: tuple[str | int, ...]  # the fields, keys and indices that lead to it from the recipe
    optional: bool = False

    @property
    def key(self) -> str:
        return f"{self.group}.{self.name}".lstrip(".")


def numbered(names: list[str]) -> list[str]:
    """The second of two equal names ends in 2."""
    return [f"{name}{earlier + 1}" if (earlier := names[:at].count(name)) else name for at, name in enumerate(names)]


def group_names(recipe: Recipe) -> dict[str, str]:
    """A name for each pattern that needs no quotes in a shell."""
    names = []
    for name in recipe.groups:
        for written, meaning in GROUP_NAMES:
            name = re.sub(written, meaning, name)
        names.append(name or "all")
    names = [f"{name}.rest" if any(other.startswith(f"{name}.") for other in names) else name for name in names]
    return dict(zip(recipe.groups, numbered(names), strict=True))


def with_fields(entry: Entry) -> Iterator[Entry]:
    yield entry
    if is_dataclass(entry.value) and not isinstance(entry.value, type):
        for field in fields(entry.value):
            if field.init:
                name, route = f"{entry.name}.{field.name}", (*entry.route, field.name)
                value = getattr(entry.value, field.name)
                yield from with_fields(Entry(entry.group, name, value, route, optional=field.default is None))


def list_entries(recipe: Recipe) -> list[Entry]:
    found = [Entry("", key, getattr(recipe, key), (key,), key not in ("steps", "init")) for key in WHOLE_RECIPE]
    for pattern, label in group_names(recipe).items():
        group = recipe.groups[pattern]
        found += with_fields(Entry(label, "lr", group.lr, ("groups", pattern, "lr")))
        for index, name in enumerate(numbered([type(stage).__name__ for stage in group.stages])):
            found += with_fields(Entry(label, name, group.stages[index], ("groups", pattern, "stages", index)))
    return found


def words(key: str) -> list[str]:
    return re.sub(r"[-_]", "", key.lower()).split(".")


def shortens(short: list[str], full: list[str]) -> bool:
    remaining = iter(full[:-1])
    return short[-1] == full[-1] and all(word in remaining for word in short[:-1])


def find_entries(recipe: Recipe, key: str) -> list[Entry]:
    """The setting with this key, or all those whose key gives it when some words before the last are left out."""
    entries, typed = list_entries(recipe), words(key)
    found = [entry for entry in entries if words(entry.key) == typed]
    found = found or [entry for entry in entries if shortens(typed, words(entry.key))]
    if not found:

        def likeness(entry: Entry) -> float:
            full = words(entry.key)
            forms = (full, full[-len(typed) :], [full[0], full[-1]])
            return max(difflib.SequenceMatcher(None, ".".join(typed), ".".join(form)).ratio() for form in forms)

        nearest = ", ".join(entry.key for entry in sorted(entries, key=likeness, reverse=True)[:3])
        raise RecipeError(f"the recipe has no setting {key!r}. The nearest: {nearest}. `speedrun recipes` lists all.")
    return found
