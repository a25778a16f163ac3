"""The recipes against the plain implementation, and their initial weights against their distributions."""

import pytest
import torch
from helpers import FIRST_RECIPES, distance, seeded_gradients, synthetic_step, toy_batch, toy_model, weights_of

from benchmarks.plain import PUBLISHED_STEPS, PlainOptimizer
from optimizers import Clock, Ramp, RecipeError, Warmup, build_optimizer, load_recipe
from train_gpt import build_model


def assert_same_changes(model, twin, start, tolerance, skip=()):
    for name, weight in weights_of(model).items():
        if not any(part in name for part in skip):
            assert distance(weight - start[name], twin.get_parameter(name).detach() - start[name]) < tolerance, name


@pytest.mark.parametrize("backend", ["float32", "eigen"])
@pytest.mark.parametrize("recipe", FIRST_RECIPES)
def test_each_step_of_a_rescaled_run_equals_the_plain_one(recipe, backend):
    """In float64 and step by step, so that a schedule one step out or the wrong norm in NorMuon would show."""
    model, twin = toy_model(recipe, torch.float64, num_layers=1), toy_model(recipe, torch.float64, num_layers=1)
    ours, plain = build_optimizer(recipe, model, 70, backend=backend), PlainOptimizer(recipe, twin, 70)
    for step in range(70):
        start = weights_of(model)
        twin.load_state_dict(start)
        synthetic_step(model, ours, step)
        synthetic_step(twin, plain, step)
        if step == 0 and recipe == "contra-soft":
            share_first_bases(ours, plain)
        assert_same_changes(model, twin, start, 2e-5)


def share_first_bases(ours, plain):
    """Rounding picks a basis for the null space of a first Gram matrix, so check ours and hand it over."""
    for name, state in ours.state_dict()["state"].items():
        for side, key in (("left", "L"), ("right", "R")) if "has_bases" in state else ():
            basis, statistic = state[f"{side}_basis"], plain.state[name][key]
            torch.testing.assert_close(basis.T @ statistic @ basis, torch.linalg.eigvalsh(statistic).flip(0).diag())
            plain.state[name]["Q" + key] = basis


@pytest.mark.parametrize("recipe", FIRST_RECIPES)
def test_the_published_epsilons(recipe):
    """At this scale of gradient, Adam's ε, the bound's and SOAP's all change the step."""
    model, twin = toy_model(recipe, torch.float64), toy_model(recipe, torch.float64)
    ours, plain, start = build_optimizer(recipe, model), PlainOptimizer(recipe, twin), weights_of(model)
    for step in range(3):
        synthetic_step(model, ours, step, scale=3e-9)
        synthetic_step(twin, plain, step, scale=3e-9)
        if step == 0 and recipe == "contra-soft":
            share_first_bases(ours, plain)
    assert_same_changes(model, twin, start, 1e-5)


@pytest.mark.parametrize("recipe", FIRST_RECIPES)
def test_real_gradients_give_the_plain_losses(recipe):
    def losses(build):
        model = toy_model(recipe, num_layers=1)
        optimizer, found = build(recipe, model, 80), []
        for step in range(80):
            loss = model(*toy_batch(step % 8))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return torch.tensor(found)

    ours, plain = losses(build_optimizer), losses(PlainOptimizer)
    assert ours[-8:].mean() < 0.97 * ours[:8].mean()
    assert distance(ours, plain) < (0.02 if recipe == "contra-soft" else 1e-3)  # SOAP amplifies rounding


def test_a_bf16_embedding_takes_the_step_of_fused_adamw():
    model = toy_model()
    twin = model.embed.bfloat16().weight.detach().clone()
    ours = build_optimizer("muon", model)
    theirs = torch.optim.AdamW([twin], 0.7, (0.8, 0.95), 1e-10, 0.001, fused=True)
    for step in range(5):
        twin.grad = model.embed.weight.grad = seeded_gradients(model, step)[0]
        ours.step()
        theirs.step()
    assert ours.state_dict()["state"]["embed.weight"]["mean"].dtype == torch.bfloat16
    assert distance(model.embed.weight.detach(), twin) < 1e-3


@pytest.mark.parametrize("recipe", FIRST_RECIPES)
def test_initial_weights(recipe):
    torch.manual_seed(0)
    normal = recipe in ("muon", "newton")
    for name, weight in weights_of(build_model(recipe, 512, 1, 256, 64)).items():
        assert weight.dtype == torch.float32
        if name.endswith("gains"):
            assert (weight == 1).all()
        elif "proj" in name or (normal and name.endswith("bias")):
            assert not weight.any(), name
        else:
            gaussian = normal or name == "embed.weight"
            deviation = 1 if name == "embed.weight" else ((0.33 if normal else 1 / 3) / 256) ** 0.5
            noise = 4 / weight.numel() ** 0.5
            assert weight.mean().abs() < noise * deviation, name
            assert weight.std() == pytest.approx(deviation, rel=noise), name
            assert weight.abs().max() > 3.5 * deviation if gaussian else weight.abs().max() <= 1 / 16, name


def test_published_lengths_and_scored_steps():
    assert {name: load_recipe(name).steps for name in FIRST_RECIPES} == PUBLISHED_STEPS
    scored = {name: load_recipe(name).scored_step(steps) for name, steps in PUBLISHED_STEPS.items()}
    assert scored == PUBLISHED_STEPS | {"newton": 3275, "contra-soft": 3030}
    assert [load_recipe("contra-soft").scored_step(steps) for steps in (1, 304, 6080)] == [1, 303, 6060]


def test_milestones_move_in_proportion():
    ramp, warmup = Ramp(1, 3, start=100, end=300), Warmup(1, steps=200)
    assert [ramp.at(Clock(t, 40, 400)) for t in (0, 10, 20, 30, 39)] == [1, 1, 2, 3, 3]
    assert [warmup.at(Clock(t, 40, 400)) for t in (0, 9, 19, 39)] == [0.05, 0.5, 1, 1]


@pytest.mark.parametrize(
    ("name", "message"), [("contra_soft", "Did you mean 'contra-soft'"), ("sgd", "adamw, muon"), ("no.py", "not exist")]
)
def test_an_unknown_recipe_is_refused(name, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(name)
