"""The space of a search, and the choice of its next points by Optuna."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from speedrun.errors import Refusal
from speedrun.experiments.sweep import split_values

Point = dict[str, Any]  # a value for the key of each axis
FORMS = "KEY=log(LOW,HIGH), KEY=uniform(LOW,HIGH), KEY=int(LOW,HIGH) or KEY=choice(A,B,…)"
MOST_AXES = 20
REDRAWS = 200  # of a point that has been tried, before the space counts as used up


@dataclass(frozen=True)
class Axis:
    key: str  # it ends in * if its values multiply the setting
    kind: str
    values: tuple[Any, ...]  # the two ends, or the choices

    def distribution(self) -> Any:
        from optuna import distributions

        if self.kind == "choice":
            return distributions.CategoricalDistribution(self.values)
        low, high = self.values
        if self.kind == "int":
            return distributions.IntDistribution(low, high)
        return distributions.FloatDistribution(low, high, log=self.kind == "log")

    def rounded(self, value: Any) -> Any:
        """To about a thousandth of the range, so that a person can type it."""
        if self.kind in ("choice", "int"):
            return value
        low, high = self.values
        span = value * math.log(high / low) if self.kind == "log" else high - low
        return min(max(round(value, 3 - math.floor(math.log10(span) + 0.5)), low), high)


def read_axis(text: str) -> Axis:
    found = re.fullmatch(r"\s*([^=\s*]+)\s*(\*?)=\s*(log|uniform|int|choice)\s*\((.*)\)\s*", text)
    if found is None:
        raise Refusal(f"--space {text!r} is not of the form {FORMS}.")
    key, kind, values = found[1] + found[2], found[3], split_values(found[4])
    if kind == "choice":
        if len(set(values)) < max(2, len(values)):
            raise Refusal(f"--space {text!r} needs at least two choices, each given once.")
        return Axis(key, kind, tuple(values))
    try:
        low, high = map(int if kind == "int" else float, values)
    except ValueError:
        raise Refusal(f"--space {text!r} needs two {'whole ' * (kind == 'int')}numbers, such as 1 and 10.") from None
    if not (low < high and math.isfinite(high - low)):
        raise Refusal(f"--space {text!r} needs finite ends, with the lower one first.")
    if kind == "log" and low <= 0:
        raise Refusal(f"--space {text!r} needs ends above 0. Use uniform(…) otherwise.")
    return Axis(key, kind, (low, high))


def read_space(texts: Sequence[str]) -> list[Axis]:
    axes = [read_axis(text) for text in texts]
    if len({axis.key.rstrip("*") for axis in axes}) < len(axes):
        raise Refusal("--space gives one key twice.")
    if len(axes) > MOST_AXES:
        raise Refusal(f"a search takes at most {MOST_AXES} keys.")
    return axes


def changes_at(point: Point) -> tuple[str, ...]:
    return tuple(f"{key}={value}" for key, value in point.items())


def warped(scores: Sequence[float]) -> list[float]:
    """On a log scale above the best, so that a few bad runs do not flatten the rest. A failure counts as the worst."""
    finite = [score for score in scores if math.isfinite(score)] or [0.0]
    best, worst = min(finite), max(finite)
    offset = statistics.median(finite) - best or 1
    return [math.log((min(score, worst) - best) / offset + 1) + (score > worst) for score in scores]


def next_points(axes: Sequence[Axis], tried: Sequence[Point], scores: Sequence[float], count: int) -> list[Point]:
    """Up to `count` new ones. They depend on nothing else, so an interrupted search goes on as it would have."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space, seed = {axis.key: axis.distribution() for axis in axes}, len(tried)
    sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=min(10, 2 * len(axes) + 1))
    guided, blind = (optuna.create_study(sampler=one) for one in (sampler, optuna.samplers.RandomSampler(seed + 2**16)))
    for point, value in zip(tried, warped(scores), strict=True):
        guided.add_trial(optuna.create_trial(params=point, distributions=space, value=value))
    points: list[Point] = []
    for _ in range(count):
        for study in (guided, *[blind] * REDRAWS):
            drawn = study.ask(space).params
            if (point := {axis.key: axis.rounded(drawn[axis.key]) for axis in axes}) not in [*tried, *points]:
                points.append(point)
                break
    return points
