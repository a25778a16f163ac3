"""Σ zzᵀ over the inputs z that one weight multiplies: tokens of a linear layer, or patches of a convolution.

As in `stages/covariance.py`, the sums are the gradients of dummy tensors, so an input counts exactly when it is
backpropagated. Here it counts only if its output gets a gradient, which padding does not.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from optimizers.stages.covariance import input_sums, sampled
from optimizers.torch_optim.distributed import is_dtensor
from optimizers.torch_optim.shapes import Matrices

MOST_PATCH_ENTRIES = 2**25  # that exist at once


def masked_sums(rows: Tensor, counts: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Σ zzᵀ over the rows that count, and a tally: their number, and then Σ max(z, 0) over all the rows.

    That last sum is a fingerprint. It is equal for layers that read the same inputs.
    """
    products = input_sums(rows.where(counts[:, None], 0), like.flatten(0, 1))[0].view(like.shape)
    return products, torch.cat([counts.sum(0, keepdim=True, dtype=like.dtype), rows.relu().sum(0, dtype=like.dtype)])


class LastSums:
    """`masked_sums` that remembers a result: layers that read one input are backpropagated one after another."""

    def __init__(self) -> None:
        self.last: tuple[Tensor, Tensor, tuple[Tensor, Tensor]] | None = None

    def __call__(self, rows: Tensor, counts: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        if self.last is not None:
            last_rows, last_counts, sums = self.last
            if sums[0].shape == like.shape and torch.equal(rows, last_rows) and (counts <= last_counts).all():
                return sums
        self.last = rows, counts, masked_sums(rows, counts, like)
        return self.last[2]


@dataclass(frozen=True)
class Tokens:
    """The inputs of a linear layer, of which `sampled` has kept some positions."""

    stride: int
    cache: LastSums | None

    def sums(self, inputs: Tensor, grad: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        counts = sampled(grad, self.stride).ne(0).any(-1).flatten()
        summed = masked_sums if self.cache is None else self.cache
        return summed(inputs.reshape(-1, inputs.size(-1)), counts, like)


@dataclass(frozen=True)
class Patches:
    """The inputs of a convolution: for each position of its output, the channels times the kernel."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Any  # a tuple or, unless transposed, "same" or "valid"
    dilation: tuple[int, ...]
    transposed: bool

    def of(self, images: Tensor, size: torch.Size) -> Tensor:
        """Convolving one channel with an identity matrix gives its patches, for outputs of this size."""
        taps, channels = math.prod(self.kernel), images.flatten(0, 1)[:, None]
        identity = torch.eye(taps, dtype=images.dtype, device=images.device).view(taps, 1, *self.kernel)
        settings = {"stride": self.stride, "dilation": self.dilation}
        if self.transposed:
            found = getattr(F, f"conv_transpose{len(size)}d")(channels, identity.transpose(0, 1), **settings)
            edges = zip(self.padding, size, found.shape[2:], strict=True)
            cuts = [(-padding, padding + wanted - full) for padding, wanted, full in edges]
            found = F.pad(found, [cut for pair in reversed(cuts) for cut in pair])
        else:
            found = getattr(F, f"conv{len(size)}d")(channels, identity, padding=self.padding, **settings)
        return found.reshape(len(images), images.size(1) * taps, -1).mT.flatten(0, 1)

    def sums(self, inputs: Tensor, grad: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        if inputs.ndim == len(self.kernel) + 1:
            inputs, grad = inputs[None], grad[None]
        batch = max(1, MOST_PATCH_ENTRIES // (math.prod(grad.shape[2:] + self.kernel) * inputs.size(1)))
        products, tally = like, like.new_zeros(())
        for images, part in zip(inputs.split(batch), grad.split(batch), strict=True):
            sums = masked_sums(self.of(images, grad.shape[2:]), part.ne(0).any(1).flatten(), like)
            products, tally = products + sums[0], tally + sums[1]
        return products, tally


class CountInBackward(torch.autograd.Function):
    """A copy of `outputs`. The gradients of the two dummies are `masked_sums` of the inputs."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, inputs: Tensor, products: Tensor, tally: Tensor, reader: Any) -> Tensor:
        ctx.save_for_backward(inputs, products)
        ctx.reader = reader
        return outputs.clone()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor, None]:
        inputs, like = ctx.saved_tensors
        with torch.autocast(grad.device.type, enabled=False):
            products, tally = ctx.reader.sums(inputs, grad.detach(), like.detach())
        return grad, None, products, tally, None


class Tap:
    """The sums of one parameter. It has a slot for each input: one, or one for each expert."""

    def __init__(self, cache: LastSums) -> None:
        self.cache, self.armed = cache, False
        self.slots: list[tuple[Tensor, Tensor]] = []
        self.made_for: tuple[object, ...] = ()

    def fit(self, parameter: Tensor, matrices: Matrices, slots: int, groups: int, blocks: int, stride: int) -> None:
        self.parameter, self.matrices, self.stride = parameter, matrices, stride
        width = matrices.columns // blocks
        self.shape = (slots, groups, blocks, width, width)

    def arm(self, armed: bool) -> None:
        """Say whether the coming passes are measured, and forget the earlier ones.

        The dummies stay the same tensors, since `zero_grad` may come between a forward and its backward pass.
        """
        device = torch.device("cpu") if self.parameter.is_meta else self.parameter.device
        dtype, (count, *shape) = torch.promote_types(self.parameter.dtype, torch.float32), self.shape
        if self.made_for != (self.shape, dtype, device):
            self.made_for, zero = (self.shape, dtype, device), torch.zeros((), dtype=dtype, device=device)
            blanks = [(zero.expand(shape), zero.expand(1 + math.prod(shape[:-1]))) for _ in range(count)]
            self.slots = [(products.requires_grad_(), tally.requires_grad_()) for products, tally in blanks]
        self.armed = armed
        for products, tally in self.slots:
            products.grad = tally.grad = None

    def count(self, outputs: Tensor, inputs: Tensor, slot: int, reader: Tokens | Patches, is_saved: bool) -> Tensor:
        """The model may go on to change an input in place, unless the layer has saved it. Then it needs no copy."""
        if not torch.compiler.is_compiling() and not is_dtensor(self.parameter) and self.parameter.grad is None:
            for dummy in self.slots[slot]:  # the earlier passes were dropped, as after a GradScaler's overflow
                dummy.grad = None
        kept = inputs.detach().to(outputs.dtype, copy=not is_saved)
        products, tally = (dummy.to(outputs.device) for dummy in self.slots[slot])
        return CountInBackward.apply(outputs, kept, products, tally, reader)

    def count_tokens(self, outputs: Tensor, inputs: Tensor, slot: int = 0, is_saved: bool = False) -> Tensor:
        # A compiler finds repeated products by itself, and on a GPU a comparison would make the host wait.
        cache = self.cache if outputs.is_cpu and not torch.compiler.is_compiling() else None
        return self.count(outputs, sampled(inputs, self.stride), slot, Tokens(self.stride, cache), is_saved)
