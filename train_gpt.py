"""Train the GPT of modded-nanogpt's optimization benchmark with one recipe.

    torchrun --standalone --nproc-per-node=8 train_gpt.py --recipe muon
    python train_gpt.py --preset tiny

The benchmark fixes the model, the data and the batch. A recipe gives the initial weights and the optimizer.
"""

import math
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.attention import SDPBackend, sdpa_kernel

from optimizers import Recipe, build_optimizer, load_recipe
from optimizers.engine.collectives import rank, sum_over_ranks, world_size
from optimizers.engine.optimizer import Engine, compiled_by_shape, upcast
from optimizers.inits import seed_everything
from speedrun.data.shards import Tokens
from speedrun.presets import architecture_of
from speedrun.run.config import Config, validates_at
from speedrun.run.monitor import Monitor

# ---- The model. Activations have the embedding's dtype, bf16 on a GPU. Other weights are cast for use. ----


def rms(x: Tensor, gains: Tensor | None = None) -> Tensor:
    return F.rms_norm(x, (x.size(-1),), gains, eps=2.0**-23)


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gains = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return rms(x, self.gains.type_as(x))


class Linear(nn.Linear):
    def forward(self, x: Tensor, beside: Any = ()) -> Tensor:
        """With layers `beside` it, all their outputs from one product."""
        cast = [[p.type_as(x) for p in (layer.weight, layer.bias) if p is not None] for layer in (self, *beside)]
        if is_compiling() and self.bias is not None and self.out_features == 4 * self.in_features:
            return F.linear(x, cast[0][0]) + self.bias.expand(*x.shape[:-2], 1, -1).type_as(x)  # see `MLP`
        return F.linear(x, *(map(torch.cat, zip(*cast, strict=True)) if beside else cast[0]))


class Attention(nn.Module):
    same_input = ("q", "k", "v")  # so that Newton-Muon measures their input once
    backend = ""  # the name of an SDPBackend; with none, torch chooses
    frequencies: Tensor
    table: Tensor

    def __init__(self, width: int, frequencies: Tensor, scale: float = 0.12, bias: bool = True) -> None:
        super().__init__()
        self.head_dim, self.scale = 2 * len(frequencies), scale
        self.q, self.k, self.v, self.proj = (Linear(width, width, bias) for _ in range(4))
        self.register_buffer("frequencies", torch.cat([frequencies, -frequencies]), persistent=False)
        self.register_buffer("table", self.tabulate(1024), persistent=False)

    def heads(self, x: Tensor) -> list[Tensor]:
        """Compiled, q, k and v come from one product, which bypasses the hooks of k and v."""
        qkv = self.q(x, beside=(self.k, self.v)).chunk(3, -1) if is_compiling() else (self.q(x), self.k(x), self.v(x))
        return [part.unflatten(-1, (-1, self.head_dim)) for part in qkv]

    def tabulate(self, length: int) -> Tensor:
        angles = torch.arange(length, device=self.frequencies.device)[:, None, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()])

    def rotate(self, x: Tensor) -> Tensor:
        """Turn the two halves of each head by position × frequency."""
        cos, sin = self.table[:, : x.size(1)] if x.size(1) <= self.table.size(1) else self.tabulate(x.size(1))
        return ((wide := x.float()) * cos).addcmul(wide.unflatten(-1, (2, -1)).flip(-2).flatten(-2), sin).type_as(x)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in (self.rotate(q), self.rotate(k), v))
        with sdpa_kernel(getattr(SDPBackend, self.backend)) if self.backend else nullcontext():
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        return self.proj(mixed.transpose(1, 2).flatten(-2))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.heads(x)
        return self.attend(rms(q), rms(k), v)


class MLP(nn.Module):
    """Compiled, the gradient of fc's bias is summed by sequence first, which lets it join the kernel of ReLU²."""

    def __init__(self, width: int, bias: bool = True) -> None:
        super().__init__()
        self.fc, self.proj = Linear(width, 4 * width, bias), Linear(4 * width, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.fc(x).relu().square())


