"""Sweeps whose variants are forked from the baseline."""

import json
import shutil

import pytest
from helpers import logged_losses, speedrun, toy_config
from supervised_runs import make_home

from speedrun.experiments.attempt import Attempt
from speedrun.experiments.forking import differs_only_in_validation

TOY = ["--layers=1", "--width=16", "--head-dim=8", "--seq-len=16", "--batch=6", "--data=shards", "--val-every=5"]
RUN = [*TOY, "--device=cpu", "--steps=30", "--nproc-per-node=1"]
# Both act only after step 24 of 30, so their forks must equal their whole runs. Step 28 is scored.
LATE, BLEND = "soap-muon TailAverage.rate=0.5", "soap-muon blend=0.3"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(make_home(tmp_path))


@pytest.mark.parametrize(
    ("options", "only_validation"),
    [
        (["--set=TailAverage.blend=0.3"], True),
        (["--set=TailAverage.blend=0.3", "--set=hidden.lr*=1.1"], False),
        (["--set=TailAverage.rate=0.3"], False),
        (["--set=Soap.blend=0.3"], False),
        (["--set=scored_at=2700"], False),
        (["--steps=31"], False),
    ],
)
def test_only_a_change_of_what_validation_sees_needs_no_steps(options, only_validation):
    baseline = ["--recipe=soap-muon", "--steps=30"]
    assert differs_only_in_validation(toy_config(*baseline, *options), toy_config(*baseline)) == only_validation


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["soap-muon", LATE, "--fork-at=29"], "beyond its scored step"),
        (["muon", "gpt2-muon", "--fork-at=5"], "trains another model"),
    ],
)
def test_a_bad_fork_is_refused_before_any_run(here, tmp_path, arguments, message):
    status, _, said = speedrun("sweep", *arguments, *RUN, "--seeds=1", "--out=out")
    assert status == 2 and message in said and not (tmp_path / "out").exists()


@pytest.mark.long
def test_forks_of_late_changes_give_the_losses_of_whole_runs_and_cannot_be_submitted(here, tmp_path):
    sweep = ["sweep", "soap-muon", LATE, BLEND.replace("blend", "TailAverage.blend"), *RUN, "--json"]
    found = {}
    for out, more in (("whole", []), ("forked", ["--fork-at=20"])):
        status, shown, said = speedrun(*sweep, *more, "--seeds=1", f"--out={out}")
        assert status == 0, said
        found[out] = {row["variant"]: row for row in json.loads(shown)}
    whole, forked = ({name: row["losses"] for name, row in rows.items()} for rows in found.values())
    assert whole == forked and len({losses[0] for losses in whole.values()}) == 3
    trunk, late, blend = (Attempt.open(tmp_path / found["forked"][name]["folder"]) for name in sweep[1:4])
    assert [sorted(logged_losses(one.log(0))) for one in (late, blend)] == [[20, 25, 28, 30], [28]]
    assert "cannot be submitted" in speedrun("submit", late.folder, "--name=x", "--not-benchmark")[2]
    assert (
        "Forked variants share the steps up to 20 or 28" in speedrun("rank", trunk.folder, late.folder, blend.folder)[1]
    )

    assert (tmp_path / "forked/sweep.png").exists() and speedrun("rank", trunk.folder, *tmp_path.glob("forked/*"))[
        0
    ] == 0
    assert "are whole, unlike those asked for" in speedrun(*sweep, "--fork-at=20", "--seeds=1", "--out=whole")[2]
    assert "are forked after step 20" in speedrun(*sweep, "--seeds=1", "--out=forked")[2]
    assert "Repeat the sweep" in speedrun("attempt", "--out", late.folder, "--seeds=2")[2]
    shutil.move("forked", "moved")
    status, shown, said = speedrun(*sweep, "--fork-at=20", "--seeds=2", "--out=moved")
    assert status == 0 and "3 to run" in said and all(row["n"] == 2 for row in json.loads(shown))
