"""From a recipe file to a record, with real processes and real signals."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT, documented_recipe, logged_losses, run_alone, short_text, speedrun
from sample_logs import lines, log, verify, write_logs

from optimizers import load_recipe
from speedrun.experiments.attempt import Attempt
from speedrun.experiments.sweep import ablations, crossing, grid_points, read_variant, variant_folder
from speedrun.logs.reading import read_runs

TINY = ["--device=cpu", "--preset=tiny"]

FICKLE_RECIPE = """
import torch
from optimizers import *

def init(model):
    default_init(model)
    if torch.initial_seed() == 1:
        model.embed.weight.data.fill_(torch.nan)
    if torch.initial_seed() >= 2:
        raise RuntimeError("a bug")

RECIPE = Recipe(steps=2, init=init, groups={"*": Group([Adam(0.8, 0.9)], lr=0.01)})
"""


def manifest(folder):
    return json.loads((folder / "attempt.json").read_text())


def interrupt(command, folder, running, number, after=""):
    """Send a signal once the log of the try `running` holds the text `after`."""
    command = [sys.executable, "-m", "speedrun", *map(str, command)]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}) as process:
        while not any(after in path.read_text() for path in folder.glob(f"work/{running}/logs/*.txt")):
            assert process.poll() is None
            time.sleep(0.02)
        assert speedrun("attempt", "--out", folder)[2].startswith("error: another process")
        process.send_signal(number)
    return process.returncode


@pytest.mark.long
def test_the_whole_way(tmp_path, monkeypatch):
    (home := tmp_path / "mes idées").mkdir()
    monkeypatch.chdir(home)
    (home / "idea.py").write_text(documented_recipe())
    out, options = home / "try 1", [*TINY, "--steps=8", "--nproc-per-node=2"]
    command = ["attempt", "idea.py", "--seeds=2", "--out", out, "--set", "hidden.lr=0.03", *options]

    assert interrupt(command, out, "seed-0-try-1", signal.SIGINT) == 130
    assert (manifest(out)["rounds"], manifest(out)["outcomes"]) == ([[0, 1]], {})
    assert interrupt(command, out, "seed-1-try-1", signal.SIGKILL) == -9
    first = (out / "seed-0.txt").read_bytes()
    assert "yet to run seed 1" in verify(out)["refused"]
    (home / "idea.py").write_text(documented_recipe().replace("min=1", "min=2"))
    assert "other settings or code" in speedrun(*command)[2]
    status, said, _ = speedrun("attempt", "--out", out)
    assert status == 0 and (out / "seed-0.txt").read_bytes() == first
    assert manifest(out)["starts"] == {"0": 2, "1": 1}  # the run that outlived its launcher was kept

    losses = [logged_losses(out / f"seed-{seed}.txt") for seed in (0, 1)]
    report = verify(out, "--target=5")
    assert (report["status"], report["losses"]) == (0, [one[8] for one in losses]) and report["not_the_benchmark"]
    assert f"mean {report['mean']:.5f}" in said and losses[0] != losses[1]

    (home / "idea.py").write_text(documented_recipe())
    last = out / "seed-1.txt"
    assert speedrun("bundle", "idea.py", "--seed=1", "--set=hidden.lr=0.03", *options[:-1]) == speedrun("extract", last)
    compared = json.loads(speedrun("compare", out, last, "--json")[1])
    assert compared["statistic"] == pytest.approx((losses[1][8] - report["mean"]) / 1.5**0.5)

    assert "--not-benchmark" in speedrun("submit", out, "--name=idea")[2] and not (home / "records").exists()
    assert speedrun("submit", out, "--name=idea", "--not-benchmark")[0] == 0
    [record] = home.glob("records/not_the_benchmark/*_idea")
    assert all("NOT THE BENCHMARK" in (record / name).read_text() for name in ("README.md", "row.md"))
    assert verify(record)["losses"] == report["losses"]
    again = run_alone(speedrun("extract", record / "seed-0.txt")[1], tmp_path / "elsewhere")
    assert logged_losses(again) == losses[0]


READING_RECIPE = """
import json
from optimizers import *
from optimizers.recipes.common import with_newton

GAIN = json.load(open("config.json"))

class Gain(Stage):
    def direction(self, update, step):
        return update * GAIN

