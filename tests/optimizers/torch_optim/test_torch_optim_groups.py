"""The settings of a parameter group are checked when the optimizer is built."""

import pytest
from helpers import (
    toy_model,
)

from optimizers import ContraMuon, ContraSoftMuon, HTMuon, Muon, NewtonMuon, SoftMuon


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Muon, {"lr": -1}, "lr must be"),
        (Muon, {"lr": float("nan")}, "lr must be"),
        (Muon, {"momentum": 1}, "momentum must be"),
        (Muon, {"adjust_lr_fn": "rms"}, "adjust_lr_fn"),
        (Muon, {"ns_coefficients": (1, 2)}, "three numbers"),
        (Muon, {"adamw_betas": (0.9, 1)}, "betas"),
        (Muon, {"routes": {"blocs.*": "adamw"}}, "matches the name of no parameter"),
        (Muon, {"routes": {"blocks.*": "adam"}}, "must be 'adamw', 'muon'"),
        (Muon, {"routes": {"blocks.*": {"lrr": 1}}}, "'lrr'"),
        (Muon, {"routes": {"proj.bias": "muon"}}, r"proj\.bias has the shape \[37\] and is no matrix"),
        (ContraMuon, {"contra": 0}, "contra must be"),
        (ContraMuon, {"contra": 1.5}, "contra must be"),
        (SoftMuon, {"power": 1}, "power must be"),
        (SoftMuon, {"power": 0.5, "weights": [1]}, "one of"),
        (SoftMuon, {"weights": [0.1] * 14}, "14 weights"),
        (ContraSoftMuon, {"steps": 0}, "steps must be"),
        (HTMuon, {"method": "ns", "power": 0.3}, "square roots"),
        (HTMuon, {"method": "qr"}, "method must be"),
        (NewtonMuon, {"period": 0}, "period must be"),
        (NewtonMuon, {"blocks": 5}, "16 inputs of blocks.0.attn.q.weight"),
        (NewtonMuon, {"routes": {"*": "adamw"}}, "plain Muon"),
    ],
)
def test_bad_arguments_are_refused_at_once(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(toy_model(num_layers=1), **options)
