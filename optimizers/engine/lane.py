"""One flat buffer `[ranks, length]` that carries gradients to their owners, and then the weights back."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optimizers.engine.layout import Hands, Piece
from optimizers.ranks import Ranks, all_gather, reduce_scatter

# NCCL is fastest on aligned addresses.
ALIGNMENT = 128


def copy_pairs(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


class Lane:
    """Row r of the buffer holds rank r's pieces end to end. Its own live in `grads` and `weights`."""

    def __init__(
        self, hands: Hands, ranks: Ranks, grads: Mapping[Piece, Tensor], weights: Mapping[Piece, Tensor]
    ) -> None:
        self.ranks, self.own = ranks, hands[ranks.rank]
        self.pieces = [piece for hand in hands for piece in hand]
        self.grads, self.weights = ([home[piece] for piece in self.own] for home in (grads, weights))
        self.in_flight: list[Any] = []
        self.is_reducing = self.is_gathering = False
        self.slots = dict(zip(self.own, self.grads, strict=True))
        if ranks.connected:
            # With few owners, as of a head that cannot be cut, most would be padding. Then each row goes alone.
            owners = [rank for rank, hand in enumerate(hands) if hand]
            self.few_owners = owners if 2 * len(owners) <= ranks.count else []
            rows = [hand for hand in hands if hand] if self.few_owners else hands
            sizes = [[piece.shape.numel() for piece in hand] for hand in rows]
            length = math.ceil(max(map(sum, sizes)) / ALIGNMENT) * ALIGNMENT
            self.buffer = self.pieces[0].parameter.new_zeros(len(rows), length)
            flat = [slot for row, each in zip(self.buffer, sizes, strict=True) for slot in row[: sum(each)].split(each)]
            self.slots = {p: slot.view(p.of(p.parameter).shape) for p, slot in zip(self.pieces, flat, strict=True)}

    def start_reduce(self) -> None:
        """Send this rank's gradients, unless they are on their way."""
        if self.is_reducing:
            return
        self.is_reducing, targets, grads = True, [], []
        for piece, slot in self.slots.items():
            if piece.parameter.grad is None:
                slot.zero_()
            else:
                targets.append(slot)
                grads.append(piece.of(piece.parameter.grad))
        copy_pairs(targets, grads)
        if self.ranks.connected and self.few_owners:
            self.in_flight = [dist.reduce(self.buffer[at], to, async_op=True) for at, to in enumerate(self.few_owners)]
        elif self.ranks.connected:
            self.in_flight = [reduce_scatter(self.buffer[self.ranks.rank], self.buffer.view(-1), async_op=True)]

    def finish_reduce(self) -> None:
        if self.is_reducing and self.ranks.connected:
            self.wait()
            copy_pairs(self.grads, [self.slots[piece] for piece in self.own])
        self.is_reducing = False

    def start_gather(self) -> None:
        self.is_gathering = True
        if self.ranks.connected:
            copy_pairs([self.slots[piece] for piece in self.own], self.weights)
            for row, owner in zip(self.buffer, self.few_owners, strict=False):
                self.in_flight.append(dist.broadcast(row, owner, async_op=True))
            if not self.few_owners:
                self.in_flight = [all_gather(self.buffer.view(-1), self.buffer[self.ranks.rank], async_op=True)]

    def finish_gather(self) -> None:
        """Write the weights into the model, unless they are there."""
        if self.is_gathering:
            self.wait()
            arrived = list(self.slots.values()) if self.ranks.connected else self.weights
            with torch.no_grad():
                copy_pairs([piece.of(piece.parameter) for piece in self.pieces], arrived)
        self.is_gathering = False

    def wait(self) -> None:
        """On a GPU this makes the stream wait, not the host."""
        while self.in_flight:
            self.in_flight.pop().wait()
