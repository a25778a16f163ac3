"""Where a model uses each parameter, seen through wrappers, parametrisations and adapters."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from torch import Tensor, nn

from optimizers.stage import RecipeError

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")
# A child with one of these names is the layer itself. The last three are PEFT's.
INNER_LAYERS = ("_orig_mod", "_checkpoint_wrapped_module", "base_layer", "original_module", "token_adapter")
OLDER_PARAMETRISATION = re.compile(r"(?<=weight)_(v|orig)$")  # weight_norm, spectral_norm and pruning, by hooks


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of torch.compile and DDP, which would change every name."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def class_names(thing: object) -> list[str]:
    """Its class and the bases. Classes of other libraries are known by name, so that none must be imported."""
    return [kind.__name__ for kind in type(thing).__mro__]


def is_conv1d_of_transformers(layer: nn.Module) -> bool:
    return "Conv1D" in class_names(layer)


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_conv1d_of_transformers(layer)


def base_layer(layer: nn.Module) -> nn.Module:
    """The layer under any adapters."""
    inner = dict(layer.named_children()).get("base_layer")
    return layer if inner is None else base_layer(inner)


class Link(NamedTuple):
    name: str
    module: nn.Module


@dataclass(frozen=True, eq=False)
class Place:
    """One place in a model where a parameter is used."""

    name: str
    parameter: Tensor
    layer: nn.Module  # which multiplies by it
    attribute: str  # of the layer. Under a parametrisation it is that of the result.
    links: tuple[Link, ...]  # from the model down to the layer or, for an adapter, to the layer that it adapts
    adapter: str = ""  # such as "lora_A"

    @property
    def host(self) -> nn.Module:
        """The layer, or the one that it adapts."""
        return self.links[-1].module

    @property
    def parent(self) -> nn.Module | None:
        return self.links[-2].module if len(self.links) > 1 else None

    @property
    def is_layer_weight(self) -> bool:
        return self.attribute == "weight" and (is_linear(self.layer) or isinstance(self.layer, CONVOLUTIONS))


Places: TypeAlias = Mapping[Tensor, list[Place]]


def place_of(name: str, parameter: Tensor, modules: Mapping[str, nn.Module]) -> Place:
    *parts, attribute = name.split(".")
    layer, links, adapter = modules[""], [Link("", modules[""])], ""
    for at, path in enumerate(accumulate(parts, "{}.{}".format)):
        part, module, above = parts[at], modules[path], parts[at - 1] if at else ""
        if part == "parametrizations":
            # The last original of a weight is its direction. Earlier ones, as in weight_norm, are gains.
            is_direction = len(parts) == at + 2 and attribute == [*module.get_submodule(parts[-1])._parameters][-1]
            attribute = parts[-1] if is_direction else attribute
            break
        layer = module
        if part.startswith("lora_") and isinstance(module, nn.ModuleDict | nn.ParameterDict):
            adapter = part
        elif part in INNER_LAYERS or above == "modules_to_save":
            links[-1] = Link(links[-1].name, base_layer(module))
        elif not adapter and part != "modules_to_save":
            links.append(Link(part, base_layer(module)))
    attribute = OLDER_PARAMETRISATION.sub("", attribute)
    return Place(WRAPPERS.sub("", name), parameter, layer, attribute, tuple(links), adapter)


def places_of(model: nn.Module) -> Places:
    """The places of each parameter. A tied one has several."""
    places, modules = defaultdict(list), dict(model.named_modules())
    for path, layer in modules.items():
        for name, parameter in layer.named_parameters(path, recurse=False):
            check_not_flat(name, parameter)
            places[parameter].append(place_of(name, parameter, modules))
    return dict(places)


def check_not_flat(name: str, parameter: Tensor) -> None:
    if hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened"):
        raise RecipeError(
            f"FullyShardedDataParallel (FSDP1) has flattened {name}, so its matrices cannot be found. "
            "Use torch.distributed.fsdp.fully_shard (FSDP2) or DDP."
        )
