"""NewtonMuon against the paper's three statements, and it and Toner against their formulas."""

import copy
import inspect
import re
from functools import partial
from itertools import pairwise

import pytest
import torch
from helpers import distance, toy_batch, toy_model, update_of, weights_of
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from optimizers import Muon, NewtonMuon, Stage, Toner, TonerMuon


def polar(matrix):
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return left @ right


def quadratic(seed, outputs=5, inputs=9):
    """A layer with the Hessian (ZZᵀ/N) ⊗ H, at the distance D from its minimum."""
    generator = torch.Generator().manual_seed(seed)
    z, root, d = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in [(40, inputs), (outputs, 3 * outputs), (outputs, inputs)]
    )
    return z * torch.logspace(0, -1, inputs), root @ root.T, d


def newton_direction(z, grad):
    """NewtonMuon's step with no memory and no ridge, for these inputs and this gradient."""
    layer = nn.Linear(grad.size(1), grad.size(0), bias=False, dtype=torch.float64)
    optimizer = NewtonMuon(layer, lr=1, weight_decay=0, period=1, beta=0, ridge=0, ns_steps=25)
    layer(z).sum().backward()
    layer.weight.data, layer.weight.grad = torch.zeros_like(grad), grad
    optimizer.step()
    return -layer.weight.detach()


@pytest.mark.parametrize("seed", range(10))
class TestNewtonMuonsStatements:
    def test_with_the_true_displacement_it_is_newtons_step(self, seed):
        z, hessian, d = quadratic(seed)
        values, vectors = torch.linalg.eigh(d @ d.T)
        root, grad = vectors * values.sqrt() @ vectors.T, hessian @ d @ z.T @ z / len(z)
        assert distance(root @ newton_direction(z, root @ grad), d) < 1e-4

    def test_an_isotropic_displacement_gives_it_and_isotropic_inputs_give_muon(self, seed):
        z, hessian, d = quadratic(seed)
        assert distance(newton_direction(z, hessian @ polar(d) @ z.T @ z / len(z)), polar(d)) < 1e-4
        assert distance(newton_direction(3 * polar(z), hessian @ d), polar(hessian @ d)) < 1e-4

    def test_it_descends(self, seed):
        z, _, grad = quadratic(seed)
        for each in (grad, grad[:, :1] @ grad[:1], grad @ z.T @ z):
            assert (each * newton_direction(z, each)).sum() > 0


def test_on_badly_conditioned_inputs_newton_muon_needs_far_fewer_steps():
    torch.manual_seed(0)
    inputs = torch.randn(256, 16) * torch.logspace(0, -2, 16) @ polar(torch.randn(16, 16))
    target = torch.randn(4, 16) / 4

    def reaches(kind, steps, lr, **options):
        layer = nn.Linear(16, 4, bias=False)
        nn.init.zeros_(layer.weight)
        optimizer = kind(layer, lr=lr, weight_decay=0, momentum=0, **options)
        cooldown = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        for _ in range(steps):
            optimizer.zero_grad()
            (layer(inputs) - inputs @ target.T).square().mean().backward()
            optimizer.step()
            cooldown.step()
        return distance(layer.weight.detach(), target) < 0.05

    rates, converged = (0.03, 0.1, 0.3, 1), {"ns_coefficients": (2, -1.5, 0.5), "ns_steps": 12}
    assert any(reaches(NewtonMuon, 20, lr, period=1, beta=0, ridge=1e-6) for lr in rates)
    assert not any(reaches(Muon, steps, lr, **converged) for lr in rates for steps in (20, 80))


