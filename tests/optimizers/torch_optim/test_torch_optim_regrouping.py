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


def with_heads(*names):
    heads = {name: nn.Linear(6, 9, bias=False) for name in names}
    model = nn.ModuleDict({"body": nn.Linear(6, 6, bias=False), **heads})
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    old = Muon(model, routes={f"{names[0]}.weight": "muon", f"{names[1]}.weight": "adamw"})
    old.step()
    return model, old, Muon(model, routes={f"{name}.weight": "adamw" for name in names})


def test_of_numbered_heads_of_one_shape_the_last_had_adamw():
    model, old, new = with_heads("head0", "head1")
    with pytest.warns(UserWarning, match=r"stepped head0\.weight as matrices"):
        new.load_state_dict(old.state_dict())
    for parameter in model.parameters():
        torch.testing.assert_close(new.state[parameter], old.state[parameter])


def test_a_state_that_fits_in_two_ways_is_refused_and_changes_nothing():
    _, old, new = with_heads("left", "right")
    before = [list(map(id, group["params"])) for group in new.param_groups]
    with pytest.raises(RecipeError, match="groups differ"):
        new.load_state_dict(old.state_dict())
    assert [list(map(id, group["params"])) for group in new.param_groups] == before and not new.state
