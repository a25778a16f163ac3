"""What a researcher can write as a stage, and what a recipe may not say."""

from dataclasses import dataclass

import pytest
import torch
from helpers import documented_recipe, seeded_gradients, synthetic_step, toy_model, weights_of

from optimizers import (
    Adam,
    ContraToSoft,
    Group,
    Nesterov,
    Newton,
    NorMuon,
    Ramp,
    Recipe,
    RecipeError,
    Soap,
    Stage,
    build_optimizer,
    default_init,
    load_recipe,
)


def recipe_of(*stages, lr=0.1):
    return Recipe(steps=10, init=default_init, groups={"*": Group(stages, lr=lr)})


@dataclass(frozen=True)
class Lookahead(Stage):
    """Train on from W + reach · (the last move), and validate on W."""

    reach: float

    def init_state(self, weight):
        return {"unshifted": weight}

    def constrain(self, weight, step):
        move = weight - step.state["unshifted"]
        step.state["unshifted"] = weight
        return weight + self.reach * move

    def evaluated(self, weight, state):
        return state["unshifted"]


class TwoStepsLate(Stage):
    def init_state(self, weight):
        return {"newer": torch.zeros_like(weight), "older": torch.zeros_like(weight)}

    def direction(self, update, step):
        late = step.state["older"]
        step.state["newer"], step.state["older"] = update, step.state["newer"]
        return late


@pytest.mark.parametrize("compiled", [False, True])
def test_a_stage_can_shift_the_weights_and_show_others_to_validation(compiled, graphs):
    model = torch.nn.Linear(3, 4)
    optimizer = build_optimizer(recipe_of(Lookahead(Ramp(1, 0, end=10))), model, compiled=compiled)
    shown = trained = model.weight.detach().clone()
    for step in range(4):
        synthetic_step(model, optimizer, step)
        before, shown = shown, trained - 0.1 * seeded_gradients(model, step)[0]
        trained = shown + (1 - step / 10) * (shown - before)
        with optimizer.evaluation():
            torch.testing.assert_close(model.weight, shown)
        torch.testing.assert_close(model.weight, trained)
    assert len(graphs) == (2 if compiled else 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_state_can_be_assigned(compiled, graphs):
    model = torch.nn.Linear(3, 4, bias=False)
    optimizer, start = build_optimizer(recipe_of(TwoStepsLate()), model, compiled=compiled), weights_of(model)
    for step in range(4):
        synthetic_step(model, optimizer, step)
    applied = seeded_gradients(model, 0)[0] + seeded_gradients(model, 1)[0]
    torch.testing.assert_close(model.weight, start["weight"] - 0.1 * applied)


def test_the_example_in_the_docs_trains_when_compiled(tmp_path, graphs):
    (tmp_path / "idea.py").write_text(documented_recipe())
    recipe = load_recipe(str(tmp_path / "idea.py"))
    model = toy_model(recipe, num_layers=1)
    before = model.blocks[0].mlp.fc.weight.detach().clone()
    synthetic_step(model, build_optimizer(recipe, model, compiled=True), 0, scale=1e-16)
    moved = (model.blocks[0].mlp.fc.weight - before).norm(dim=0) / before.norm(dim=0)
    torch.testing.assert_close(moved, torch.full_like(moved, 0.025 * 0.4))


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
