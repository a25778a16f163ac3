"""The settings of a parameter group: their checks, and what schedulers do to them."""

import pytest
import torch
from helpers import toy_model, train_steps
from torch import nn
from torch.optim import lr_scheduler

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


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_muon": False}, "Did you mean 'adamw'"),
        ({"algorithm": "adamw"}, "Did you mean 'adamw'"),
        ({"mu": 0.9}, "Did you mean 'momentum'"),
        ({"adamw_lr": 0.1}, "Did you mean 'lr'"),
        ({"weight_decy": 0}, "Did you mean 'weight_decay'"),
        ({"maximize": True}, "'maximize'"),
        ({"contra": 0.5}, "'contra'"),
        ({"betas": (0.8, 0.9)}, "'betas', which has no effect"),
        ({"adamw": True, "momentum": 0.5}, "'momentum', which has no effect"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(keys, message):
    first, second = (nn.Parameter(torch.ones(2, 2)) for _ in range(2))
    optimizer = Muon([{"params": [first], "name": "hidden", "initial_lr": 0.1, "_own": 1}])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [second], **keys})
    assert len(optimizer.param_groups) == len(Muon(optimizer.param_groups).param_groups) == 1


def rates_under(schedule, **options):
    """For each of ten steps, the rates that the matrices and AdamW have taken."""
    model = toy_model(num_layers=1)
    optimizer, rates = Muon(model, **options), []
    scheduler = schedule(optimizer)
    for step in range(10):
        train_steps(model, optimizer, [step])
        rates.append([float(bound.lr) for bound in optimizer.plan.groups])
        if step < 9:
            scheduler.step()
    return torch.tensor(rates).T


@pytest.mark.parametrize(
    ("max_lr", "options", "peak"),
    [(0.02, {}, 0.001), (0.02, {"lr": 0.02, "adamw_lr": 0.004}, 0.004), ([0.02, 0.005], {}, 0.005)],
)
def test_one_cycle_takes_adamw_to_its_own_peak(max_lr, options, peak):
    matrices, adamw = rates_under(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, max_lr, 10), **options)
    assert matrices.max() == pytest.approx(0.02)
    torch.testing.assert_close(adamw, matrices * peak / 0.02, rtol=1e-5, atol=0)


def test_any_other_rate_for_all_groups_is_cut_off_for_adamw():
    with pytest.warns(UserWarning, match="AdamW was given the matrices' lr"):
        matrices, adamw = rates_under(lambda optimizer: lr_scheduler.CyclicLR(optimizer, 1e-4, 0.02, 4))
    assert matrices.max() == pytest.approx(0.02) and adamw.equal(matrices.clamp(max=0.001))


def test_a_route_may_cover_matrices_and_vectors_with_a_setting_for_one_kind():
    optimizer = Muon(toy_model(num_layers=1), routes={"blocks.*": {"momentum": 0.5, "betas": (0.5, 0.5)}})
    matrices, vectors = optimizer.param_groups[-2:]
    assert (matrices["adamw"], matrices["momentum"], vectors["adamw"], vectors["betas"]) == (
        False,
        0.5,
        True,
        (0.5, 0.5),
    )


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_one_cycle_is_scaled_even_if_a_grad_scaler_skipped_the_first_steps():
    model = toy_model(num_layers=1)
    lr_scheduler.OneCycleLR(optimizer := Muon(model), 0.02, 10).step()
    train_steps(model, optimizer, [0])
    matrices, adamw = optimizer.param_groups
    assert (adamw["lr"], adamw["max_lr"]) == pytest.approx((matrices["lr"] / 20, 0.001))
