"""Change a recipe's settings by their keys: `KEY=VALUE`, `KEY*=FACTOR`, or `STAGE=off`."""

import ast
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, TypeGuard

import optimizers
from optimizers.checks import RecipeError, check_counts
from optimizers.keys import Entry, find_entries, list_entries, words
from optimizers.recipe import Group, Recipe
from optimizers.schedules import Clock, Schedule, times
from optimizers.stage import Stage
from optimizers.validity import is_ours, orphans

CHANGE = re.compile(r"\s*(?P<key>[\w.-]+)\s*(?P<scales>\*?)=\s*(?P<value>\S.*)", re.DOTALL)
OFF = "off"


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 3e38  # in float32


def kind_of(value: object) -> str:
    if is_number(value) or isinstance(value, Schedule):
        return "a number or a schedule"
    if isinstance(value, Stage):
        return f"a stage or {OFF}"
    if isinstance(value, list | tuple):
        return "a sequence"
    return "a function" if callable(value) else f"a value of type {type(value).__name__}"


def read_value(text: str, entry: Entry, recipe: Recipe) -> Any:
    """A Python expression, which may use `optimizers` and the recipe's own classes. Text needs no quotes."""
    if isinstance(entry.value, str):
        return text.strip("'\"")
    names = {type(other.value).__name__: type(other.value) for other in list_entries(recipe)}
    names |= {name: getattr(optimizers, name) for name in optimizers.__all__}
    try:
        if any(isinstance(node, ast.BitXor) for node in ast.walk(ast.parse(text, mode="eval"))):
            raise RecipeError(f"in {text!r}, ^ is Python's exclusive or. Write a power with **, or as in 1e-3.")
        return eval(text, names | {"true": True, "false": False, "none": None})  # the user's own command line
    except RecipeError:
        raise
    except Exception as error:
        raise RecipeError(f"{entry.key} takes {kind_of(entry.value)}, and {text!r} is not one: {error}") from None


def part_of(holder: Any, name: Any) -> Any:
    return holder[name] if isinstance(holder, Mapping | Sequence) else getattr(holder, name)


def holder_of(entry: Entry, recipe: Recipe) -> object:
    return reduce(part_of, entry.route[:-1], recipe)


def new_value(entry: Entry, text: str, scales: bool, recipe: Recipe) -> object:
    old = entry.value
    if isinstance(old, Stage) and text == OFF and not scales:
        return OFF
    new = read_value(text, entry, recipe)
    if scales:
        if not (is_number(new) and kind_of(old) == kind_of(new)):
            raise RecipeError(f"{entry.key} is {old!r}, which cannot be multiplied by {text}")
        product = times(old, new)
        return int(product) if isinstance(old, int) and product.is_integer() else product
    if new is None and entry.optional:
        wanted = kind_of(new)
    elif old is None:  # what a user's own stage takes in place of None is not known
        is_numeric = isinstance(new, float) or is_ours(type(holder_of(entry, recipe)))
        wanted = "a number or a schedule" if is_numeric else kind_of(new)
    else:
        wanted = kind_of(old)
    if kind_of(new) != wanted:
        raise RecipeError(f"{entry.key} takes {wanted}, not {text!r}")
    if isinstance(new, Schedule) and entry.route[-1] != "lr" and len(entry.route) != 5:
        raise RecipeError(f"{entry.key} takes a number: only a rate or a stage's own setting can be a schedule")
    if entry.name == "lr" and isinstance(old, Schedule) and is_number(new):
        # Whoever sweeps a rate wants its cooldown kept.
        peak = max(old.at(Clock(t, recipe.steps, recipe.steps)) for t in range(recipe.steps))
        if new < 0 or peak <= 0:
            raise RecipeError(f"{entry.key} peaks at {peak}, and cannot be scaled to peak at {new}")
        return old.scaled(new / peak)
    return tuple(new) if isinstance(new, list) else new


