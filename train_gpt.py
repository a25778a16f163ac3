"""Train the GPT of modded-nanogpt's optimization benchmark with one recipe.

    torchrun --standalone --nproc-per-node=8 train_gpt.py --recipe muon
    python train_gpt.py --preset tiny

The benchmark fixes the model, the data and the batch. A recipe gives the initial weights and the optimizer.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optimizers import Recipe, RecipeError, ShardedOptimizer, load_recipe
from optimizers.ranks import Ranks
from speedrun.bundling.script import write_script
from speedrun.cluster import process_group, send_to_device
from speedrun.machine import gpu_limits_explained
from speedrun.monitor import Monitor
from speedrun.options import trainer_parser
from speedrun.plan import Plan
from speedrun.planning import plan_run
from speedrun.progress import ProgressMonitor
from speedrun.refusal import brief_errors
from speedrun.shards import Tokens, batches_in

# ---- The model ----
# Activations have the embedding's dtype, bf16 on a GPU. Other weights are float32, and are cast for use.

RMS_EPS = 2.0**-23
ATTENTION_SCALE = 0.12
LOGIT_CAP = 15


def rms(x: Tensor, gains: Tensor | None = None) -> Tensor:
    return F.rms_norm(x, (x.size(-1),), gains, RMS_EPS)


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gains = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return rms(x, self.gains.type_as(x))


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.type_as(x), self.bias if self.bias is None else self.bias.type_as(x))


class Rotary(nn.Module):
    """Turn the two halves of each head by position × frequency."""

    frequencies: Tensor

    def __init__(self, frequencies: Tensor) -> None:
        super().__init__()
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, heads: Tensor) -> Tensor:
        positions = torch.arange(heads.size(1), dtype=torch.float32, device=heads.device)
        angles = positions[:, None, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        first, second = heads.float().chunk(2, dim=-1)
        return torch.cat([first * cos + second * sin, second * cos - first * sin], dim=-1).type_as(heads)


class Attention(nn.Module):
    same_input = ("q", "k", "v")  # so that Newton-Muon measures their input once

    def __init__(self, width: int, frequencies: Tensor, bias: bool = True) -> None:
        super().__init__()
        self.head_dim = 2 * len(frequencies)
        self.q, self.k, self.v, self.proj = (Linear(width, width, bias) for _ in range(4))
        self.rotary = Rotary(frequencies)

    def heads(self, x: Tensor) -> list[Tensor]:
        return [layer(x).unflatten(-1, (-1, self.head_dim)) for layer in (self.q, self.k, self.v)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in (self.rotary(q), self.rotary(k), v))
        return self.proj(
            F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale).transpose(1, 2).flatten(-2)
        )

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


class GPT(nn.Module):
    def __init__(self, vocab_size: int, num_layers: int, model_dim: int, head_dim: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab_size, model_dim)
        self.norm1 = RMSNorm(model_dim)
        self.blocks = nn.ModuleList(Block(model_dim, head_dim) for _ in range(num_layers))
        self.norm2 = RMSNorm(model_dim)
        self.proj = Linear(model_dim, vocab_size)

    def use_bf16(self) -> None:
        self.embed.bfloat16()

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy, summed over the tokens."""
        x = self.norm1(self.embed(inputs))
        for block in self.blocks:
            x = block(x)
        logits = self.proj(self.norm2(x)).float()
        logits = LOGIT_CAP * logits * (logits.square() + LOGIT_CAP**2).rsqrt()
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")


# ---- The older model ----
# Track 1's record 4, on which Newton-Muon was published. Its weights and its residual stream stay float32.


class OlderAttention(Attention):
    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.heads(x)
        return self.attend(q, k, v, self.head_dim**-0.5)


class OlderMLP(MLP):
    def forward(self, x: Tensor) -> Tensor:
        return self.proj(F.gelu(self.fc(x)))


