"""`StageOptimizer` against the benchmark's engine, which runs the same stages by another route."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch
from helpers import assert_equal, distance, seeded_gradients, toy_batch, toy_model, train_steps, weights_of
from torch import nn

from optimizers import (
    RECIPE_NAMES,
    Adam,
    Group,
    Hyperball,
    LinearCooldown,
    Nesterov,
    Newton,
    NorMuon,
    Soap,
    Spectral,
    Stage,
    StageOptimizer,
    Tone,
    TorchOptimizer,
    build_optimizer,
    load_recipe,
)

STEPS = 12
QUICK = ("frontier", "soap-toner", "newton", "muloco", "kl-soap")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.long) for name in RECIPE_NAMES]
)
def test_a_recipes_hidden_matrices_take_the_engines_steps(name):
    recipe = load_recipe(name)
    models = [toy_model(name, torch.float64, num_layers=1) for _ in range(2)]
    start = weights_of(models[0])
    hidden = [key for key, weight in start.items() if key.startswith("blocks") and weight.ndim == 2]
    for model in models:
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(key in hidden)
    groups = {key: recipe.group_of(key) for key in hidden}
    engine = build_optimizer(replace(recipe, groups=groups | {"*": Group([Adam(0, 0)], 0)}), models[0], STEPS)
    routes = {key: {"stages": group} for key, group in groups.items()}
    optimizers = engine, StageOptimizer(models[1], name, steps=STEPS, routes=routes)
    for step in range(STEPS):
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            model(*toy_batch(step)).backward()
            for parameter, grad in zip(model.parameters(), seeded_gradients(model, step), strict=True):
                parameter.grad = grad if parameter.requires_grad else None  # so that rounding does not feed back
            optimizer.step()
    trained = weights_of(models[1])
    with optimizers[0].evaluation(), optimizers[1].evaluation():
        wanted, found = map(weights_of, models)
    for key in hidden:
        assert distance(found[key] - start[key], wanted[key] - start[key]) < 1e-5, key
    assert_equal(weights_of(models[1]), trained)


def test_a_recipe_gives_its_hidden_group_and_adamw_follows_its_curve():
    model = toy_model(num_layers=1)
    optimizer = StageOptimizer(model, "muon", lr=0.01, steps=10)
    assert optimizer.param_groups[0]["stages"] == "Nesterov, Spectral, Aspect, Decay"
    for step in range(12):
        train_steps(model, optimizer, [step])
        share = min(1, (1 - min(step, 9) / 10) / 0.7)
        assert [float(bound.lr) for bound in optimizer.plan.groups] == pytest.approx([0.01 * share, 0.001 * share])


@dataclass(frozen=True)
class Noisy(Stage):
    draws = True

    def direction(self, update, step):
        return update + 0.1 * step.randn_like(update)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.long)])
def test_fused_matrices_are_stepped_as_separate_ones_and_a_saved_run_goes_on_exactly(compiled, graphs):
    def start(stages, *shapes, **settings):
        weights = [nn.Parameter(torch.zeros(shape).double()) for shape in shapes]
        return weights, StageOptimizer([{"params": weights, **settings}], stages, compiled=compiled, backend="float32")

    def steps(weights, optimizer, numbers):
        for step in numbers:
            grad = torch.randn(14, 6, generator=torch.Generator().manual_seed(step)).double()
            for weight, part in zip(weights, grad.split([len(one) for one in weights]), strict=True):
                weight.grad = part
            optimizer.step()
        return torch.cat(weights).detach()

    stages = [Nesterov(), Soap(period=2), Spectral(), NorMuon()]
    apart = steps(*start(stages, (6, 6), (4, 6), (4, 6)), range(4))
    assert distance(steps(*start(stages, (14, 6), split=(6, 4, 4)), range(4)), apart) < 1e-6
    first, second = (start([*stages, Noisy()], (14, 6), split=(6, 4, 4)) for _ in range(2))
    second[0][0].data = steps(*first, range(2))
    second[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
    assert_equal(steps(*second, range(2, 4)), steps(*first, range(2, 4)))
    with pytest.raises(ValueError, match="saved state is of the stages"):
        start(stages, (14, 6))[1].load_state_dict(first[1].state_dict())


@pytest.mark.parametrize(
    ("stages", "options", "message"),
    [
        ("muon", {}, "Give steps="),
        ([Spectral()], {"lr": LinearCooldown(0.1)}, "Give steps="),
        ("moon", {}, "Did you mean 'muon'"),
        ([Spectral], {}, "not an instance of a Stage"),
        ([Spectral(), Tone()], {}, "does nothing without Toner"),
        ([Nesterov(), Nesterov()], {}, "both name their state"),
        ([Newton(1), Newton(2)], {}, "both name their state|One stage of a list"),
        ([TorchOptimizer(torch.optim.SGD)], {}, "Use SGD itself"),
    ],
)
def test_stages_that_cannot_run_are_refused_at_once(stages, options, message):
    with pytest.raises(ValueError, match=message):
        StageOptimizer(toy_model(num_layers=1), stages, **options)


def test_hyperball_refuses_a_weight_of_zeros():
    weight = nn.Parameter(torch.zeros(2, 2))
    with pytest.raises(ValueError, match="all zeros"):
        StageOptimizer([weight], [Spectral(), Hyperball()]).step()
