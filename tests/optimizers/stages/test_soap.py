"""SOAP's statistics and bases."""

import pytest
import torch
from helpers import with_spectrum
from sample_stages import trained
from torch.testing import assert_close

from optimizers import Group, Newton, Recipe, Soap, build_optimizer, cpu
from optimizers.cpu import householder_q_by_panels
from optimizers.stages import decompositions
from optimizers.stages.decompositions import cholesky_q


def awkward_products(side):
    """Columns of every scale; a condition number of 1e6; low rank; and zero."""
    spread = with_spectrum(side, side, torch.logspace(0, -6, side, dtype=torch.float64))[0].float()
    plain = torch.randn(side, side, generator=torch.Generator().manual_seed(0))
    return torch.stack([plain * torch.logspace(8, -8, side), spread, plain[:, :3] @ plain[:3], 0 * plain])


@pytest.mark.parametrize("method", [cholesky_q, householder_q_by_panels])
def test_each_way_to_a_basis_gives_the_q_of_qr(method, monkeypatch):
    monkeypatch.setattr(cpu, "PANELS_ABOVE_SIDE", 299)
    monkeypatch.setattr(decompositions, "BAND_ROWS", 128)
    z = awkward_products(300)
    q = method(z.clone())
    assert_close(q.mT @ q, torch.eye(300).expand_as(q), atol=1e-4, rtol=0)
    assert ((q.mT @ z).tril(-1).norm(dim=1) <= 1e-5 * z.norm(dim=1)).all()
    assert_close((q[0] * torch.linalg.qr(z[0].double()).Q).sum(0).abs(), torch.ones(300).double(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("batched_up_to", [0, 768])
def test_two_rounds_of_cholesky_are_enough_unless_the_rank_is_exactly_low(batched_up_to, monkeypatch):
    monkeypatch.setattr(decompositions, "BATCHED_UP_TO_SIDE", batched_up_to)
    monkeypatch.setattr(decompositions, "BAND_ROWS", 128)
    again, householder_q = [], decompositions.householder_q
    monkeypatch.setattr(decompositions, "householder_q", lambda z: again.append(z) or householder_q(z))
    steep = with_spectrum(300, 300, torch.logspace(0, -12, 300, dtype=torch.float64))[0].float()
    z = torch.cat([steep[None], awkward_products(300)])
    q, exact = cholesky_q(z), torch.linalg.qr(z.double()).Q
    assert torch.equal(torch.cat(again), z[-1:])  # float32's rounding gives all the others full rank
    assert_close((q * exact).sum(1).abs()[:-1], torch.ones(4, 300).double(), atol=1e-5, rtol=0)


def test_after_newton_soap_learns_the_preconditioned_gradient():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3, bias=False)).double()
    optimizer = build_optimizer(Recipe(steps=2, init=print, groups={"*": Group([Newton(1), Soap(1)], lr=1)}), model)
    model(torch.randn(9, 4).double()).square().sum().backward()
    optimizer.step()
    state = optimizer.state_dict()["state"]["0.weight"]
    grad = model[0].weight.grad @ state["inverse_covariance"][0]
    assert_close(state["right_gram"], 0.1 * grad.T @ grad)


def test_a_failed_eigendecomposition_is_reported_and_survived(monkeypatch):
    def fail(_):
        raise torch.linalg.LinAlgError

    monkeypatch.setattr(torch.linalg, "eigh", fail)
    with pytest.warns(UserWarning, match="eigendecomposition failed"):
        model, _ = trained("contra-soft", 12)
    assert all(weight.isfinite().all() for weight in model.parameters())
