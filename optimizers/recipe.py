"""A recipe is settings only: the length of the run, the initial weights, and the stages of each parameter."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from optimizers.checks import RecipeError, check_counts
from optimizers.schedules import Schedule, Setting
from optimizers.stage import Stage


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

    def __post_init__(self) -> None:
        check_counts(steps=self.steps)
        if self.scored_at is not None and not 1 <= self.scored_at <= self.steps:
            raise RecipeError(f"scored_at={self.scored_at} is not one of the recipe's {self.steps} steps")

    def scored_step(self, steps: int) -> int:
        """The step that is scored in a run of `steps` steps."""
        return max(1, round((self.scored_at or self.steps) * steps / self.steps))

    def assign(self, names: Iterable[str]) -> dict[str, Group]:
        """The group of each parameter."""
        winners = {}
        for name in names:
            pattern = next((pattern for pattern in self.groups if fnmatchcase(name, pattern)), None)
            if pattern is None:
                raise RecipeError(f"no pattern of the recipe matches the parameter {name}")
            winners[name] = pattern
        for pattern in self.groups:
            if pattern not in winners.values():
                raise RecipeError(f"the recipe's pattern {pattern!r} is the first match of no parameter")
        return {name: self.groups[pattern] for name, pattern in winners.items()}
