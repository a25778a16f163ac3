"""The model of Track 1's record 4, on which Newton-Muon was published. The `gpt2-*` recipes train it.

It has no biases, gains or cap on the logits, and its output layer is the embedding. Its weights and its residual
stream stay float32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optimizers import cpu
from optimizers.engine.optimizer import upcast
from train_gpt import MLP, Attention, ChunkedLoss


class OlderAttention(Attention):
    def forward(self, x: Tensor) -> Tensor:
        return self.attend(*self.heads(x))


class OlderMLP(MLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.proj(F.gelu(self.fc(x)))


def older_norm(x: Tensor, dtype: torch.dtype) -> Tensor:
    return F.rms_norm(x, (x.size(-1),), eps=1e-6).to(dtype)


class OlderBlock(nn.Module):
    def __init__(self, width: int, head_dim: int, num_layers: int) -> None:
        super().__init__()
        frequencies = 10000 ** (-torch.arange(0, head_dim, 2) / head_dim)
        self.attn = OlderAttention(width, frequencies, scale=head_dim**-0.5, bias=False)
        self.mlp = OlderMLP(width, bias=False)
        self.depth_scale = (2 * num_layers) ** 0.5
        self.is_bf16 = False

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.bfloat16 if self.is_bf16 else x.dtype
        x = x + self.attn(older_norm(x, dtype)) / self.depth_scale
        return x + self.mlp(older_norm(x, dtype))


@cpu.shortcut(cpu.softmax_error_in_place)
def softmax_error(exp_logits: Tensor, total: Tensor, targets: Tensor) -> Tensor:
    return exp_logits / total - (torch.arange(exp_logits.size(-1), device=total.device) == targets[:, None]).float()


def uncapped_chunk_loss(x: Tensor, targets: Tensor, grads: list[Tensor], weight: Tensor) -> tuple[Tensor, Any]:
    """As `chunk_loss`, for logits with no bias and no cap."""
    logits = upcast(F.linear(x, weight))
    logits = logits - logits.amax(-1, keepdim=True)
    total = (exp_logits := logits.exp()).sum(-1, keepdim=True)
    loss = (total.log() - logits.gather(-1, targets[:, None])).sum()
    if not grads:
        return loss, None
    error = softmax_error(exp_logits, total, targets).to(x.dtype)
    grads[0].add_(error.T @ x)
    return loss, error @ weight


class TiedHead(nn.Module):
    score = staticmethod(uncapped_chunk_loss)

    def forward(self, x: Tensor, weight: Tensor, targets: Tensor | None) -> Tensor:
        if targets is None:
            return upcast(F.linear(x, weight.type_as(x)))
        return ChunkedLoss.apply(self.score, torch.is_grad_enabled(), targets.flatten(), x.flatten(0, -2), weight)


class OlderGPT(nn.Module):
    def __init__(self, vocab_size: int, num_layers: int, model_dim: int, head_dim: int) -> None:
        super().__init__()
        self.is_bf16 = False
        self.embed = nn.Embedding(vocab_size, model_dim)
        self.blocks = nn.ModuleList(OlderBlock(model_dim, head_dim, num_layers) for _ in range(num_layers))
        self.head = TiedHead()

    def use_bf16(self) -> None:
        for part in (self, *self.blocks):
            vars(part).update(is_bf16=True)

    def forward(self, inputs: Tensor, targets: Tensor | None = None) -> Tensor:
        """The cross-entropy, summed over the tokens. With no targets, the logits."""
        x = self.embed(inputs)
        for block in self.blocks:
            x = block(x)
        return self.head(older_norm(x, torch.bfloat16 if self.is_bf16 else x.dtype), self.embed.weight, targets)
