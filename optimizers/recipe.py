"""A recipe is settings only: the length of the run, the initial weights, and the stages of each parameter."""

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from optimizers.schedules import Schedule, Setting
from optimizers.stage import RecipeError, Stage, check_counts


@dataclass(frozen=True, eq=False)
class Group:
    """W ← W − lr · U, where U is the gradient after all the stages. Patterns that share a group share stacks."""

    stages: Sequence[Stage]
    lr: Setting

    def __post_init__(self) -> None:
        for stage in self.stages:
            if not isinstance(stage, Stage):
                raise RecipeError(f"{stage!r} is not an instance of a Stage")
        if not (isinstance(self.lr, Schedule) or (isinstance(self.lr, int | float) and self.lr >= 0)):
            raise RecipeError(f"lr must be a Schedule or a number of at least 0, not {self.lr!r}")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    steps: int
    init: Callable[[nn.Module], None]
    groups: Mapping[str, Group]  # by a shell pattern of parameter names; the first that matches wins
    scored_at: int | None = None  # the last step, if not given
    validated_finely_from: int | None = None  # every 5 steps
    older_model: bool = False  # Track 1's record 4, with the gradient of the mean loss

    def __post_init__(self) -> None:
        check_counts(steps=self.steps)
        milestones = {"scored_at": self.scored_at, "validated_finely_from": self.validated_finely_from}
        check_counts(**{name: step for name, step in milestones.items() if step is not None})
        if self.scored_at is not None and self.scored_at > self.steps:
            raise RecipeError(f"scored_at={self.scored_at} is not one of the recipe's {self.steps} steps")

    def scored_step(self, steps: int) -> int:
        return max(1, round((self.scored_at or self.steps) * steps / self.steps))

    def group_of(self, parameter: str) -> Group:
        return next(group for pattern, group in self.groups.items() if fnmatch.fnmatchcase(parameter, pattern))


class UncheckedRecipe(Recipe):
    """That of a resumed run which began before recipes were checked. It must go on exactly as it was."""
