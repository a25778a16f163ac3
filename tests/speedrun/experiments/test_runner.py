"""Seeds that fail, and runs side by side."""

import json
import os
import shutil

import pytest
from helpers import short_text, speedrun
from sample_logs import verify

from speedrun.experiments import runner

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


@pytest.mark.parametrize(
    ("visible", "ranks", "runs", "wanted"),
    [(None, 8, 5, ["0,1,2,3,4,5,6,7"]), (None, 2, 3, ["0,1", "2,3", "4,5"]), ("7,GPU-a,5", 1, 9, ["7", "GPU-a", "5"])],
)
def test_runs_share_out_the_gpus(monkeypatch, visible, ranks, runs, wanted):
    monkeypatch.setattr(runner, "count_processors", lambda _: 3 if visible else 8)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in runner.make_slots("cuda", ranks, runs)] == wanted
