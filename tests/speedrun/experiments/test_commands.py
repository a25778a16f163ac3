"""What `attempt` and `sweep` refuse."""

import pytest
from helpers import speedrun

TINY = ["--device=cpu", "--preset=tiny"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["attempt", "muon"], "--seeds N"),
        (["attempt", "moun", "--seeds=1"], "Did you mean 'muon'"),
        (["attempt", "muon", "--seeds=1", "--set=steps=9", "--steps=8"], "both give the run's length"),
        (["sweep", "muon", "--seeds=1", "--grid=steps=20,40", "--steps=20"], "steps=40 and --steps 20"),
        (["sweep", "newton", "--seeds=1", "--grid=period=8,64", "--steps=60"], "would never measure in 60 steps"),
        (["attempt", "muon", "--seeds=1", "--nproc-per-node=3"], "do not divide"),
        (["attempt", "muon", "--seeds=1", "--out=."], "holds mine.txt"),
        (["attempt", "newton", "--seeds=1", "--set=qkv.blocks=5"], "do not divide into 5 blocks"),
        (["attempt"], "has no attempt.json"),
        (["sweep", "muon", "--seeds=1"], "nothing to compare"),
        (["sweep", "muon", "--seeds=1", "--grid=momentum=0.9,2"], "below 1"),
    ],
)
def test_refused_before_anything_is_written(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").touch()
    status, _, said = speedrun(arguments[0], "--out=a", *arguments[1:], *TINY)
    assert status == 2 and message in said and list(tmp_path.iterdir()) == [tmp_path / "mine.txt"]
