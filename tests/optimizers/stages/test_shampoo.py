"""Shampoo's inverse root."""

import pytest
import torch
from helpers import distance, with_spectrum
from reference.tf32 import Tf32
from torch.testing import assert_close

from benchmarks.plain_best import PLAIN_BEST
from optimizers import Clock, load_recipe
from optimizers.matrices import tf32_allowed
from optimizers.stages import shampoo


def test_the_root_has_exactly_its_rounds():
    square = torch.diag(torch.logspace(0, -9, 64, dtype=torch.float64))[None]
    x, plain = torch.eye(64, dtype=torch.float64)[None], PLAIN_BEST["frontier"](torch.nn.Identity())
    for plain.t, rounds in ((1449, 8), (1450, 10)):
        for backend in ("float32", "eigen"):
            assert (
                distance(shampoo.inverse_fourth_root(square, x, rounds, 0.01, backend)[0], plain.root(square[0], x[0]))
                < 1e-12
            )
    stage = load_recipe("frontier").groups["blocks.*.*.weight"].stages[4]
    assert [stage.rounds.at(Clock(t, 2450, 2450)) for t in (1449, 1450)] == [8, 10]


@pytest.mark.parametrize("precision", ["none", "ieee", "tf32"])
def test_tf32_is_allowed_for_the_large_sides_products_only(monkeypatch, graphs, request, precision):
    seen, matmul = [], torch.backends.cuda.matmul
    matmul.fp32_precision = precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", "none"))
    product = torch.Tensor.__matmul__
    square, x = torch.eye(6)[None] + 0.1, torch.randn(1, 6, 3)
    wanted = shampoo.inverse_fourth_root(square, x, 8, 0.01, "float32")
    monkeypatch.setattr(shampoo, "TF32_ABOVE", 5)
    compiled = torch.compile(shampoo.inverse_fourth_root, fullgraph=True)
    assert_close(compiled(square, x, 8, 0.01, "float32"), wanted)
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda *pair: seen.append(matmul.fp32_precision) or product(*pair))
    shampoo.inverse_fourth_root(square, x, 8, 0.01, "float32")
    assert seen == ["tf32"] * 40 and matmul.fp32_precision == precision


def root_as_published(p, x, rounds):
    for index in range(rounds):
        a, b, c = shampoo.ROOT_ROUNDS[min(index, 3)]
        z = a / 1.0001 * torch.eye(len(p)) + b / 1.0001**5 * p + c / 1.0001**9 * (p @ p)
        x, p = z @ x, (z @ ((z @ p) @ z)) @ z
    return x


@pytest.mark.parametrize("rounding", [None, "nearest"])
@pytest.mark.parametrize(("decades", "rank"), [(1, 192), (8, 192), (3, 20), (0, 1)])
def test_four_products_a_round_are_as_exact_as_the_published_five(rounding, decades, rank):
    values = torch.logspace(0, -decades, 192, dtype=torch.float64) * (torch.arange(192) < rank)
    x, basis, _ = with_spectrum(192, 192, values.sqrt())
    p = basis * (values + 0.01 * values.mean()) @ basis.T
    exact = root_as_published(p := p / p.norm(), x, 10)
    with Tf32(rounding), tf32_allowed():
        published = root_as_published(p.float(), x.float(), 10)
        ours = shampoo.iterate_root(p.float(), x.float(), 10, torch.matmul, torch.eye(192))
    assert distance(ours, exact) < 1.5 * distance(published, exact) + 1e-6
