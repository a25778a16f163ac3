"""Submitting an attempt on the benchmark. Its script and headers are real; its losses are made up."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT, run, speedrun
from sample_logs import RULE, lines, log, verify, write_logs

from speedrun.experiments.attempt import seal_of
from speedrun.experiments.freezing import describe, freeze
from speedrun.experiments.tries import Try
from speedrun.logs.reading import with_seed
from speedrun.run.monitor import Monitor
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import config_elsewhere

CONFIG = replace(
    config_elsewhere(trainer_parser("test").parse_args(["--recipe=muon", "--steps=500"])), benchmark_model=True
)


@pytest.fixture(scope="module")
def described():
    return describe(CONFIG, Path("a"), ranks=8)


def finished(draft, seeds=3):
    attempt = freeze(draft._replace(attempt=replace(draft.attempt, rounds=[], starts={}, outcomes={})), seeds, None)
    for seed in attempt.seeds:
        header = Monitor(replace(CONFIG, seed=seed, device="cpu"), "").header()
        attempt.log(seed).write_text(
            f"{with_seed(draft.script, seed)}{RULE}\n{header}\n{RULE}\n{lines(3.275 + seed / 1000)}"
        )
        attempt.starts[seed], attempt.outcomes[seed] = 1, "finished"
    attempt.save()
    return attempt


@pytest.fixture
def attempt(tmp_path, monkeypatch, described):
    monkeypatch.chdir(tmp_path)
    return finished(described)


def test_an_attempt_of_format_3_is_a_recipes_and_is_scored_on_val_loss(attempt):
    saved = json.loads((path := Path("a/attempt.json")).read_text())
    saved = {key: saved[key] for key in saved.keys() - {"format", "seal", "scored_field", "reproduction"}}
    path.write_text(json.dumps({"format": 3, **saved, "seal": seal_of(saved)}))
    assert verify("a")["field"] == "val_loss" and speedrun("submit", "a", "--name=x")[0] == 0


def test_a_record_in_upstreams_layout(attempt, tmp_path):
    name = 'a | b $(touch x) "q" <i>'
    status, said, _ = speedrun("submit", "a", "--name", name, "--author=@me", "--number=47")
    [record] = tmp_path.glob("records/track_3_optimization/results/*")
    assert status == 0 and re.fullmatch(r"\d{8}_a_b_touch_x_q_i", record.name)
    names = {
        "README.md",
        "row.md",
        "plot.png",
        "run.sh",
        "recipe",
        "train_gpt.py",
        "seed-0.txt",
        "seed-1.txt",
        "seed-2.txt",
    }
    assert {path.name for path in record.iterdir()} == names and verify(record)["significant"]
    row = (record / "row.md").read_text().splitlines()[-1]
    cells = [cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]]
    assert row in said and cells[:3] == ["47", "500", "3.2760 (n=3)✓"] and cells[6:] == ["@me"]
    assert cells[3] == 'a \\| b \\$(touch x) "q" \\<i\\>' and "<i>" not in (record / "README.md").read_text()
    assert (record.parent.parent / re.fullmatch(r"\[log]\((.*)\)", cells[5])[1]).is_file()
    assert "exists already" in speedrun("submit", "a", "--name", name)[2]

    (tools := tmp_path / ".venv/bin").mkdir(parents=True)
    (tools / "torchrun").write_text('#!/bin/sh\necho "$1 $2"; cat "$3"')
    (tools / "torchrun").chmod(0o755)
    scripts = [speedrun("extract", attempt.log(seed))[1] for seed in attempt.seeds]
    assert run(record / "run.sh", cwd=tmp_path).stdout == "".join(
        f"--standalone --nproc_per_node=8\n{s}" for s in scripts
    )


def edit(names, old, new):
    for path in Path("a").glob(names):
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("a/seed-1.txt").unlink(), "no log of seed 1"),
        (lambda: Path("a/seed-1.txt").write_text(Path("a/seed-0.txt").read_text()), "repeats the losses"),
        (lambda: Path("a/best.txt").write_text(lines(3.27)), "not the log of a planned seed"),
        (lambda: edit("seed-1.txt", "Cooldown(0.025)", "Cooldown(0.03)"), "differ in their source"),
        (lambda: edit("seed-*.txt", "Cooldown(0.025)", "Cooldown(0.03)"), "does not start with the frozen script"),
        (lambda: edit("train_gpt.py", "Cooldown(0.025)", "Cooldown(0.03)"), "has changed since it was frozen"),
        (lambda: edit("seed-*.txt", " seq_len=1024 ", " seq_len=2048 "), "seq_len is 2048, not 1024"),
        (lambda: edit("seed-*.txt", " log_format=2", ""), "do not give their settings"),
        (lambda: edit("seed-2.txt", "val_loss:3.27700", "val_loss:3.28500"), "margin is 0.00231"),
        (lambda: edit("seed-2.txt", "step:500/500", "stop"), "have no val_loss at step 500"),
        (lambda: edit("attempt.json", '"format": 4', '"format": 5'), "has format 5"),
        (lambda: edit("attempt.json", "   1,\n   2\n", "   1\n"), "seed 2 was started"),
        (lambda: edit("attempt.json", '"2": 1', '"2": 2'), "has been edited"),
        (
            lambda: edit("seed-*.txt", " benchmark_model=True log", " benchmark_model=False log"),
            "benchmark's loss and gradients",
        ),
        (lambda: edit("attempt.json", '"rounds"', '"sounds"'), "not as `speedrun attempt` wrote it"),
    ],
)
def test_what_breaks_a_rule_is_refused(attempt, spoil, message):
    spoil()
    status, _, said = speedrun("submit", "a", "--name=x")
    assert status == 2 and message in said and len(said.splitlines()) <= 2 and not Path("records").exists()


def test_a_run_on_the_benchmark_finds_the_shards_where_its_script_looks(attempt, tmp_path, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", lambda command, cwd, **_: (cwd / "data/fineweb10B").readlink())
    assert Try.prepare(attempt, 0).start({}).process == Path(attempt.linked_data)
    assert Path(attempt.linked_data).is_absolute() and attempt.shards[-1].endswith("fineweb_train_000003.bin")


TABLE = """# A leaderboard

