"""The benchmark's model written the obvious way, and the check of another model against it.

It shares no code and no constant with train_gpt.py, so that an edit there cannot pass for the benchmark.
"""

import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MODEL_TOLERANCE = 1e-3  # relative; float32's rounding explains about 1e-5
KNOWN_LOSS = 540.0378  # of `plain_loss` on the problem in `is_torch_unpatched`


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


def benchmark_shapes(vocab_size: int, num_layers: int, width: int) -> dict[str, tuple[int, ...]]:
    linears = {"proj": (vocab_size, width)}
    shapes: dict[str, tuple[int, ...]] = {"embed.weight": (vocab_size, width)}
    for place in ["", *(f"blocks.{layer}." for layer in range(num_layers))]:
        shapes |= {f"{place}norm1.gains": (width,), f"{place}norm2.gains": (width,)}
        if place:
            linears |= {f"{place}attn.{name}": (width, width) for name in ("q", "k", "v", "proj")}
            linears |= {f"{place}mlp.fc": (4 * width, width), f"{place}mlp.proj": (width, 4 * width)}
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def fixed_problem(vocab_size: int, num_layers: int, width: int) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """Weights, inputs and targets. No weight is zero, and the logits are large enough to feel their cap."""
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, shape in benchmark_shapes(vocab_size, num_layers, width).items():
        size = 0.3 if len(shape) == 1 else (10 if name == "proj.weight" else 1) / math.sqrt(shape[1])
        drawn = torch.rand(shape, generator=generator, dtype=torch.float32).sub_(0.5).mul_(2 * size)
        weights[name] = drawn.add_(1) if name.endswith("gains") else drawn
    tokens = torch.randint(vocab_size, (2, 33), generator=generator)
    return weights, tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def is_torch_unpatched() -> bool:
    """A recipe file that replaces a function of torch changes the reference too."""
    return math.isclose(plain_loss(*fixed_problem(16, 1, 16), head_dim=8).item(), KNOWN_LOSS, rel_tol=1e-5)


def is_close(found: Tensor | None, wanted: Tensor) -> bool:
    return found is not None and bool((found - wanted).norm() <= MODEL_TOLERANCE * wanted.norm())


def is_benchmark_model(
    model: nn.Module, backward: Callable[[Tensor, Tensor], Tensor], sizes: tuple[int, int, int, int]
) -> bool:
    """Whether it has the benchmark's parameters, loss and gradients. Its weights are overwritten.

    `sizes` are the vocabulary, the layers, the width and a head's width. `backward` takes one step's passes.
    """
    weights, inputs, targets = fixed_problem(*sizes[:3])
    parameters = dict(model.named_parameters())
    if {name: p.shape for name, p in parameters.items()} != {name: weight.shape for name, weight in weights.items()}:
        return False
    for name, parameter in parameters.items():
        parameter.data, parameter.grad = weights[name], None
    with torch.no_grad():
        validated = model(inputs, targets)
    trained = backward(inputs, targets)
    wanted = plain_loss({name: weight.requires_grad_() for name, weight in weights.items()}, inputs, targets, sizes[3])
    grads = dict(zip(weights, torch.autograd.grad(wanted, list(weights.values())), strict=True))
    return (
        all(is_close(loss, wanted.detach()) for loss in (validated, trained))
        and all(is_close(p.grad, grads[name]) for name, p in parameters.items() if p.requires_grad)
        and is_torch_unpatched()
    )
