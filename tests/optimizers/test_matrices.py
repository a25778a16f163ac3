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
