"""Settings that change over a run.

Milestones are written in the recipe's own steps. The clock maps a run of any length onto them, so
every milestone moves in proportion and every curve keeps its shape.
"""

import abc
import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeAlias

from optimizers.stage import RecipeError, check_counts, check_positive

Setting: TypeAlias = float | Any  # a number or a Schedule; when a stage runs, it may have become a 0-d tensor
SETTING_TYPES = (Setting, Setting | None, "Setting", "Setting | None")


@dataclass(frozen=True)
class Clock:
    """Step `t` (from 0) of a run of `steps` steps, for a recipe written for `recipe_steps`."""

    t: Any  # a whole number, except inside a `Repeat`
    steps: int
    recipe_steps: int

    @property
    def now(self) -> float:
        """When this step starts, in the recipe's steps."""
        return self.t * self.recipe_steps / self.steps

    @property
    def next(self) -> float:
        """When this step ends, in the recipe's steps."""
        return (self.t + 1) * self.recipe_steps / self.steps


class Schedule(abc.ABC):
    """A number for each step."""

    @abc.abstractmethod
    def at(self, clock: Clock) -> float: ...

    def scaled(self, factor: float) -> "Schedule":
        """The same curve, `factor` times as high."""
        raise RecipeError(f"{self} cannot be scaled as a whole: set its fields, or give it a method `scaled`")


def value_at(setting: Setting, clock: Clock) -> float:
    return setting.at(clock) if isinstance(setting, Schedule) else setting


def times(setting: Setting, factor: float) -> Setting:
    """setting · factor, without the stray last digit of a product of decimals."""
    return setting.scaled(factor) if isinstance(setting, Schedule) else float(f"{setting * factor:.15g}")


@dataclass(frozen=True)
class Ramp(Schedule):
    """`first` until step `start`, then a straight line to `last` at step `end`, then `last`. An `exponent` bends it."""

    first: float
    last: float
    end: float
    start: float = 0
    exponent: float = 1

    def __post_init__(self) -> None:
        if self.end <= self.start:
            raise RecipeError(f"{self} must end after it starts")
        check_positive(self, exponent=self.exponent)

    def share(self, clock: Clock) -> float:
        return min(max((clock.now - self.start) / (self.end - self.start), 0), 1) ** self.exponent

    def at(self, clock: Clock) -> float:
        return self.first + self.share(clock) * (self.last - self.first)

    def scaled(self, factor: float) -> Schedule:
        return replace(self, first=times(self.first, factor), last=times(self.last, factor))


@dataclass(frozen=True)
class Cosine(Ramp):
    """A `Ramp` along half a period of a cosine."""

    def share(self, clock: Clock) -> float:
        return (1 - math.cos(math.pi * super().share(clock))) / 2


@dataclass(frozen=True)
class Sigmoid(Schedule):
    """last + (first − last) / (1 + exp((t − middle) / width))"""

    first: float
    last: float
    middle: float
    width: float

    def __post_init__(self) -> None:
        check_positive(self, width=self.width)

    def at(self, clock: Clock) -> float:
        share = (1 + math.tanh((clock.now - self.middle) / (2 * self.width))) / 2  # exp could overflow
        return self.first + share * (self.last - self.first)

    def scaled(self, factor: float) -> Schedule:
        return replace(self, first=times(self.first, factor), last=times(self.last, factor))


@dataclass(frozen=True)
class LinearCooldown(Schedule):
    """peak · min(1, (1 − t/T) / fraction)"""

    peak: float
    fraction: float = 0.7

    def __post_init__(self) -> None:
        if self.fraction <= 0:
            raise RecipeError(f"{self} needs a positive fraction")

    def at(self, clock: Clock) -> float:
        return self.peak * min(1, max(1 - clock.t / clock.steps, 0) / self.fraction)

    def scaled(self, factor: float) -> Schedule:
        return replace(self, peak=times(self.peak, factor))


@dataclass(frozen=True)
class PowerCooldown(Schedule):
    """min(peak, scale · (end − t)^power)"""

    peak: float
    scale: float
    end: float
    power: float = 1.2

    def at(self, clock: Clock) -> float:
        return min(self.peak, self.scale * max(self.end - clock.now, 0) ** self.power)

    def scaled(self, factor: float) -> Schedule:
        return replace(self, peak=times(self.peak, factor), scale=times(self.scale, factor))


