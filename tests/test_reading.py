"""Which runs a set of files holds."""

import random
import re

import pytest
from helpers import speedrun
from sample_logs import RULE, RUNNING, SOURCE, lines, log, verify, write_logs

FAKE = f"{RULE}\n{RUNNING}\n{RULE}\nstep:500/500 val_loss:1.00000 train_time:1.000s step_avg:1.00ms\n"
TRICKY_SOURCE = f"{SOURCE}# {RULE}\n# step:500/500 val_loss:1.0 train_time:1s\nNOTES = '''\n{FAKE}'''\nMORE = \"'''\"\n"

SAVED_AGAIN = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "zeros": lambda text: text + "\0" * 99,
    "no last newline": str.rstrip,
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "colours": lambda text: re.sub(r"(?m)^.+$", "\x1b[1;32m\\g<0>\x1b[0m", text),
    "rank": lambda text: re.sub(r"(?m)^(?=.|\n)", "[rank0]:", text),
    "rank and space": lambda text: re.sub(r"(?m)^(?=.|\n)", "[rank0]: ", text),
    "srun": lambda text: re.sub(r"(?m)^(?=.|\n)", "0: ", text),
}


@pytest.mark.parametrize("source", [SOURCE, TRICKY_SOURCE])
@pytest.mark.parametrize("resave", SAVED_AGAIN.values(), ids=SAVED_AGAIN)
def test_a_log_saved_again_reads_the_same(tmp_path, resave, source):
    texts = [log(lines(3.277), source), log(lines(3.275), source)]
    clean = verify(write_logs(tmp_path, *texts))
    assert (clean["n"], clean["mean"], clean["warnings"]) == (2, pytest.approx(3.276), [])
    assert verify(write_logs(tmp_path, resave(texts[0]), texts[1])) == clean
    assert speedrun("extract", tmp_path / "0.txt")[1].replace("  \n", "\n").rstrip() == source.rstrip()


@pytest.mark.parametrize(
    "text",
    [
        lines(3.27) + lines(3.28),
        log(lines(3.27)) + log(lines(3.28), TRICKY_SOURCE),
        log(lines(3.27) + lines(3.28) + lines(3.27).splitlines(True)[-1] + lines(3.28).splitlines(True)[-1]),
        re.sub(r".*\n", r"\g<0>\g<0>", lines(3.27) + lines(3.28)),
        log(lines(3.27) + lines(3.28), source=f"# source\n{RULE}\n{FAKE.splitlines()[-1]}"),
        'it\'s """ noise\n' + re.sub("(?m)^step", " 40%|██| 2/5\rstep", lines(3.27) + lines(3.28)),
    ],
    ids=["trials", "joined logs", "echoes", "every line twice", "bare lines in the source", "console"],
)
def test_two_runs_in_one_file(tmp_path, text):
    assert verify(write_logs(tmp_path, text))["losses"] == [3.27, 3.28]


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


FORMAT_1 = (
    "Settings: recipe='{}' seed={} steps=500 scored_step=475 preset='tiny' data=\"Python's own text\" micro_batch=16 "
    "bf16=False compile=False log_format=1\nSizes: num_layers=3 vocab_size=320\n"
    "NOT THE BENCHMARK: the preset is tiny.\n"
)


def test_a_log_of_format_1_opens_whole(tmp_path):
    source = (
        f'# file: train_gpt.py\n"""Train."""\n{SOURCE}\n\n# file: speedrun/runlog.py\n"""A log."""\n{SOURCE}'.rstrip()
    )
    runs = [
        log(lines(2 + seed / 10), source, FORMAT_1.format(name, seed))
        for seed, name in enumerate(["muon"] * 2 + ["adamw"])
    ]
    report = verify(write_logs(tmp_path, *runs[:2]))
    assert (report["step"], report["n"], report["not_the_benchmark"]) == (475, 2, "the preset is tiny.")
    assert speedrun("extract", tmp_path / "0.txt")[1] == source + "\n"
    assert "differ in their settings (recipe)" in verify(write_logs(tmp_path, *runs))["refused"]


def test_upstreams_runs_of_other_lengths_are_refused_and_of_other_rates_are_pooled(tmp_path):
    assert "planned steps differ" in verify(write_logs(tmp_path, lines(3.27), lines(3.27, 600)))["refused"]
    rates = [
        log(lines(3.27 + rate / 100), header=f"Using seed={rate * 100:.0f}\nUsing lr={rate}\n") for rate in (0.1, 0.2)
    ]
    report = verify(write_logs(tmp_path, *rates))
    assert report["n"] == 2 and "differ in their settings (lr)" in report["warnings"][0]


def test_nothing_in_a_log_is_run_or_steers_the_terminal(tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    write_logs(
        tmp_path, log(lines(3.27), trap, f"Settings: recipe={trap} log_format=2\nNOT THE BENCHMARK: \x1b]0;x\a\n")
    )
    said = speedrun("verify", tmp_path)[1]
    assert "n = 1" in said and "\x1b" not in said and speedrun("extract", tmp_path / "0.txt")[1] == trap + "\n"
    assert not (tmp_path / "ran").exists()


def test_a_damaged_log_gives_an_answer_or_a_refusal(tmp_path):
    text, chance = log(lines(3.27), TRICKY_SOURCE, FORMAT_1.format("muon", 0)), random.Random(0)
    for _ in range(150):
        start = chance.randrange(len(text))
        damaged = (
            text[:start] + chance.choice(["", "\n", "'''", "9" * 400]) + text[start + chance.choice([0, 1, 80, 9999]) :]
        )
        assert speedrun("verify", write_logs(tmp_path, damaged, log(lines(3.28))))[0] in (0, 1, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verify", "nowhere"], "nowhere does not exist"),
        (["verify", "empty"], "there is no log in empty"),
        (["verify", "a", "--step=499"], "nearest steps that all runs have: 475, 500"),
        (["verify", "a", "--field=loss"], "They have val_loss"),
        (["verify", "a", "--target=nan"], "not a finite number"),
        (["extract", "a/0.txt"], "holds no source"),
        (["submit", "a", "--name=x"], "has no attempt.json"),
        (["plot", "a", "--out=a.txt"], "picture format"),
    ],
)
def test_refused_in_a_line_or_two(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_logs(tmp_path / "a", lines(3.27))
    write_logs(tmp_path / "empty", "")
    status, _, said = speedrun(*arguments)
    assert status == 2 and message in said and len(said.splitlines()) <= 2
