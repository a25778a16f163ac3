"""Train the GPT of modded-nanogpt's optimization benchmark with one recipe.

    torchrun --standalone --nproc-per-node=8 train_gpt.py --recipe muon
    python train_gpt.py --preset tiny

The benchmark fixes the model, the data and the batch. A recipe gives the initial weights and the optimizer.
"""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from optimizers import Recipe, ShardedOptimizer, load_recipe
from optimizers.engine.bucket import compiled_by_shape
from optimizers.ranks import Ranks
from optimizers.seeding import seed_everything
from speedrun.attention import choose_attention
from speedrun.cluster import send_to_device
from speedrun.cross_entropy import CrossEntropy, score_chunk
from speedrun.monitor import Monitor
from speedrun.plan import Plan
from speedrun.shards import Tokens, batches_in

# ---- The model ----
# Activations have the embedding's dtype, bf16 on a GPU. Other weights are float32, and are cast for use.

RMS_EPS = 2.0**-23
ATTENTION_SCALE = 0.12
LOGIT_CAP = 15
TABULATED_POSITIONS = 1024


def rms(x: Tensor, gains: Tensor | None = None) -> Tensor:
    return F.rms_norm(x, (x.size(-1),), gains, RMS_EPS)


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gains = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return rms(x, self.gains.type_as(x))


class Linear(nn.Linear):
    def forward(self, x: Tensor, beside: tuple[nn.Linear, ...] = ()) -> Tensor:
        """With layers `beside` it, all their outputs from one product."""
        layers = (self, *beside)
        bias = None if self.bias is None else joined([layer.bias for layer in layers], x.dtype)
        return F.linear(x, joined([layer.weight for layer in layers], x.dtype), bias)


def joined(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([part.to(dtype) for part in parts]) if len(parts) > 1 else parts[0].to(dtype)


class Rotary(nn.Module):
    """Turn the two halves of each head by position × frequency."""

    frequencies: Tensor
    table: Tensor

    def __init__(self, frequencies: Tensor) -> None:
        super().__init__()
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.register_buffer("table", self.tabulate(TABULATED_POSITIONS), persistent=False)

    def tabulate(self, length: int) -> Tensor:
        angles = torch.arange(length, device=self.frequencies.device)[:, None, None] * self.frequencies
        return torch.stack([angles.cos().repeat(1, 1, 2), torch.cat([angles.sin(), -angles.sin()], dim=-1)])

    def forward(self, heads: Tensor) -> Tensor:
        length, wide = heads.size(1), heads.float()
        cos, sin = self.table[:, :length] if length <= TABULATED_POSITIONS else self.tabulate(length)
        swapped = wide.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
        return (wide * cos).addcmul(swapped, sin).type_as(heads)


class Attention(nn.Module):
    same_input = ("q", "k", "v")  # so that Newton-Muon measures their input once

    def __init__(self, width: int, frequencies: Tensor, bias: bool = True) -> None:
        super().__init__()
        self.head_dim = 2 * len(frequencies)
        self.q, self.k, self.v, self.proj = (Linear(width, width, bias) for _ in range(4))
        self.rotary = Rotary(frequencies)
        self.backend = ""  # the name of an SDPBackend; with none, torch chooses

    def heads(self, x: Tensor) -> list[Tensor]:
        is_fused = torch.compiler.is_compiling()  # which bypasses the hooks of k and v
        parts = self.q(x, beside=(self.k, self.v)).chunk(3, dim=-1) if is_fused else (self.q(x), self.k(x), self.v(x))
        return [part.unflatten(-1, (-1, self.head_dim)) for part in parts]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in (self.rotary(q), self.rotary(k), v))
        with sdpa_kernel(getattr(SDPBackend, self.backend)) if self.backend else nullcontext():
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        return self.proj(mixed.transpose(1, 2).flatten(-2))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.heads(x)
        return self.attend(rms(q), rms(k), v, ATTENTION_SCALE)


class MLP(nn.Module):
    def __init__(self, width: int, bias: bool = True) -> None:
        super().__init__()
        self.fc = Linear(width, 4 * width, bias)
        self.proj = Linear(4 * width, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.fc(x).relu().square())


