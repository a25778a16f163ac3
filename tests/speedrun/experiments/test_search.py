"""The space, the choice of points, and a whole search."""

import json
import math
import shlex

import pytest
from helpers import speedrun
from supervised_runs import make_home

from speedrun.errors import Refusal
from speedrun.experiments.attempt import Attempt
from speedrun.experiments.space import next_points, read_axis, read_space
from speedrun.logs.rules import spare_steps

TOY = ["--layers=1", "--width=16", "--head-dim=8", "--seq-len=16", "--batch=6", "--data=shards", "--device=cpu"]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(make_home(tmp_path))
    return tmp_path


def test_an_axis_is_read_as_people_type_it():
    assert read_axis(" hidden.lr *= log ( 0.5 , 2e0 ) ") == read_axis("hidden.lr*=log(.5,2)")
    assert read_axis("contra=choice(0.1, Ramp(0.3, 0, end=9))").values == ("0.1", "Ramp(0.3, 0, end=9)")


@pytest.mark.parametrize(
    "text", ["lr", "lr=0.1,0.2", "lr=log(0,1)", "lr=log(2,1)", "lr=uniform(0,inf)", "lr=log(0,01,0,1)", "n=int(1,2.5)",
             "lr=choice(1)", "lr=choice(1,1)", "lr=uniform(nan,1)"],
)  # fmt: skip
def test_a_bad_axis_is_refused(text):
    with pytest.raises(Refusal, match="--space"):
        read_axis(text)


def test_points_stay_in_the_space_repeat_nothing_and_end_when_it_is_used_up():
    axes = read_space(["a=int(1,3)", "b=choice(x,y)"])
    first = next_points(axes, [], [], 4)
    rest = next_points(axes, first, [1, math.inf, 2, 3], 4)
    assert sorted((point["a"], point["b"]) for point in first + rest) == [(a, b) for a in (1, 2, 3) for b in "xy"]
    assert next_points(axes, [], [], 4) == first


def test_the_points_close_in_on_a_minimum_beside_a_cliff():
    axes, points, scores = read_space(["lr=log(1e-3,1)", "beta=uniform(0.5,0.99)"]), [], []
    while len(points) < 16:
        points += next_points(axes, points, scores, 2)
        scores = [
            math.log(p["lr"] / 0.05) ** 2 + 20 * (p["beta"] - 0.9) ** 2 if p["lr"] < 0.3 else math.inf for p in points
        ]
    assert min(scores) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--space=nothing=log(1,2)"], "nothing"),
        (["--space=momentum=uniform(0.5,1.5)"], "1.5"),
        (["--space", "momentum=uniform(0.5,0.9)", "momentum*=log(0.5,1)"], "one key twice"),
        (["--space=steps=int(10,30)"], "--loss-per-step"),
        (["--space=steps=int(10,30)", "--loss-per-step=0.01", "--fork-at=15"], "beyond its end"),
        (["--space=momentum=uniform(0.5,0.9)", "--seeds=1"], "two seeds"),
    ],
)
def test_a_bad_search_is_refused_before_any_run(here, options, message):
    status, _, said = speedrun("search", "muon", *TOY, "--set=steps=20", "--trials=3", "--out=out", *options)
    assert status == 2 and message in said and not (here / "out").exists(), said


@pytest.mark.long
def test_a_search_counts_steps_ends_a_hopeless_trial_goes_on_and_prints_a_command_that_works(here):
    search = ["search", "muon", *TOY, "--set=steps=24", "--val-every=2", "--nproc-per-node=1", "--out=out", "--json"]
    search += ["--loss-per-step=1", "--confirm=1", "--seeds=2", "--space", "steps=choice(20,28)"]
    space = "head.lr*=choice(1e-4,1.5)"
    assert speedrun(*search, space, "--trials=1")[0] in (0, 2)  # its one trial may have failed
    status, shown, said = speedrun(*search, space, "--trials=9")
    result, trials = json.loads(shown), [Attempt.open(folder) for folder in sorted(here.glob("out/trial-*"))]
    assert status == 0 and len(trials) == 4 and all(one.starts == {0: 1} for one in trials), said
    ended = [one for one in trials if "hopeless, since" in one.log(0).read_text()]
    assert ended and all("1e-4" in one.recipe for one in ended)
    rows = {row["variant"]: row for row in result["confirmed"]}
    best = rows[result["best"]]
    assert result["best"].endswith("steps=20 head.lr*=1.5") and best["seeds"] == [1, 2]
    assert result["difference"] == pytest.approx(best["difference"] - 4) and (here / "out/search.png").exists()
    assert "another space" in speedrun(*search, "head.lr*=choice(1,2)", "--trials=9")[2]
    assert speedrun(*shlex.split(result["command"])[1:], "--seeds=1", "--first-seed=1", "--nproc-per-node=1")[0] == 0
    assert json.loads(speedrun("verify", *here.glob("out/attempts/*"), "--json")[1])["losses"] == best["losses"][:1]


def test_the_steps_that_a_result_could_drop():
    # With four runs the mean may be 3.278. From 3.2735 that is 0.0045, or 100 steps.
    assert spare_steps([3.2735] * 4, 3.28) == 100 and spare_steps([3.278] * 4, 3.28) == 0
