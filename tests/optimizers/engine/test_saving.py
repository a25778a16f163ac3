"""The engine's saved state."""

import io

import pytest
import torch
from helpers import (
    FIRST_RECIPES,
    assert_equal,
    synthetic_step,
    toy_model,
    weights_of,
)
from sample_stages import trained

from optimizers import RecipeError, build_optimizer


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