class Block(nn.Module):
    def __init__(self, width: int, head_dim: int) -> None:
        super().__init__()
        frequencies = F.pad((1 / 1024) ** torch.linspace(0, 1, head_dim // 4), (0, head_dim // 4))
        self.norm1, self.attn = RMSNorm(width), Attention(width, frequencies)
        self.norm2, self.mlp = RMSNorm(width), MLP(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, vocab_size: int, num_layers: int, model_dim: int, head_dim: int) -> None:
        super().__init__()
        self.embed, self.norm1 = nn.Embedding(vocab_size, model_dim), RMSNorm(model_dim)
        self.blocks = nn.Sequential(*(Block(model_dim, head_dim) for _ in range(num_layers)))
        self.norm2, self.proj = RMSNorm(model_dim), Head(model_dim, vocab_size)

    def use_bf16(self) -> None:
        self.embed.bfloat16()

    def forward(self, inputs: Tensor, targets: Tensor | None = None) -> Tensor:
        """The cross-entropy, summed over the tokens. With no targets, the logits."""
        x = self.blocks(self.norm1(self.embed(inputs)))
        return self.proj(self.norm2(x), targets=targets)


# ---- The loss. It goes a chunk of tokens at a time, with its gradients, so all the logits are never held. ----


def capped(z: Tensor) -> tuple[Tensor, Tensor]:
    """The logits z·s, and s = 15 / sqrt(z² + 15²). Their derivative in z is s³."""
    shrink = torch.addcmul(z.new_ones(()), z, z, value=15**-2).rsqrt_()
    return z * shrink, shrink


def chunk_loss(x: Tensor, targets: Tensor, grads: list[Tensor], weight: Tensor, bias: Tensor) -> tuple[Tensor, Any]:
    """The summed loss, and its gradient in x. Those in the weight and the bias are added to `grads`, if any."""
    z, at_targets = F.linear(x, weight, bias), (torch.arange(len(x), device=x.device)[:, None], targets[:, None])
    (logits, shrink), (right, its_shrink) = capped(upcast(z)), capped(upcast(z.gather(-1, targets[:, None])))
    total = (exp_logits := logits.exp_()).sum(-1, keepdim=True)  # a capped logit cannot overflow
    loss = (total.log() - right).sum()
    if not grads:
        return loss, None
    error = exp_logits.mul_(shrink.pow_(3)).to(x.dtype)  # total × the gradient in z; dividing later saves a pass over z
    error[at_targets] = ((right.exp() - total) * its_shrink**3).to(x.dtype)
    both = error.T @ (F.pad(x, (0, 8), value=1) / total).to(x.dtype)  # the ones give the bias's; 8 keep rows aligned
    grads[0].add_(both[:, :-8])
    grads[1].add_(both[:, -1])
    return loss, (error @ weight / total).to(x.dtype)


class ChunkedLoss(torch.autograd.Function):
    """A chunk's logits take 4 MB on a CPU, to stay in the cache, and 2 GB on a GPU, to keep the products large."""

    @staticmethod  # with the weight among the starred arguments, torch.compile miscounts them and leaves out `ctx`
    def forward(ctx: Any, score: Any, learns: bool, targets: Tensor, x: Tensor, weight: Tensor, *bias: Tensor) -> Any:
        grads = [torch.zeros_like(upcast(p)) for p in (weight, *bias) if learns]
        cast = [p.detach().type_as(x) for p in (weight, *bias)]
        n = math.ceil(len(x) / max(64, (2**20 if x.is_cpu else 2**30) // len(weight)))
        scores = [score(*chunk, grads, *cast) for chunk in zip(x.detach().chunk(n), targets.chunk(n), strict=True)]
        if learns:
            ctx.save_for_backward(torch.cat([grad for _, grad in scores]), *grads)
        return torch.stack([loss for loss, _ in scores]).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not is_compiling():
            raise RuntimeError("the chunked loss has no second derivative; take the logits with model(inputs)")
        return None, None, None, *(saved * grad for saved in ctx.saved_tensors)


class Head(Linear):
    score = staticmethod(chunk_loss)

    def forward(self, x: Tensor, targets: Any = None) -> Tensor:
        if targets is None:
            return capped(upcast(super().forward(x)))[0]
        tokens = targets.flatten(), x.flatten(0, -2)
        return ChunkedLoss.apply(self.score, torch.is_grad_enabled(), *tokens, self.weight, self.bias)


def model_class(recipe: Recipe) -> type[nn.Module]:
    module, name, *_ = architecture_of(recipe)
    return globals().get(name) or getattr(import_module(module), name)


def build_model(
    recipe: str | Recipe,
    vocab_size: int | None = None,
    num_layers: int = 12,
    model_dim: int = 768,
    head_dim: int | None = None,
) -> nn.Module:
    """The recipe's model with its initial weights, in float32 on the CPU. The sizes default to its benchmark's."""
    recipe = load_recipe(recipe)
    usual = architecture_of(recipe)
    vocab_size, head_dim = vocab_size or usual.vocab_size, head_dim or usual.head_dim
    if model_dim % head_dim or head_dim % 4:
        raise ValueError(f"head_dim={head_dim} must divide model_dim={model_dim} and be a multiple of 4")
    model = model_class(recipe)(vocab_size, num_layers, model_dim, head_dim)
    recipe.init(model)
    return model


# ---- The batches and the loop ----


def read_batch(shard: Tokens, start: int, config: Config, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """This rank's share of the batch at `start`, as micro-batches of inputs and targets."""
    share = config.batch_sequences * config.seq_len // world_size()
    tokens = torch.from_numpy(shard[start + rank() * share :][: share + 1].astype("int64"))
    both = torch.stack([tokens[:-1], tokens[1:]]).view(2, -1, config.seq_len)
    inputs, targets = both.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else both
    return list(zip(inputs.split(config.micro_batch), targets.split(config.micro_batch), strict=True))


def batch_places(shards: list[Tokens], config: Config) -> list[tuple[Tokens, int]]:
    size = config.batch_sequences * config.seq_len
    return [(shard, start) for shard in shards for start in range(0, len(shard) - size - 1, size)]


def backpropagate(model: nn.Module, batch: list[tuple[Tensor, Tensor]], config: Config) -> Tensor:
    """Add up the gradients of the micro-batches, and return their summed loss."""
    losses = []
    for inputs, targets in batch:
        losses.append(loss := model(inputs, targets))
        loss.backward(torch.full_like(loss, config.loss_scale))
    return torch.stack(losses).detach().sum()


@torch.no_grad()
def validation_loss(model: nn.Module, shard: Tokens, config: Config, device: torch.device) -> float:
    starts = range(0, config.val_tokens, config.batch_sequences * config.seq_len)
    losses = [model(*micro_batch) for start in starts for micro_batch in read_batch(shard, start, config, device)]
    return sum_over_ranks(torch.stack(losses).double().sum()).item() / config.val_tokens


def set_up(config: Config, device: torch.device) -> tuple[nn.Module, Engine]:
    seed_everything(config.seed)
    model: Any = build_model(config.recipe, config.vocab_size, config.num_layers, config.model_dim, config.head_dim)
    model.to(device)
    if config.bf16:
        model.use_bf16()
    backend: Any = "bfloat16" if config.bf16 else "float32" if config.device == "cuda" else None
    optimizer = build_optimizer(config.recipe, model, config.steps, backend=backend, compiled=config.compiled)
    parts = [*model.blocks, *(child for child in model.children() if child is not model.blocks)]
    optimizer.overlap(model, parts, math.ceil(config.batch_sequences / world_size() / config.micro_batch))
    for block in model.blocks:
        block.attn.backend = config.attention
    if config.compiled:  # by parts: one graph serves every block, and each hands over its gradients when it has them
        for part in (part for part in parts if part in model.blocks or isinstance(part, RMSNorm)):
            part.forward = compiled_by_shape(part.forward)
        parts[-1].score = compiled_by_shape(parts[-1].score)
    return model, optimizer


def train(config: Config, device: torch.device, monitor: Monitor) -> None:
    assert config.batch_sequences % world_size() == 0, "the ranks must divide the sequences of a batch"
    val_shard, *train_shards = config.data.open_shards()
    places, (model, optimizer) = batch_places(train_shards, config), set_up(config, device)
    monitor.start(model, optimizer)
    if config.compiled:
        optimizer.warm_up(lambda: backpropagate(model, read_batch(*places[0], config, device), config))
    for step in monitor.steps():
        if step > 0:
            monitor.backpropagated(backpropagate(model, read_batch(*places[step - 1], config, device), config))
            optimizer.step()
            optimizer.zero_grad()
        if validates_at(config, step):
            with monitor.clock_stopped():
                losses = {}
                for name in ["val_loss", "val_raw_loss"] if optimizer.shows_other_weights else ["val_loss"]:
                    with optimizer.evaluation(raw=name == "val_raw_loss"):
                        losses[name] = validation_loss(model, val_shard, config, device)
                monitor.validated(step, losses)


def main() -> None:
    from speedrun.run.worker import supervise  # the rest of this file needs only torch and numpy

    supervise(train, Path(__file__))


if __name__ == "__main__":
    main()
