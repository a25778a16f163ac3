"""One flat buffer `[ranks, length]` that carries gradients to their owners, and then the weights back."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from optimizers.engine.layout import Piece, Stack
from optimizers.matrices import frobenius
from optimizers.ranks import Ranks, all_gather, reduce_scatter

# Compiled kernels and NCCL are fastest on aligned addresses.
ALIGNMENT = 128


def copy_pairs(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


class Lane:
    """Row r of the buffer holds rank r's stacks end to end. `grads` and `weights` are this rank's row."""

    def __init__(self, stacks: list[Stack], ranks: Ranks) -> None:
        self.ranks = ranks
        self.stacks = stacks
        self.own_stacks = [stack for stack in stacks if stack.owner == ranks.rank]
        self.offsets: dict[Stack, int] = {}
        ends = [0] * ranks.count
        for stack in stacks:
            self.offsets[stack] = ends[stack.owner]
            ends[stack.owner] += math.ceil(stack.shape.numel() / ALIGNMENT) * ALIGNMENT

        self.buffer = stacks[0].pieces[0].parameter.new_zeros(ranks.count, max(ends))
        self.weights = torch.zeros_like(self.buffer[0])
        self.grads = torch.zeros_like(self.weights) if ranks.connected else self.buffer[0]
        self.slots = self.find_slots(stacks, list(self.buffer))
        self.own_slots = self.find_slots(self.own_stacks, [self.weights] * ranks.count)
        self.in_flight: dist.Work | None = None

    def view(self, stack: Stack, row: Tensor) -> Tensor:
        return row.narrow(0, self.offsets[stack], stack.shape.numel()).view(stack.shape)

    def find_slots(self, stacks: list[Stack], rows: list[Tensor]) -> dict[Piece, Tensor]:
        return {
            piece: slot.view(piece.of(piece.parameter).shape)
            for stack in stacks
            for piece, slot in zip(stack.pieces, self.view(stack, rows[stack.owner]), strict=True)
        }

    def read_grads(self) -> Tensor:
        """Fill the buffer with this rank's gradients, and return their norm."""
        targets, grads = [], []
        for piece, slot in self.slots.items():
            if piece.parameter.grad is None:
                slot.zero_()
            else:
                targets.append(slot)
                grads.append(piece.of(piece.parameter.grad))
        copy_pairs(targets, grads)
        return frobenius(self.buffer.view(-1, ALIGNMENT))

    def start_reduce(self) -> None:
        if self.ranks.connected:
            self.in_flight = reduce_scatter(self.grads, self.buffer.view(-1), async_op=True)

    def read_weights(self) -> None:
        # The model is the only lasting copy, so weights that a caller loads or edits are respected.
        copy_pairs(list(self.own_slots.values()), [piece.of(piece.parameter) for piece in self.own_slots])

    def start_gather(self) -> None:
        if self.ranks.connected:
            self.in_flight = all_gather(self.buffer.view(-1), self.weights, async_op=True)

    def write_weights(self) -> None:
        self.wait()
        slots = self.slots if self.ranks.connected else self.own_slots
        copy_pairs([piece.of(piece.parameter) for piece in slots], list(slots.values()))

    def wait(self) -> None:
        """On a GPU this makes the stream wait, not the host."""
        if self.in_flight is not None:
            self.in_flight.wait()
            self.in_flight = None
