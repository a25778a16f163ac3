"""The examples, and the pictures of `speedrun spectrum`."""

import re
import runpy
import sys

import pytest
import torch
from helpers import ROOT, speedrun

from optimizers import load_recipe
from speedrun.spectrum import SIGMA, recipe_curves


def run_example(name, *arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(ROOT / "examples" / name)), capsys.readouterr().out


@pytest.mark.long
def test_gpt2_trains_under_the_trainer_of_transformers(monkeypatch, capsys):
    names, printed = run_example("gpt2_trainer.py", "32", monkeypatch=monkeypatch, capsys=capsys)
    assert float(re.search(r"validation loss: (\S+)", printed)[1]) < 3.2  # from ln 256 = 5.5
    assert "transformer.h.0.attn.c_attn.weight: NewtonMuon, 3 of 64×64, transposed" in printed
    assert "transformer.h.0.mlp.c_proj.weight: NewtonMuon, 64×256, transposed, covariance in 4 blocks" in printed
    assert "transformer.wte.weight: AdamW" in printed
    covariance = names["optimizer"].state[names["model"].transformer.h[0].mlp.c_fc.weight]["covariance"]
    assert covariance.shape == (64, 64)
    assert covariance.diagonal().mean() == pytest.approx(1 - 0.95**4, rel=0.15)  # four refreshes, after a LayerNorm


def test_the_convolutional_network_learns(monkeypatch, capsys):
    printed = run_example("convnet.py", monkeypatch=monkeypatch, capsys=capsys)[1]
    assert float(re.search(r"accuracy: (\S+)", printed)[1]) > 0.9


@pytest.mark.parametrize("what", ["methods", "iterates", "sums", "fit", "shares", "soap-muon"])
def test_each_picture_is_drawn(what, tmp_path):
    assert speedrun("spectrum", what, "-o", tmp_path / "a.svg")[0] == 0
    assert (tmp_path / "a.svg").read_text().count("<path") > 20


@pytest.mark.parametrize("arguments", [["adamw"], ["itrates"], ["--power", "1"], ["--contra", "0"], ["--set", "a=1"]])
def test_pictures_that_cannot_be_drawn_are_refused(arguments, tmp_path):
    status, _, errors = speedrun("spectrum", *arguments, "-o", tmp_path / "a.svg")
    assert status == 2 and errors.startswith("error:") and not any(tmp_path.iterdir())


def test_a_recipes_curve_follows_its_schedule():
    first, *_, last = (curve[SIGMA > 0.01] for curve in recipe_curves(load_recipe("contra-soft")).values())
    assert torch.all(first.diff() < 1e-6) and first[-1] < 0.95 * first[0]  # Contra damps the top
    assert last[0] < 0.8 * last[-1]  # Soft lifts it