class OlderGPT(nn.Module):
    """No biases, gains or cap on the logits, and an output layer that is the embedding."""

    def __init__(self, vocab_size: int, num_layers: int, model_dim: int, head_dim: int) -> None:
        super().__init__()
        self.is_bf16 = False
        self.embed = nn.Embedding(vocab_size, model_dim)
        self.blocks = nn.ModuleList()
        for _ in range(num_layers):
            attn = OlderAttention(model_dim, 10000 ** (-torch.arange(0, head_dim, 2) / head_dim), bias=False)
            self.blocks.append(nn.ModuleDict({"attn": attn, "mlp": OlderMLP(model_dim, bias=False)}))

    def use_bf16(self) -> None:
        self.is_bf16 = True

    def norm(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x, (x.size(-1),), eps=1e-6)
        return normed.bfloat16() if self.is_bf16 else normed

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The cross-entropy, summed over the tokens."""
        x = self.embed(inputs)
        block: Any
        for block in self.blocks:
            x = x + block.attn(self.norm(x)) / (2 * len(self.blocks)) ** 0.5
            x = x + block.mlp(self.norm(x))
        x = self.norm(x)
        logits = F.linear(x, self.embed.weight.type_as(x)).float()
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")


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


def read_batch(shard: Tokens, index: int, plan: Plan, device: torch.device) -> MicroBatches:
    """This rank's inputs and targets in a shard's batch `index`. Each rank takes one run of tokens."""
    ranks, batch = Ranks.current(), plan.batch_tokens
    share = batch // ranks.count
    start = index * batch + ranks.rank * share
    tokens = torch.from_numpy(np.array(shard[start : start + share + 1], dtype=np.int64))
    inputs, targets = (send_to_device(part, device).view(-1, plan.seq_len) for part in (tokens[:-1], tokens[1:]))
    return list(zip(inputs.split(plan.micro_batch), targets.split(plan.micro_batch), strict=True))


def training_batches(shards: list[Tokens], plan: Plan, device: torch.device) -> Iterator[MicroBatches]:
    for shard in shards:
        for index in range(batches_in(len(shard), plan.batch_tokens)):
            yield read_batch(shard, index, plan, device)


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
        for inputs, targets in read_batch(shard, index, plan, device):
            total += model(inputs, targets)
    return Ranks.current().sum_(total).item() / plan.val_tokens


def train(plan: Plan, device: torch.device, monitor: Monitor) -> None:
    plan.check_ranks(Ranks.current().count)
    val_shard, *train_shards = plan.data.open_shards()
    torch.manual_seed(plan.seed)
    model: Any = model_class(plan.recipe)(plan.vocab_size, plan.num_layers, plan.model_dim, plan.head_dim)
    plan.recipe.init(model)
    model.to(device)
    if plan.bf16:
        model.use_bf16()
    optimizer = ShardedOptimizer(plan.recipe, model, plan.steps, plan.backend, plan.compiled)

    monitor.start()
    torch.backends.cuda.enable_cudnn_sdp(False)  # some versions of cuDNN cannot plan this attention
    if plan.compiled:
        model.compile(fullgraph=True, dynamic=False)
        optimizer.warm_up(lambda: backpropagate(model, next(training_batches(train_shards, plan, device)), plan))

    def validate(step: int) -> None:
        if plan.recipe.refreshes:
            optimizer.finish_refresh()
        with monitor.clock_stopped():
            with optimizer.evaluation():
                losses = {"val_loss": validation_loss(model, val_shard, plan, device)}
            if plan.recipe.evaluates_other_weights:
                with optimizer.evaluation(raw=True):
                    losses["val_raw_loss"] = validation_loss(model, val_shard, plan, device)
            monitor.validated(step, losses)

    validate(0)
    batches = training_batches(train_shards, plan, device)
    for step in range(1, plan.steps + 1):
        loss = backpropagate(model, next(batches), plan)
        optimizer.step()
        optimizer.zero_grad()
        monitor.stepped(step, loss, optimizer.finite)
        if plan.validates_at(step):
            validate(step)


def main() -> None:
    with brief_errors(RecipeError):
        plan = plan_run(trainer_parser("train_gpt.py").parse_args())
        with gpu_limits_explained(plan.device), process_group(plan.device) as device:
            plan = replace(plan, seed=int(Ranks.current().broadcast_(torch.tensor(plan.seed, device=device), 0)))
            train(plan, device, ProgressMonitor(plan, device, write_script(plan, Path(__file__))))


if __name__ == "__main__":
    main()
