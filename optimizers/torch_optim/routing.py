"""Which parameters of a model are hidden matrices, and which go to AdamW."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from optimizers.stage import RecipeError
from optimizers.torch_optim.layouts import is_experts, sides_of
from optimizers.torch_optim.places import Place, Places, base_layer, places_of

Routes: TypeAlias = Mapping[str, str | Mapping[str, Any]]

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
# Bare parameters that multiply no input.
TABLE_NAME = re.compile(r"(^|_)(emb|pos|wpe|wte|cls|prompt|latents|codebook|freq)|token|bias|^A_log$|^time_")
OUTPUT_NAME = re.compile(
    r"(^|_)(heads?|classifiers?|logits|scores?|unembed(ding)?|readout|predictor|qa_outputs|seq_relationship)$"
    r"|^(class|bbox)_embed$"
)


def is_matrix(place: Place) -> bool:
    """Whether it multiplies an input, as embeddings, gains and tables of positions do not."""
    host, is_leaf = place.host, not any(place.host.children())
    if place.is_layer_weight:
        return not isinstance(host, EMBEDDINGS)
    if isinstance(host, EMBEDDINGS) or (is_leaf and re.search("Norm|Embedding", type(host).__name__)):
        return False
    # A "weight", or an item of a list, is known by the name of what holds it.
    is_nameless = place.attribute == "weight" or isinstance(host, nn.ParameterList | nn.ParameterDict)
    if is_lazy(place.parameter) or any(map(TABLE_NAME.search, [place.attribute, place.links[-1].name * is_nameless])):
        return False
    shape = place.parameter.shape
    is_broadcast = len(shape) == 3 and shape[0] == 1 and not is_experts(place)
    return sum(side > 1 for side in shape) > 1 and not is_broadcast


def layers_in_blocks(model: nn.Module) -> set[nn.Module]:
    inside: set[nn.Module] = set()
    for name, container in model.named_modules():
        is_list = isinstance(container, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        if is_list and not OUTPUT_NAME.search(name.rpartition(".")[2]) and not name.endswith("modules_to_save"):
            children = [base_layer(child) for child in container.children()]
            kinds = [type(child) for child in children]
            for child in children:
                is_repeated = isinstance(container, nn.ModuleList) or kinds.count(type(child)) > 1
                has_layers = any(own != "parametrizations" for own, _ in child.named_children())
                if is_repeated and has_layers and not isinstance(child, nn.Sequential):
                    inside.update(child.modules())
    return inside


def named_head(place: Place) -> nn.Module | None:
    """The innermost module around this place that is named as an output is. In a list of heads, each is one."""
    links = place.links
    for at in reversed(range(1, len(links))):
        if OUTPUT_NAME.search(links[at].name):
            if any("Attention" in type(link.module).__name__ for link in links[at - 1 : at + 1]):
                return None
            is_list = isinstance(links[at].module, nn.ModuleList | nn.ModuleDict) and at + 1 < len(links)
            return links[at + is_list].module
    return None


def declared_outputs(model: nn.Module) -> set[nn.Module]:
    """Those of `get_output_embeddings`, which the models of `transformers` have."""
    declared = [one.get_output_embeddings() for one in model.modules() if hasattr(type(one), "get_output_embeddings")]  # type: ignore[operator]
    return {layer for one in declared if isinstance(one, nn.Module) for layer in one.modules()}


def is_square(layer: nn.Module) -> bool:
    sides = sides_of(layer)
    return sides is not None and sides[0] == sides[1]


def output_weights(model: nn.Module, matrices: list[Place]) -> set[Tensor]:
    """The weights of the output layers, and of their adapters."""
    in_blocks, declared = layers_in_blocks(model), declared_outputs(model)
    outside = [place for place in matrices if place.host not in in_blocks]
    last_of_head = {named_head(place): place.host for place in outside if place.attribute == "weight" or place.adapter}
    found = {place.host for place in matrices if place.host in declared}
    found |= {layer for head, layer in last_of_head.items() if head is not None}
    # A square "head" beside another output only transforms its inputs.
    found = {layer for layer in found if layer in declared or not is_square(layer)} or found
    layers = [place.host for place in outside if place.is_layer_weight]
    sizes = [(one.num_embeddings, one.embedding_dim) for one in model.modules() if isinstance(one, EMBEDDINGS)]
    found = found or {*([layer for layer in layers if sides_of(layer) in sizes[:1]][-1:])}
    found = found or {layer for layer in layers if layer is matrices[-1].host}
    bare = {place.parameter for place in outside if OUTPUT_NAME.search(place.attribute)}
    return bare | {place.parameter for place in matrices if place.host in found}


def adamw_parameters(model: nn.Module, places: Places) -> set[Tensor]:
    """The embeddings, the output layers and the vectors, and whatever is tied to them."""
    matrices = [place for tied in places.values() for place in tied if is_matrix(place)]
    outputs = output_weights(model, matrices) if len({(one.host, one.attribute) for one in matrices}) > 1 else set()
    return outputs | {parameter for parameter, tied in places.items() if not all(map(is_matrix, tied))}


def route_settings(pattern: str, route: str | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(route, Mapping):
        return dict(route)
    if not isinstance(route, str) or route.lower() not in ("adamw", "muon"):
        raise RecipeError(f"the route of {pattern!r} must be 'adamw', 'muon' or a dict of settings, not {route!r}")
    return {"adamw": route.lower() == "adamw"}


def route_parameters(model: nn.Module, routes: Routes, check: Callable[..., None]) -> list[dict[str, Any]]:
    """Parameter groups: the matrices, then those for AdamW, then those of each route that has settings of its own.

    Those settings are given to `check`, with the values of `adamw` among the route's parameters.
    """
    places = places_of(model)
    for pattern in routes:
        if not any(fnmatchcase(place.name, pattern) for tied in places.values() for place in tied):
            raise RecipeError(f"the route {pattern!r} matches the name of no parameter")
    for_adamw = adamw_parameters(model, places)
    groups: dict[tuple[int, bool], dict[str, Any]] = {}
    for parameter, tied in places.items():
        settings, number = {"adamw": parameter in for_adamw}, 0
        for at, (pattern, route) in enumerate(routes.items(), start=1):
            if any(fnmatchcase(place.name, pattern) for place in tied):
                settings |= route_settings(pattern, route)
                number = at if len(settings) > 1 else 0
                break
        groups.setdefault((number, settings["adamw"]), {**settings, "params": []})["params"].append(parameter)
    for (number, _), group in groups.items():
        check(group, {adamw for other, adamw in groups if other == number})
    return [groups[key] for key in sorted(groups)]
