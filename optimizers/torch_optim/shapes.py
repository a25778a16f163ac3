"""The matrices that a parameter holds: how to take them out of it, and how to put them back."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optimizers.stage import RecipeError

LAYOUTS = ("conv", "stack")
SHAPE_KEYS = ("layout", "transposed", "split")


@dataclass(frozen=True)
class Matrices:
    """A tensor seen as `[count, outputs, inputs, kernel]`, whose outputs may be split among fused matrices."""

    count: int
    outputs: int
    inputs: int
    kernel: int
    transposed: bool  # the tensor has its inputs first
    sizes: tuple[int, ...]  # the outputs of each fused matrix; the sizes repeat until the outputs end

    @property
    def columns(self) -> int:
        return self.inputs * self.kernel

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The shape of each fused matrix."""
        return [(size * self.outputs // sum(self.sizes), self.columns) for size in self.sizes]

    @property
    def is_even(self) -> bool:
        return len(set(self.sizes)) == 1

    @property
    def cost(self) -> int:
        """The rough cost of the iteration in the Gram form, to balance the ranks by."""
        return self.count * sum(min(shape) ** 2 * (min(shape) + sum(shape)) for shape in self.shapes)

    def __str__(self) -> str:
        counts = Counter(self.shapes * self.count)
        shown = (f"{count} of " * (count > 1) + f"{rows}×{columns}" for (rows, columns), count in counts.items())
        return " and ".join(shown) + ", transposed" * self.transposed

    def split(self, stacked: Tensor) -> list[Tensor]:
        """The matrices of some stacked tensors, as stacks `[count, out, in]`. Even parts make one stack."""
        sides = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        stored = stacked.reshape(-1, *sides, self.kernel)
        oriented = stored.transpose(1, 2) if self.transposed else stored
        if self.is_even:
            repeats = oriented.reshape(len(stored), -1, len(self.sizes), self.sizes[0], self.columns)
            return [repeats.transpose(1, 2).reshape(-1, *self.shapes[0])]
        repeats = oriented.reshape(len(stored), -1, sum(self.sizes), self.columns)
        return [part.flatten(1, 2) for part in repeats.split(list(self.sizes), dim=2)]

    def join(self, parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        """The inverse of `split`, for stacked tensors of this shape."""
        turns = self.outputs // sum(self.sizes)
        if self.is_even:
            repeats = parts[0].reshape(-1, len(self.sizes), turns, self.sizes[0], self.columns).transpose(1, 2)
        else:
            repeats = torch.cat([part.unflatten(1, (turns, -1)) for part in parts], dim=2)
        oriented = repeats.reshape(-1, self.outputs, self.inputs, self.kernel)
        return (oriented.transpose(1, 2) if self.transposed else oriented).reshape(shape)


def split_sizes(name: str, outputs: int, split: int | Sequence[int]) -> tuple[int, ...]:
    counts = [split] if isinstance(split, int) else list(split)
    if not counts or not all(isinstance(count, int) and count > 0 for count in counts) or outputs % sum(counts):
        raise RecipeError(f"split={split!r} does not divide the {outputs} outputs of {name}")
    return (outputs // split,) * split if isinstance(split, int) else tuple(counts)


def read_matrices(name: str, shape: Sequence[int], settings: Mapping[str, Any]) -> Matrices:
    """Read a shape by the settings `layout`, `transposed` and `split`. Those that are None follow from the shape."""
    layout, transposed, split = (settings.get(key) for key in SHAPE_KEYS)
    described = f"{name} has the shape {list(shape)}"
    if layout not in (None, *LAYOUTS):
        raise RecipeError(f"the layout of {name} must be 'conv' or 'stack', not {layout!r}")
    if len(shape) < 2:
        raise RecipeError(f"{described} and is no matrix. Pass the module, or put it in a group with adamw=True.")
    if len(shape) == 3 and layout is None:
        raise RecipeError(
            f"{described}, which could be a convolution or a stack of matrices. In its group or route, "
            "give layout='conv' or layout='stack', or send it to AdamW."
        )
    if layout == "stack":
        count, first, second, kernel = math.prod(shape[:-2]), shape[-2], shape[-1], 1
    else:
        count, first, second, kernel = 1, shape[0], shape[1], math.prod(shape[2:])
    split = 1 if split is None else split
    # The groups of a convolution, or a stack that is stored with its first two axes merged.
    if (layout == "stack") == (len(shape) == 2) and isinstance(split, int):
        count, first, split = split, split_sizes(name, first, split)[0], 1
    outputs, inputs = (second, first) if transposed else (first, second)
    return Matrices(count, outputs, inputs, kernel, bool(transposed), split_sizes(name, outputs, split))
