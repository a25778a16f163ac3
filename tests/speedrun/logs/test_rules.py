"""The rules' statistics."""

import math
import random

import numpy as np
import pytest
from scipy import stats

from speedrun.logs import rules


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 9, 30, 201])
def test_the_t_distribution_against_its_integrated_density(freedom):
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(freedom * math.pi)
    for t in (-1.5, 0.3, 2.0, 4.5):
        middles = (np.arange(100_000) + 0.5) * t / 100_000
        area = t * np.mean(scale * (1 + middles**2 / freedom) ** (-(freedom + 1) / 2))
        assert rules.t_tail(t, freedom) == pytest.approx(0.5 - area, abs=1e-9)
    assert rules.t_tail(rules.t_quantile(0.025, freedom), freedom) == pytest.approx(0.025)


def test_the_paired_interval_covers_the_truth_95_times_in_100():
    chance, covered = random.Random(0), 0
    for _ in range(1000):
        old = [chance.gauss(3, 1) for _ in range(4)]
        difference, interval = rules.paired_difference([loss + chance.gauss(0.1, 0.01) for loss in old], old)
        covered += abs(difference - 0.1) <= interval
    assert 930 <= covered <= 970


def test_the_unpaired_interval_against_scipy():
    chance = random.Random(0)
    for _ in range(20):
        new, old = ([chance.gauss(3, size) for _ in range(chance.randint(2, 9))] for size in (0.01, 0.03))
        test, (difference, interval) = stats.ttest_ind(new, old, equal_var=False), rules.unpaired_difference(new, old)
        assert interval == pytest.approx(stats.t.ppf(0.975, int(test.df)) * difference / test.statistic)
    assert [rules.unpaired_difference(new, [3, 3])[1] for new in ([2], [2, 2], [2, math.inf])] == [None] * 3


@pytest.mark.parametrize("track", [1, 3])
def test_more_runs_is_the_least_number_that_would_pass(track):
    def sample(count, mean):
        ladder = np.arange(count) - (count - 1) / 2
        return list(mean + 0.0013 * ladder / ladder.std(ddof=1))

    for mean in (3.2785, 3.279, 3.2796):
        total = 3 + rules.more_runs(sample(3, mean), 3.28, track)
        assert rules.passes(sample(total, mean), 3.28, track) and not rules.passes(sample(total - 1, mean), 3.28, track)
    assert rules.more_runs(sample(3, 3.281), 3.28, track) is None
