"""Follow a recipe through a run before it starts: which steps do rare work, and whether any part would do nothing."""

import copy
import difflib
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from fnmatch import fnmatchcase
from types import CodeType
from typing import Any

import torch
from torch import nn

from optimizers.engine.optimizer import upcast
from optimizers.recipe import Group, Recipe
from optimizers.schedules import Clock, Schedule, value_at
from optimizers.settings import OFF, Entry, apply_changes, find_entries, list_entries
from optimizers.stage import RecipeError, Stage, is_ours, overrides
from optimizers.stages.decompositions import CHOLESKY_FROM_STEP
from optimizers.stages.sizes import Hyperball
from optimizers.stages.trajectory import MasterCopy
from optimizers.stages.wrapper import TorchOptimizer, is_wrapper, wrapper_in
from optimizers.wrapper_trial import try_wrapper

# Each kind of rare work, and the hook that says when it is due.
RARE_WORK = {"absorb": "measurement", "prepare": "prepare_due", "refresh": "refresh_due"}
MOST_KINDS = 200  # of step, that a trial of a recipe goes through


def field_names(stage: object) -> set[str]:
    return {field.name for field in fields(stage) if field.init} if is_dataclass(stage) else set()


def is_due(stage: Stage, work: str, clock: Clock) -> bool:
    now = copy.copy(stage)
    vars(now).update({key: value.at(clock) for key, value in vars(stage).items() if isinstance(value, Schedule)})
    if work == "absorb":
        return (measurement := now.measurement()) is not None and measurement.due(clock.t)
    return getattr(now, RARE_WORK[work])(clock.t)


