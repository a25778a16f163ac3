"""A faulty recipe is refused. A stage or a setting that would do nothing is made to act, or is refused."""

from dataclasses import dataclass

import pytest
from helpers import toy_config, toy_model
from sample_stages import recipe_of

from benchmarks.contenders import made_up_config
from optimizers import (
    RECIPE_NAMES,
    Adam,
    Anchor,
    Anneal,
    ContraToSoft,
    Group,
    Momentum,
    Nesterov,
    Newton,
    NorMuon,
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
)
from optimizers.checks import check_run, kinds_of_step, with_dependants, with_work_due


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


def with_groups(*patterns):
    return Recipe(steps=10, init=default_init, groups={pattern: Group([], lr=1) for pattern in patterns})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_groups("blocks.*"), "matches the parameter embed.weight"),
        (lambda: with_groups("*.wieght", "*"), "'\\*.wieght' is the first match of no"),
        (lambda: with_groups("*", "embed.weight"), "'embed.weight' is the first match of no"),
        (lambda: recipe_of(Nesterov(), Nesterov()), "both name their state 'momentum'"),
        (lambda: recipe_of(Nesterov), "not an instance"),
        (lambda: recipe_of(Adam(0.9, 1)), "below 1"),
        (lambda: recipe_of(Soap(period=0)), "period must be"),
        (lambda: recipe_of(NorMuon("spectral")), "frobenius, schatten4"),
        (lambda: recipe_of(Newton(period=2, blocks=5)), "do not divide"),
        (lambda: recipe_of(Newton(period=2)), "not the weight of an nn.Linear"),
        (lambda: recipe_of(ContraToSoft(contra=0, soft=1, weights=(0.1,) * 14)), "14 weights"),
        (lambda: recipe_of(lr=-1), "lr must be"),
        (lambda: recipe_of(lr=Ramp(0, 1, start=5, end=5)), "end after it starts"),
    ],
)
def test_a_faulty_recipe_is_refused_before_any_step(make, message):
    with pytest.raises(RecipeError, match=message):
        build_optimizer(make(), toy_model())


@pytest.mark.parametrize(
    ("recipe", "first_steps"),
    [
        ("muon", [0]),
        ("newton", [0, 63]),
        ("contra-soft", [0, 1, 10]),
        ("frontier", [0, 1, 10, 514, 1000, 1001, 1450, 1456]),
    ],
)
def test_every_step_is_of_one_kind(recipe, first_steps):
    config = made_up_config(recipe, "track3", "cuda", compiled=True)
    kinds = kinds_of_step(config.recipe, config.steps)
    assert [kind.steps[0] for kind in kinds] == first_steps
    assert sorted(t for kind in kinds for t in kind.steps) == list(range(config.steps))
