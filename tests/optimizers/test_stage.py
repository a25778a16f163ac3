"""What a researcher can write as a stage."""

import pytest
import torch
from helpers import documented_recipe, seeded_gradients, synthetic_step, toy_model, weights_of
from sample_stages import Lookahead, recipe_of

from optimizers import Ramp, Stage, Step, build_optimizer, load_recipe


def test_rounding_on_the_bits_is_the_cast():
    x = torch.randint(-(2**31), 2**31, (100_000,), generator=torch.Generator().manual_seed(0)).int().view(torch.float32)
    x = torch.cat([x[x.isfinite()], torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -0.0])])  # with ties
    assert Step(x, x, x, {}, "float32", torch.bfloat16).as_stored(x).equal(x.bfloat16().float())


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