def work_never_due(stage: Stage, steps: int, recipe_steps: int) -> str | None:
    for work, hook in RARE_WORK.items():
        # From both ends, so that a late phase of a long run is found at once.
        order = (t for first in range((steps + 1) // 2) for t in (first, steps - 1 - first))
        if overrides(stage, hook) and not any(is_due(stage, work, Clock(t, steps, recipe_steps)) for t in order):
            return work
    return None


def with_work_due(recipe: Recipe, steps: int) -> Recipe:
    """The recipe for a run of `steps` steps. A `period` that would never come round shrinks in proportion."""

    def fitted(stage: Any) -> Stage:
        if "period" in field_names(stage) and work_never_due(stage, steps, recipe.steps):
            return replace(stage, period=max(1, round(stage.period * steps / recipe.steps)))
        return stage

    if steps >= recipe.steps:
        return recipe
    new = {group: [fitted(stage) for stage in group.stages] for group in dict.fromkeys(recipe.groups.values())}
    changed = {group: replace(group, stages=stages) for group, stages in new.items() if stages != list(group.stages)}
    groups = {pattern: changed.get(group, group) for pattern, group in recipe.groups.items()}
    return replace(recipe, groups=groups) if changed else recipe


@dataclass(frozen=True)
class Kind:
    """Steps, counted from 0, that run the same graphs and the same rare work."""

    steps: list[int]
    work: tuple[str, ...]  # such as "Soap.refresh"

    @property
    def may_wait(self) -> bool:
        """Whether it has rare or eager work on the main thread."""
        return any(not work.endswith(".refresh") for work in self.work)


def kinds_of_step(recipe: Recipe, steps: int) -> list[Kind]:
    """In the order in which they first come up."""
    stages = list({id(stage): stage for group in recipe.groups.values() for stage in group.stages}.values())
    jobs = [(stage, work) for stage in stages for work, hook in RARE_WORK.items() if overrides(stage, hook)]
    branches = [getattr(stage, key) for stage in stages for key in stage.branches_on]
    alike = defaultdict(list)
    for t in range(steps):
        clock = Clock(t, steps, recipe.steps)
        due = tuple(place for place, job in enumerate(jobs) if is_due(*job, clock))
        # A refresh takes other routes at the start: eigh at step 0, and then Householder's QR for a while.
        route = (t > 0) + (t >= CHOLESKY_FROM_STEP) if any(jobs[place][1] == "refresh" for place in due) else None
        alike[repr([value_at(setting, clock) for setting in branches]), route, due].append(t)
    names = [f"{type(stage).__name__}.{work}" for stage, work in jobs]
    eager = [f"{type(stage).__name__}.eager" for stage in stages if stage.eager]
    return [
        Kind(found, tuple(dict.fromkeys([*eager, *(names[at] for at in due)]))) for (*_, due), found in alike.items()
    ]


def steps_of_every_phase(recipe: Recipe, steps: int) -> list[int]:
    """The first step of each kind, and each on which a schedule leaves or reaches 0. Both ends come twice."""
    stages = (stage for group in recipe.groups.values() for stage in group.stages)
    schedules = {id(one): one for stage in stages for one in vars(stage).values() if isinstance(one, Schedule)}
    firsts: dict[object, int] = {}
    for t in range(steps):
        firsts.setdefault(tuple(one.at(Clock(t, steps, recipe.steps)) == 0 for one in schedules.values()), t)
    kinds = (kind.steps[0] for kind in kinds_of_step(recipe, steps)[:MOST_KINDS])
    return [0, *sorted({*kinds, *firsts.values(), steps // 2, steps - 1}), steps - 1]


ACTING_HOOKS = ("direction", "after_direction", "map_back", "constrain", "origin", "unshifted", "evaluated", *RARE_WORK)
MOST_SAMPLES = 20_000  # of a schedule; a longer run is sampled evenly
ROUNDING = 1e-12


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


COLLECTIVE = re.compile(r"(all_reduce|all_gather|all_to_all|reduce_scatter)\w*|broadcast|get_rank|get_world_size")


def names_reached(kind: type) -> set[str]:
    """Those in a class of the user's, and in the functions and classes of the user's that it names."""
    names, seen, waiting = set[str](), set[object](), list[Any](kind.__mro__)
    while waiting:
        thing = waiting.pop()
        if thing not in seen and not f"{thing.__module__}.".startswith(("torch.", "builtins.")):
            seen.add(thing)
            names |= (own := set(names_in(thing)))
            neighbours = getattr(sys.modules.get(thing.__module__), "__dict__", {})
            waiting += [one for name in own if inspect.isfunction(one := neighbours.get(name)) or inspect.isclass(one)]
    return names


def check_wrapped_class(key: str, stage: TorchOptimizer) -> None:
    kind, name = stage.optimizer, stage.optimizer.__name__
    if "lr" in stage.settings:
        raise RecipeError(f"{key} takes no lr. Give it to the Group.")
    for setting in (setting for setting, value in stage.settings.items() if isinstance(value, Schedule)):
        raise RecipeError(f"{key}.{setting} cannot be a schedule: only the learning rate of {name} can.")
    for method, arguments, named, need in (
        (kind, [[]], {"lr": 1, **stage.settings}, "take the parameters, lr and these settings"),
        (kind.step, [None], {}, "step with no closure or other argument"),
    ):
        try:
            inspect.signature(method).bind(*arguments, **named)
        except TypeError as error:
            raise RecipeError(f"{key}: {name} must {need}: {error}.") from None
    if hasattr(kind, "train") and hasattr(kind, "eval"):
        raise RecipeError(f"{key}: nothing would call `train` and `eval` of {name}. Write it as a stage.")
    if found := sorted(filter(COLLECTIVE.fullmatch, names_reached(kind))):
        raise RecipeError(
            f"{key}: {name} uses `{found[0]}`, but only one rank steps each parameter, with the summed gradient. "
            "Take its form for one device."
        )


def check_beside_wrapper(key: str, stages: Sequence[Stage], place: int) -> None:
    """The stages before it map the gradient, and those after it map the weight."""
    for at, stage in enumerate(stages):
        name, has_update = type(stage).__name__, overrides(stage, "direction")
        has_weight = overrides(stage, "constrain")
        is_unfit = (has_update and has_weight) or overrides(stage, "map_back") or isinstance(stage, MasterCopy)
        if at != place and (is_unfit or is_wrapper(stage)):
            raise RecipeError(f"{key} takes the whole step, so {name} cannot be in its group.")
        if at < place and has_weight:
            raise RecipeError(f"{key} would discard the work of {name}. Put {name} after it.")
        if at > place and has_update:
            raise RecipeError(f"{name} maps the update, so it cannot follow {key}. Before it, it maps the gradient.")


def check_run(recipe: Recipe, steps: int) -> None:
    for entry, lack in orphans(recipe).items():
        raise RecipeError(f"{entry.key} does nothing without {lack}. Move it, or turn it off.")
    for entry in stage_entries(recipe):
        if isinstance(entry.value, TorchOptimizer):
            _, pattern, _, place = entry.route
            check_wrapped_class(entry.key, entry.value)
            check_beside_wrapper(entry.key, recipe.groups[str(pattern)].stages, int(place))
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


def trial_device(side: int) -> str:
    """Where to try out shapes. The meta device costs no memory, but seconds to load."""
    return "meta" if side > 512 else "cpu"


def check_state(group: Group, weight: torch.Tensor) -> None:
    declared = set()
    for stage in group.stages:
        state = stage.init_state(upcast(weight))
        if unknown := set(stage.narrow_state) - state.keys():
            raise RecipeError(f"{type(stage).__name__}.narrow_state names {min(unknown)!r}, which is not its state")
        for key, value in state.items():
            if key in declared:
                raise RecipeError(f"two stages of one group both name their state {key!r}")
            declared.add(key)
            leading = weight.shape[: 2 if stage.rowwise else 1]
            if value.shape[: len(leading)] != leading:
                raise RecipeError(f"{stage}: the shape of the state {key!r} must begin with {list(leading)}")


def check_fit(recipe: Recipe, model: nn.Module) -> None:
    unused, kinds = list(recipe.groups), {}
    for name, parameter in model.named_parameters():
        pattern = next((pattern for pattern in recipe.groups if fnmatchcase(name, pattern)), "")
        if pattern not in recipe.groups:
            raise RecipeError(f"no pattern of the recipe matches the parameter {name}")
        # A general pattern may be left with nothing by a special one, as `blocks.*` is by `blocks.0` in one layer.
        unused = [other for other in unused if other != pattern and not fnmatchcase(pattern, other)]
        if parameter.requires_grad:
            if parameter.ndim > 2:
                raise RecipeError(f"{name} has the shape {list(parameter.shape)}; recipes take vectors and matrices")
            kinds[recipe.group_of(name), torch.atleast_2d(parameter).shape] = parameter.dtype
    if unused:
        raise RecipeError(f"the recipe's pattern {unused[0]!r} is the first match of no parameter")
    for (group, shape), dtype in kinds.items():
        check_state(group, torch.empty(3, *shape, dtype=dtype, device=trial_device(max(shape))))


def check_start(recipe: Recipe, model: nn.Module) -> None:
    """Of the initial weights, and of each `TorchOptimizer` on weights of their kinds."""
    tried = set()
    for name, weight in model.named_parameters():
        if weight.requires_grad and (wrapper := wrapper_in((group := recipe.group_of(name)).stages)):
            if (kind := (group, weight.ndim, weight.dtype)) not in tried:
                try_wrapper(wrapper, name, weight, isinstance(group.lr, Schedule))
            tried.add(kind)
        is_held = weight.requires_grad and any(isinstance(stage, Hyperball) for stage in recipe.group_of(name).stages)
        if is_held and not weight.is_meta and not weight.any():
            raise RecipeError(
                f"{name} starts at zero, and Hyperball would keep it there. Take an init such as normal_sphere_init."
            )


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
