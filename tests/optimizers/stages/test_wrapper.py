"""`TorchOptimizer`, against the plain class on the same summed gradients."""

import copy
import io
from collections import deque
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_equal, on_ranks, toy_batch, toy_model, weights_of
from sample_optimizers import Handmade

from optimizers import (
    Adam,
    Anchor,
    Aspect,
    CautiousDecay,
    Clock,
    Decay,
    Eigenbasis,
    Group,
    Hyperball,
    LinearCooldown,
    MasterCopy,
    Recipe,
    RecipeError,
    Scale,
    TailAverage,
    TorchOptimizer,
    Warmup,
    build_optimizer,
    default_init,
)
from optimizers.engine.collectives import rank, world_size
from optimizers.settings import apply_changes, differences, with_changes

STEPS, SAVED_AT, RATE = 8, 4, Warmup(LinearCooldown(0.02), 2)
STAGES = {
    "Adafactor": TorchOptimizer(torch.optim.Adafactor, weight_decay=0.1),
    "AdamW": TorchOptimizer(torch.optim.AdamW, betas=(0.8, 0.95)),
    "fused": TorchOptimizer(torch.optim.AdamW, fused=True),
    "SGD": TorchOptimizer(torch.optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    "Muon": TorchOptimizer(torch.optim.Muon),
    "NAdam": TorchOptimizer(torch.optim.NAdam),
    "Handmade": TorchOptimizer(Handmade, beta=0.8),
}


def recipe_of(*stages, lr=RATE, vectors=None):
    groups = {"*.weight": Group(stages, lr), "*": Group(vectors or stages, lr)}
    return Recipe(steps=STEPS, init=default_init, groups=groups)


def named_recipe(name):
    return recipe_of(STAGES[name], vectors=[STAGES["AdamW"]] * (name == "Muon"))


def new_model():
    (model := toy_model(num_layers=1)).use_bf16()
    return model


def set_grads(model, t, shares):
    """The sum of these of three shares. They are small multiples of 1/16, so that it is exact in any order."""
    generator = torch.Generator().manual_seed(t)
    for parameter in model.parameters():
        parts = torch.randint(-40, 41, (3, *parameter.shape), generator=generator) / 16
        parameter.grad = parts[shares].sum(0).to(parameter.dtype)


def take_steps(model, optimizer, steps):
    for t in steps:
        set_grads(model, t, slice(rank(), None, world_size()))
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def plain_steps(recipe, model, skipped=()):
    """One instance of the class for each group, as in a plain trainer. It yields each rate after its step."""
    rates, plain = [RATE.at(Clock(t, STEPS, STEPS)) for t in range(STEPS)], []
    for group in recipe.groups.values():
        own = [parameter for name, parameter in model.named_parameters() if recipe.group_of(name) is group]
        plain.append(group.stages[0].optimizer(own, lr=max(rates), **group.stages[0].settings))
    for t in (t for t in range(STEPS) if t not in skipped):
        set_grads(model, t, slice(None))
        for optimizer in plain:
            optimizer.param_groups[0]["lr"] = rates[t]
            optimizer.step()
        yield rates[t]


def plain_weights(recipe, skipped=()):
    list(plain_steps(recipe, model := new_model(), skipped))
    return weights_of(model)


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def run_with_saving(recipe, start=None):
    optimizer = build_optimizer(recipe, model := new_model())
    if start is None:
        start = through_a_file((take_steps(model, optimizer, range(SAVED_AT)), optimizer.state_dict()))
    else:
        take_steps(model, optimizer, range(6))  # of which nothing may be left
        model.load_state_dict(start[0])
        optimizer.load_state_dict(start[1])
    return start, take_steps(model, optimizer, range(SAVED_AT, STEPS))


def fresh_and_resumed(folder):
    starts = torch.load(folder / "starts.pt")
    return {name: [run_with_saving(named_recipe(name), one) for one in (None, starts[name])] for name in STAGES}


@pytest.mark.parametrize("name", STAGES)
def test_the_weights_are_those_of_the_plain_class_and_a_saved_run_goes_on(name):
    start, weights = run_with_saving(recipe := named_recipe(name))
    assert_equal(weights, plain_weights(recipe))
    before = copy.deepcopy(start)
    assert_equal(run_with_saving(recipe, start)[1], weights)
    assert_equal(start, before)


@pytest.mark.long
def test_three_ranks_do_the_same_and_share_saved_state_with_one(tmp_path):
    torch.save({name: run_with_saving(named_recipe(name))[0] for name in STAGES}, tmp_path / "starts.pt")
    for result in on_ranks(3, fresh_and_resumed, tmp_path):
        for name, ((start, fresh), (_, resumed)) in result.items():
            for found in (fresh, resumed, run_with_saving(named_recipe(name), start)[1]):
                assert_equal(found, plain_weights(named_recipe(name)))


@pytest.mark.parametrize("name", ["Adafactor", "Handmade"])
def test_the_warm_up_and_a_gradient_that_is_not_finite_change_nothing(name):
    optimizer = build_optimizer(recipe := named_recipe(name), model := new_model())
    before = weights_of(model), optimizer.state_dict()
    optimizer.warm_up(lambda: model(*toy_batch(0)).backward())
    assert_equal((weights_of(model), optimizer.state_dict()), before)
    before = take_steps(model, optimizer, range(3)), optimizer.state_dict()["state"]
    set_grads(model, 3, slice(None))
    model.proj.bias.grad[0] = torch.inf
    optimizer.step()
    assert not optimizer.finite
    assert_equal((weights_of(model), optimizer.state_dict()["state"]), before)
    assert_equal(take_steps(model, optimizer, range(4, STEPS)), plain_weights(recipe, skipped=[3]))


def test_a_parameter_with_no_gradient_is_left_alone():
    optimizer = build_optimizer(named_recipe("AdamW"), model := new_model())
    before, idle = take_steps(model, optimizer, range(2)), "blocks.0.attn.k.weight"
    state = optimizer.state_dict()["state"][idle]
    set_grads(model, 2, slice(None))
    model.get_parameter(idle).grad = None
    optimizer.step()
    assert [name for name, weight in weights_of(model).items() if weight.equal(before[name])] == [idle]
    assert_equal(optimizer.state_dict()["state"][idle], state)


def test_later_stages_map_the_new_weight():
    recipe = recipe_of(STAGES["NAdam"], Decay(0.5), CautiousDecay(2), TailAverage(0.25, blend=1), Anchor(0.5))
    model, plain = toy_model(num_layers=1), toy_model(num_layers=1)
    take_steps(model, optimizer := build_optimizer(recipe, model), range(STEPS))
    old, average = weights_of(plain), weights_of(plain)
    for rate in plain_steps(recipe, plain):
        for name, weight in plain.state_dict().items():
            shrinks = (old[name] - weight) * old[name] > 0
            weight.sub_(rate * 0.5 * old[name]).mul_(1 - rate * 2 * shrinks)
            average[name].lerp_(weight, 0.25)
        old = weights_of(plain)
    torch.testing.assert_close(weights_of(model), {name: one.lerp(average[name], -0.5) for name, one in old.items()})
    with optimizer.evaluation():
        torch.testing.assert_close(weights_of(model), average)


def test_earlier_stages_map_the_gradient():
    optimizer = build_optimizer(recipe_of(Scale(-1), TorchOptimizer(torch.optim.NAdam)), model := new_model())
    wanted = plain_weights(recipe_of(TorchOptimizer(torch.optim.NAdam, maximize=True)))
    assert_equal(take_steps(model, optimizer, range(STEPS)), wanted)


def test_the_names_of_saved_state():
    """Users keep these."""
    (_, saved), _ = run_with_saving(named_recipe("Adafactor"))
    assert saved["format"] == 1 and saved["state"]["proj.bias"]["torch_optimizer.variance"].shape == (37,)
    assert list(saved["state"]["proj.weight"]) == [f"torch_optimizer{end}" for end in ("", ".row_var", ".col_var")]


def test_state_that_does_not_fit_is_refused_whole():
    adam = recipe_of(Adam(0.9, 0.9))
    (_, own), (_, other), (_, plain) = (
        run_with_saving(recipe)[0] for recipe in (named_recipe("AdamW"), named_recipe("NAdam"), adam)
    )
    del own["state"]["proj.bias"]["torch_optimizer.exp_avg"]
    optimizer = build_optimizer(named_recipe("AdamW"), new_model())
    before, wider = optimizer.state_dict(), build_optimizer(optimizer.recipe, toy_model(num_layers=1, model_dim=24))
    for saved, message in [(own, "lacks"), (other, "of NAdam"), (plain, "no state of"), (wider.state_dict(), "24")]:
        with pytest.raises(RecipeError, match=message):
            optimizer.load_state_dict(saved)
        assert_equal(optimizer.state_dict(), before)
    with pytest.raises(RecipeError, match="torch_optimizer"):
        build_optimizer(adam, new_model()).load_state_dict(other)


def test_saved_state_does_not_bring_back_the_old_settings():
    start, _ = run_with_saving(named_recipe("Handmade"))
    optimizer = build_optimizer(recipe_of(TorchOptimizer(Handmade, beta=0.5, depth=2)), new_model())
    optimizer.load_state_dict(start[1])
    own = optimizer.instances["proj.bias"].optimizer
    assert (own.param_groups[0]["beta"], own.depth, own.calls) == (0.5, 2, SAVED_AT)


def stepping(before=lambda self: None, made=lambda self: None, **members):
    """SGD, after some work of its own."""

    def __init__(self, params, lr):
        torch.optim.SGD.__init__(self, params, lr=lr)
        made(self)

    def step(self, closure=None):
        before(self)
        torch.optim.SGD.step(self)

    return type("Mine", (torch.optim.SGD,), {"__init__": __init__, "step": step, **members})


def own_parameters(optimizer):
    return optimizer.param_groups[0]["params"]


class ClippedAdam(torch.optim.Adam):
    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_(own_parameters(self), 1.0)
        super().step()


def share(tensor):
    if dist.is_initialized():
        dist.all_reduce(tensor)


class Sharing(torch.optim.SGD):
    def step(self, closure=None):
        super().step()
        share(own_parameters(self)[0])


def hide_a_count(self):
    count = iter(range(99))
    self.tick = lambda: [p.data.add_(n) for n in [next(count)] for p in own_parameters(self)]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (torch.optim.LBFGS, "no closure"),
        (stepping(step=lambda self, closure=None: closure()), "no closure: TypeError"),
        (torch.optim.SparseAdam, "dense gradients"),
        (torch.optim.Muon, r"like norm1\.gains.*2D"),
        (torch.optim.Rprop, "would not follow the schedule"),
        (ClippedAdam, "global norm"),
        (Sharing, "uses `all_reduce`"),
        (stepping(train=print, eval=print), "`train` and `eval`"),
        (stepping(made=lambda self: self.param_groups.append({"params": []})), "one parameter group"),
        (stepping(lambda self: self.state[own_parameters(self)[0]].update(x=np.float64(1))), r"self.state\[p\]\['x'\]"),
        (stepping(made=lambda self: vars(self).update(past=deque())), "a deque"),
        (stepping(made=lambda self: vars(self).update(counts=dict.fromkeys(own_parameters(self), 0))), "counts"),
        (stepping(lambda self: self.tick(), hide_a_count), "other steps follow"),
    ],
)
def test_a_class_that_cannot_work_is_refused(kind, message):
    with pytest.raises(RecipeError, match=message):
        build_optimizer(recipe_of(TorchOptimizer(kind)), new_model())


