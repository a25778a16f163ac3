"""The examples."""

import re
import runpy
import sys

import pytest
from helpers import ROOT


def run_example(name, *arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(ROOT / "examples" / name)), capsys.readouterr().out


@pytest.mark.long
def test_gpt2_trains_under_the_trainer_of_transformers(monkeypatch, capsys):
    names, printed = run_example("gpt2_trainer.py", "32", monkeypatch=monkeypatch, capsys=capsys)
    assert float(re.search(r"validation loss: (\S+)", printed)[1]) < 3.2  # from ln 256 = 5.5
    assert "transformer.h.0.attn.c_attn.weight: NewtonMuon, 3 of 64×64, transposed" in printed
    assert "transformer.h.0.mlp.c_proj.weight: NewtonMuon, 64×256, transposed\n" in printed
    assert "transformer.wte.weight: AdamW" in printed
    covariance = names["optimizer"].state[names["model"].transformer.h[0].mlp.c_fc.weight]["covariance"]
    assert covariance.shape == (64, 64)
    assert covariance.diagonal().mean() == pytest.approx(1 - 0.5**4, rel=0.15)  # four refreshes, after a LayerNorm


def test_the_convolutional_network_learns(monkeypatch, capsys):
    printed = run_example("convnet.py", monkeypatch=monkeypatch, capsys=capsys)[1]
    assert float(re.search(r"accuracy: (\S+)", printed)[1]) > 0.9
