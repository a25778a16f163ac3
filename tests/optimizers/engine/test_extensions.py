"""The refresh beside the next pass, and the warm-up of every phase."""

import threading
from dataclasses import dataclass, replace

import pytest
import torch
from helpers import synthetic_step, toy_batch, toy_model, weights_of
from sample_stages import recipe_of
from torch.testing import assert_close

from optimizers import RECIPE_NAMES, Decay, Every, Group, Nesterov, Soap, Stage, build_optimizer, load_recipe
from optimizers.checks import with_work_due
from optimizers.settings import apply_changes


def trained(recipe, steps, length=None, at_once=True, **options):
    model = toy_model(recipe, num_layers=1)
    optimizer = build_optimizer(recipe, model, length or steps, **options)
    optimizer.refreshes_at_once = at_once
    optimizer.thread.submit(torch.set_num_threads, 1)  # MKL has this number for each thread, and rounding depends on it
    for step in range(steps):
        synthetic_step(model, optimizer, step)
    return model, optimizer


def test_a_refresh_overlaps_the_next_pass_and_the_weights_do_not(monkeypatch):
    twin, twin_optimizer = trained("soap-muon", 6, 7)
    model, optimizer = trained("soap-muon", 5, 7, at_once=False)
    optimizer.finish_refresh()
    released, refresh = threading.Event(), Soap.refresh
    monkeypatch.setattr(Soap, "refresh", lambda *args: released.wait(60) and refresh(*args))
    synthetic_step(model, optimizer, 5)
    assert_close(weights_of(model), weights_of(twin), rtol=0, atol=0)
    assert model(*toy_batch(0)).isfinite() and not optimizer.pending.done()
    threading.Timer(0.05, released.set).start()
    assert_close(optimizer.state_dict(), twin_optimizer.state_dict(), rtol=0, atol=0)
    monkeypatch.setattr(Soap, "refresh", lambda *_: 1 / 0)
    synthetic_step(model, optimizer, 6)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()


def test_the_refresh_thread_is_left_alone_when_no_refresh_is_due():
    model, optimizer = trained("contra-soft", 0, 100, at_once=False)
    started = []
    for step in range(12):
        synthetic_step(model, optimizer, step)
        started += [step] * (optimizer.pending is not None)
    assert started == [0, 10]


@pytest.mark.parametrize("name", ["soap-muon", pytest.param("frontier", marks=pytest.mark.long)])
def test_no_change_of_phase_compiles_anything_after_the_warm_up(name, graphs):
    """One matrix of each kind of group, since tracing is slow."""
    recipe = load_recipe(name)
    groups = {"0": recipe.groups["blocks.*.attn.proj.weight"], "1": recipe.groups["proj.weight"]}
    recipe, found = replace(recipe, groups=groups), []
    for compiled in (True, False):
        torch.manual_seed(0)
        model = torch.nn.ParameterList([torch.randn(6, 6), torch.randn(9, 6)])
        optimizer = build_optimizer(recipe, model, 20, compiled=compiled)
        optimizer.warm_up(lambda: None)
        warm = len(graphs)
        for step in range(20):
            synthetic_step(model, optimizer, step)
        assert len(graphs) == warm == (5 if name == "frontier" else 2)
        found.append(weights_of(model))
    assert_close(*found, atol=1e-4, rtol=1e-4)


@dataclass(frozen=True)
class Harmonic(Stage):
    rowwise = True

    def direction(self, update, step):
        return torch.ones_like(update) / (step.t + 1)


def test_a_stage_knows_the_steps_index_and_it_compiles_nothing(graphs):
    model = torch.nn.ParameterList([torch.zeros(2, 2)])
    optimizer = build_optimizer(recipe_of(Harmonic(), lr=1), model, compiled=True)
    optimizer.warm_up(lambda: None)
    for step in range(4):
        synthetic_step(model, optimizer, step)
    assert len(graphs) == 1 and model[0].allclose(torch.tensor(-25 / 12))


@dataclass(frozen=True)
class ClipNow(Stage):
    during: float

    eager = True
    branches_on = ("during",)

    def constrain(self, weight, step):
        if not self.during or torch.linalg.matrix_norm(weight, 2).max() <= 1:
            return weight
        left, sigma, right = torch.linalg.svd(weight, full_matrices=False)
        return left * sigma.clamp(max=1)[:, None] @ right


def test_an_eager_stage_may_look_at_the_weights_every_few_steps_and_other_groups_stay_compiled(graphs):
    model, norms = torch.nn.ParameterList([torch.zeros(3, 4), torch.zeros(2, 2)]), []
    groups = {"0": Group([ClipNow(Every(3))], lr=1), "1": Group([], lr=1)}
    optimizer = build_optimizer(replace(recipe_of(), groups=groups), model, 6, compiled=True)
    for step in range(6):
        synthetic_step(model, optimizer, step)
        norms.append(torch.linalg.matrix_norm(model[0], 2).item())
    assert len(graphs) == 1 and [norm < 1.001 for norm in norms] == [False, False, True] * 2


def test_variants_that_differ_in_numbers_have_the_same_graph_and_their_own_weights(graphs):
    def weights(recipe, compiled):
        torch.manual_seed(0)
        optimizer = build_optimizer(recipe, model := torch.nn.ParameterList([torch.randn(6, 6)]), 4, compiled=compiled)
        for step in range(4):
            synthetic_step(model, optimizer, step)
        return weights_of(model)

    usual = replace(recipe_of(), groups={"*": Group([Nesterov(0.95), Soap(9), Decay(0.05)], lr=0.01)})
    changed = apply_changes(
        usual, ["Nesterov.momentum=0", "Soap.beta=0.5", "Soap.blend=0.5", "Decay.rate=0.7", "lr=0.1"]
    )
    weights(usual, compiled=True)
    assert_close(weights(changed, compiled=True), weights(changed, compiled=False))
    assert len(graphs) == 1


class Swap(Stage):
    def init_state(self, weight):
        return {"now": torch.ones_like(weight), "before": torch.zeros_like(weight)}

    def refresh_due(self, t):
        return True

    def refresh(self, t, state):
        state["now"], state["before"] = state["before"] + 5, state["now"]


@pytest.mark.parametrize("idle", [False, True])
def test_a_refresh_that_assigns_its_state_fills_the_tensors_that_another_stream_knows(idle):
    model = torch.nn.ParameterList([torch.zeros(2, 2), torch.zeros(2, 2)])
    optimizer = build_optimizer(recipe_of(Swap(), lr=1), model)
    for parameter in model[idle:]:
        parameter.grad = torch.ones(2, 2)
    before = dict(optimizer.stacks[0].state)
    optimizer.step()
    assert all(optimizer.stacks[0].state[key] is tensor for key, tensor in before.items())
    found = [{key: one.mean().item() for key, one in own.items()} for own in optimizer.state_dict()["state"].values()]
    assert found == [{"now": 1, "before": 0} if idle else {"now": 5, "before": 1}, {"now": 5, "before": 1}]


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_every_recipe_takes_its_settings_as_the_tensors_of_a_compiled_run(name, monkeypatch):
    monkeypatch.setattr("optimizers.engine.optimizer.compiled_by_shape", lambda function: function)
    recipe = with_work_due(load_recipe(name), 4)
    as_tensors, as_numbers = (trained(recipe, 4, compiled=compiled) for compiled in (True, False))
    assert_close(weights_of(as_tensors[0]), weights_of(as_numbers[0]))
