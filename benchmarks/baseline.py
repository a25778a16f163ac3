"""The benchmark's training step written the obvious way, as upstream's scripts take it. Its model is `plain_loss`.

A compiled model, float32 logits, an all-reduce for each parameter, a bf16 iteration for each matrix, and the
matrices dealt out among the ranks and gathered one by one.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.plain import PlainOptimizer, Setup, kind_of, plain_iterates
from benchmarks.plain_best import PLAIN_BEST
from speedrun.bundle.reference import plain_loss


class Baseline:
    """It trains the parameters of `model`, and never calls it."""

    def __init__(self, recipe: str, model: nn.Module, head_dim: int, bf16: bool, compiled: bool) -> None:
        self.model, self.head_dim, self.weights = model, head_dim, dict(model.named_parameters())
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        hidden = [name for name in self.weights if kind_of(name) == "hidden"]
        self.dealt = sorted(hidden, key=lambda name: self.weights[name].shape, reverse=True)
        self.loss = torch.compile(plain_loss, dynamic=False) if compiled else plain_loss
        iterates = torch.compile(plain_iterates, dynamic=False) if compiled else plain_iterates
        own = set(self.dealt[self.rank :: self.ranks])
        setup = Setup(iterates, torch.bfloat16 if bf16 else None, own.__contains__, self.gather)
        self.optimizer: Any = (
            PLAIN_BEST[recipe](model, setup) if recipe in PLAIN_BEST else PlainOptimizer(recipe, model, setup=setup)
        )

    def gather(self) -> None:
        if dist.is_initialized():
            for start in range(0, len(self.dealt), self.ranks):
                matrices = [self.weights[name].detach() for name in self.dealt[start : start + self.ranks]]
                # gloo wants equal shapes, so each goes as a flat row of the round's largest size.
                rows = matrices[0].new_empty(self.ranks, max(matrix.numel() for matrix in matrices))
                if all(matrix.numel() == rows.size(1) for matrix in matrices):
                    padded = [matrix.view(-1) for matrix in matrices] + list(rows[len(matrices) :])
                    dist.all_gather(padded, padded[self.rank])
                    continue
                for matrix, row in zip(matrices[self.rank : self.rank + 1], rows[self.rank :], strict=False):
                    row[: matrix.numel()] = matrix.view(-1)
                dist.all_gather(list(rows), rows[self.rank])
                for matrix, row in zip(matrices, rows, strict=False):
                    matrix.copy_(row[: matrix.numel()].view_as(matrix))

    def backpropagate(self, batch: list[tuple[Tensor, Tensor]]) -> Tensor:
        getattr(self.optimizer, "before_gradient", lambda: None)()
        losses = [self.backward(inputs, targets) for inputs, targets in batch]
        return torch.stack(losses).sum()

    def backward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss = self.loss(self.weights, inputs, targets, self.head_dim)
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def update(self) -> None:
        if dist.is_initialized():
            for weight in self.weights.values():
                assert weight.grad is not None
                dist.all_reduce(weight.grad)
        self.optimizer.step()
        self.model.zero_grad()

    def skip_to(self, t: int) -> None:
        """The plain optimizers make their state when a phase begins, so those steps are taken, on random gradients."""
        for start in (start for start in self.optimizer.state_begins_at if self.optimizer.t <= start < t):
            self.optimizer.t = start
            self.optimizer.before_gradient()
            for weight in self.weights.values():
                weight.grad = torch.randn_like(weight)
            self.update()
        self.optimizer.t = t

    def finish(self) -> None:
        """Nothing is left in flight."""
