"""A key for every setting of a recipe, such as `hidden.Nesterov.momentum`, and the changes that `--set` makes."""

import ast
import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import reduce
from typing import Any, TypeGuard

import torch

import optimizers
from optimizers.recipe import Group, Recipe
from optimizers.schedules import Clock, Schedule, times
from optimizers.stage import RecipeError, Stage, check_counts, is_ours
from optimizers.stages.wrapper import is_wrapper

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


def fields_of(holder: Any) -> dict[str, bool]:
    """The names of its settings, and whether each may be None. A `TorchOptimizer` has those of its class."""
    if is_wrapper(holder):
        return {"optimizer": False} | dict.fromkeys(holder.all_settings(), True)
    if not is_dataclass(holder) or isinstance(holder, type):
        return {}
    return {field.name: field.default is None for field in fields(holder) if field.init}


def with_fields(entry: Entry) -> Iterator[Entry]:
    yield entry
    for name, optional in fields_of(entry.value).items():
        value, route = getattr(entry.value, name), (*entry.route, name)
        yield from with_fields(Entry(entry.group, f"{entry.name}.{name}", value, route, optional))


def list_entries(recipe: Recipe) -> list[Entry]:
    found = [Entry("", key, getattr(recipe, key), (key,), key not in ("steps", "init")) for key in WHOLE_RECIPE]
    for pattern, label in group_names(recipe).items():
        group = recipe.groups[pattern]
        found += with_fields(Entry(label, "lr", group.lr, ("groups", pattern, "lr")))
        for index, name in enumerate(numbered([type(stage).__name__ for stage in group.stages])):
            found += with_fields(Entry(label, name, group.stages[index], ("groups", pattern, "stages", index)))
    return found


def cased_words(key: str) -> list[str]:
    return re.sub(r"[-_]", "", key).split(".")


def words(key: str) -> list[str]:
    return cased_words(key.lower())


def shortens(short: list[str], full: list[str]) -> bool:
    remaining = iter(full[:-1])
    return short[-1] == full[-1] and all(word in remaining for word in short[:-1])


def matches(recipe: Recipe, key: str) -> list[Entry]:
    """The setting with this key, or all those whose key gives it when some words before the last are left out."""
    entries, typed = list_entries(recipe), words(key)
    found = [entry for entry in entries if words(entry.key) == typed]
    return found or [entry for entry in entries if shortens(typed, words(entry.key))]


def find_entries(recipe: Recipe, key: str) -> list[Entry]:
    if not (found := matches(recipe, key)):
        entries, typed = list_entries(recipe), words(key)

        def likeness(entry: Entry) -> float:
            full = words(entry.key)
            forms = (full, full[-len(typed) :], [full[0], full[-1]])
            return max(difflib.SequenceMatcher(None, ".".join(typed), ".".join(form)).ratio() for form in forms)

        nearest = ", ".join(entry.key for entry in sorted(entries, key=likeness, reverse=True)[:3])
        raise RecipeError(f"the recipe has no setting {key!r}. The nearest: {nearest}. `speedrun recipes` lists all.")
    return found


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


def known_names(recipe: Recipe) -> dict[str, Any]:
    """torch, those of `optimizers`, and the recipe's own classes, which win."""
    names = {"torch": torch} | {name: getattr(optimizers, name) for name in optimizers.__all__}
    return names | {type(entry.value).__name__: type(entry.value) for entry in list_entries(recipe)}


def read_value(text: str, entry: Entry, recipe: Recipe) -> Any:
    """A Python expression. Text needs no quotes."""
    if isinstance(entry.value, str):
        return text.strip("'\"")
    names = known_names(recipe)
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
        holder = holder_of(entry, recipe)
        is_numeric = isinstance(new, float) or (is_ours(type(holder)) and not is_wrapper(holder))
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


def with_changes(holder: Any, changes: Mapping[tuple[Any, ...], object]) -> Any:
    """A copy of `holder` with a new value at the end of each route of fields, keys and indices."""
    if () in changes or not changes:
        return changes.get((), holder)
    heads = dict.fromkeys(route[0] for route in changes)
    inner = {head: {route[1:]: value for route, value in changes.items() if route[0] == head} for head in heads}
    new = {head: with_changes(part_of(holder, head), inner[head]) for head in heads}
    if isinstance(holder, Sequence):
        return [stage for index, old in enumerate(holder) if (stage := new.get(index, old)) != OFF]
    if isinstance(holder, Mapping):  # patterns that shared a group, and changed alike, go on sharing its stacks
        shared: dict[object, Group] = {}
        return {**holder, **{key: shared.setdefault((holder[key], repr(inner[key])), new[key]) for key in new}}
    return replace(holder, **new)


def paired_stages(old: Sequence[Stage], new: Sequence[Stage]) -> Iterator[object]:
    """For each old stage, the one that takes its place in a list that is no longer."""
    left = list(new)
    for place, stage in enumerate(old):
        yield left.pop(0) if left and (len(left) == len(old) - place or type(left[0]) is type(stage)) else OFF