@pytest.mark.parametrize(
    "kind",
    [
        *(
            getattr(torch.optim, name)
            for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "RAdam", "RMSprop", "Rprop")
        ),
        stepping(lambda self: [p.grad.add_(torch.randn_like(p)) for p in own_parameters(self)]),
        stepping(lambda self: self.state.update({p: p.grad for p in own_parameters(self)})),
    ],
)
def test_other_classes_are_accepted_and_their_trial_uses_up_no_random_numbers(kind):
    model, before = new_model(), torch.get_rng_state()
    build_optimizer(recipe_of(TorchOptimizer(kind), lr=0.01), model)
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([Decay(0.1), STAGES["SGD"]], "Put Decay after it"),
        ([STAGES["SGD"], Aspect()], "Aspect maps the update"),
        *(([STAGES["SGD"], one], "whole step") for one in (Hyperball(), MasterCopy(), Eigenbasis(2), STAGES["AdamW"])),
        ([TorchOptimizer(torch.optim.SGD, lr=0.1)], "Give it to the Group"),
        ([TorchOptimizer(torch.optim.SGD, momentun=0.1)], "momentun"),
        ([TorchOptimizer(torch.optim.SGD, momentum=RATE)], "cannot be a schedule"),
        ([TorchOptimizer(torch.optim.SGD, momentum=-1)], "Invalid momentum"),
    ],
)
def test_a_group_that_cannot_work_is_refused(stages, message):
    with pytest.raises(RecipeError, match=message):
        build_optimizer(recipe_of(*stages), new_model())


