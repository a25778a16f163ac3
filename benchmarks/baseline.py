"""The benchmark's training step written the obvious way, as upstream's scripts take it. It shares no code with ours.

A compiled model, float32 logits, an all-reduce for each parameter, a bf16 iteration for each matrix, and the
matrices dealt out among the ranks and gathered one by one.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.plain import PlainOptimizer, Setup, kind_of, plain_iterates
from benchmarks.plain_best import PLAIN_BEST


def plain_loss(weights: Mapping[str, Tensor], inputs: Tensor, targets: Tensor, head_dim: int) -> Tensor:
    """The summed cross-entropy. Activations have the embedding's dtype."""

    def norm(x: Tensor, name: str = "") -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.gains"].type_as(x) if name else None, 2.0**-23)

    def linear(x: Tensor, name: str) -> Tensor:
        return F.linear(x, weights[f"{name}.weight"].type_as(x), weights[f"{name}.bias"].type_as(x))

    def rotate(x: Tensor) -> Tensor:
        turning = (1 / 1024) ** torch.linspace(0, 1, head_dim // 4, device=x.device)
        angles = torch.arange(x.size(1), device=x.device)[:, None, None] * F.pad(turning, (0, head_dim // 4))
        one, two = x.float().chunk(2, -1)
        turned = [one * angles.cos() + two * angles.sin(), two * angles.cos() - one * angles.sin()]
        return torch.cat(turned, -1).type_as(x)

    x = norm(F.embedding(inputs, weights["embed.weight"]), "norm1")
    for block in [name.removesuffix(".norm1.gains") for name in weights if name.endswith(".norm1.gains")]:
        normed = norm(x, f"{block}.norm1")
        q, k, v = (linear(normed, f"{block}.attn.{part}").unflatten(-1, (-1, head_dim)) for part in "qkv")
        q, k, v = (part.transpose(1, 2) for part in (rotate(norm(q)), rotate(norm(k)), v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.12)
        x = x + linear(mixed.transpose(1, 2).flatten(-2), f"{block}.attn.proj")
        x = x + linear(linear(norm(x, f"{block}.norm2"), f"{block}.mlp.fc").relu().square(), f"{block}.mlp.proj")
    z = linear(norm(x, "norm2"), "proj").float()
    return F.cross_entropy((15 * z * (z.square() + 225).rsqrt()).flatten(0, -2), targets.flatten(), reduction="sum")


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
        for start in range(0, len(self.dealt), self.ranks) if dist.is_initialized() else ():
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
        for weight in self.weights.values() if dist.is_initialized() else ():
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