def differences(old: Any, new: Any) -> dict[tuple[Any, ...], object]:
    """The smallest changes that make `new` of `old`, in the form that `with_changes` takes."""
    if old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new):
        return {}
    pairs: dict[Any, tuple[Any, Any]]
    if is_wrapper(old) and is_wrapper(new) and (old.optimizer, fields_of(old)) != (new.optimizer, fields_of(new)):
        return {(): new}
    if isinstance(old, Recipe | Group) or (type(old) is type(new) and is_dataclass(old) and not isinstance(old, type)):
        pairs = {name: (getattr(old, name), getattr(new, name)) for name in fields_of(old)}
    elif isinstance(old, Mapping) and old and isinstance(next(iter(old.values())), Group) and list(old) == list(new):
        pairs = {pattern: (old[pattern], new[pattern]) for pattern in old}
    elif isinstance(old, Sequence) and old and isinstance(old[0], Stage) and len(new) <= len(old):
        pairs = dict(enumerate(zip(old, paired_stages(old, new), strict=True)))
    else:
        return {(): new}
    return {(head, *route): value for head, pair in pairs.items() for route, value in differences(*pair).items()}


def is_for_stage(text: str, recipe: Recipe) -> bool:
    try:
        return text == OFF or isinstance(eval(text, known_names(recipe)), Stage)  # the user's own command line
    except Exception:  # `read_value` says what is wrong, once the setting is known
        return False


def entries_meant(recipe: Recipe, key: str, text: str) -> list[Entry]:
    """A stage and a field may have one name, as `Floor` and `Soap.floor` do. The case decides, and then the value.

    A whole key needs neither, if the value is of its kind.
    """
    found, typed = find_entries(recipe, key), words(key)
    namesakes = [entry for entry in list_entries(recipe) if shortens(typed, words(entry.key))]
    if len({isinstance(entry.value, Stage) for entry in namesakes}) == 1:
        return found
    wants_stage = is_for_stage(text, recipe)
    if all(isinstance(entry.value, Stage) == wants_stage for entry in found):
        return found
    of_case = [entry for entry in namesakes if cased_words(entry.key)[-1] == cased_words(key)[-1]]
    return of_case or [entry for entry in namesakes if isinstance(entry.value, Stage) == wants_stage]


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


def is_insertion(recipe: Recipe, key: str, text: str) -> bool:
    """A `Switch` has a `before` and an `after` too, but neither is a stage."""
    if words(key)[-1] not in ("before", "after") or "." not in key:
        return False
    first = known_names(recipe).get(re.split(r"\W", text.lstrip("[ "))[0].rstrip("0123456789"))
    return not matches(recipe, key) or (isinstance(first, type) and issubclass(first, Stage))


def with_inserted(recipe: Recipe, anchor: Entry, is_after: bool, text: str) -> list[Stage]:
    """The stages of the anchor's group. The bare name of one of them moves it, with its settings."""
    if not isinstance(anchor.value, Stage):
        raise RecipeError(f"{anchor.key} is not a stage, so no stage can go before or after it")
    stages: Any = holder_of(anchor, recipe)
    names, moved = numbered([type(stage).__name__ for stage in stages]), None
    if text in names:
        new = stages[moved := names.index(text)]
    elif isinstance(new := read_value(text, anchor, recipe), type):
        raise RecipeError(f"{anchor.group} has no {text} to move. To add one, write {text}(…) with its settings.")
    new = list(new) if isinstance(new, list | tuple) else [new]
    if not new or not all(isinstance(stage, Stage) for stage in new):
        raise RecipeError(f"{text!r} is not a stage or a list of stages, so it cannot go beside {anchor.key}")
    place = int(anchor.route[-1]) + is_after
    kept = [[stage] * (at != moved) for at, stage in enumerate(stages)]
    return [stage for part in (*kept[:place], new, *kept[place:]) for stage in part]


def insert(recipe: Recipe, key: str, text: str) -> Recipe:
    stem = key.rpartition(".")[0]
    found = find_entries(recipe, stem)
    anchors = [entry for entry in found if isinstance(entry.value, Stage)] or found
    check_one_meaning(stem, anchors, relative=False)
    is_after = words(key)[-1] == "after"
    return with_changes(recipe, {one.route[:-1]: with_inserted(recipe, one, is_after, text) for one in anchors})


def apply_change(recipe: Recipe, change: str) -> Recipe:
    if not (parts := CHANGE.fullmatch(change.strip())):
        raise RecipeError(f"{change!r} is not of the form KEY=VALUE or KEY*=FACTOR")
    if not parts["scales"] and is_insertion(recipe, parts["key"], parts["value"]):
        return insert(recipe, parts["key"], parts["value"])
    found, scales = entries_meant(recipe, parts["key"], parts["value"]), bool(parts["scales"])
    check_one_meaning(parts["key"], found, relative=scales or parts["value"] == OFF)
    values = {entry.route: new_value(entry, parts["value"], scales, recipe) for entry in found}
    if ("steps",) in values:
        return with_length(recipe, values["steps",])
    try:
        return with_changes(recipe, values)
    except (TypeError, ValueError) as error:
        raise RecipeError(
            str(error) if isinstance(error, RecipeError) else f"{change!r} does not fit: {error}"
        ) from None


def sets_length(change: str) -> bool:
    return (parts := CHANGE.fullmatch(change.strip())) is not None and words(parts["key"]) == ["steps"]


def apply_changes(recipe: Recipe, changes: Iterable[str]) -> Recipe:
    """A new recipe, with each change made in turn. A new length comes first, so that it moves no step that is given."""
    return reduce(apply_change, sorted(changes, key=lambda change: not sets_length(change)), recipe)
