"""NewtonMuon against the paper's three statements, and the inputs that it measures."""

import re

import pytest
import torch
from helpers import distance, toy_batch, toy_model, update_of, weights_of
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from optimizers import Muon, NewtonMuon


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


def plain_newton_muon(batches, period):
    """The paper's steps, one matrix at a time, with the output layer and the biases held still."""
    model, seen, state = Layers().double(), {}, {}
    layers = {name: getattr(model, name) for name in ("a", "b", "c", "up", "down")}
    for name, layer in layers.items():
        layer.register_forward_pre_hook(
            lambda _, a, k, name=name: seen.update({name: [*a, *k.values()][0]}), with_kwargs=True
        )
        eye = torch.eye(6, dtype=torch.float64).repeat(layer.in_features // 6, 1, 1)
        state[name] = [0.001 * eye, eye, 0]
    for step, batch in enumerate(batches):
        model.zero_grad()
        model(batch.double()).backward()
        for name, layer in layers.items():
            k, p, b = state[name]
            if (step + 1) % period == 0:
                k = k.lerp(torch.stack([z.T @ z / len(z) for z in seen[name].detach().split(6, 1)]), 0.05)
                p = torch.stack([(block + (0.2 * block.trace() / 6 + 1e-8) * torch.eye(6)).inverse() for block in k])
            grad = layer.weight.grad @ torch.block_diag(*p)
            state[name] = [k, p, b := 0.95 * b + 0.05 * grad]
            layer.weight.data -= 0.02 * update_of(
                Muon, 0.05 * grad + 0.95 * b, ns_coefficients=(2, -1.5, 0.5), ns_steps=12
            )
    return weights_of(model)


@pytest.mark.parametrize("how", ["plain", "checkpointed", "reentrant", "compiled"])
def test_newton_muon_counts_the_training_tokens_once(how, graphs):
    batches = torch.randn(5, 16, 6, generator=torch.Generator().manual_seed(1))
    model = Layers({"checkpointed": False, "reentrant": True}.get(how)).double()
    optimizer = NewtonMuon(model, lr=0.02, weight_decay=0, adamw_lr=0, period=2)
    run = torch.compile(model, fullgraph=True) if how == "compiled" else model
    for batch in batches.double():
        optimizer.zero_grad()
        for part in batch.split([3, 13]):
            run(part).backward()
            with torch.no_grad():
                model(9 * part)
            model(5 * part)  # never backpropagated
        optimizer.step()
    for name, wanted in plain_newton_muon(batches, period=2).items():
        assert distance(model.get_parameter(name).detach(), wanted) < 1e-6, name
    a, b, c = (optimizer.state[layer.weight]["inverse_covariance"] for layer in (model.a, model.b, model.c))
    assert a is b and a is not c
    assert "down.weight: NewtonMuon, 6×24, covariance in 4 blocks" in repr(optimizer)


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
        optimizer = NewtonMuon(model, period=period)
        with FlopCounterMode(display=False) as counter:
            model(*toy_batch(0)).backward()
        del optimizer
        return counter.get_total_flops()

    assert operations(1) - operations(2) == 2 * 96 * 16 * 16 * (3 + 4)


def test_a_refresh_that_saw_no_inputs_is_an_error_and_unmeasured_layers_are_named():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
    optimizer = NewtonMuon(model, period=1, routes={"linear2.weight": "muon"})
    assert re.findall(r"(\S+): .*plain Muon", repr(optimizer)) == [
        "self_attn.in_proj_weight",
        "self_attn.out_proj.weight",
    ]
    model(torch.randn(3, 2, 8)).square().sum().backward()
    optimizer.step()
    model.linear1.weight.sum().backward()
    with pytest.raises(RuntimeError, match=r"saw no inputs of linear1\.weight"):
        optimizer.step()
