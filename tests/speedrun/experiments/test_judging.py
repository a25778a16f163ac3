"""What verify and compare make of logs."""

import json
import math
import statistics

import pytest
from helpers import speedrun
from sample_logs import RULE, SOURCE, lines, log, verify, write_logs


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
