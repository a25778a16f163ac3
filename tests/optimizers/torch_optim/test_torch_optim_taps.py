"""The covariance that each kind of layer gets, against inputs that are found by differentiating its outputs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import distance, update_of
from torch import nn
from torch.testing import assert_close

from optimizers import Muon, NewtonMuon


def measured(model, loss, **options):
    optimizer = NewtonMuon(model, period=1, beta=0, weight_decay=0, **options)
    loss().backward()
    optimizer.step()
    return optimizer.state


def mean_outer(z):
    z = z.detach().reshape(-1, z.size(-1))
    return z.T @ z / len(z)


CONVOLUTIONS = {
    "1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=1), (7,)),
    "grouped": (lambda: nn.Conv2d(4, 6, (2, 3), dilation=(2, 1), groups=2, padding=(1, 0)), (5, 4)),
    "reflected": (lambda: nn.Conv2d(4, 2, 2, padding="same", padding_mode="reflect"), (4, 4)),
    "3d": (lambda: nn.Conv3d(4, 2, (1, 3, 1), padding="same"), (2, 3, 2)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, padding=(1, 0), output_padding=1, groups=2), (3, 2)),
}


@pytest.mark.parametrize(("make", "size"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_a_convolution_is_preconditioned_by_the_covariance_of_its_patches(make, size):
    torch.manual_seed(0)
    layer, images = make().double(), torch.randn(3, 4, *size).double()

    def by_group(weight):
        """As `[groups, out, in·kernel]`."""
        parts = weight.unflatten(0, (layer.groups, -1))
        return (parts.transpose(1, 2) if layer.transposed else parts).flatten(2)

    # The gradient of one output is its patch, in that output's row.
    outputs = layer(images).unflatten(1, (layer.groups, -1))[:, :, 0].sum(1).flatten()
    slopes = [by_group(torch.autograd.grad(one, layer.weight, retain_graph=True)[0])[:, 0] for one in outputs]
    wanted, before = torch.stack([mean_outer(z) for z in torch.stack(slopes, 1)]), layer.weight.detach().clone()
    state = measured(layer, lambda: layer(images).sin().sum(), lr=1, ridge=0.1, momentum=0)
    assert_close(state[layer.weight]["covariance"], wanted.flatten(0, 1))
    for step, grad, one in zip(by_group(before - layer.weight), by_group(layer.weight.grad), wanted, strict=True):
        damped = one + (0.1 * one.diag().mean() + 1e-8) * torch.eye(len(one))
        polar = update_of(Muon, grad @ damped.inverse(), ns_coefficients=(2, -1.5, 0.5), ns_steps=12)
        assert distance(step.detach(), polar) < 1e-6


@pytest.mark.parametrize(("keys", "compiled"), [(8, False), (6, False), pytest.param(8, True, marks=pytest.mark.long)])
def test_attention_has_a_covariance_for_each_input_without_padding_and_keeps_its_gradients(keys, compiled, graphs):
    torch.manual_seed(0)
    layer = nn.MultiheadAttention(8, 2, kdim=keys, vdim=keys, batch_first=True, add_bias_kv=keys == 6).double()
    inputs = [torch.randn(3, length, width).double() for length, width in ((4, 8), (5, keys), (5, keys))]
    padding, plain = torch.arange(5) > torch.tensor([[4], [2], [1]]), copy.deepcopy(layer)
    outputs = plain(*inputs, key_padding_mask=padding)[0]
    outputs.sin().sum().backward()
    run = torch.compile(layer, fullgraph=True) if compiled else layer
    state = measured(layer, lambda: run(*inputs, key_padding_mask=padding)[0].sin().sum(), routes={"*weight": "muon"})
    assert_close(*([p.grad for p in one.parameters()] for one in (layer, plain)))
    mixed = (outputs - plain.out_proj.bias) @ plain.out_proj.weight.inverse().T
    wanted = [mean_outer(z) for z in (inputs[0], inputs[1][~padding], inputs[2][~padding], mixed)]
    found = [state[p]["covariance"] for p in layer.parameters() if p.ndim == 2]
    assert_close(torch.cat([one.flatten() for one in found]), torch.cat([one.flatten() for one in wanted]))


def test_every_hidden_matrix_of_torchs_transformer_is_preconditioned():
    model, inputs = nn.Transformer(8, 2, 1, 1, 16, batch_first=True), torch.randn(2, 5, 8)
    state = measured(model, lambda: model(inputs, inputs.sin()).sin().sum())
    assert all(
        state[p]["covariance"].count_nonzero() > len(state[p]["covariance"]) for p in model.parameters() if p.ndim == 2
    )


class Experts(nn.Module):
    is_transposed = True

    def __init__(self, how):
        super().__init__()
        self.up, self.how = nn.Parameter(torch.randn(3, 4, 6)), how

    def forward(self, inputs):
        if self.how == "batched":
            return (inputs @ self.up)[:2]
        return torch.stack([inputs[0] @ self.up[0], F.linear(inputs[1], self.up[1].T)])


@pytest.mark.parametrize("how", ["batched", "in turn"])
def test_each_expert_has_its_own_covariance_and_one_with_no_tokens_keeps_it(how):
    torch.manual_seed(0)
    model, inputs = Experts(how), torch.randn(3, 7, 4)
    state = measured(model, lambda: model(inputs).sin().sum())
    assert_close(state[model.up]["covariance"], torch.cat([*map(mean_outer, inputs[:2]), 0.001 * torch.eye(4)]))


@pytest.mark.parametrize("compiled", [False, True])
def test_padding_is_left_out_and_a_first_query_is_not_padding(compiled, graphs):
    torch.manual_seed(0)
    model, inputs = nn.ModuleDict({name: nn.Linear(4, 4) for name in "kvq"}), torch.randn(2, 6, 4)

    def attend(x):
        k, v, q = (layer(x) for layer in model.values())
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, :4].sin().sum()

    run = torch.compile(attend, fullgraph=True) if compiled else attend
    state = measured(model, lambda: run(inputs), routes={"*.weight": "muon"})
    for layer in model.values():
        assert_close(state[layer.weight]["covariance"], mean_outer(inputs[:, :4]))
