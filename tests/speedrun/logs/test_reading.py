"""Which runs a file holds."""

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
