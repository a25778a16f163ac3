"""Deal the parameters out to the ranks. Every rank works out the same layout."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor

from optimizers.recipe import Group


@dataclass(frozen=True, eq=False)
class Piece:
    """A whole parameter, or some rows of one."""

    name: str
    parameter: Tensor
    rows: slice | None = None

    def of(self, whole: Tensor) -> Tensor:
        """This piece's part of the parameter, its gradient or its state."""
        return whole if self.rows is None else whole[self.rows]

    @property
    def shape(self) -> torch.Size:
        """As a matrix: a vector is one row."""
        return torch.atleast_2d(self.of(self.parameter)).shape


@dataclass(frozen=True, eq=False)
class Stack:
    """Pieces of one group, shape and dtype, on which one rank works at once."""

    owner: int
    group: Group
    pieces: list[Piece]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.pieces), *self.pieces[0].shape))

    @property
    def dtype(self) -> torch.dtype:
        return self.pieces[0].parameter.dtype


def cut_rows(name: str, parameter: Tensor, parts: int) -> list[Piece]:
    height = math.ceil(len(parameter) / parts)
    return [Piece(name, parameter, slice(top, top + height)) for top in range(0, len(parameter), height)]


def pieces_of(alike: dict[str, Tensor], group: Group, ranks: int, most_entries: int) -> Iterator[Piece]:
    """Whole parameters, unless their stages allow a cut and they are too few to go round or too large."""
    for name, parameter in alike.items():
        sharers = ranks if len(alike) < ranks else 1
        parts = sharers * math.ceil(parameter.numel() / (sharers * most_entries))
        if parts > 1 and parameter.ndim == 2 and all(stage.rowwise for stage in group.stages):
            yield from cut_rows(name, parameter, parts)
        else:
            yield Piece(name, parameter)


def plan_lanes(
    parameters: dict[str, Tensor], groups: dict[str, Group], ranks: int, most_entries: int
) -> list[list[Stack]]:
    """The stacks of every rank, in lanes that each travel in one collective.

    A lane holds the matrices of one size and dtype, whatever their group or orientation, or the vectors
    of one dtype. Pieces go round the ranks in one unbroken turn, kind by kind, so that no rank has more
    than one piece over another's in any kind or any lane.
    """
    kinds: dict[tuple[Group, torch.Size, torch.dtype], dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in sorted(parameters.items(), key=lambda item: -item[1].numel()):
        kinds[groups[name], parameter.shape, parameter.dtype][name] = parameter

    lanes: dict[tuple[torch.dtype, int], list[Stack]] = defaultdict(list)
    turn = cycle(range(ranks))
    for (group, shape, dtype), alike in kinds.items():
        hands: dict[tuple[int, torch.Size], list[Piece]] = defaultdict(list)
        for piece in pieces_of(alike, group, ranks, most_entries):
            hands[next(turn), piece.shape].append(piece)
        lane = lanes[dtype, shape.numel() if len(shape) == 2 else 0]
        for (owner, piece_shape), hand in hands.items():
            depth = max(1, most_entries // piece_shape.numel())
            lane += [Stack(owner, group, hand[top : top + depth]) for top in range(0, len(hand), depth)]
    return list(lanes.values())
