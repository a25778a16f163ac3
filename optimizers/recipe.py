"""A recipe is settings only: the length of the run, the initial weights, and the stages of each parameter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from torch import nn

from optimizers.checks import RecipeError, check_counts
from optimizers.schedules import Schedule, Setting
from optimizers.stage import Stage, overrides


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
        """The step that is scored in a run of `steps` steps."""
        return max(1, round((self.scored_at or self.steps) * steps / self.steps))

    def pattern_of(self, parameter: str) -> str:
        return next((pattern for pattern in self.groups if fnmatchcase(parameter, pattern)), "")

    def overrides(self, method: str) -> bool:
        return any(overrides(stage, method) for group in self.groups.values() for stage in group.stages)

    # The engine does each of these jobs, and a run's script holds its code, only if some stage asks for it.

    @cached_property
    def measures(self) -> bool:
        return self.overrides("measurement")

    @cached_property
    def prepares(self) -> bool:
        return self.overrides("prepare_due")

    @cached_property
    def branches(self) -> bool:
        return self.overrides("branches_on")

    @cached_property
    def refreshes(self) -> bool:
        return self.overrides("refresh_due")

    @cached_property
    def evaluates_other_weights(self) -> bool:
        return self.overrides("evaluated") or self.overrides("unshifted")