hidden = Group([Nesterov(), Soap(period=3), Spectral(), Gain()], lr=0.02)
groups = {"blocks.*.weight": hidden, "*": Group([Adam(0.8, 0.9)], lr=0.01)}
RECIPE = with_newton(Recipe(steps=14, init=default_init, groups=groups, validated_finely_from=1), period=2)
"""


@pytest.mark.long
def test_an_interrupted_run_goes_on_from_its_checkpoint_and_all_seeds_read_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("idea.py").write_text(READING_RECIPE)
    (config := Path("config.json")).write_text("1")
    out, data = tmp_path / "a", short_text(tmp_path)
    command = ["attempt", "idea.py", "--seeds=1", "--out", out, *TINY, data, "--steps=14", "--nproc-per-node=1"]
    assert interrupt(command, out, "seed-0-try-1", signal.SIGTERM, after="step:0/14 val") == 143
    [checkpoint] = out.glob("work/seed-0-checkpoint/*.pt")

    for path in (config, tmp_path / "short/t_train_1.bin"):
        content = path.read_bytes()
        path.write_bytes(b"2" if path == config else content[:-2] + b"\1\0")
        assert all(
            f"{path.name} is not as it was" in speedrun(*again)[2] for again in (command, ["attempt", "--out=a"])
        )
        path.write_bytes(content)
    assert speedrun("attempt", "--out=a")[0] == 0 and not checkpoint.parent.exists()
    text, resumed = (log := out / "seed-0.txt").read_text(), logged_losses(log)
    assert f"Resumed after step {int(checkpoint.stem[5:])} " in text and not verify(out)["warnings"][1:]

    log.write_text(text, newline="\r\n")
    assert "refused" not in verify(out)
    log.write_text(text.replace(f"val_loss:{resumed[14]:.5f}", "val_loss:1.00000"))
    for reader in (["verify", out], ["rank", out], ["submit", out, "--name=x", "--not-benchmark"], command):
        assert "has been edited" in speedrun(*reader)[2]
    log.unlink()
    assert "seed-0.txt is missing" in speedrun(*command)[2]
    assert speedrun(*command, "--retry-crashed")[0] == 0 and logged_losses(log) == resumed  # this time unbroken


@pytest.mark.long
def test_runs_that_fail_stay_on_the_list(tmp_path, monkeypatch):
    (tmp_path / "idea.py").write_text(FICKLE_RECIPE)
    out = tmp_path / "a"
    command = ["attempt", tmp_path / "idea.py", "--out", out, *TINY, short_text(tmp_path), "--steps=2"]
    command += ["--nproc-per-node=1"]
    monkeypatch.setattr(runner, "count_processors", lambda _: 3)
    status, said, told = speedrun(*command, "--seeds=3")
    assert status == 1 and "3 at a time" in told and "Seed 1 diverged" in said and "Seed 2 crashed" in said
    assert manifest(out)["outcomes"] == {"0": "finished", "1": "diverged", "2": "crashed"}
    assert "a bug" in (out / "work/seed-2-try-1/console.out").read_text()
    assert speedrun(*command, "--seeds=3")[0] == 1 and set(manifest(out)["starts"].values()) == {1}
    assert "no log of seed 2" in verify(out)["refused"]
    assert "none may be dropped" in speedrun(*command, "--seeds=1")[2]
    assert "may be left out" in speedrun("submit", out, "--name=x", "--not-benchmark")[2]
    assert speedrun(*command, "--retry-crashed")[0] == 1 and manifest(out)["starts"] == {"0": 1, "1": 1, "2": 2}

    shutil.rmtree(out)
    monkeypatch.setattr(runner, "MOST_CRASHES", 1)
    monkeypatch.setattr(runner, "count_processors", lambda _: 1)
    assert speedrun(*command, "--seeds=9", "--first-seed=2")[0] == 1 and manifest(out)["starts"] == {"2": 1}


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
    assert (status, told) == (0, "") and f"{slow['difference']:+.5f} ± {slow['interval']:.5f}" in table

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


@pytest.mark.parametrize(
    ("visible", "ranks", "runs", "wanted"),
    [(None, 8, 5, ["0,1,2,3,4,5,6,7"]), (None, 2, 3, ["0,1", "2,3", "4,5"]), ("7,GPU-a,5", 1, 9, ["7", "GPU-a", "5"])],
)
def test_runs_share_out_the_gpus(monkeypatch, visible, ranks, runs, wanted):
    monkeypatch.setattr(runner, "count_processors", lambda _: 3 if visible else 8)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in runner.make_slots("cuda", ranks, runs)] == wanted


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