| # | Steps to 3.28 | Evidence | Description | Date | Log | Contributors |
| - | - | - | - | - | - | - |
| 1 | 450 | 3.2790 (n=1)Ⓧ | not significant | 2026/01/01 | [log](results/a.txt) | @one |
| 2 | 600(!) | 3.2780 (n=8)✓ | a \\| b | 2026/01/02 | [log](results/b.txt) | @two |
| 7 | 510(!) | 3.2765 (n=8)✓ | the best | 2026/01/03 | [log](results/c.txt) | @three |

Notes.
"""


@pytest.fixture
def clone(tmp_path, monkeypatch, described):
    """With an attempt `a` in upstream's form."""
    monkeypatch.chdir(tmp_path)
    (track := tmp_path / "clone/records/track_3_optimization").mkdir(parents=True)
    (track / "README.md").write_text(TABLE)
    own = replace(described.attempt, upstream=str(tmp_path / "clone"))
    finished(described._replace(attempt=own, files=described.files | {"baseline.diff": "+ours\n"}))
    return track


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_an_attempt_goes_into_its_clone_with_the_next_row_and_the_pairwise_test(clone, line_end):
    (clone / "README.md").write_text(TABLE, newline=line_end)
    status, said, _ = speedrun("submit", "a", "--name=idea", "--against=2")
    [record] = clone.glob("results/*_idea")
    row = (record / "row.md").read_text().splitlines()[-1]
    assert status == 0 and row.startswith("| 8 | 500(!) | 3.2760 (n=3)✓ |") and not Path("records").exists()
    assert (clone / "README.md").read_bytes().decode() == TABLE.replace("\n\nNotes", f"\n{row}\n\nNotes").replace(
        "\n", line_end
    )
    assert (record / "baseline.diff").read_text() == "+ours\n" and verify(record)["significant"]
    assert (record / "recipe/muon.py").read_text() == (ROOT / "optimizers/recipes/muon.py").read_text()
    statistic = (0.002 + 0.0045) / (1 / 3 + 1 / 8) ** 0.5
    for text in (said, (record / "README.md").read_text()):
        assert f"= {statistic:.5f}" in text and "is significantly better" in text
    again = speedrun("submit", "a", "--name=again", "--against=#7")[1]
    assert "| 9 | 500 |" in again and "is not significantly better" in again


def test_the_record_to_beat_can_be_given_by_its_logs(clone, tmp_path):
    write_logs(tmp_path / "old", log(lines(3.279)), log(lines(3.281)))
    said = speedrun("submit", "a", "--name=idea", "--against=old")[1]
    assert "Against old, with 3.28000 (n=2) at step 500" in said and f"= {0.004 / (1 / 3 + 1 / 2) ** 0.5:.5f}" in said


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--against=3", "no row 3"),
        ("--number=7", "row 7 already"),
        ("--upstream=a", "not a clone"),
        ("--against=x", "not exist"),
    ],
)
def test_a_refused_submission_leaves_the_clone_as_it_was(clone, option, message):
    status, _, said = speedrun("submit", "a", "--name=idea", option)
    assert status == 2 and message in said
    assert [path.name for path in clone.iterdir()] == ["README.md"] and (clone / "README.md").read_text() == TABLE