class Block(nn.Module):
    def __init__(self, width: int, head_dim: int) -> None:
        super().__init__()
        self.norm1 = RMSNorm(width)
        turning = (1 / 1024) ** torch.linspace(0, 1, head_dim // 4)
        self.attn = Attention(width, frequencies=torch.cat([turning, torch.zeros_like(turning)]))
        self.norm2 = RMSNorm(width)
        self.mlp = MLP(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Head(Linear):
    def __init__(self, width: int, vocab_size: int) -> None:
        super().__init__(width, vocab_size)
        self.loss = CrossEntropy(LOGIT_CAP)

    def forward(self, x: Tensor, targets: Any = None) -> Tensor:
        return self.loss(x, self.weight, self.bias, targets)


class GPT(nn.Module):
    def __init__(self, vocab_size: int, num_layers: int, model_dim: int, head_dim: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab_size, model_dim)
        self.norm1 = RMSNorm(model_dim)
        self.blocks = nn.ModuleList(Block(model_dim, head_dim) for _ in range(num_layers))
        self.norm2 = RMSNorm(model_dim)
        self.proj = Head(model_dim, vocab_size)

    def use_bf16(self) -> None:
        self.embed.bfloat16()

    def forward(self, inputs: Tensor, targets: Tensor | None = None) -> Tensor:
        """The cross-entropy, summed over the tokens. With no targets, the logits."""
        x = self.norm1(self.embed(inputs))
        for block in self.blocks:
            x = block(x)
        return self.proj(self.norm2(x), targets=targets)


# ---- The older model ----
# Track 1's record 4, on which Newton-Muon was published. Its weights and its residual stream stay float32.


class OlderAttention(Attention):
    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.heads(x)
        return self.attend(q, k, v, self.head_dim**-0.5)


class OlderMLP(MLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.proj(F.gelu(self.fc(x)))


def older_norm(x: Tensor, dtype: torch.dtype) -> Tensor:
    return F.rms_norm(x, (x.size(-1),), eps=1e-6).to(dtype)


class OlderBlock(nn.Module):
    def __init__(self, width: int, head_dim: int, num_layers: int) -> None:
        super().__init__()
        self.attn = OlderAttention(width, 10000 ** (-torch.arange(0, head_dim, 2) / head_dim), bias=False)
        self.mlp = OlderMLP(width, bias=False)
        self.depth_scale = (2 * num_layers) ** 0.5

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        x = x + self.attn(older_norm(x, dtype)) / self.depth_scale
        return x + self.mlp(older_norm(x, dtype))


class OlderGPT(nn.Module):
    """No biases, gains or cap on the logits, and an output layer that is the embedding."""

    def __init__(self, vocab_size: int, num_layers: int, model_dim: int, head_dim: int) -> None:
        super().__init__()
        self.is_bf16 = False
        self.embed = nn.Embedding(vocab_size, model_dim)
        self.blocks = nn.ModuleList(OlderBlock(model_dim, head_dim, num_layers) for _ in range(num_layers))
        self.loss = CrossEntropy(cap=None)

    def use_bf16(self) -> None:
        self.is_bf16 = True

    def forward(self, inputs: Tensor, targets: Tensor | None = None) -> Tensor:
        """The cross-entropy, summed over the tokens. With no targets, the logits."""
        x = self.embed(inputs)
        dtype = torch.bfloat16 if self.is_bf16 else x.dtype
        for block in self.blocks:
            x = block(x, dtype)
        return self.loss(older_norm(x, dtype), self.embed.weight, None, targets)


def model_class(recipe: Recipe) -> type[nn.Module]:
    return OlderGPT if recipe.older_model else GPT


def build_model(
    recipe: str | Recipe,
    vocab_size: int | None = None,
    num_layers: int = 12,
    model_dim: int = 768,
    head_dim: int | None = None,
) -> nn.Module:
    """The recipe's model with its initial weights, in float32 on the CPU. The sizes default to its benchmark's."""
    recipe = load_recipe(recipe)
    vocab_size = vocab_size or (50257 if recipe.older_model else 50304)
    head_dim = head_dim or (64 if recipe.older_model else 128)
    if model_dim % head_dim or head_dim % 4:
        raise ValueError(f"head_dim={head_dim} must divide model_dim={model_dim} and be a multiple of 4")
    model = model_class(recipe)(vocab_size, num_layers, model_dim, head_dim)
    recipe.init(model)
    return model


# ---- The batches ----

MicroBatches: TypeAlias = list[tuple[Tensor, Tensor]]


def read_tokens(shard: Tokens, index: int, plan: Plan) -> Tensor:
    """This rank's run of tokens in a shard's batch `index`."""
    ranks = Ranks.current()
    share = plan.batch_tokens // ranks.count
    start = index * plan.batch_tokens + ranks.rank * share
    return torch.from_numpy(np.array(shard[start : start + share + 1], dtype=np.int64))


def micro_batches(tokens: Tensor, plan: Plan, device: torch.device) -> MicroBatches:
    inputs, targets = (send_to_device(part, device).view(-1, plan.seq_len) for part in (tokens[:-1], tokens[1:]))
    return list(zip(inputs.split(plan.micro_batch), targets.split(plan.micro_batch), strict=True))


def training_batches(shards: list[Tokens], plan: Plan, device: torch.device, skip: int = 0) -> Iterator[MicroBatches]:
    """A thread reads one batch ahead, so that the disk never holds up a step."""
    places = ((shard, index) for shard in shards for index in range(batches_in(len(shard), plan.batch_tokens)))
    with ThreadPoolExecutor(1) as reader:
        reads = (reader.submit(read_tokens, shard, index, plan) for shard, index in islice(places, skip, None))
        ahead = next(reads, None)
        while ahead is not None:
            current, ahead = ahead, next(reads, None)
            yield micro_batches(current.result(), plan, device)


# ---- The loop ----


def backpropagate(model: nn.Module, batch: MicroBatches, plan: Plan) -> Tensor:
    """Add up the gradients of the micro-batches, and return their summed loss."""
    losses = []
    for inputs, targets in batch:
        loss = model(inputs, targets)
        (loss / plan.batch_tokens if plan.recipe.older_model else loss).backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


@torch.no_grad()
def validation_loss(model: nn.Module, shard: Tokens, plan: Plan, device: torch.device) -> float:
    total = torch.zeros((), dtype=torch.float64, device=device)
    for index in range(plan.val_tokens // plan.batch_tokens):
        for inputs, targets in micro_batches(read_tokens(shard, index, plan), plan, device):
            total += model(inputs, targets)
    return Ranks.current().sum_(total).item() / plan.val_tokens


def compile_by_parts(model: Any) -> None:
    """One graph serves every block, and each block hands over its gradients as soon as it has them."""
    parts: list[Any] = [*model.blocks, *(child for child in model.children() if isinstance(child, RMSNorm))]
    for part in parts:
        part.forward = compiled_by_shape(part.forward)
    for loss in (module for module in model.modules() if isinstance(module, CrossEntropy)):
        loss.score = compiled_by_shape(score_chunk)


def set_up(plan: Plan, device: torch.device) -> tuple[nn.Module, ShardedOptimizer]:
    seed_everything(plan.seed)
    model: Any = model_class(plan.recipe)(plan.vocab_size, plan.num_layers, plan.model_dim, plan.head_dim)
    plan.recipe.init(model)
    model.to(device)
    if plan.bf16:
        model.use_bf16()
    optimizer = ShardedOptimizer(plan.recipe, model, plan.steps, plan.backend, plan.compiled)
    if optimizer.ranks.connected:
        parts = [*model.blocks, *(child for child in model.children() if child is not model.blocks)]
        optimizer.overlap(model, parts, math.ceil(plan.batch_sequences / optimizer.ranks.count / plan.micro_batch))
    if plan.compiled:
        compile_by_parts(model)
    return model, optimizer


def train(plan: Plan, device: torch.device, monitor: Monitor) -> None:
    plan.check_ranks(Ranks.current().count)
    val_shard, *train_shards = plan.data.open_shards()
    model, optimizer = set_up(plan, device)
    monitor.start()
    if device.type == "cuda":
        monitor.note_attention(choose_attention(model, plan, device))
        optimizer.zero_grad()  # or else a measurement would count the trial's pass
    if plan.compiled:
        optimizer.warm_up(lambda: backpropagate(model, next(training_batches(train_shards, plan, device)), plan))

    def validate(step: int) -> None:
        optimizer.finish_step()
        if plan.recipe.refreshes:
            optimizer.finish_refresh()
        with monitor.clock_stopped():
            with optimizer.evaluation():
                losses = {"val_loss": validation_loss(model, val_shard, plan, device)}
            if plan.recipe.evaluates_other_weights:
                with optimizer.evaluation(raw=True):
                    losses["val_raw_loss"] = validation_loss(model, val_shard, plan, device)
            monitor.validated(step, losses)

    if (done := monitor.resume(model, optimizer)) == 0:
        validate(0)
    batches = training_batches(train_shards, plan, device, skip=done)
    for step in range(done + 1, plan.steps + 1):
        monitor.backpropagated(backpropagate(model, next(batches), plan))
        optimizer.step()
        optimizer.zero_grad()
        monitor.stepped(step, optimizer.finite)
        if plan.validates_at(step):
            validate(step)
        monitor.between_steps(step)


def main() -> None:
    from speedrun.supervising import supervise  # the rest of this file needs only torch and numpy

    supervise(train, Path(__file__))


if __name__ == "__main__":
    main()