def test_an_instance_is_no_class():
    with pytest.raises(RecipeError, match="subclass"):
        TorchOptimizer(torch.optim.SGD(new_model().parameters()))


def save_late_state(folder):
    def count(self):
        self.calls = getattr(self, "calls", 0) + 1
        self.late = deque() if self.calls == STEPS else None

    optimizer = build_optimizer(recipe_of(TorchOptimizer(stepping(count))), model := new_model())
    take_steps(model, optimizer, range(STEPS))
    with pytest.raises(RecipeError, match="a deque"):
        optimizer.state_dict()


def test_state_that_cannot_be_saved_and_comes_late_is_an_error_on_every_rank(tmp_path):
    on_ranks(2, save_late_state, tmp_path)


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        (["betas=(0.5, 0.6)"], {"betas": (0.5, 0.6)}),
        (["weight_decay*=2", "TorchOptimizer.foreach=true"], {"weight_decay": 0.02, "foreach": True}),
        (["optimizer=torch.optim.Adam"], {"optimizer": torch.optim.Adam}),
        (["TorchOptimizer=TorchOptimizer(torch.optim.AdamW)"], {"betas": (0.9, 0.999)}),
    ],
)
def test_set_changes_the_settings_and_the_defaults_of_the_class(changes, wanted):
    changed = apply_changes(written := named_recipe("AdamW"), changes)
    for recipe in (changed, with_changes(written, differences(written, changed))):
        assert_equal(run_with_saving(recipe)[1], plain_weights(recipe_of(replace(STAGES["AdamW"], **wanted))))
