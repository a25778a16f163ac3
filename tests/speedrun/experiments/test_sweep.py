"""The variants of a sweep, and their ranking."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import logged_losses, short_text, speedrun
from sample_logs import lines, log, write_logs

from optimizers import load_recipe
from speedrun.experiments import runner
from speedrun.experiments.attempt import Attempt
from speedrun.experiments.commands import ablations
from speedrun.experiments.sweep import crossing, grid_points, read_variant, variant_folder
from speedrun.logs.reading import read_runs

TINY = ["--device=cpu", "--preset=tiny"]


@pytest.mark.long
def test_a_sweep_ranks_its_variants_over_shared_seeds(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "count_processors", lambda _: 2)
    command = ["sweep", "muon", "--grid", "head.lr=0.004,1e-6", "--seeds=2", "--out", tmp_path]
    command += [*TINY, short_text(tmp_path), "--steps=2", "--nproc-per-node=1"]
    base, slow = json.loads(speedrun(*command, "--json")[1])
    assert (base["variant"], slow["variant"]) == ("muon", "muon head.lr=1e-6")
    gaps = [
        logged_losses(tmp_path / f"muon_head.lr=1e-6/seed-{seed}.txt")[2]
        - logged_losses(tmp_path / f"muon/seed-{seed}.txt")[2]
        for seed in (0, 1)
    ]
    assert slow["mean_interval"] == pytest.approx(12.7062 * abs(slow["losses"][0] - slow["losses"][1]) / 2, rel=1e-4)
    compared = json.loads(speedrun("compare", slow["folder"], base["folder"], "--json")[1])
    assert [compared[key] for key in ("difference", "interval", "paired")] == [
        slow["difference"],
        slow["interval"],
        True,
    ]
    assert slow["difference"] == pytest.approx(sum(gaps) / 2)
    assert slow["interval"] == pytest.approx(12.7062 * abs(gaps[0] - gaps[1]) / 2, rel=1e-4)
    assert (base["steps_to_reach"], base["steps_interval"], slow["seeds_reaching"]) == (2, 0, 0)
    swapped = ["sweep", "muon head.lr=1e-6", "muon", *command[4:], "--json"]  # the same runs, with another baseline
    fast, _ = json.loads(speedrun(*swapped)[1])
    curves = [logged_losses(tmp_path / f"muon/seed-{seed}.txt") for seed in (0, 1)]
    reached = [2 - 2 * gap / (curve[0] - curve[2]) for gap, curve in zip(gaps, curves, strict=True)]
    assert fast["steps_to_reach"] == pytest.approx(sum(reached) / 2) and fast["seconds_to_reach"] > 0
    status, table, told = speedrun(*command)
    assert "never" in table and "step 2.0 ± 0.0" in table
    assert (status, told) == (0, f"Picture: {tmp_path / 'sweep.png'}\n")
    assert f"{slow['difference']:+.5f} ± {slow['interval']:.5f}" in table

    folders = [base["folder"], slow["folder"], base["folder"]]
    assert speedrun("rank", *folders) == (0, table, "")
    saved = Attempt.open(other := Path(slow["folder"]))
    spoilt = {"different seeds": {"rounds": [[0, 1, 2]]}, "attempt --out": {"outcomes": {}}}
    for message, change in (spoilt | {"on different data": {"checksums": ["0", "0"]}}).items():
        replace(saved, **change).save()
        assert message in speedrun("rank", *folders)[2]
    replace(saved, steps=4).save()
    said = speedrun("rank", *folders)[1]
    assert "differ in length from the baseline's (4 steps against 2)" in said and "worse" not in said
    replace(saved, results={}).save()
    (other / "seed-0.txt").write_text((other / "seed-0.txt").read_text().replace("/short' ", "/other' "))
    assert "cannot be compared: data is" in speedrun("rank", *folders)[2]
    (other / "seed-1.txt").unlink()
    assert all("seed-1.txt is missing" in speedrun(*again)[2] for again in (["rank", *folders], command))


def test_a_run_reaches_a_loss_between_two_validations_or_from_the_start(tmp_path):
    [run] = read_runs(write_logs(tmp_path, log(lines(3.0, pace=2))) / "0.txt")
    assert crossing(run, 3.02) == pytest.approx((300, 600))
    assert (crossing(run, 11), crossing(run, 2.9)) == ((0, 0), None)


def test_the_variants_of_a_sweep():
    grid = grid_points(["a=1, Ramp(0, 1, end=2)", "b*=3,4"])
    assert grid == [(a, b) for a in ("a=1", "a=Ramp(0, 1, end=2)") for b in ("b*=3", "b*=4")]
    assert read_variant("my a=b/idea.py a*=2 b=Ramp(0, 1, end=2)") == (
        "my a=b/idea.py",
        ("a*=2", "b=Ramp(0, 1, end=2)"),
    )
    assert [read_variant(text) for text in ("my a=b/idea.py", "muon  a=1")] == [
        ("my a=b/idea.py", ()),
        ("muon", ("a=1",)),
    ]
    stages = ["Nesterov", "Soap", "ContraToSoft", "Aspect", "NorMuon", "Floor"]
    assert ablations(load_recipe("contra-soft"), []) == [(f"hidden.{stage}=off",) for stage in stages]
    names = ["m a=1/2", "m a=1*2", "m a*=2", "m a=2", "../m $x"]
    assert len({variant_folder(name) for name in names}) == 5 and not any("/" in variant_folder(name) for name in names)
