"""Send gradients during the last backward pass, and receive weights during the next forward pass."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from optimizers.engine.lane import Lane


def receive_weights(lanes: list[Lane], part: nn.Module, args: object) -> None:
    for lane in lanes:
        lane.finish_gather()


class Overlap:
    """`lanes` are in the order of the forward pass. They leave in reverse, so all ranks issue the same sequence."""

    def __init__(self, model: nn.Module, parts: Sequence[nn.Module], lanes: list[Lane], passes: int) -> None:
        self.passes, self.carried = passes, {lane: {piece.parameter for piece in lane.pieces} for lane in lanes}
        for parameter in set().union(*self.carried.values()):
            parameter.register_post_accumulate_grad_hook(self.count_gradient)
        outside = set(model.parameters()).difference(*(part.parameters() for part in parts))
        for part, read in [(model, outside), *((part, set(part.parameters())) for part in parts)]:
            part.register_forward_pre_hook(partial(receive_weights, [n for n in lanes if self.carried[n] & read]))
        self.forget()

    def forget(self) -> None:
        self.counts: Counter[Tensor] = Counter()
        self.waiting = [(lane, set(parameters)) for lane, parameters in self.carried.items()]

    @torch.no_grad()
    def count_gradient(self, parameter: Tensor) -> None:
        self.counts[parameter] += 1
        if self.counts[parameter] > self.passes:
            raise RuntimeError(f"a step has over the {self.passes} backward passes that `overlap` was told of")
        for _, missing in self.waiting if self.counts[parameter] == self.passes else ():
            missing.discard(parameter)
        while self.waiting and not self.waiting[-1][1]:
            lane = self.waiting.pop()[0]
            lane.finish_gather()
            lane.start_reduce()
