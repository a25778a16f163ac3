"""Choose the few steps and ranks that stand for a whole run."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

import train_gpt
from optimizers import Clock
from optimizers.bases import CHOLESKY_FROM_STEP
from optimizers.engine.bucket import BoundGroup
from optimizers.engine.layout import plan_stacks
from speedrun.plan import Plan
from speedrun.refusal import Refusal

MOST_KINDS = 200


@dataclass(frozen=True)
class Kind:
    """Steps, counted from 0, that run the same graphs and the same rare work."""

    steps: list[int]
    work: tuple[str, ...]  # such as "Soap.refresh"
    may_wait: bool  # its rare work includes some on the main thread


def work_due(groups: list[BoundGroup], t: int) -> tuple[tuple[int, str, str], ...]:
    """Each stage that has rare work at step `t`: its place, its name and the hook."""
    found = []
    for place, stage in enumerate(stage for group in groups for stage in group.stages):
        measurement = stage.measurement()
        due = {"absorb": measurement and measurement.due(t), "prepare": stage.prepare_due(t)}
        due |= {"refresh": stage.refresh_due(t)}
        found += [(place, type(stage).__name__, hook) for hook, is_due in due.items() if is_due]
    return tuple(found)


def kinds_of_step(plan: Plan) -> list[Kind]:
    groups = [BoundGroup(group, torch.device("cpu")) for group in dict.fromkeys(plan.recipe.groups.values())]
    alike = defaultdict(list)
    for t in range(plan.steps):
        clock = Clock(t, plan.steps, plan.recipe.steps)
        for group in groups:
            group.set_branches(clock)
        due = work_due(groups, t)
        # A refresh takes other routes at the start: eigh at step 0, and then Householder's QR for a while.
        route = (t > 0) + (t >= CHOLESKY_FROM_STEP) if any(hook == "refresh" for *_, hook in due) else None
        alike[repr([group.branch_values(clock) for group in groups]), route, due].append(t)
    if len(alike) > MOST_KINDS:
        raise Refusal(
            f"the recipe has {len(alike)} kinds of step, and a dry run takes up to {MOST_KINDS}. "
            "Each value of a setting in `branches_on` is a graph of its own, so give it only a few."
        )
    return [
        Kind(
            steps,
            work=tuple(dict.fromkeys(f"{name}.{hook}" for _, name, hook in due)),
            may_wait=any(hook != "refresh" for *_, hook in due),
        )
        for (_, _, due), steps in alike.items()
    ]


def telling_ranks(plan: Plan, ranks: int) -> list[int]:
    """A few ranks that, between them, run every list of stages on every size of matrix."""
    with torch.device("meta"):
        model = train_gpt.model_class(plan.recipe)(plan.vocab_size, plan.num_layers, plan.model_dim, plan.head_dim)
    parameters: dict[str, Any] = dict(model.named_parameters())
    groups = {name: plan.recipe.groups[plan.recipe.pattern_of(name)] for name in parameters}
    work: dict[int, set[object]] = {rank: set() for rank in range(ranks)}
    for stack in plan_stacks(parameters, groups, ranks, most_entries=2**62):
        stages = tuple(type(stage) for stage in stack.group.stages)
        work[stack.owner].add((stages, torch.atleast_2d(stack.pieces[0].parameter).shape))
    chosen, left = [], set().union(*work.values())
    while left:
        chosen.append(max(work, key=lambda rank: len(work[rank] & left)))
        left -= work[chosen[-1]]
    return sorted(chosen)
