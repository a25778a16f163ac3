"""The covariance of a linear layer's inputs, measured on the training tokens of one step.

Two choices make it right under `torch.compile`, accumulation and activation checkpointing. The hooks are
installed once and switched by a flag, since a compiled model ignores hooks that come later; with the flag
off they leave nothing in the graph. And the sums are the gradients of two dummy tensors, so a token
counts exactly when it is backpropagated: once, and never in validation.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from optimizers.engine.collectives import sum_over_ranks
from optimizers.stage import RecipeError

DENSE_POSITIONS = 32  # the first ones of a sequence, which always count


def sampled(inputs: Tensor, stride: int) -> Tensor:
    """Of `[…, positions, in]`: the positions 0 … 31, and then 33, 33 + stride and so on. A stride of 1 takes all."""
    if stride == 1 or inputs.ndim < 3:
        return inputs
    return torch.cat([inputs[..., :DENSE_POSITIONS, :], inputs[..., DENSE_POSITIONS + 1 :: stride, :]], -2)


def input_sums(inputs: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Σ zzᵀ in the shape and dtype of `like`, and the number of tokens."""
    z = inputs.reshape(-1, *like.shape[:2]).transpose(0, 1)
    if z.is_cuda and z.element_size() == 2:  # tensor cores multiply these exactly, and add in float32
        return torch.bmm(z.mT, z, out_dtype=torch.float32), like.new_full((), z.size(1))
    z = z.to(like.dtype)
    return z.mT @ z, like.new_full((), z.size(1))


class SumsInBackward(torch.autograd.Function):
    """The identity on `inputs`. The gradient of `products` is Σ zzᵀ, and that of `tokens` is their number."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, products: Tensor, tokens: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(sampled(inputs, stride), products)
        return inputs.view_as(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        products, tokens = input_sums(*ctx.saved_tensors)
        return grad, products, tokens, None


class InputTap:
    """The forward pre-hook of one layer."""

    def __init__(self, weight: Tensor, blocks: int, width: int, stride: int = 1) -> None:
        zero = torch.zeros((), dtype=torch.promote_types(weight.dtype, torch.float32), device=weight.device)
        self.products = zero.expand(blocks, width, width).requires_grad_()
        self.tokens = zero.clone().requires_grad_()
        self.stride, self.armed = stride, False

    def arm(self, armed: bool) -> None:
        self.armed = armed
        self.products.grad = self.tokens.grad = None

    def is_measuring(self) -> bool:
        return torch.is_grad_enabled() and self.armed

    def hook(self, layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
        if not self.is_measuring():
            return None
        return SumsInBackward.apply(args[0], self.products, self.tokens, self.stride)


def sum_taps(taps: Iterable[InputTap], all_reduce: Callable[[Tensor], Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Each tap's Σ zzᵀ, and each tap's number of tokens, summed over the ranks in one call."""
    dummies = [dummy for tap in taps for dummy in (tap.products, tap.tokens)]
    own = [dummy if dummy.grad is None else dummy.grad for dummy in dummies]  # a dummy is all zeros
    flat = all_reduce(torch.cat([part.reshape(-1) for part in own])).split([part.numel() for part in own])
    sums = [summed.view(part.shape) for summed, part in zip(flat, own, strict=True)]
    return sums[::2], sums[1::2]


def input_reader(layers: Mapping[str, nn.Module], path: str) -> nn.Module:
    """This layer or, if its parent lists it in `same_input`, the first one listed there."""
    parent, _, child = path.rpartition(".")
    siblings: tuple[str, ...] = getattr(layers[parent], "same_input", ())
    return layers[parent].get_submodule(siblings[0]) if child in siblings else layers[path]


def tapped_layer(layers: Mapping[str, nn.Module], parameter: str) -> nn.Linear:
    path, _, kind = parameter.rpartition(".")
    layer = input_reader(layers, path)
    if kind != "weight" or not isinstance(layer, nn.Linear):
        raise RecipeError(f"{parameter} is not the weight of an nn.Linear, so its inputs cannot be measured")
    return layer


def no_inputs_seen(name: str) -> RuntimeError:
    return RuntimeError(
        f"the optimizer saw no inputs of {name} on a step that measures them. Build the optimizer before the "
        "first call of a compiled model, and call the layer itself rather than using its weight."
    )


class CovarianceProbe:
    def __init__(self, layers: Mapping[str, nn.Module], names: list[str], blocks: int, stride: int) -> None:
        self.sources = {name: tapped_layer(layers, name) for name in names}
        self.taps = {
            layer: InputTap(layer.weight, blocks, layer.in_features // blocks, stride)
            for layer in self.sources.values()
        }
        for layer, tap in self.taps.items():
            weakref.finalize(self, layer.register_forward_pre_hook(tap.hook).remove)

    def arm(self, armed: bool) -> None:
        for tap in self.taps.values():
            tap.arm(armed)

    def collect(self, trained: set[str]) -> dict[str, Tensor]:
        sums, counts = sum_taps(self.taps.values(), sum_over_ranks)
        tokens = dict(zip(self.taps, counts, strict=True))
        for name, layer in self.sources.items():
            # The host reads the count only if this rank has seen no token.
            if name in trained and self.taps[layer].tokens.grad is None and not tokens[layer]:
                raise no_inputs_seen(name)
        means = {layer: one.div_(tokens[layer].clamp(min=1)) for layer, one in zip(self.taps, sums, strict=True)}
        return {name: means[layer] for name, layer in self.sources.items()}


@dataclass(frozen=True)
class InputCovariance:
    """ZZᵀ/N over all micro-batches and ranks, as diagonal blocks `[blocks, n, n]`, when `period` divides t + 1."""

    period: int
    blocks: int
    stride: int = 1

    def due(self, t: int) -> bool:
        return (t + 1) % self.period == 0

    def install(self, layers: Mapping[str, nn.Module], names: list[str]) -> CovarianceProbe:
        return CovarianceProbe(layers, names, self.blocks, self.stride)
