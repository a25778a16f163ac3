"""Refuse a recipe in which a stage or a setting would do nothing, or the wrong thing."""

import difflib
import inspect
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

from optimizers.checks import RecipeError
from optimizers.keys import Entry, list_entries
from optimizers.rare_work import RARE_WORK, field_names, work_never_due
from optimizers.recipe import Recipe
from optimizers.schedules import Clock, Schedule
from optimizers.stage import Stage, overrides

ACTING_HOOKS = ("direction", "map_back", "constrain", "origin", "unshifted", "evaluated", *RARE_WORK)
MOST_SAMPLES = 20_000  # of a schedule; a longer run is sampled evenly
ROUNDING = 1e-12


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("optimizers.")


def names_in(thing: object) -> Iterator[str]:
    """The attributes and strings that the code of a function or a class mentions."""
    if isinstance(thing, CodeType):
        yield from thing.co_names
        for constant in thing.co_consts:
            yield from [constant] if isinstance(constant, str) else names_in(constant)
    elif isinstance(thing, type):
        yield from (
            name for member in vars(thing).values() if not isinstance(member, type) for name in names_in(member)
        )
    elif isinstance(thing, property | staticmethod | classmethod):
        yield from names_in(thing.fget if isinstance(thing, property) else thing.__func__)
    elif inspect.isfunction(thing):
        yield from names_in(inspect.unwrap(thing).__code__)


def check_spelling(kind: type) -> None:
    """A member that no code uses, and whose name is close to that of a hook, was meant to be that hook."""
    hooks = {name for base in kind.__mro__ if is_ours(base) for name in vars(base) if not name.startswith("_")}
    own = [base for base in kind.__mro__[:-1] if not is_ours(base)]
    neighbours = [thing for base in own for thing in getattr(sys.modules.get(base.__module__), "__dict__", {}).values()]
    modules = {base.__module__ for base in own}
    code = [*own, *(thing for thing in neighbours if getattr(thing, "__module__", None) in modules)]
    known = hooks | {name for thing in code for name in names_in(thing)}
    known |= field_names(kind)
    for name, member in ((name, member) for base in own for name, member in vars(base).items()):
        likeness = 0.7 if inspect.isfunction(member) else 0.85
        if name not in known and (nearest := difflib.get_close_matches(name.lower(), hooks, 1, likeness)):
            raise RecipeError(f"{kind.__name__}.{name} is never used. Did you mean {nearest[0]!r}?")


def check_hooks(stage: Stage) -> None:
    name = type(stage).__name__
    check_spelling(type(stage))
    for work, due in RARE_WORK.items():
        if overrides(stage, work) != overrides(stage, due):
            has, lacks = (work, due) if overrides(stage, work) else (due, work)
            raise RecipeError(f"{name} has `{has}` but no `{lacks}`, so that work would never be done.")
    if not any(overrides(stage, hook) for hook in (*ACTING_HOOKS, "init_state")):
        raise RecipeError(f"{name} does nothing. Override a hook, such as `direction` or `constrain`.")
    if isinstance(stage.branches_on, str) or not all(hasattr(stage, key) for key in stage.branches_on):
        raise RecipeError(
            f"{name}.branches_on must be a tuple of the names of its settings, not {stage.branches_on!r}."
        )


def lacking(stages: Sequence[Stage], place: int) -> str | None:
    """What the stage at this place builds on and does not have."""
    stage = stages[place]
    for kinds, others, where in ((stage.needs, stages[:place], "before"), (stage.feeds, stages[place + 1 :], "after")):
        for kind in kinds:
            if not any(isinstance(other, kind) for other in others):
                return f"{kind.__name__} {where} it"
    return None


def is_stage(entry: Entry) -> bool:
    return entry.route[2:-1] == ("stages",)


def stage_entries(recipe: Recipe) -> list[Entry]:
    return [entry for entry in list_entries(recipe) if is_stage(entry)]


def orphans(recipe: Recipe) -> dict[Entry, str]:
    """The stages that lack what they build on, and what that is."""
    found = {}
    for entry in stage_entries(recipe):
        _, pattern, _, place = entry.route
        if lack := lacking(recipe.groups[str(pattern)].stages, int(place)):
            found[entry] = lack
    return found


def extremes(schedule: Schedule, key: str, recipe: Recipe, steps: int) -> list[tuple[Any, int]]:
    """Its lowest and its highest value, each with its step."""
    values = []
    for t in [*range(0, steps - 1, 1 + steps // MOST_SAMPLES), steps - 1]:
        try:
            values.append((schedule.at(Clock(t, steps, recipe.steps)), t))
            float(values[-1][0])
        except (ArithmeticError, TypeError, ValueError) as error:
            raise RecipeError(f"{key} gives no number at step {t}: {type(error).__name__}: {error}") from error
    return [min(values), max(values)]


def check_schedules(entry: Entry, stage: Any, recipe: Recipe, steps: int) -> None:
    """Each value that a schedule takes must pass the checks that the stage makes of a number."""
    for name, setting in vars(stage).items():
        if not isinstance(setting, Schedule):
            continue
        ends = extremes(setting, f"{entry.key}.{name}", recipe, steps)
        if name == "during" and not any(value for value, _ in ends):
            raise RecipeError(f"{entry.key} never acts in {steps} steps: its `during` is {setting}. Turn it off.")
        if name not in field_names(stage):
            continue
        is_count = name in stage.branches_on and type(getattr(type(stage), name, None)) is int  # as Shampoo's rounds
        for value, t in ends:
            try:
                replace(stage, **{name: round(value) if is_count or abs(value) < ROUNDING else value})
            except RecipeError as error:
                raise RecipeError(f"{entry.key}.{name} is {value:g} at step {t}. {error}") from None
            except (TypeError, AttributeError):
                pass  # a stage of the user's may insist on a schedule


def check_run(recipe: Recipe, steps: int) -> None:
    for entry, lack in orphans(recipe).items():
        raise RecipeError(f"{entry.key} does nothing without {lack}. Move it, or turn it off.")
    distinct: dict[int, Entry] = {}
    for entry in list_entries(recipe):
        if entry.name == "lr" or is_stage(entry):
            distinct.setdefault(id(entry.value), entry)
    for entry in distinct.values():
        if isinstance(entry.value, Schedule):
            lowest, t = extremes(entry.value, entry.key, recipe, steps)[0]
            if lowest < -ROUNDING:
                raise RecipeError(f"the learning rate {entry.key} is {lowest:g} at step {t}. It must not be negative.")
        elif isinstance(entry.value, Stage):
            check_hooks(entry.value)
            check_schedules(entry, entry.value, recipe, steps)
            is_off = getattr(entry.value, "during", 1) == 0
            if not is_off and (work := work_never_due(entry.value, steps, recipe.steps)):
                raise RecipeError(
                    f"{entry.key} would never {'measure' if work == 'absorb' else work} in {steps} steps. "
                    "Shorten its period, lengthen the run, or turn it off."
                )
