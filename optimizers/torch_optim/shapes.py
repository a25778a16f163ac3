"""Read a parameter as the matrices that it holds."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optimizers.stage import RecipeError

LAYOUTS = ("conv", "stack")
SHAPE_KEYS = ("layout", "transposed", "split")


@dataclass(frozen=True)
class Matrices:
    """A tensor seen as `[count, outputs, inputs, kernel]`, whose outputs may be dealt out among fused matrices."""

    count: int
    outputs: int
    inputs: int
    kernel: int
    transposed: bool  # the tensor has its inputs first
    runs: tuple[int, ...]  # the outputs that each fused matrix takes in its turn; the turns may repeat

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Of each fused matrix."""
        return [(run * self.outputs // sum(self.runs), self.inputs * self.kernel) for run in self.runs]

    @property
    def cost(self) -> int:
        """Roughly, in the Gram form."""
        return self.count * sum(min(shape) ** 2 * (min(shape) + sum(shape)) for shape in self.shapes)

    def __str__(self) -> str:
        counts = Counter(self.shapes * self.count)
        shown = (f"{count} of " * (count > 1) + f"{rows}×{columns}" for (rows, columns), count in counts.items())
        return " and ".join(shown) + ", transposed" * self.transposed

    def apply(self, function: Callable[[Tensor], Tensor], stacked: Tensor) -> Tensor:
        """Map the matrices of some stacked tensors by a function of `[count, out, in]`."""
        sides = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        stored = stacked.reshape(-1, *sides, self.kernel)
        upright = stored.transpose(1, 2) if self.transposed else stored
        turns = upright.reshape(len(stored), -1, sum(self.runs), self.inputs * self.kernel)
        parts = [function(part.flatten(1, 2)).reshape(part.shape) for part in turns.split(list(self.runs), dim=2)]
        mapped = (torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]).reshape(upright.shape)
        return (mapped.transpose(1, 2) if self.transposed else mapped).reshape(stacked.shape)


def runs_of(name: str, outputs: int, split: int | Sequence[int]) -> tuple[int, ...]:
    counts = [split] if isinstance(split, int) else list(split)
    if not counts or not all(isinstance(count, int) and count > 0 for count in counts) or outputs % sum(counts):
        raise RecipeError(f"split={split!r} does not divide the {outputs} outputs of {name}")
    return (outputs // split,) * split if isinstance(split, int) else tuple(counts)


def read_matrices(name: str, shape: Sequence[int], settings: Mapping[str, Any]) -> Matrices:
    """By the settings `layout`, `transposed` and `split`. Those that are None follow from the shape."""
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
    if layout != "stack" and len(shape) > 2 and isinstance(split, int):  # a convolution's groups
        count, first, split = split, runs_of(name, first, split)[0], 1
    outputs, inputs = (second, first) if transposed else (first, second)
    return Matrices(count, outputs, inputs, kernel, bool(transposed), runs_of(name, outputs, split))
