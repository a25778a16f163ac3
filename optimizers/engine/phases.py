"""On which steps of a run each stage does its rare work: a measurement, a `prepare` or a `refresh`."""

import copy
from collections import defaultdict
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from optimizers.recipe import Recipe
from optimizers.schedules import Clock, Schedule, value_at
from optimizers.stage import Stage, overrides
from optimizers.stages.bases import CHOLESKY_FROM_STEP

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
        """Whether it has rare work on the main thread."""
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
    return [Kind(found, tuple(dict.fromkeys(names[place] for place in due))) for (*_, due), found in alike.items()]


def steps_of_every_phase(recipe: Recipe, steps: int) -> list[int]:
    """The first step of each kind, and each on which a schedule leaves or reaches 0. Both ends come twice."""
    stages = (stage for group in recipe.groups.values() for stage in group.stages)
    schedules = {id(one): one for stage in stages for one in vars(stage).values() if isinstance(one, Schedule)}
    firsts: dict[object, int] = {}
    for t in range(steps):
        firsts.setdefault(tuple(one.at(Clock(t, steps, recipe.steps)) == 0 for one in schedules.values()), t)
    kinds = (kind.steps[0] for kind in kinds_of_step(recipe, steps)[:MOST_KINDS])
    return [0, *sorted({*kinds, *firsts.values(), steps // 2, steps - 1}), steps - 1]
