"""The proxy's measured losses for the published recipes, and how often they order two recipes as the benchmark does."""

import json
import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from speedrun.logs.rules import mean

CALIBRATION_FILE = Path(__file__).with_name("calibration.json")  # records/not_the_benchmark/*_proxy/study.py writes it
BAND_EDGES = (0, 0.005, 0.01, 0.02, 0.04, math.inf)


@dataclass(frozen=True)
class Measured:
    recipe: str
    published_steps: int
    held_out: bool  # from the design of the proxy
    losses: list[float]  # by seed


class Pair(NamedTuple):
    """Two recipes. The benchmark needs fewer steps with the first."""

    faster: Measured
    slower: Measured

    @property
    def steps_apart(self) -> int:
        return self.slower.published_steps - self.faster.published_steps

    @property
    def gap(self) -> float:
        """It is above 0 if the proxy has them in the right order."""
        return mean(self.slower.losses) - mean(self.faster.losses)


class TrackRecord(NamedTuple):
    """Of the pairs whose gap on the proxy was from `low` up to `high`."""

    low: float
    high: float
    right: int
    pairs: int


def read_calibration() -> list[Measured]:
    return [Measured(**row) for row in json.loads(CALIBRATION_FILE.read_bytes())]


def pairs_of(recipes: Sequence[Measured]) -> list[Pair]:
    """Those that the benchmark has an order for."""
    ranked = sorted(recipes, key=lambda one: one.published_steps)
    return [pair for both in combinations(ranked, 2) if (pair := Pair(*both)).steps_apart]


def track_record(recipes: Sequence[Measured], gap: float) -> TrackRecord:
    """For gaps of this size. The proxy was designed on some recipes, so a pair of two of those does not count."""
    low, high = BAND_EDGES[bisect(BAND_EDGES, abs(gap)) - 1 :][:2]
    gaps = [pair.gap for pair in pairs_of(recipes) if pair.faster.held_out or pair.slower.held_out]
    alike = [one for one in gaps if low <= abs(one) < high]
    return TrackRecord(low, high, sum(one > 0 for one in alike), len(alike))
