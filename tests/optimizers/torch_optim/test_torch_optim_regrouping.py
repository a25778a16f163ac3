"""A saved state keeps its routing."""

import copy

import pytest
import torch
from torch import nn

from optimizers import Muon, NewtonMuon, RecipeError


def take_steps(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        model(torch.randn(5, 4, generator=torch.Generator().manual_seed(seed))).square().sum().backward()
        optimizer.step()


def layers(*widths):
    torch.manual_seed(0)
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


@pytest.mark.parametrize("kind", [Muon, NewtonMuon])
@pytest.mark.parametrize("routes", [{}, {"1.weight": {"split": 1}}])
def test_a_head_that_was_saved_among_the_matrices_goes_on_as_one(kind, routes):
    model = layers(4, 6, 6, 3)
    old = kind(model, lr=0.03, routes={"2.weight": "muon"})
    take_steps(model, old, range(3))
    new = kind(twin := copy.deepcopy(model), routes=routes)
    with pytest.warns(UserWarning, match=r"stepped 2\.weight as matrices"):
        new.load_state_dict(old.state_dict())
    take_steps(model, old, range(3, 12))
    take_steps(twin, new, range(3, 12))
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


def test_a_state_that_fits_in_two_ways_is_refused_and_changes_nothing():
    model = layers(4, 6, 6, 6)
    take_steps(model, old := Muon(model), range(1))
    new = Muon(model, routes={"1.weight": "adamw"})
    before = [list(map(id, group["params"])) for group in new.param_groups]
    saved = old.state_dict()
    for group in saved["param_groups"]:  # with no state, nothing tells the two square matrices apart
        saved["state"] = {at: state for at, state in saved["state"].items() if at not in group["params"]}
    with pytest.raises(RecipeError, match="groups differ"):
        new.load_state_dict(saved)
    assert [list(map(id, group["params"])) for group in new.param_groups] == before and not new.state
