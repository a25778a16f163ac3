"""Initial weights, and the seeds of the generators that they are drawn from."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@torch.no_grad()
def default_init(model: nn.Module) -> None:
    """Embedding N(0, 1); gains 1; every `proj` layer 0; other weights and biases uniform in ±in^(−1/2)."""
    for name, parameter in model.named_parameters():
        path, _, kind = name.rpartition(".")
        if kind == "gains":
            parameter.fill_(1)
        elif path == "embed":
            parameter.normal_()
        elif path.endswith("proj"):
            parameter.zero_()
        else:
            bound = model.get_parameter(f"{path}.weight").size(1) ** -0.5
            parameter.uniform_(-bound, bound)


@torch.no_grad()
def normal_init(model: nn.Module) -> None:
    """As `default_init`, but with all biases 0, and the q, k, v and fc weights N(0, 0.33/in)."""
    default_init(model)
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and not path.endswith("proj"):
            layer.weight.normal_(std=(0.33 / layer.in_features) ** 0.5)
            layer.bias.zero_()


SPHERE_FACTORS = {"attn.proj": 1.25, "mlp.fc": 1.5, "mlp.proj": 3}


def draw_for_spheres(model: nn.Module, draw: Callable[[Tensor], object]) -> None:
    """Draw every hidden matrix, since one that is zero has no sphere, and multiply it by its factor."""
    for path, layer in model.get_submodule("blocks").named_modules():
        if isinstance(layer, nn.Linear):
            draw(layer.weight)
            layer.weight.mul_(SPHERE_FACTORS.get(path.partition(".")[2], 1))


@torch.no_grad()
def normal_sphere_init(model: nn.Module) -> None:
    """As `normal_init`, but no weight is 0, not even the head's, and the `SPHERE_FACTORS` apply."""

    def draw(weight: Tensor) -> None:
        weight.normal_(std=(0.33 / weight.size(1)) ** 0.5)

    normal_init(model)
    draw_for_spheres(model, draw)
    draw(model.get_parameter("proj.weight"))


@torch.no_grad()
def uniform_sphere_init(model: nn.Module) -> None:
    """As `default_init`, but no hidden matrix is 0, and the `SPHERE_FACTORS` apply."""
    default_init(model)
    draw_for_spheres(model, lambda weight: weight.uniform_(-(weight.size(1) ** -0.5), weight.size(1) ** -0.5))


def paired_signs(width: int, head: int) -> tuple[Tensor, Tensor]:
    """For each head, a count drawn nearer to half than chance would: of plus signs in one, and minus in the other."""
    drawn = torch.randint(2, (width // head, head)).sum(1, keepdim=True)
    count = ((drawn + head / 2) / 2).round()
    first, second = (torch.where(torch.rand(len(count), head).argsort(1) < count, 1, -1).flatten() for _ in range(2))
    return first, -second


@torch.no_grad()
def signed_gains_init(model: nn.Module) -> None:
    """As `default_init`, but block l's fc is times 1 − 0.3·l/(layers − 1), and its gains are 1 ∓ s/8 for signs s.

    Blocks 0 to 5 draw their signs freely, and the later ones in pairs.
    """
    default_init(model)
    blocks: list[Any] = list(model.get_submodule("blocks").children())
    width = len(blocks[0].norm1.gains)
    signs = [2 * torch.randint(2, (width,)) - 1 for _ in blocks[:6]]
    for block in blocks[6::2]:
        signs += paired_signs(width, block.attn.head_dim)
    for depth, (block, sign) in enumerate(zip(blocks, signs, strict=False)):
        block.mlp.fc.weight.mul_(1 - 0.3 * depth / max(len(blocks) - 1, 1))
        block.norm1.gains.copy_(1 - sign / 8)
        block.norm2.gains.copy_(1 + sign / 8)


@torch.no_grad()
def uniform_init(model: nn.Module) -> None:
    """For the older model: every weight uniform in ±in^(−1/2)."""
    for weight in model.parameters():
        weight.uniform_(-(weight.size(1) ** -0.5), weight.size(1) ** -0.5)


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The host's generators start from `seed` within this block, and go on afterwards as if it had not run."""
    before = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(before[0])
        np.random.set_state(before[1])
        random.setstate(before[2])


def generator_states() -> tuple[object, ...]:
    """Of torch, numpy and Python."""
    _, words, position, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), (np.asarray(words).tobytes(), position), random.getstate()
