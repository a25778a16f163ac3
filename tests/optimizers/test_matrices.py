"""Products and norms against float64."""

import pytest
import torch
from helpers import distance

from optimizers.matrices import frobenius, gram, lerp_to_gram_, schatten4


@pytest.mark.parametrize("shape", [(2, 5, 9), (2, 385, 40), (1, 700, 450), (1, 450, 700)])
def test_products_and_norms(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    values = torch.linalg.svdvals(x.double())
    assert distance(gram(x), x.double() @ x.double().mT) < 1e-6
    mean = torch.ones_like(gram(x))
    lerp_to_gram_(mean, x, 0.25)
    assert distance(mean, 0.75 + 0.25 * x.double() @ x.double().mT) < 1e-6
    assert distance(frobenius(x).flatten(), values.norm(2, dim=-1)) < 1e-6
    assert distance(schatten4(x).flatten(), values.norm(4, dim=-1)) < 1e-6


@pytest.mark.parametrize("scale", [0, 1e-13, 1, 1e10, 1e16])
def test_the_schatten_4_norm_of_a_huge_or_tiny_matrix(scale):
    x = scale * torch.randn(1, 24, 24, generator=torch.Generator().manual_seed(0))
    wanted = torch.linalg.svdvals(x.double()).pow(4).sum() ** 0.25
    assert float(schatten4(x)) == pytest.approx(float(wanted), rel=1e-5, abs=0)
