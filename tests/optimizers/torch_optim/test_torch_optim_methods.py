"""The classes against the SVD and against torch.optim.Muon."""

import math

import pytest
import torch
from helpers import distance, update_of, with_spectrum
from torch import nn

from optimizers import NS12, ContraMuon, ContraSoftMuon, HTMuon, Muon, SoftMuon, fit_weights, power_weights

SHAPES = [(48, 48), (96, 24), (24, 96), (200, 130)]


def iterates(x, a=2, b=-1.5, c=0.5, count=12):
    return [x, *(x := a * x + b * x**3 + c * x**5 for _ in range(count))]


FORMULAS = {
    "muon": (Muon, {}, lambda s: iterates(s / s.norm(), 3.4445, -4.775, 2.0315, 5)[-1]),
    "contra": (ContraMuon, {}, lambda s: 1.25 - 0.25 * s),
    "contra-1": (ContraMuon, {"contra": 1}, lambda s: 2 - s),
    "soft": (SoftMuon, {}, lambda s: s**0.1),
    "soft-0.9": (SoftMuon, {"power": 0.9}, lambda s: s**0.9),
    "weights": (SoftMuon, {"weights": [0.5, 0, 0.5]}, lambda s: (s + iterates(s)[2]) / 2),
    "curve": (SoftMuon, {"curve": lambda s: 1.1 * s / (s + 0.1)}, lambda s: 1.1 * s / (s + 0.1)),
    "ht-svd": (HTMuon, {"power": 0.3}, lambda s: s**0.3),
    "ht-ns": (HTMuon, {"method": "ns"}, lambda s: s**0.125),
    "ht-ns-0.5": (HTMuon, {"method": "ns", "power": 0.5}, lambda s: s**0.5),
}


@pytest.mark.parametrize("backend", ["float32", "eigen"])
@pytest.mark.parametrize("method", FORMULAS)
def test_singular_values_follow_the_formula(method, backend):
    kind, options, formula = FORMULAS[method]
    for rows, columns in SHAPES:
        count = min(rows, columns)
        for values in (torch.logspace(0, -3, count).double(), torch.linspace(1, 0.001, count).double()):
            matrix, left, right = with_spectrum(rows, columns, values)
            found = update_of(kind, matrix.float(), backend=backend, **options) / max(1, rows / columns) ** 0.5
            wanted = formula(values)
            assert torch.linalg.matrix_norm(found - left * wanted @ right.T, 2) < 0.01 * wanted.max()


@pytest.mark.parametrize("scale", [0, 1e-9, 1e9])
@pytest.mark.parametrize("shape", [(40, 12), (12, 40)])
def test_the_iterated_roots_are_the_same_on_eigenvalues_even_of_low_rank(shape, scale):
    values = torch.cat([torch.logspace(0, -5, 10), torch.zeros(2)]).double()
    matrix = with_spectrum(*shape, scale * values)[0].float()
    wanted = update_of(HTMuon, matrix.double(), method="ns", backend="float32")
    assert (update_of(HTMuon, matrix, method="ns", backend="eigen") - wanted).norm() <= 1e-3 * wanted.norm()


@pytest.mark.parametrize("power", [0.001, 0.05, 0.1, 0.125, 0.25, 0.4, 0.5, 0.6, 0.75, 0.99])
def test_fitted_weights_are_a_mean_within_a_thousandth_of_the_power(power):
    weights, values = power_weights(power), torch.logspace(0, -3, 20011, dtype=torch.float64)
    assert len(weights) == 13 and min(weights) >= 0 and math.isclose(sum(weights), 1)
    assert (sum(w * x for w, x in zip(weights, iterates(values), strict=True)) - values**power).abs().max() < 0.001


def test_a_curve_may_be_written_with_any_library_and_a_poor_fit_is_reported():
    for curve in (math.sqrt, torch.sqrt):
        assert fit_weights(curve) == pytest.approx(power_weights(0.5, NS12))
    with pytest.warns(UserWarning, match="0.250 off this curve"):
        SoftMuon([nn.Parameter(torch.ones(2, 2))], curve=lambda s: s**2)


def test_the_schedule_goes_from_contra_through_muon_to_soft():
    values = torch.logspace(0, -3, 16).double()
    matrix, left, right = with_spectrum(16, 16, values)
    weight = nn.Parameter(torch.zeros(16, 16))
    optimizer = ContraSoftMuon([weight], lr=1, weight_decay=0, steps=100, contra=0.5, power=0.25)
    wanted = {0: 1.5 - 0.5 * values, 33: 1.25 - 0.25 * values, 66: 1, 82: 1, 89: (1 + values**0.25) / 2}
    wanted |= dict.fromkeys((96, 104), values**0.25)
    for step in range(105):
        weight.data, weight.grad = torch.zeros(16, 16), matrix.float()
        optimizer.step()
        if step in wanted:
            assert (-left.T @ weight.detach().double() @ right).diagonal().sub(wanted[step]).abs().max() < 0.005, step


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": torch.tensor([0.02]), "nesterov": False, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_coefficients": (2, -1.5, 0.5), "ns_steps": 3, "weight_decay": 2.0, "eps": 5.0},
    ],
)
def test_muon_gives_the_results_of_torchs_own(options):
    torch.manual_seed(0)
    starts = [torch.randn(shape) for shape in [(32, 32), (32, 32), (64, 16), (16, 64), (1, 8)]]
    ours, theirs = ([nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    optimizers = [Muon(ours, **options), torch.optim.Muon(theirs, **options)]
    assert optimizers[1].defaults.items() <= optimizers[0].defaults.items()
    for step in range(6):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        if step == 3:  # its checkpoints load too
            optimizers[0] = Muon(ours)
            optimizers[0].load_state_dict(optimizers[1].state_dict())
        for optimizer in optimizers:
            optimizer.step()
    for one, other, start in zip(ours, theirs, starts, strict=True):
        assert distance(one.detach() - start, other.detach() - start) < 0.03