def replaced(holder: Any, changes: Mapping[tuple[Any, ...], object]) -> Any:
    """A copy of `holder` with a new value at the end of each route."""
    if () in changes:
        return changes[()]
    new = {}
    for head in dict.fromkeys(route[0] for route in changes):
        inner = {route[1:]: value for route, value in changes.items() if route[0] == head}
        new[head] = replaced(part_of(holder, head), inner)
    if isinstance(holder, Sequence):
        return [stage for index, old in enumerate(holder) if (stage := new.get(index, old)) is not OFF]
    if isinstance(holder, Mapping):
        # Patterns that shared a group, and changed alike, go on sharing its stacks.
        shared: dict[tuple[Group, frozenset[object]], Group] = {}
        for pattern, group in new.items():
            how = frozenset(route[1:] for route in changes if route[0] == pattern)
            new[pattern] = shared.setdefault((holder[pattern], how), group)
        return {**holder, **new}
    return replace(holder, **new)


def check_one_meaning(key: str, found: list[Entry], relative: bool) -> None:
    """A short key may span groups only where that cannot be a slip, as `lr` for the embedding too would be."""
    one_family = len({entry.group.partition(".")[0] for entry in found}) == 1
    one_value = all(repr(entry.value) == repr(found[0].value) for entry in found)
    if len({entry.name for entry in found}) > 1 or not (one_family or one_value or relative):
        choices = list(dict.fromkeys(f"{entry.group.partition('.')[0]}.{entry.name}" for entry in found))
        raise RecipeError(f"{key!r} could mean {', '.join(choices[:6])}. Give one of those.")


def with_length(recipe: Recipe, steps: Any) -> Recipe:
    """The steps that are scored and finely validated keep their share of the run. Other milestones stay."""
    check_counts(steps=steps)
    scored, fine = (
        step and max(1, round(step * steps / recipe.steps)) for step in (recipe.scored_at, recipe.validated_finely_from)
    )
    return replace(recipe, steps=steps, scored_at=scored, validated_finely_from=fine)


def apply_change(recipe: Recipe, change: str) -> Recipe:
    if not (parts := CHANGE.fullmatch(change.strip())):
        raise RecipeError(f"{change!r} is not of the form KEY=VALUE or KEY*=FACTOR")
    found, scales = find_entries(recipe, parts["key"]), bool(parts["scales"])
    check_one_meaning(parts["key"], found, relative=scales or parts["value"] == OFF)
    values = {entry.route: new_value(entry, parts["value"], scales, recipe) for entry in found}
    if ("steps",) in values:
        return with_length(recipe, values["steps",])
    try:
        return replaced(recipe, values)
    except (TypeError, ValueError) as error:
        raise RecipeError(
            str(error) if isinstance(error, RecipeError) else f"{change!r} does not fit: {error}"
        ) from None


def sets_length(change: str) -> bool:
    return (parts := CHANGE.fullmatch(change.strip())) is not None and words(parts["key"]) == ["steps"]


def apply_changes(recipe: Recipe, changes: Iterable[str]) -> Recipe:
    """A new recipe, with each change made in turn. A new length comes first, so that it moves no step that is given."""
    for change in sorted(changes, key=lambda change: not sets_length(change)):
        recipe = apply_change(recipe, change)
    return recipe


def with_dependants(recipe: Recipe, changes: Sequence[str]) -> list[str]:
    """The changes, and then those that turn off what builds on a stage that they have turned off."""
    changes = list(changes)
    if orphans(recipe) or not any(change.replace(" ", "").endswith(f"={OFF}") for change in changes):
        return changes
    while left := orphans(changed := apply_changes(recipe, changes)):
        first, routes = next(iter(left)), {entry.route for entry in left}
        keys = (first.name, f"{first.group.partition('.')[0]}.{first.name}", first.key)
        key = next(key for key in keys if {entry.route for entry in find_entries(changed, key)} <= routes)
        changes.append(f"{key}={OFF}")
    return changes