class Layers(nn.Module):
    """`a` and `b` read one input, `c` another of the same shape, and `down` a wide one."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c, self.up = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 24)
        self.down, self.head, self.reentrant = nn.Linear(24, 6), nn.Linear(6, 2), reentrant

    def mix(self, x):
        return self.a(x) * self.b(input=x) + self.c(x.tanh())

    def forward(self, x):
        plain = self.reentrant is None or not self.training or len(x) == 3  # a mean would hide counting all twice
        x = self.mix(x) if plain else checkpoint(self.mix, x.clone().requires_grad_(), use_reentrant=self.reentrant)
        return self.head(self.down(self.up(x).relu())).square().sum()


def power_of(matrix, power):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values**power @ vectors.T


def muon_update(matrix):
    return update_of(Muon, matrix, ns_coefficients=(2, -1.5, 0.5), ns_steps=12)


def papers_step(state, weight, grad, z):
    """P comes before the momentum, in blocks of 6. `z` is None on a step with no refresh."""
    k = state.setdefault("k", [0.001 * torch.eye(6).double()] * (grad.size(1) // 6))
    if z is not None:
        k = state["k"] = [old.lerp(part.T @ part / len(z), 0.05) for old, part in zip(k, z.split(6, 1), strict=True)]
        state["p"] = torch.block_diag(*((one + (0.2 * one.trace() / 6 + 1e-8) * torch.eye(6)).inverse() for one in k))
    grad = grad @ state["p"] if "p" in state else grad
    state["b"] = 0.95 * state.get("b", 0) + 0.05 * grad
    return muon_update(0.05 * grad + 0.95 * state["b"]) + 0.1 * weight


def our_step(state, weight, grad, z):
    eye = torch.eye(grad.size(1)).double()
    if z is not None:
        k = state["k"] = state.get("k", 0.001 * eye).lerp(z.T @ z / len(z), 0.5)
        state["p"] = (k + (0.01 * k.trace() / len(k) + 1e-8) * eye).inverse()
    state["b"] = 0.95 * state.get("b", 0) + 0.05 * grad
    return muon_update((0.05 * grad + 0.95 * state["b"]) @ state.get("p", eye)) + 0.1 * weight


def toners_step(state, weight, grad, z):
    eye = torch.eye(grad.size(1)).double()
    if z is not None:
        k = state["k"] = state.get("k", 0 * eye).lerp(z.T @ z / len(z), 0.5)
        state["c"] = k / k.diag().mean() + 0.01 * eye
    inner, outer, decay = (power_of(state.get("c", eye), -power) for power in (1 / 2, 1 / 8, 1 / 4))
    state["b"] = 0.95 * state.get("b", 0) + 0.05 * grad
    polar_part = muon_update((0.05 * grad + 0.95 * state["b"]) @ inner)
    return polar_part @ outer * len(eye) ** 0.5 / outer.norm() + 0.1 * weight @ decay / decay.diag().mean()


METHODS = {
    "paper": (partial(NewtonMuon, paper=True), papers_step),
    "ours": (partial(NewtonMuon, beta=0.5, ridge=0.01), our_step),
    "toner": (partial(Toner, beta=0.5, ridge=0.01), toners_step),
}


def plain_run(batches, plain_step):
    """One matrix at a time, with a period of 2, and with the output layer and the biases held still."""
    model, seen = Layers().double(), {}
    layers = {name: getattr(model, name) for name in ("a", "b", "c", "up", "down")}
    states = {name: {} for name in layers}
    for name, layer in layers.items():
        layer.register_forward_pre_hook(
            lambda _, a, k, name=name: seen.update({name: [*a, *k.values()][0]}), with_kwargs=True
        )
    for step, batch in enumerate(batches):
        model.zero_grad()
        model(batch.double()).backward()
        for name, layer in layers.items():
            z = seen[name].detach() if step % 2 else None
            layer.weight.data -= 0.02 * plain_step(states[name], layer.weight.data, layer.weight.grad, z)
    return weights_of(model)


@pytest.mark.parametrize(
    ("method", "how"),
    [*((method, "plain") for method in METHODS), *(("ours", how) for how in ("checkpointed", "reentrant", "compiled"))],
)
def test_the_steps_follow_the_formulas_and_count_the_training_tokens_once(method, how, graphs):
    batches, (kind, plain_step) = torch.randn(5, 16, 6, generator=torch.Generator().manual_seed(1)), METHODS[method]
    model = Layers({"checkpointed": False, "reentrant": True}.get(how)).double()
    run = torch.compile(model, fullgraph=True) if how == "compiled" else model
    run(batches[0, :3].double())  # before the optimizer has its hooks
    optimizer = kind(model, lr=0.02, weight_decay=0.1, adamw_lr=0, period=2)
    for batch in batches.double():
        optimizer.zero_grad()
        for part in batch.split([3, 13]):
            run(part).backward()
            with torch.no_grad():
                model(9 * part)
            model(5 * part)  # never backpropagated
        optimizer.step()
    for name, wanted in plain_run(batches, plain_step).items():
        assert distance(model.get_parameter(name).detach(), wanted) < 1e-6, name
    a, b, c = (optimizer.state[layer.weight]["inverse_covariance"] for layer in (model.a, model.b, model.c))
    assert a is b and a is not c
    assert ("down.weight: NewtonMuon, 6×24, covariance in 4 blocks" in repr(optimizer)) == (method == "paper")


def test_layers_that_read_one_input_but_differ_in_their_past_keep_their_own_covariances():
    model = Layers()
    optimizer = NewtonMuon(model, period=1, beta=0.5)
    for step in range(2):
        optimizer.zero_grad()
        model(torch.randn(16, 6)).backward()
        if step == 0:
            model.b.zero_grad()
        optimizer.step()
    a, b = (optimizer.state[layer.weight]["covariance"] for layer in (model.a, model.b))
    assert distance(a, b) > 0.1


def test_an_input_that_three_layers_read_is_measured_once():
    def operations(period):
        model = toy_model(num_layers=1)
        optimizer = NewtonMuon(model, paper=True, period=period)
        with FlopCounterMode(display=False) as counter:
            model(*toy_batch(0)).backward()
        del optimizer
        return counter.get_total_flops()

    assert operations(1) - operations(2) == 2 * 96 * 16 * 16 * (3 + 4)


def test_a_weight_that_is_used_without_a_call_gets_plain_muon_and_a_refresh_with_no_pass_is_an_error():
    torch.manual_seed(0)
    model = nn.ModuleDict({"uncalled": nn.Linear(4, 4), "head": nn.Linear(4, 2)}).double()
    optimizer, weight = NewtonMuon(model, lr=1, weight_decay=0, period=1), model.uncalled.weight
    before = weight.detach().clone()
    model.head(torch.randn(9, 4).double() @ weight.T).square().sum().backward()
    with pytest.warns(UserWarning, match=r"no inputs of uncalled\.weight"):
        optimizer.step()
    assert distance(before - weight.detach(), muon_update(weight.grad)) < 1e-6
    assert re.findall(r"(\S+): .*plain Muon", repr(optimizer)) == ["uncalled.weight"]
    with pytest.raises(RuntimeError, match=r"saw no inputs of uncalled\.weight"):
        optimizer.step()


def test_only_the_second_layer_of_an_mlp_has_the_papers_blocks():
    widths = [8, 32, 8, 2, 8, 8, 3]  # an MLP, and then a bottleneck
    model = nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(widths)))
    assert re.findall(r"(\S+): .* (\d+) blocks", repr(NewtonMuon(model, paper=True))) == [("1.weight", "4")]


def test_toner_is_a_stage_unless_it_is_given_a_model():
    assert Toner(4) == Toner(period=4) == copy.deepcopy(Toner(4)) and isinstance(Toner(), Stage)
    assert "outer_power" in inspect.signature(Toner).parameters
    model = Layers()
    for optimizer in (Toner(model), Toner(model.parameters(), 0.02, model=model), Toner(params=model)):
        assert isinstance(optimizer, TonerMuon)
