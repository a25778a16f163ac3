"""The engine in one process."""

import io
from types import SimpleNamespace

import pytest
import torch
from helpers import FIRST_RECIPES, distance, seeded_gradients, synthetic_step, toy_batch, toy_model, weights_of
from torch.testing import assert_close

from optimizers import RECIPE_NAMES, RecipeError, build_optimizer
from optimizers.engine import optimizer as engine
from train_gpt import build_model


def assert_equal(found, wanted):
    assert_close(found, wanted, rtol=0, atol=0)


def trained(recipe, steps, **options):
    model = toy_model(recipe, num_layers=1)
    optimizer = build_optimizer(recipe, model, 70, **options)
    for step in range(steps):
        synthetic_step(model, optimizer, step)
    return model, optimizer


def give_gradients(model, step):
    model(*toy_batch(step)).backward()
    for parameter, grad in zip(model.parameters(), seeded_gradients(model, step), strict=True):
        parameter.grad = grad


@pytest.mark.parametrize("recipe", [*FIRST_RECIPES, "soap-muon", "newton-frontier"])
def test_a_saved_run_goes_on_bit_for_bit(recipe):
    model, optimizer = trained(recipe, 63)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    twin = toy_model(recipe, num_layers=1)
    resumed = build_optimizer(recipe, twin, 70)
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(torch.load(file, weights_only=True))
    for step in range(63, 70):
        synthetic_step(model, optimizer, step)
        synthetic_step(twin, resumed, step)
    assert_equal(weights_of(twin), weights_of(model))


def test_the_names_and_shapes_of_saved_format_1():
    """Users keep these: a change here needs a new format and a migration."""
    saved = {recipe: trained(recipe, 1)[1].state_dict() for recipe in ("contra-soft", "newton")}
    assert {key: value for key, value in saved["newton"].items() if key != "state"} == {
        "format": 1,
        "t": 1,
        "steps": 70,
    }

    def shapes(recipe, name):
        return {key: tuple(value.shape) for key, value in saved[recipe]["state"][name].items()}

    assert shapes("newton", "proj.bias") == {
        "mean": (1, 37), "square": (1, 37), "mean_mass": (1, 1), "square_mass": (1, 1),
    }  # fmt: skip
    assert shapes("newton", "blocks.0.mlp.proj.weight") == {
        "momentum": (16, 64), "covariance": (4, 16, 16), "inverse_covariance": (4, 16, 16),
    }  # fmt: skip
    assert shapes("contra-soft", "blocks.0.mlp.fc.weight") == {
        "momentum": (64, 16), "rotated_square": (64, 16), "has_bases": (1, 1), "neuron_square": (64, 1),
        "left_gram": (64, 64), "left_basis": (64, 64), "right_gram": (16, 16), "right_basis": (16, 16),
    }  # fmt: skip


def test_state_that_does_not_fit_is_refused_whole():
    _, optimizer = trained("muon", 2)
    before = optimizer.state_dict()
    for other, message in [
        (trained("contra", 1)[1].state_dict(), "neuron_square"),
        (build_optimizer("muon", toy_model(), 70).state_dict(), "only one of them has blocks.1"),
        (before | {"steps": 71}, "71 steps, not 70"),
        (before | {"format": 2}, "format 2"),
    ]:
        with pytest.raises(RecipeError, match=message):
            optimizer.load_state_dict(other)
        assert_equal(optimizer.state_dict(), before)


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


def test_small_stacks_on_several_threads_give_the_same_weights(monkeypatch):
    wanted = weights_of(trained("contra", 5)[0])
    monkeypatch.setattr(engine, "CPU_STACK_ENTRIES", 100)
    torch.set_num_threads(2)
    try:
        found = weights_of(trained("contra", 5)[0])
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert_close(found, wanted)


def test_a_failed_eigendecomposition_is_reported_and_survived(monkeypatch):
    def fail(_):
        raise torch.linalg.LinAlgError

    monkeypatch.setattr(torch.linalg, "eigh", fail)
    with pytest.warns(UserWarning, match="eigendecomposition failed"):
        model, _ = trained("contra-soft", 12)
    assert all(weight.isfinite().all() for weight in model.parameters())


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
    optimizer.t, optimizer.overlaps = 2201, True
    optimizer.background = SimpleNamespace(start=lambda _: None, wait=lambda: None)  # a GPU's refresh may wait, there
    optimizer.step()
    assert optimizer.t == 2202
    assert {bucket.backend for bucket in optimizer.buckets.values()} == {"bfloat16"}
