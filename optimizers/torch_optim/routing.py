"""Read a model: which matrices each parameter holds, and which parameters go to AdamW."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from optimizers.stage import RecipeError

Routes: TypeAlias = Mapping[str, str | Mapping[str, Any]]

LAYOUTS = ("conv", "stack")
SHAPE_KEYS = ("layout", "transposed", "split")
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")
NOT_A_MATRIX = re.compile(r"(^|_)(emb|pos|wpe|wte)|token|bias|^A_log$")  # bare parameters that multiply no input
OUTPUT_NAME = re.compile(r"(^|[._])(head|classifier|logits|score|unembed|readout)(\.\d+)?$")
FUSED_NAME = re.compile(r"(?i)qkv|c_attn|query_key_value")


# ---- Shapes ----


@dataclass(frozen=True)
class Matrices:
    """A tensor seen as `[count, outputs, inputs, kernel]`, whose outputs may be split among fused matrices."""

    count: int
    outputs: int
    inputs: int
    kernel: int
    transposed: bool  # the tensor has its inputs first
    sizes: tuple[int, ...]  # the outputs of each fused matrix; the sizes repeat until the outputs end

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The shape of each fused matrix."""
        return [(size * self.outputs // sum(self.sizes), self.inputs * self.kernel) for size in self.sizes]

    @property
    def cost(self) -> int:
        """The rough cost of the iteration in the Gram form, to balance the ranks by."""
        return self.count * sum(min(shape) ** 2 * (min(shape) + sum(shape)) for shape in self.shapes)

    def __str__(self) -> str:
        counts = Counter(self.shapes * self.count)
        shown = (f"{count} of " * (count > 1) + f"{rows}×{columns}" for (rows, columns), count in counts.items())
        return " and ".join(shown) + ", transposed" * self.transposed

    def apply(self, function: Callable[[Tensor], Tensor], stacked: Tensor) -> Tensor:
        """Map the matrices of some stacked tensors by a function of `[count, out, in]`."""
        sides = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        stored = stacked.reshape(-1, *sides, self.kernel)
        oriented = stored.transpose(1, 2) if self.transposed else stored
        repeats = oriented.reshape(len(stored), -1, sum(self.sizes), self.inputs * self.kernel)
        parts = [function(part.flatten(1, 2)).reshape(part.shape) for part in repeats.split(list(self.sizes), dim=2)]
        mapped = (torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]).reshape(oriented.shape)
        return (mapped.transpose(1, 2) if self.transposed else mapped).reshape(stacked.shape)


def split_sizes(name: str, outputs: int, split: int | Sequence[int]) -> tuple[int, ...]:
    counts = [split] if isinstance(split, int) else list(split)
    if not counts or not all(isinstance(count, int) and count > 0 for count in counts) or outputs % sum(counts):
        raise RecipeError(f"split={split!r} does not divide the {outputs} outputs of {name}")
    return (outputs // split,) * split if isinstance(split, int) else tuple(counts)


def read_matrices(name: str, shape: Sequence[int], settings: Mapping[str, Any]) -> Matrices:
    """Read a shape by the settings `layout`, `transposed` and `split`. Those that are None follow from the shape."""
    layout, transposed, split = (settings.get(key) for key in SHAPE_KEYS)
    described = f"{name} has the shape {list(shape)}"
    if layout not in (None, *LAYOUTS):
        raise RecipeError(f"the layout of {name} must be 'conv' or 'stack', not {layout!r}")
    if len(shape) < 2:
        raise RecipeError(f"{described} and is no matrix. Pass the module, or put it in a group with adamw=True.")
    if len(shape) == 3 and layout is None:
        raise RecipeError(
            f"{described}, which could be a convolution or a stack of matrices. In its group or route, "
            "give layout='conv' or layout='stack', or send it to AdamW."
        )
    if layout == "stack":
        count, first, second, kernel = math.prod(shape[:-2]), shape[-2], shape[-1], 1
    else:
        count, first, second, kernel = 1, shape[0], shape[1], math.prod(shape[2:])
    split = 1 if split is None else split
    if layout != "stack" and len(shape) > 2 and isinstance(split, int):  # a convolution's groups
        count, first, split = split, split_sizes(name, first, split)[0], 1
    outputs, inputs = (second, first) if transposed else (first, second)
    return Matrices(count, outputs, inputs, kernel, bool(transposed), split_sizes(name, outputs, split))


# ---- Layers ----


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of torch.compile and DDP, which would change every name."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def is_conv1d_of_transformers(layer: nn.Module) -> bool:
    return any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__)


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_conv1d_of_transformers(layer)


@dataclass(frozen=True, eq=False)
class Place:
    """One place in a model where a parameter is used."""

    name: str
    parameter: Tensor
    layer: nn.Module

    @property
    def path(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_layer_weight(self) -> bool:
        return self.attribute == "weight" and (is_linear(self.layer) or isinstance(self.layer, CONVOLUTIONS))

    @property
    def is_matrix(self) -> bool:
        if self.is_layer_weight:
            return True
        is_norm = "Norm" in type(self.layer).__name__ and not any(self.layer.children())
        if is_norm or isinstance(self.layer, EMBEDDINGS) or NOT_A_MATRIX.search(self.attribute):
            return False
        return sum(side > 1 for side in self.parameter.shape) > 1

    def shape_settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What `read_matrices` needs: the given settings, and for the rest what the layer shows."""
        found: dict[str, Any] = {}
        if isinstance(self.layer, CONVOLUTIONS):
            found = {"layout": "conv", "transposed": self.layer.transposed, "split": self.layer.groups}
        elif is_conv1d_of_transformers(self.layer):
            found = {"transposed": True}
        elif self.parameter.ndim > 2 and "expert" in f"{self.name} {type(self.layer).__name__}".lower():
            found = {"layout": "stack"}
        found |= {key: value for key, value in given.items() if value is not None}
        if "split" not in found and self.parameter.ndim == 2:
            found["split"] = self.fused_count(bool(found.get("transposed")))
        return found

    def fused_count(self, transposed: bool) -> int:
        if isinstance(self.layer, nn.MultiheadAttention):
            return 3 if self.attribute == "in_proj_weight" else 1
        own_name = self.path.rpartition(".")[2] if self.attribute == "weight" else self.attribute
        outputs, inputs = reversed(self.parameter.shape) if transposed else self.parameter.shape
        if not FUSED_NAME.search(own_name):
            return 1
        # Layers named query_key_value interleave the heads in some models, and not in others.
        if own_name != "query_key_value" and (outputs == 3 * inputs or (transposed and outputs == 2 * inputs)):
            return outputs // inputs
        raise RecipeError(
            f"{self.name} of shape {list(self.parameter.shape)} seems to fuse q, k and v, but not how. In its route, "
            "give split=3 for equal thirds, split=(q, k, v) for the outputs of each in turn, or split=1 for one matrix."
        )


def places_of(model: nn.Module) -> dict[Tensor, list[Place]]:
    """The places of each parameter. A tied one has several."""
    places = defaultdict(list)
    for path, layer in model.named_modules():
        for name, parameter in layer.named_parameters(path, recurse=False):
            places[parameter].append(Place(WRAPPERS.sub("", name), parameter, layer))
    return dict(places)


# ---- Routes ----


def layers_in_blocks(model: nn.Module) -> set[nn.Module]:
    inside: set[nn.Module] = set()
    for container in model.modules():
        if isinstance(container, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            kinds = [type(child) for child in container.children()]
            for child in container.children():
                is_repeated = isinstance(container, nn.ModuleList) or kinds.count(type(child)) > 1
                if is_repeated and any(child.children()) and not isinstance(child, nn.Sequential):
                    inside.update(child.modules())
    return inside


def output_weights(model: nn.Module, matrices: list[Place]) -> set[Tensor]:
    """The weights of the output layer, by the first rule that finds one."""
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    vocabularies = [layer.weight.shape for layer in model.modules() if isinstance(layer, EMBEDDINGS)]
    in_blocks = layers_in_blocks(model)
    outside = [place for place in matrices if place.is_layer_weight and place.layer not in in_blocks]
    named = {place.path.rstrip("0123456789"): place for place in outside if OUTPUT_NAME.search(place.path)}
    sized = [place for place in outside if place.parameter.shape in vocabularies[:1]]
    last = [place for place in outside if place is matrices[-1]]
    found = [place for place in outside if place.layer is declared] or [*named.values()] or sized[-1:] or last
    return {place.parameter for place in found}


def route_settings(pattern: str, route: str | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(route, Mapping):
        return dict(route)
    if not isinstance(route, str) or route.lower() not in ("adamw", "muon"):
        raise RecipeError(f"the route of {pattern!r} must be 'adamw', 'muon' or a dict of settings, not {route!r}")
    return {"adamw": route.lower() == "adamw"}


def route_parameters(model: nn.Module, routes: Routes) -> list[dict[str, Any]]:
    """Parameter groups: the matrices, then those for AdamW, then those of each route that has settings of its own."""
    places = places_of(model)
    for pattern in routes:
        if not any(fnmatchcase(place.name, pattern) for tied in places.values() for place in tied):
            raise RecipeError(f"the route {pattern!r} matches the name of no parameter")
    matrices = [place for tied in places.values() for place in tied if place.is_matrix]
    outputs = output_weights(model, matrices) if len(matrices) > 1 else set()
    groups: dict[tuple[int, bool], dict[str, Any]] = {}
    for parameter, tied in places.items():
        settings = {"adamw": parameter in outputs or not all(place.is_matrix for place in tied)}
        number = 0
        for at, (pattern, route) in enumerate(routes.items(), start=1):
            if any(fnmatchcase(place.name, pattern) for place in tied):
                settings |= route_settings(pattern, route)
                number = at if len(settings) > 1 else 0
                break
        groups.setdefault((number, settings["adamw"]), {**settings, "params": []})["params"].append(parameter)
    return [groups[key] for key in sorted(groups)]
