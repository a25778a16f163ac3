"""What works with PyTorch's optimizers works with ours: changes to the model, master copies and wrappers."""

import copy
import gc
import io
import pickle

import pytest
import torch
from helpers import CLASSES, assert_equal, update_of, weights_of
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from optimizers import Muon, NewtonMuon

both_routes = pytest.mark.parametrize("kind", [Muon, CLASSES["newton"]], ids=["muon", "newton"])


def network(linear=lambda outputs: nn.Linear(6, outputs)):
    torch.manual_seed(0)
    return nn.Sequential(linear(6), nn.ReLU(inplace=True), linear(6), nn.Tanh(), linear(3))


def train(model, optimizer, steps):
    for step in steps:
        inputs = torch.randn(16, 6, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(inputs.to(model[0].weight.dtype)).square().sum().backward()
        optimizer.step()


def test_a_master_copy_is_stepped_and_a_frozen_weight_is_not():
    torch.manual_seed(0)
    master, frozen, grad = torch.zeros(4, 6), torch.zeros(4, 6), torch.randn(4, 6)
    optimizer = Muon([master, frozen], lr=1, weight_decay=0, momentum=0)
    for given in (None, grad, None, grad):
        master.grad = given
        optimizer.step()
    assert_close(-master, 2 * update_of(Muon, grad))
    assert not frozen.any() and frozen not in optimizer.state


def widen(model):
    model[4].weight.data, model[4].bias.data = torch.ones(5, 6), torch.zeros(5)


CHANGES = {
    "double": nn.Module.double,
    "bf16": nn.Module.bfloat16,
    "frozen": lambda model: model[0].requires_grad_(False),
    "pruned": lambda model: prune.l1_unstructured(model[2], "weight", 0.3),
    "resized": widen,
    "wrapped": lambda model: model.__setitem__(2, nn.Sequential(model[2])),
}


@both_routes
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_model_may_change_between_building_the_optimizer_and_its_first_step(kind, change):
    early, late = network(), network()
    optimizers = [kind(early)]
    change(early), change(late)
    optimizers.append(kind(late))
    for model, optimizer in zip((early, late), optimizers, strict=True):
        train(model, optimizer, range(3))
    assert_equal(weights_of(early), weights_of(late))


@both_routes
def test_lazy_layers_and_parameters_that_a_wrapper_swaps_in(kind):
    plain, lazy, swapped = network(), network(nn.LazyLinear), network()
    runs = [(model, kind(model)) for model in (plain, lazy, swapped)]
    lazy(torch.ones(1, 6))
    lazy.load_state_dict(plain.state_dict())
    old = list(swapped.parameters())
    swapped.load_state_dict(weights_of(plain), assign=True)
    new = dict(zip(old, swapped.parameters(), strict=True))
    for group in runs[2][1].param_groups:
        group["params"] = [new[parameter] for parameter in group["params"]]
    for run in runs:
        train(*run, range(4))
        assert_equal(weights_of(run[0]), weights_of(plain))


@both_routes
def test_a_layer_that_is_replaced_is_left_alone(kind):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 1), nn.Linear(3, 2))
    optimizer, old, before = kind(model), model[0], weights_of(model)
    model[0] = nn.Identity()
    for _ in range(2):
        model(torch.randn(4, 2, 3)).square().sum().backward()
        optimizer.step()
    assert old.weight.equal(before["0.weight"]) and not model[1].weight.equal(before["1.weight"])


@both_routes
def test_what_a_wrapper_keeps_in_the_state_is_saved_and_loaded(kind):
    model = network()
    optimizer, weight = kind(model), model[0].weight
    kept = {"slow": weight.detach().half(), "count": 3, "phase": "ascent", "history": [torch.ones(2)], "none": None}
    optimizer.state[weight].update(kept)
    optimizer.state["lookahead"], optimizer.param_groups[0]["counter"] = {"k": 5}, 1
    train(model, optimizer, range(2))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = kind(other := copy.deepcopy(model))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for run in ((model, optimizer), (other, resumed)):
        train(*run, range(2, 4))
    assert_equal(weights_of(other), weights_of(model))
    found = resumed.state[other[0].weight]
    assert found["slow"].equal(kept["slow"]) and found["history"][0].equal(kept["history"][0])
    assert (found["count"], found["phase"], resumed.state["lookahead"]) == (3, "ascent", {"k": 5})


def test_copies_of_a_model_have_its_other_hooks_but_none_of_ours():
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(4, 2), "layers": network()})
    handle = model.layers[0].register_forward_hook(print)
    optimizer = NewtonMuon(model)
    assert b"optimizers" not in pickle.dumps(model)
    copied = copy.deepcopy(model)
    hooks = [
        one for layer in copied.modules() for key, one in vars(layer).items() if key.startswith("_forward") and one
    ]
    assert [list(one.values()) for one in hooks] == [[print]]
    handle.remove()
    assert len(model.layers[0]._forward_hooks) == 1
    del optimizer
    gc.collect()
    assert not model.layers[0]._forward_hooks


@pytest.mark.parametrize("clear", ["optimizer", "model"])
def test_zero_grad_may_come_between_the_forward_and_the_backward_pass(clear):
    model, inputs = network(), torch.randn(3, 8, 6)
    optimizer = NewtonMuon(model, period=1, beta=0)
    for batch in inputs:
        loss = model(batch).square().sum()
        (optimizer if clear == "optimizer" else model).zero_grad()
        loss.backward()
        optimizer.step()
        assert_close(optimizer.state[model[0].weight]["covariance"], batch.T @ batch / 8)


def test_in_place_residuals_double_backward_and_torch_func_pass_a_refresh():
    model = network()
    optimizer, inputs = NewtonMuon(model, period=1, beta=0), torch.randn(8, 6, requires_grad=True)
    with torch.autocast("cpu"):
        hidden = model[0](inputs).float()
        wanted = hidden.detach().clone()
        hidden += model[2](hidden)
    [slope] = torch.autograd.grad(hidden.square().sum(), inputs, create_graph=True)
    torch.func.jvp(model, (inputs,), (inputs,))
    (hidden.sum() + slope.square().sum()).backward()
    optimizer.step()
    assert_close(optimizer.state[model[2].weight]["covariance"], wanted.T @ wanted / 8)


def test_a_state_of_format_1_keeps_the_papers_order_its_blocks_and_its_layers():
    def start(**settings):
        torch.manual_seed(0)
        layers = [nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 2, 1), nn.Flatten(), nn.Linear(6, 24), nn.Linear(24, 6)]
        model = nn.Sequential(nn.Linear(6, 6), *layers, nn.Linear(6, 2))
        return model, NewtonMuon(model, **settings)

    model, optimizer = start(paper=True, period=2, linear_only=True)
    train(model, optimizer, range(3))
    saved = copy.deepcopy(optimizer.state_dict())
    for group in saved["param_groups"]:
        group |= {"format": 1, "blocks": None}
        del group["after_momentum"], group["linear_only"]
    other, resumed = start()
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(saved)
    for run in ((model, optimizer), (other, resumed)):
        train(*run, range(3, 6))
    assert_equal(weights_of(other), weights_of(model))
    assert "covariance" not in resumed.state[other[2].weight]
