"""Initial weights for the benchmark's model."""

import torch
from torch import nn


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
