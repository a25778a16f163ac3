"""The rules that carry a recipe over to a shorter run of a narrower model."""

from dataclasses import dataclass, replace

import pytest
import torch

import train_gpt
from optimizers import (
    RECIPE_NAMES,
    Adam,
    Clock,
    Decay,
    Group,
    Nesterov,
    Ramp,
    Recipe,
    Spectral,
    Stage,
    TorchOptimizer,
    build_optimizer,
    load_recipe,
    normal_sphere_init,
)
from optimizers.checks import check_run
from optimizers.schedules import value_at
from optimizers.settings import find_entries
from optimizers.transfer import remarks, transferred


def values(recipe, key):
    return {entry.value for entry in find_entries(recipe, key)}


def a_quarter_as_long(name):
    recipe = replace(load_recipe(name), steps=4000, scored_at=None)
    return transferred(recipe, 1000, narrowing=1, layers=2)


def one_group(*stages, lr=0.01):
    return Recipe(steps=400, init=normal_sphere_init, groups={"*": Group(stages, lr=lr)})


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_at_the_benchmarks_size_nothing_changes_and_on_the_proxy_all_is_valid(name):
    recipe = load_recipe(name)
    assert transferred(recipe, recipe.steps, narrowing=1, layers=12) is recipe
    check_run(transferred(recipe, 60, narrowing=16, layers=2), 60)
    assert remarks(recipe, 60) == []


@pytest.mark.parametrize(
    ("name", "key", "wanted"),
    [
        ("muon", "momentum", 0.95**2), ("muon", "beta1", 0.64), ("muon", "hidden.lr.peak", 0.025),
        ("muon", "hidden.rate", 0.05), ("ema-nesterov", "Lookahead.beta", 0.99**2), ("contra-soft", "period", 5),
        ("muloco", "period", 15), ("muloco", "OuterStep.momentum", 0.5), ("newton", "period", 32),
        ("newton", "Newton.beta", 0.95), ("toner", "Toner.beta", 0.95**2), ("soap-muon", "TailAverage.rate", 4 / 150),
    ],
)  # fmt: skip
def test_a_run_a_quarter_as_long_halves_each_memory(name, key, wanted):
    assert list(values(a_quarter_as_long(name), key)) == [pytest.approx(wanted)]


@pytest.mark.parametrize(("name", "key", "wanted"), [("muonh", "hidden.lr", 0.036), ("frontier", "momentum", 0.85**2)])
def test_a_schedule_is_carried_over_as_a_number_is(name, key, wanted):
    [setting] = values(a_quarter_as_long(name), key)
    assert value_at(setting, Clock(0, 1000, 4000)) == pytest.approx(wanted)


def first_step(recipe, width):
    """What one step on random gradients does to each parameter."""
    torch.manual_seed(0)
    model = train_gpt.build_model(recipe, 64, 1, width, 8)
    optimizer, before = build_optimizer(recipe, model, recipe.steps), {}
    for name, parameter in model.named_parameters():
        parameter.grad, before[name] = torch.randn_like(parameter), parameter.detach().clone()
    optimizer.step()
    return {name: parameter.detach() - before[name] for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    "recipe",
    ["adamw", "muon", "shampoo", "muown", "gpt2-muon", one_group(Adam(0.9, 0.9)),
     one_group(TorchOptimizer(torch.optim.Adam))],
)  # fmt: skip
def test_rows_move_as_far_as_in_the_wide_model_and_other_entries_too(recipe):
    recipe = load_recipe(recipe)
    wide, narrow = first_step(recipe, 64), first_step(transferred(recipe, recipe.steps, narrowing=4, layers=1), 16)
    for name in ("blocks.0.attn.q.weight", "blocks.0.mlp.fc.weight", "embed.weight", "proj.weight", "norm1.gains"):
        if name in wide:
            is_matrix = name.endswith("weight") and (name != "embed.weight" or recipe.older_model)
            sizes = [(step[name].norm(dim=-1) if is_matrix else step[name].abs()).mean() for step in (wide, narrow)]
            assert sizes[1].item() == pytest.approx(sizes[0].item(), rel=0.1), name


def test_a_wrapped_optimizer_keeps_its_decay_in_a_step():
    recipe = transferred(one_group(TorchOptimizer(torch.optim.AdamW)), 100, narrowing=16, layers=1)
    head, embedding = (recipe.group_of(name) for name in ("proj.weight", "embed.weight"))
    assert (head.lr, head.stages[0].weight_decay, embedding.lr) == (0.04, 0.0025, 0.01)
    assert head.stages[0].betas == pytest.approx((0.81, 0.998001))


@dataclass(frozen=True)
class Signs(Stage):
    beta: float = 0.9

    def direction(self, update, step):
        return update.sign()


class DeclaredSigns(Signs):
    unit_entries, not_transferred = True, ("beta",)


def test_what_is_guessed_about_a_users_stage_is_said_and_can_be_declared():
    guessed, declared = (one_group(kind(), Decay(0.1)) for kind in (Signs, DeclaredSigns))
    memory, size = remarks(guessed, 100)
    assert "Signs.beta" in memory and "0.81" in memory and "unit_entries" in size
    assert remarks(declared, 100) == [] and len(remarks(one_group(Signs(), Spectral()), 100)) == 1
    signs, scale, decay = transferred(declared, 100, narrowing=16, layers=1).group_of("proj.weight").stages
    assert (signs.beta, scale.factor, decay.rate) == (0.9, 4, 0.1)


def test_a_longer_run_gets_longer_memories():
    recipe = transferred(one_group(Nesterov(Ramp(0, 0.81, end=1))), 1600, narrowing=1, layers=1)
    [momentum] = values(recipe, "momentum")
    assert [momentum.at(Clock(t, 1600, 400)) for t in (0, 8)] == pytest.approx([0, 0.9])
