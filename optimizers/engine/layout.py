"""Deal the parameters out to the ranks. Every rank works out the same layout."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import TypeAlias

import torch
from torch import Tensor

from optimizers.recipe import Group

LANE_BYTES = 40 * 2**20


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


Hands: TypeAlias = list[list[Piece]]  # one for each rank


@dataclass(frozen=True, eq=False)
class Stack:
    """Pieces of one group, shape and dtype, on which one rank works at once."""

    owner: int
    group: Group
    pieces: list[Piece]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.pieces), *self.pieces[0].shape))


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


def plan_stacks(parameters: dict[str, Tensor], groups: dict[str, Group], ranks: int, most_entries: int) -> list[Stack]:
    """The stacks of every rank.

    Pieces go round the ranks in one unbroken turn, kind by kind and the largest first, so that no rank
    has more than one piece over another's of any kind or any size.
    """
    kinds: dict[tuple[Group, torch.Size, torch.dtype], dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in sorted(parameters.items(), key=lambda item: -item[1].numel()):
        kinds[groups[name], parameter.shape, parameter.dtype][name] = parameter

    stacks, turn = [], cycle(range(ranks))
    for (group, _, _), alike in kinds.items():
        hands: dict[tuple[int, torch.Size], list[Piece]] = defaultdict(list)
        for piece in pieces_of(alike, group, ranks, most_entries):
            hands[next(turn), piece.shape].append(piece)
        for (owner, shape), hand in hands.items():
            depth = max(1, most_entries // shape.numel())
            stacks += [Stack(owner, group, hand[top : top + depth]) for top in range(0, len(hand), depth)]
    return stacks


def plan_lanes(stacks: list[Stack], names: list[str], ranks: int) -> list[Hands]:
    """What travels in each collective, in the order in which a forward pass needs it.

    A lane holds matrices of one size and dtype, whatever their group or orientation, or the vectors of one
    dtype. Many matrices are cut by depth into several lanes, so that some can travel while others are in use.
    """
    kinds: dict[tuple[torch.dtype, int], Hands] = defaultdict(lambda: [[] for _ in range(ranks)])
    owned = [(piece, stack.owner) for stack in stacks for piece in stack.pieces]
    for piece, owner in sorted(owned, key=lambda pair: names.index(pair[0].name)):
        whole = piece.parameter
        kinds[whole.dtype, whole.numel() if whole.ndim == 2 else 0][owner].append(piece)
    lanes = []
    for hands in kinds.values():
        size, depth = sum(piece.of(piece.parameter).nbytes for hand in hands for piece in hand), max(map(len, hands))
        share = math.ceil(depth / math.ceil(size / LANE_BYTES))
        lanes += [[hand[top : top + share] for hand in hands] for top in range(0, depth, share)]
    return sorted(lanes, key=lambda hands: min(names.index(piece.name) for hand in hands for piece in hand))
