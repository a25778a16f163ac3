"""Which runs count towards a result."""

import pytest
from helpers import speedrun
from sample_logs import RULE, lines, log, verify, write_logs


def test_copies_count_once_and_each_file_is_accounted_for(tmp_path):
    whole = lines(3.27)
    write_logs(
        tmp_path, whole, log(whole), lines(3.27, last=250), whole.splitlines()[-1], f"Notes\n{RULE}\nseed=1", b"\0\1"
    )
    (tmp_path / "README.md").write_text(lines(3.1))
    write_logs(tmp_path / "deeper", lines(3.27, pace=0.2), lines(3.28))
    report = verify(tmp_path, tmp_path / "1.txt")
    assert report["counted"] == [str(tmp_path / "1.txt"), str(tmp_path / "deeper/1.txt")]
    reasons = {aside["file"].removeprefix(f"{tmp_path}/"): aside["why"] for aside in report["set_aside"]}
    copies, others = ("0.txt", "2.txt", "3.txt", "deeper/0.txt"), ("4.txt", "5.txt", "README.md")
    assert reasons == dict.fromkeys(copies, "duplicate") | dict.fromkeys(others, "not a log")
    assert all(name in speedrun("verify", tmp_path)[1] for name in reasons)


def test_runs_that_share_only_their_last_loss_are_not_copies(tmp_path):
    assert verify(write_logs(tmp_path, lines(3.27), lines(3.27).replace("3.30750", "3.30751")))["n"] == 2


@pytest.mark.parametrize(
    ("bad", "status"),
    [
        (log(lines(3.27, last=250).replace("3.29500", "nan")), 1),
        (log(lines(3.27, last=0) + "Diverged: the training loss is nan at step 4\n"), 1),
        (log(lines(3.2).replace("3.20000", "inf")), 1),
        (log(lines(3.2, last=375) + "Traceback (most recent call last):\n"), 2),
        (log(lines(3.2, last=475) + "step:500/500 val_loss:3.2"), 2),
        (log(lines(3.2, last=0)), 2),
        (log(""), 2),
    ],
    ids=["nan", "diverged", "inf", "crashed", "cut in a line", "only step 0", "only the header"],
)
def test_a_run_that_failed_counts_against_the_rest(tmp_path, bad, status):
    write_logs(tmp_path, log(lines(3.271)), log(lines(3.272)), bad)
    report = verify(tmp_path, "--step", 500)
    assert (report["status"], report["significant"]) == (status, False)
    assert "2.txt" in str(report.get("refused") or report["warnings"])
    assert status == 2 or (report["n"], report["mean"]) == (3, None)


def test_with_no_step_given_a_crash_is_refused_unless_an_earlier_step_passes(tmp_path):
    assert verify(write_logs(tmp_path, lines(3.271), lines(3.272, last=250)))["status"] == 2
    report = verify(write_logs(tmp_path, lines(3.271), lines(3.272, last=475)))
    assert (report["status"], report["step"], report["n"]) == (0, 475, 2) and "1.txt" in report["warnings"][0]


def test_upstreams_runs_of_other_lengths_are_refused_and_of_other_rates_are_pooled(tmp_path):
    assert "planned steps differ" in verify(write_logs(tmp_path, lines(3.27), lines(3.27, 600)))["refused"]
    rates = [
        log(lines(3.27 + rate / 100), header=f"Using seed={rate * 100:.0f}\nUsing lr={rate}\n") for rate in (0.1, 0.2)
    ]
    report = verify(write_logs(tmp_path, *rates))
    assert report["n"] == 2 and "differ in their settings (lr)" in report["warnings"][0]
