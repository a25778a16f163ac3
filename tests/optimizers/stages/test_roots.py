"""A GPU's route to inverse powers, against the exact ones."""

import pytest
import torch
from helpers import distance, with_spectrum
from reference.tf32 import Tf32

from optimizers.stages import roots

POWERS, SIDE = (0.5, 0.125, 0.25, 1), 160
PLACES = torch.arange(1, SIDE + 1, dtype=torch.float64)
SPECTRA = {
    "flat": PLACES**0,
    "falling": 1 / PLACES,
    "steep": PLACES**-3,
    "low rank": (PLACES <= 20) / PLACES,
    "rank one": (PLACES == 1).double(),
    "zero": 0 * PLACES,
}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(roots, "prefers_products", lambda _: True)


@pytest.mark.parametrize(("rounding", "tolerance"), [(None, 1e-3), ("nearest", 4e-3), ("down", 4e-3)])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_products_give_the_powers_with_no_decomposition(spectrum, rounding, tolerance, monkeypatch):
    values = SPECTRA[spectrum] / SPECTRA[spectrum].mean().clamp(min=1e-30)
    _, basis, other = with_spectrum(SIDE, SIDE, values)
    covariance = (basis * values @ basis.T).float()
    as_published = roots.powers_by_eigenvalues(covariance, POWERS, 0.001)
    monkeypatch.delattr(torch.linalg, "eigh")
    with Tf32(rounding):
        found = roots.inverse_powers(covariance[None, None], POWERS, 0.001)
    wanted = [basis * (values + 0.001) ** -power @ basis.T for power in POWERS]
    for one, other, exact in zip(found, as_published, wanted, strict=True):  # float32 limits the worst spectra
        assert distance(one[0, 0], exact) < max(tolerance, distance(other, exact))
    grad = other * (values + 1e-9).sqrt() @ basis.T  # a real one lies where the whitening is weakest
    assert distance(grad @ found[0][0, 0].double(), grad @ wanted[0]) < 2 * tolerance
    assert torch.backends.cuda.matmul.fp32_precision != "tf32"


@pytest.mark.parametrize("powers", [(0.5, 0.25), (0.3, 2)])
def test_a_negative_eigenvalue_or_another_power_is_left_to_the_eigenvalues(powers):
    values = torch.tensor([[2.0, 1.0, -0.01], [1.5, 1.0, 0.5]])
    found = roots.inverse_powers(values.diag_embed()[None], powers, 0.001)
    for one, power in zip(found, powers, strict=True):
        torch.testing.assert_close(one[0], ((values.clamp(min=0) + 0.001) ** -power).diag_embed(), rtol=3e-4, atol=0)
