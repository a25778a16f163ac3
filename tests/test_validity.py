"""A stage or a setting that would do nothing is made to act, or is refused."""

from dataclasses import dataclass

import pytest
import torch
from helpers import speedrun, synthetic_step, toy_config, toy_model, weights_of

from optimizers import (
    RECIPE_NAMES,
    Adam,
    Anchor,
    Anneal,
    Group,
    Momentum,
    Nesterov,
    Newton,
    Ramp,
    Recipe,
    RecipeError,
    Residual,
    RoundedMoments,
    Shampoo,
    Soap,
    Span,
    Spectral,
    Stage,
    TailAverage,
    TrustGate,
    TwoMemories,
    build_optimizer,
    default_init,
    load_recipe,
)  # fmt: skip
from optimizers.checks import check_run, with_dependants, with_work_due


def same(self, tensor, *_):
    return tensor


def stage(base=Stage, **members):
    return type("Idea", (base,), members)()


def check(*stages):
    groups = {"blocks.*.weight": Group(stages, lr=0.1), "*": Group([], lr=0.1)}
    build_optimizer(Recipe(steps=10, init=default_init, groups=groups), toy_model(num_layers=1))


@dataclass(frozen=True)
class Shrunk(Stage):
    share: float

    def __post_init__(self):
        if isinstance(self.share, float) and self.share > 1:
            raise RecipeError("a share is at most 1")

    def direction(self, update, step):
        return self.directions(update)

    def directions(self, update):
        return update * self.share


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([TrustGate(0, 1), Soap(period=1)], "TrustGate does nothing without Soap before it"),
        ([Anneal(heat=1)], "without Soap before it"),
        ([Momentum(), TwoMemories(0.8, 0.9, 0.5)], "without Nesterov before it"),
        ([RoundedMoments(), Adam(0.8, 0.9)], "without Adam before it"),
        ([Anchor(0.1), TailAverage(0.1, 0.5)], "without TailAverage before it"),
        ([Shampoo(), Residual()], "without Shampoo after it"),
        ([stage(direction=same, needs=(Nesterov,))], "Idea does nothing without Nesterov"),
        ([stage(directon=same)], "Idea.directon is never used. Did you mean 'direction'"),
        ([stage(direction=same, constraint=same)], "Did you mean 'constrain'"),
        ([stage(direction=same, evaluate=same)], "Did you mean 'evaluated'"),
        ([stage(direction=same, row_wise=True)], "Did you mean 'rowwise'"),
        ([stage(Spectral, combined=same)], "Did you mean 'combine'"),
        ([stage(forward=same)], "Idea does nothing"),
        ([stage(refresh=same)], "has `refresh` but no `refresh_due`"),
        ([stage(direction=same, prepare_due=same)], "has `prepare_due` but no `prepare`"),
        ([stage(absorb=same)], "has `absorb` but no `measurement`"),
        ([stage(refresh=same, refresh_due=lambda _, t: t == 10)], "would never refresh in 10 steps"),
        ([stage(direction=same, branches_on="during")], "must be a tuple"),
        ([stage(direction=same, narrow_state=("mean",))], "which is not its state"),
        ([Newton(period=11)], "would never measure"),
        ([TailAverage(0.1, 0.5, during=Span(10))], "never acts in 10 steps"),
        ([Shrunk(Ramp(0.0, 2.0, end=9))], "share is 2 at step 9. a share is at most 1"),
    ],
)
def test_refused(stages, message):
    with pytest.raises(RecipeError, match=message):
        check(*stages)


def test_shampoos_rounds_are_whole_unless_a_schedule_gives_them():
    check(Shampoo(rounds=Ramp(8, 12.5, end=20)))
    for rounds in (2.5, Ramp(8, 0, end=5)):
        with pytest.raises(RecipeError, match="whole number"):
            check(Shampoo(rounds=rounds))


def test_a_helper_whose_name_is_close_to_a_hook_is_no_slip():
    check(Shrunk(Ramp(0.0, 1.0, end=9)), Nesterov(), TwoMemories(0.8, 0.9, 0.5, during=0))


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_every_stage_of_a_built_in_recipe_acts_in_a_run_of_any_length(name):
    for steps in (1, 2, 3, 5, 8, 31, 63):
        check_run(with_work_due(load_recipe(name), steps), steps)
    assert with_work_due(recipe := load_recipe(name), 64) is recipe


def test_a_short_run_of_newton_is_not_muon():
    def trained(*options):
        config = toy_config("--recipe=newton", "--steps=32", *options)
        optimizer = build_optimizer(config.recipe, model := toy_model(num_layers=1), config.steps)
        optimizer.t = 31
        optimizer.zero_grad()
        synthetic_step(model, optimizer, 31)
        return weights_of(model)["blocks.0.mlp.fc.weight"]

    assert not torch.allclose(trained(), trained("--set=Newton=off"), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "change", "more"),
    [
        ("soap-muon", "hidden.Soap=off", ["TrustGate=off"]),
        ("frontier", "hidden.Soap=off", ["TrustGate=off", "Anneal=off"]),
        ("frontier", "hidden.TailAverage=off", ["hidden.Anchor=off"]),
        ("frontier", "Shampoo=off", ["Residual=off"]),
        ("frontier", "Residual=off", []),
    ],
)
def test_what_builds_on_a_stage_goes_with_it_and_is_named(name, change, more):
    assert with_dependants(load_recipe(name), [change]) == [change, *more]
    assert toy_config("--recipe", name, "--set", change).recipe_name == " ".join([name, change, *more])


def test_a_length_in_the_recipe_is_the_length_of_the_run_on_any_preset():
    config = toy_config("--set=steps=40")
    assert (config.steps, config.scored_step) == (40, 40)
    assert "steps=3000" in speedrun("bundle", "--set=steps=3000")[1]
