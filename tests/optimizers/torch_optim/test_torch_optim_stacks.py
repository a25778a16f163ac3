"""Stacking the parameters changes neither their layout nor what `optimizer.state` means."""

import pytest
import torch
from helpers import (
    update_of,
)
from torch import nn
from torch.testing import assert_close

from optimizers import NS5, Aspect, ContraMuon, Decay, Mixture, Muon, Nesterov, Spectral, StageOptimizer


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_any_dtype_and_memory_layout_also_under_autocast(dtype):
    torch.manual_seed(0)
    grads = [torch.randn(8, 3, 2, 2).to(dtype), torch.randn(9, 5).to(dtype).T, torch.randn(9, 5).to(dtype).T]
    grads[0] = grads[0].to(memory_format=torch.channels_last)
    weights = [nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad
    with torch.autocast("cpu"):
        ContraMuon(weights, lr=1).step()
    for weight, grad in zip(weights, grads, strict=True):
        assert weight.stride() == grad.stride()
        assert_close(
            -weight, update_of(ContraMuon, grad.flatten(1).double()).view(grad.shape).to(dtype), rtol=0.01, atol=1e-5
        )


def test_state_that_the_user_replaces_or_removes_takes_effect():
    torch.manual_seed(0)
    kept, replaced, removed = weights = [nn.Parameter(torch.zeros(4, 4)) for _ in range(3)]
    grad, optimizer = torch.randn(4, 4), ContraMuon(weights, momentum=0.5)
    for weight in weights:
        weight.grad = grad
    optimizer.step()
    optimizer.state[replaced]["momentum_buffer"] = 3 * grad
    del optimizer.state[removed]
    optimizer.step()
    for weight, factor in ((kept, 0.75), (replaced, 2), (removed, 0.5)):
        assert_close(optimizer.state[weight]["momentum_buffer"], factor * grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "make",
    [
        lambda weight: ContraMuon([weight], lr=1e-4),
        lambda weight: ContraMuon([{"params": [weight], "adamw": True, "lr": 1e-5}]),
        lambda weight: StageOptimizer([weight], [Nesterov(), Spectral()], lr=1e-4),
    ],
)
def test_narrow_weights_are_the_float32_ones_rounded(make, dtype):
    torch.manual_seed(0)
    start, grad = (0.1 * torch.randn(8, 32)).to(dtype), torch.randn(8, 32).to(dtype)
    narrow, wide = nn.Parameter(start.clone()), nn.Parameter(start.float())
    for weight in (narrow, wide):
        optimizer, weight.grad = make(weight), grad.to(weight.dtype)
        for _ in range(30):
            optimizer.step()
    assert narrow.equal(wide.to(dtype)) and not narrow.equal(start)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [((9, 9), {}), ((40, 6), {}), ((6, 40), {"transposed": True}), ((24, 4), {"split": (2, 2)}), ((8, 3, 2, 2), {})],
)
def test_the_few_calls_for_small_matrices_give_the_steps_of_the_stages(shape, settings):
    torch.manual_seed(0)
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    starts = [torch.randn(shape).double().to(memory_format=layout) for _ in range(2)]
    short, plain = ([nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    stages = [Nesterov(), Mixture(iteration=NS5, eps=1e-7), Aspect(), Decay(0.1)]
    optimizers = (
        Muon([{"params": short, **settings}], 0.1),
        StageOptimizer([{"params": plain, **settings}], stages, 0.1),
    )
    for _ in range(3):
        for one, other in zip(short, plain, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
        assert short[0].grad.equal(plain[0].grad)
    assert optimizers[0].plan.runner.stacks[0].small is not None
    assert_close(short, plain)