@dataclass(frozen=True)
class Cooldown(Schedule):
    """peak · (floor + (1 − floor) · min(1, (1 − t/end) / fraction)^power)"""

    peak: float
    end: float
    fraction: float = 0.7
    power: float = 1
    floor: float = 0

    def __post_init__(self) -> None:
        check_positive(self, end=self.end, fraction=self.fraction, power=self.power)

    def at(self, clock: Clock) -> float:
        heat = min(1, max(1 - clock.now / self.end, 0) / self.fraction) ** self.power
        return self.peak * (self.floor + (1 - self.floor) * heat)

    def scaled(self, factor: float) -> Schedule:
        return replace(self, peak=times(self.peak, factor))


@dataclass(frozen=True)
class Floored(Schedule):
    """max(setting, floor)"""

    setting: Setting
    floor: float

    def at(self, clock: Clock) -> float:
        return max(value_at(self.setting, clock), self.floor)

    def scaled(self, factor: float) -> Schedule:
        return Floored(times(self.setting, factor), times(self.floor, factor))


@dataclass(frozen=True)
class Warmup(Schedule):
    """setting · min(1, (t + 1) / steps)"""

    setting: Setting
    steps: float

    def __post_init__(self) -> None:
        if self.steps <= 0:
            raise RecipeError(f"{self} needs a positive number of steps")

    def at(self, clock: Clock) -> float:
        return value_at(self.setting, clock) * min(1, clock.next / self.steps)

    def scaled(self, factor: float) -> Schedule:
        return replace(self, setting=times(self.setting, factor))


@dataclass(frozen=True)
class Knots(Schedule):
    """Straight lines through the (step, value) points, and flat outside them."""

    points: tuple[tuple[float, float], ...]

    def __post_init__(self) -> None:
        if not self.points or any(one[0] >= other[0] for one, other in pairwise(self.points)):
            raise RecipeError(f"{self} needs points whose steps rise")

    def at(self, clock: Clock) -> float:
        for (start, first), (end, last) in pairwise(self.points):
            if clock.now < end:
                return first + max(clock.now - start, 0) / (end - start) * (last - first)
        return self.points[-1][1]

    def scaled(self, factor: float) -> Schedule:
        return Knots(tuple((step, times(value, factor)) for step, value in self.points))


@dataclass(frozen=True)
class Switch(Schedule):
    """`before` until step `at_step`, and `after` from then on."""

    before: Setting
    after: Setting
    at_step: float

    def at(self, clock: Clock) -> float:
        return value_at(self.before if clock.now < self.at_step else self.after, clock)

    def scaled(self, factor: float) -> Schedule:
        return replace(self, before=times(self.before, factor), after=times(self.after, factor))


@dataclass(frozen=True)
class Span(Schedule):
    """1 for start ≤ t < end, and 0 otherwise: a phase, for a stage's `during`.

    In a run so short that the phase lies within one step, it is 1 on that step.
    """

    start: float
    end: float | None = None

    def __post_init__(self) -> None:
        if self.end is not None and self.end <= self.start:
            raise RecipeError(f"{self} must end after it starts")

    def at(self, clock: Clock) -> float:
        if clock.now < self.start < clock.next:
            return float(min(self.end or clock.recipe_steps, clock.recipe_steps) <= clock.next)
        return float(self.start <= clock.now and (self.end is None or clock.now < self.end))


@dataclass(frozen=True)
class Repeat(Schedule):
    """The first `length` steps of a schedule, again and again. That length stretches with the run."""

    setting: Setting
    length: int

    def __post_init__(self) -> None:
        check_counts(length=self.length)

    def at(self, clock: Clock) -> float:
        # In units of 1/recipe_steps of a real step, the time since the last repeat is a whole number.
        since = clock.t * clock.recipe_steps % (self.length * clock.steps)
        return value_at(self.setting, replace(clock, t=since / clock.recipe_steps))

    def scaled(self, factor: float) -> Schedule:
        return replace(self, setting=times(self.setting, factor))


@dataclass(frozen=True)
class Every(Schedule):
    """1 on every `period`-th step, and 0 otherwise. It counts back from the last step, and does not stretch."""

    period: int

    def __post_init__(self) -> None:
        check_counts(period=self.period)

    def at(self, clock: Clock) -> float:
        return float((clock.steps - 1 - clock.t) % self.period == 0)
