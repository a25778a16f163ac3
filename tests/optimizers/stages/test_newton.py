"""Newton-Muon's preconditioner."""

import pytest
import torch

from optimizers import Newton


def test_a_failed_cholesky_skips_only_that_refresh():
    stage = Newton(period=1)
    state = stage.init_state(torch.zeros(3, 2, 4))
    rank_one, broken = torch.ones(4, 4), -torch.eye(4)
    with pytest.warns(UserWarning, match="Cholesky"):
        stage.absorb(torch.stack([rank_one, broken, broken * torch.nan])[:, None], state)
    covariance = 0.95 * 0.001 * torch.eye(4) + 0.05 * rank_one
    inverse = torch.linalg.inv(covariance + (0.2 * covariance.trace() / 4 + 1e-8) * torch.eye(4))
    torch.testing.assert_close(state["inverse_covariance"][:, 0], torch.stack([inverse, torch.eye(4), torch.eye(4)]))
    torch.testing.assert_close(state["covariance"][1:, 0], 0.001 * torch.eye(4).expand(2, 4, 4))
