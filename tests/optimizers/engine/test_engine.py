"""The engine in one process."""

from types import SimpleNamespace

import pytest
import torch
from helpers import (
    FIRST_RECIPES,
    assert_equal,
    distance,
    seeded_gradients,
    synthetic_step,
    toy_batch,
    toy_model,
    weights_of,
)
from sample_stages import give_gradients, trained
from torch.testing import assert_close

from optimizers import RECIPE_NAMES, build_optimizer
from train_gpt import build_model


def test_a_backward_pass_too_many_is_an_error_and_zero_grad_starts_afresh():
    model = toy_model()
    optimizer = build_optimizer("muon", model)
    optimizer.overlap(model, list(model.blocks), passes=1)
    for _ in range(2):
        optimizer.zero_grad()
        model(*toy_batch(0)).backward()
    with pytest.raises(RuntimeError, match="over the 1 backward passes"):
        model(*toy_batch(0)).backward()


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize(
    ("recipe", "steps"), [("contra-soft", 0), ("contra-soft", 10), ("newton", 63), ("frontier", 32)]
)
def test_a_bad_gradient_changes_nothing_even_on_a_refresh(recipe, steps, poison):
    model, optimizer = trained(recipe, steps)
    weights, state = weights_of(model), optimizer.state_dict()["state"]
    give_gradients(model, steps)
    model.blocks[0].mlp.fc.weight.grad[0, 0] = poison
    optimizer.step()
    assert not optimizer.finite
    assert_equal(weights_of(model), weights)
    assert_equal(optimizer.state_dict()["state"], state)
    synthetic_step(model, optimizer, steps + 1)
    assert optimizer.finite and all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("recipe", RECIPE_NAMES)
def test_a_parameter_with_no_gradient_is_left_alone_and_its_stack_is_not(recipe):
    (model, optimizer), (twin, twin_optimizer) = trained(recipe, 10), trained(recipe, 10)
    weights, state = weights_of(model), optimizer.state_dict()["state"]
    idle = {"blocks.0.attn.k.weight", "blocks.0.mlp.fc.weight", "norm1.gains"} & weights.keys()
    give_gradients(model, 10)
    for name in idle:
        model.get_parameter(name).grad = None
    optimizer.step()
    synthetic_step(twin, twin_optimizer, 10)
    assert_equal(weights_of(model), weights_of(twin) | {name: weights[name] for name in idle})
    wanted = twin_optimizer.state_dict()["state"] | {name: state[name] for name in idle}
    assert_equal(optimizer.state_dict()["state"], wanted)


@pytest.mark.parametrize("recipe", RECIPE_NAMES)
def test_zero_gradients_leave_everything_finite(recipe):
    model, optimizer = trained(recipe, 0)
    for step in range(12):
        synthetic_step(model, optimizer, step, scale=0)
    before = weights_of(model)
    synthetic_step(model, optimizer, 12)
    assert all(value.isfinite().all() for state in optimizer.state_dict()["state"].values() for value in state.values())
    assert all(0 < distance(weight, before[name]) < 2 for name, weight in weights_of(model).items())


def test_building_changes_no_weight_and_stepping_no_gradient_or_frozen_weight():
    model = toy_model()
    model.blocks[0].attn.q.weight.requires_grad_(False)
    model.proj.weight.data = model.proj.weight.data.T.contiguous().T
    before = weights_of(model)
    optimizer = build_optimizer("contra-soft", model)
    assert_equal(weights_of(model), before)
    give_gradients(model, 0)
    optimizer.step()
    assert_equal([parameter.grad for parameter in model.parameters()], seeded_gradients(model, 0))
    unchanged = [name for name, weight in weights_of(model).items() if weight.equal(before[name])]
    assert unchanged == ["blocks.0.attn.q.weight"]


# Between them, these have all of `adamw` and `muon`.
@pytest.mark.parametrize(
    "recipe", [*(pytest.param(name, marks=pytest.mark.long) for name in ("contra", "contra-soft")), "newton"]
)
def test_after_warm_up_nothing_is_compiled_and_the_weights_are_the_eager_ones(recipe, graphs):
    model = toy_model(recipe, num_layers=1)
    optimizer = build_optimizer(recipe, model, 70, compiled=True)
    optimizer.warm_up(lambda: give_gradients(model, 0))
    assert len(graphs) >= 7
    warm = len(graphs)
    for step in range(70):
        synthetic_step(model, optimizer, step)
    assert len(graphs) == warm
    assert_close(weights_of(model), weights_of(trained(recipe, 70)[0]))


@pytest.mark.parametrize("recipe", [*FIRST_RECIPES, "soap-muon", "frontier", "gpt2-muon"])
def test_an_ordinary_step_at_full_size_never_reads_the_device(recipe):
    """A meta tensor has no values, so any read by the host raises."""
    with torch.device("meta"):
        model = build_model(recipe)
    model.embed.bfloat16()
    optimizer = build_optimizer(recipe, model)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
    assert not optimizer.refreshes_at_once
    optimizer.t = 2201
    optimizer.thread = SimpleNamespace(submit=lambda *_: None)  # a GPU's refresh may wait, there
    optimizer.step()
    assert optimizer.t == 2202
    assert {stack.backend for stack in optimizer.stacks} == {"bfloat16"}
