"""The recipes against the plain implementations, and what the recorded numbers do not cover."""

import pytest
import torch
from helpers import FIRST_RECIPES, distance, seeded_gradients, synthetic_step, toy_batch, toy_model, weights_of

from benchmarks.plain import PUBLISHED_STEPS, PlainOptimizer
from benchmarks.plain_best import PLAIN_BEST
from optimizers import RecipeError, Tone, Toner, build_optimizer, load_recipe
from optimizers.checks import with_dependants
from optimizers.settings import apply_changes
from speedrun.experiments.commands import ablations

MILESTONES = {
    "soap-muon": [300, 1500, 1625, 1950, 2400, 2800, 2897],
    "frontier": [300, 514, 1000, 1008, 1400, 1450, 1890, 2040, 2101, 2200],
}


@pytest.mark.parametrize("name", MILESTONES)
def test_the_steps_around_every_milestone_equal_the_plain_ones(name):
    """In float64, so that a phase one step out, the gate's cap or the rounds of the root would show."""
    model, twin = toy_model(name, torch.float64), toy_model(name, torch.float64)
    ours, plain = build_optimizer(name, model), PLAIN_BEST[name](twin)
    steps = [*range(8), *(t for milestone in MILESTONES[name] for t in range(milestone - 2, milestone + 3))]
    plain.before_gradient()
    for t in steps:
        ours.t = plain.t = t
        start = weights_of(twin)
        for parameter, grad in zip(twin.parameters(), seeded_gradients(twin, t), strict=True):
            parameter.grad = grad
        synthetic_step(model, ours, t)
        plain.step()
        for key, state in ours.state_dict()["state"].items() if t < 8 else ():
            if "left_basis" in state:  # rounding picks the bases until the statistics have full rank
                plain.state[key].update(QL=state["left_basis"], QR=state["right_basis"], V=state["rotated_square"])
        found, wanted = [], [weights_of(twin), plain.validated()]
        for raw in (True, False):
            with ours.evaluation(raw):
                found.append(weights_of(model))
        plain.before_gradient()
        for one, other in zip([*found, weights_of(model)], [*wanted, weights_of(twin)], strict=True):
            for key in start:
                allowed = 1e-4 * (other[key] - start[key]).norm() + 1e-6 * start[key].norm()  # rates are float32
                assert (one[key] - other[key]).norm() < allowed, (t, key)


def test_every_idea_of_frontier_can_be_left_out_and_matters_in_a_short_run():
    def outcome(recipe):
        model = toy_model(recipe, num_layers=1)
        model.use_bf16()
        model.blocks[0].attn.q.weight.data.mul_(9)  # so that the row floor binds
        optimizer = build_optimizer(recipe, model, 17)
        for step in range(17):
            synthetic_step(model, optimizer, step)
        with optimizer.evaluation():
            shown = [weight.detach().flatten().float().clone() for weight in model.parameters()]
        return torch.cat([*shown, *(weight.detach().flatten().float() for weight in model.parameters())])

    recipe = load_recipe("frontier")
    whole, stages = (
        outcome(recipe),
        {type(stage).__name__ for group in recipe.groups.values() for stage in group.stages},
    )
    assert len(stages) == 19
    changes = ablations(recipe, sorted(stages))
    assert len(changes) >= len(stages)
    for (change,) in changes:
        without = outcome(apply_changes(recipe, with_dependants(recipe, [change])))
        assert without.isfinite().all() and not without.equal(whole), change


@pytest.mark.parametrize("base", ["contra-soft", "frontier"])
def test_a_combination_is_its_base_with_toners_two_factors(base):
    model = toy_model()
    one, other = load_recipe(base), load_recipe(f"newton-{base}")
    for name, weight in model.named_parameters():
        old, new = (recipe.group_of(name) for recipe in (one, other))
        is_hidden = name.startswith("blocks") and weight.ndim == 2
        added = [Toner(), Tone(keeps_norm=True)] * is_hidden
        assert [stage for stage in new.stages if stage not in old.stages] == added
        assert [stage for stage in new.stages if stage not in added] == list(old.stages)
        if is_hidden:
            before = [type(new.stages[new.stages.index(stage) - 1]).__name__ for stage in added]
            assert before == (["TwoMemories", "Anneal"] if base == "frontier" else ["Nesterov", "Aspect"])
        assert new.lr == old.lr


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


def test_published_lengths_and_scored_steps():
    assert {name: load_recipe(name).steps for name in FIRST_RECIPES} == PUBLISHED_STEPS
    scored = {name: load_recipe(name).scored_step(steps) for name, steps in PUBLISHED_STEPS.items()}
    assert scored == PUBLISHED_STEPS | {"newton": 3275, "contra-soft": 3030}
    assert [load_recipe("contra-soft").scored_step(steps) for steps in (1, 304, 6080)] == [1, 303, 6060]


@pytest.mark.parametrize(
    ("name", "message"), [("contra_soft", "Did you mean 'contra-soft'"), ("sgd", "adamw, muon"), ("no.py", "not exist")]
)
def test_an_unknown_recipe_is_refused(name, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(name)
