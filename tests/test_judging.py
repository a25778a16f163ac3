"""The rules' statistics, and what verify, compare and plot make of them."""

import json
import math
import random
import statistics
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from helpers import speedrun
from sample_logs import RULE, SOURCE, lines, log, verify, write_logs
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


def test_verify_reports_the_rule(tmp_path):
    finals = [3.2741, 3.2752, 3.2763, 3.2764]  # at step 475 the margin is exactly 0.004
    write_logs(tmp_path, *(log(lines(final)) for final in finals))
    report = verify(tmp_path)
    assert [report[key] for key in ("status", "step", "n", "significant", "earliest_step")] == [0, 500, 4, True, 475]
    wanted = [statistics.mean(finals), statistics.stdev(finals), 0.009, 150]
    assert [report[key] for key in ("mean", "std", "margin", "ms_per_step")] == pytest.approx(wanted)
    assert [verify(tmp_path, "--step", step)["status"] for step in (375, 475)] == [1, 0]
    report = verify(tmp_path, "--target", 3.2765)
    assert [report[key] for key in ("status", "earliest_step", "more_runs")] == [1, None, 12]
    assert "about 12 more runs" in speedrun("verify", tmp_path, "--target", 3.2765)[1]


def test_track_1_is_known_by_its_times_and_takes_the_t_test(tmp_path):
    def track_1(loss):
        results = "step:9/9 train_loss:3.1 train_time:90ms step_avg:nanms\n"
        results += f"step:9/9 val_loss:{loss} train_time:91ms step_avg:nanms\npeak memory consumption: 1 MiB\n"
        return f"{RULE}\n{SOURCE}{RULE}\nRunning pytorch 2.4.1\n|{'=' * 98}|\n{RULE}\n{results}"

    report = verify(write_logs(tmp_path, *map(track_1, (3.2794, 3.2795, 3.2796))))
    t = 5 * math.sqrt(3)
    assert (report["track"], report["status"], report["seconds"]) == (1, 0, pytest.approx(0.091))
    assert report["p"] == pytest.approx(0.5 - t / (2 * math.sqrt(2 + t**2)))
    assert verify(tmp_path, "--track", 3)["status"] == 1
    assert speedrun("extract", tmp_path / "0.txt")[1] == SOURCE


def test_compare(tmp_path):
    new = write_logs(
        tmp_path / "new",
        *(lines(final, pace=0.2).replace(" train", " val_ema_loss:3.1 train") for final in (3.270, 3.272)),
    )
    old = write_logs(tmp_path / "old", lines(3.274))
    report = json.loads(speedrun("compare", new, old, "--new-step", 475, "--json")[1])
    assert report["statistic"] == pytest.approx((3.274 - 3.2735 + 0.0045 * 0.25) / math.sqrt(1.5))
    assert not report["significant"]
    assert (report["new"]["steps_to_other_loss"], report["new"]["seconds_to_other_loss"]) == (475, 95)
    assert report["old"]["steps_to_other_loss"] is None
    said = speedrun("compare", new, old, "--field=val_ema_loss")[1]
    assert "new: val_ema_loss" in said and "old: val_loss" in said and "\nSIGNIFICANTLY BETTER" in said
    toy = write_logs(tmp_path / "toy", log(lines(2), header="NOT THE BENCHMARK: the preset is tiny.\n"))
    assert speedrun("compare", toy, old)[0] == 2


@pytest.mark.parametrize(
    ("finals", "verdict"),
    [
        (
            {2: 2.191, 1: 2.090, 0: 1.989},
            "BETTER: the new loss less the old is -0.01000 ± 0.00248 (95%, paired by seed)",
        ),
        ({0: 2.01, 1: 2.07, 2: 2.19}, "UNCLEAR: the new loss less the old is -0.01000 ± 0.04968 (95%, paired by seed)"),
        ({3: 1.99, 4: 2.09, 5: 2.19}, "UNCLEAR: the new loss less the old is -0.01000 ± 0.22670 (95%, unpaired)"),
        ({0: 1.5}, "UNCLEAR: an interval takes two finite runs on each side, with losses that differ"),
    ],
)
def test_off_the_benchmark_compare_goes_by_the_runs_own_spread(tmp_path, finals, verdict):
    def result(name, finals):
        header = "Settings: seed={}\nNOT THE BENCHMARK: the preset is tiny.\n".format
        return write_logs(tmp_path / name, *(log(lines(loss), header=header(seed)) for seed, loss in finals.items()))

    new, old = result("new", finals), result("old", {0: 2.0, 1: 2.1, 2: 2.2})
    assert speedrun("compare", new, old)[1].splitlines()[-1] == f"{verdict}."
    assert json.loads(speedrun("compare", new, old, "--json")[1])["significant"]  # the benchmark's rule passes them all


@pytest.mark.parametrize("x", ["steps", "time"])
def test_a_plot_keeps_its_labels_as_text_and_names_failed_runs(tmp_path, x):
    name, diverged = "_a | $x^$ <b> 'q'", lines(3.3, last=250).replace("3.32500", "nan")
    one = write_logs(tmp_path / name, lines(3.27), lines(3.28), diverged, lines(3.29, last=375))
    other = write_logs(tmp_path / "short", lines(3.27, last=125))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert speedrun("plot", one, other, "--x", x, "--out", tmp_path / "p.svg")[0] == 0
    texts = set(ElementTree.parse(tmp_path / "p.svg").getroot().itertext())
    assert {f"{name} (n = 4, 1 diverged, 1 cut short)", "short (n = 1)", "target 3.28", "The end"} <= texts
