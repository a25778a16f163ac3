"""What a model shows of how a parameter holds its matrices. What it does not show is refused, not guessed."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch import nn

from optimizers.stage import RecipeError
from optimizers.torch_optim.places import (
    CONVOLUTIONS,
    Place,
    base_layer,
    class_names,
    is_conv1d_of_transformers,
)

Split: TypeAlias = int | tuple[int, ...]

QKV_NAME = re.compile(r"(?i)qkv|c_attn|query_key_value|w_pack")
KV_NAME = re.compile(r"(?i)(to_|w)?kv(_proj)?|key_value|c_attn")
GATE_UP_NAME = re.compile(r"gate_(and_)?up|up_gate|^w1[23]$")
UP_NAME = re.compile(r"up|gate|^(w|v|fc|weight)_?[13]$|^w_?(i|in)$")
DOWN_NAME = re.compile(r"down|^(w|fc|weight)_?2$|^w_?(o|out)$")
WIDTH_NAMES = ("hidden_size", "d_model", "model_dim", "dim")


def grouped_queries(queries: int, keys: int, head: int) -> Split:
    return queries * head, keys * head, keys * head


def falcon_split(attention: Any) -> Split:
    is_grouped = attention.new_decoder_architecture or attention.multi_query
    return grouped_queries(attention.num_heads // attention.num_kv_heads if is_grouped else 1, 1, attention.head_dim)


def bigcode_split(attention: Any) -> Split:
    if attention.is_cross_attention:
        return 2
    return grouped_queries(attention.num_heads if attention.multi_query else 1, 1, attention.head_dim)


def split_by_config(attention: Any) -> Split:
    config = attention.config
    return grouped_queries(config.num_attention_heads, config.num_key_value_heads, attention.head_dim)


def delta_net_split(net: Any) -> Split:
    if hasattr(net, "in_proj_qkv"):
        return net.key_dim, net.key_dim, net.value_dim
    values = net.value_dim // net.num_k_heads
    return net.head_k_dim, net.head_k_dim, values, values


# The attention classes of `transformers` whose fused weight is not three square matrices, by how their names end.
QKV_SPLITS: dict[str, Callable[[Any], Split]] = {
    "BloomAttention": lambda one: (one.head_dim,) * 3,
    "CodeGenAttention": lambda one: (one.embed_dim // 4,) * 3,
    "DbrxAttention": lambda one: grouped_queries(one.num_heads, one.num_key_value_heads, one.head_dim),
    "DisentangledSelfAttention": lambda one: (one.attention_head_size,) * 3,
    "FalconAttention": falcon_split,
    "GatedDeltaNet": delta_net_split,
    "GPTBigCodeAttention": bigcode_split,
    "GPTNeoXAttention": lambda one: (one.head_size,) * 3,
    "GPTNeoXJapaneseAttention": lambda one: (one.head_size,) * 3,
    "HieraMaskUnitAttention": lambda _: 3,
    "MiniMaxLightningAttention": lambda one: (one.head_dim,) * 3,
    "PersimmonAttention": lambda one: (one.head_dim,) * 3,
    "Phi3Attention": split_by_config,
    "Phi4MultimodalAttention": split_by_config,
}


def sides_of(layer: nn.Module) -> tuple[int, int] | None:
    """The outputs and inputs of a linear layer."""
    layer = base_layer(layer)
    if isinstance(layer, nn.Linear):
        return layer.out_features, layer.in_features
    return (vars(layer)["nf"], layer.get_parameter("weight").size(0)) if is_conv1d_of_transformers(layer) else None


def sibling_sides(parent: nn.Module | None) -> list[tuple[int, int]]:
    return [] if parent is None else [sides for child in parent.children() if (sides := sides_of(child))]


# ---- Fused matrices ----


def known_split(owner: nn.Module | None) -> Split | None:
    """Empty if the class is known, but does not show its sizes."""
    for ending, split_of in QKV_SPLITS.items():
        if any(name.endswith(ending) for name in class_names(owner)):
            try:
                return split_of(owner)
            except AttributeError:  # another class of that name
                return ()
    return None


def fused_split(place: Place, outputs: int, inputs: int) -> Split:
    """Of a weight, or of the weight that an adapter adds to, with these sides."""
    if isinstance(place.layer, nn.MultiheadAttention):
        return 3 if place.attribute == "in_proj_weight" else 1
    name, owner = (place.links[-1].name, place.parent) if place.attribute == "weight" else (place.attribute, place.host)
    # In an MLP whose second layer takes half of the first one's outputs, the other half is a gate.
    is_attention = "Attention" in type(owner).__name__
    is_mlp = not (is_attention or QKV_NAME.search(name) or isinstance(owner, nn.Sequential))
    if GATE_UP_NAME.search(name) or (is_mlp and sibling_sides(owner) == [(outputs, inputs), (inputs, outputs / 2)]):
        return 2
    is_attention_input = is_attention and name in ("in_proj", "att_proj")
    if (QKV_NAME.search(name) or is_attention_input) and (known := known_split(owner)) is not None:
        if known:
            return known
    elif KV_NAME.fullmatch(name) and outputs == 2 * inputs:
        return 2
    elif not QKV_NAME.search(name):
        return 3 if is_attention_input and outputs == 3 * inputs else 1
    # Most layers named query_key_value interleave the heads, and grouped queries come in several orders.
    elif outputs == 3 * inputs and name != "query_key_value" and getattr(owner, "num_key_value_groups", 1) == 1:
        return 3
    raise RecipeError(
        f"{place.name} of shape {list(place.parameter.shape)} seems to fuse q, k and v, but not how. In its route, "
        "give split=3 for equal thirds, split=(q, k, v) for the outputs of each in turn, or split=1 for one matrix."
    )


def matrix_split(place: Place, transposed: bool) -> Split:
    if not place.adapter:
        outputs, inputs = reversed(place.parameter.shape) if transposed else place.parameter.shape
        return fused_split(place, outputs, inputs)
    sides = sides_of(place.host)
    if sides is None and is_experts(place):
        raise RecipeError(
            f"{place.name} holds the factors of several experts. In its route, give split=1 to step them as one matrix."
        )
    # LoRA's B has the outputs of the weight that it adapts. Its A is one matrix.
    return fused_split(place, *sides) if sides and place.adapter == "lora_B" else 1


# ---- Experts ----


def is_experts(place: Place) -> bool:
    return "expert" in f"{place.name} {type(place.host).__name__}".lower()


def experts_are_transposed(place: Place) -> bool:
    """Whether they are `[count, in, out]`: by a flag, by the shapes beside them, or by the model's width."""
    layer, (first, second) = place.layer, place.parameter.shape[-2:]
    if isinstance(flag := getattr(layer, "is_transposed", None), bool):
        return flag
    stacks = {name: one.shape[-2:] for name, one in layer.named_parameters(recurse=False) if one.ndim > 2}
    if len(stacks) == 2 and any(map(GATE_UP_NAME.search, stacks)):
        down, fused = (stacks[name] for name in sorted(stacks, key=lambda name: bool(GATE_UP_NAME.search(name))))
        if fused in ((2 * down[1], down[0]), (down[1], 2 * down[0])):
            return fused[0] == down[1]
    sizes = [getattr(layer, name, None) for name in ("in_features", "input_size")]
    if first == second or second in sizes or first in sizes:
        return second not in sizes and first != second
    width = next((getattr(layer, name) for name in WIDTH_NAMES if hasattr(layer, name)), None)
    is_up, is_down = (bool(pattern.search(place.attribute)) for pattern in (UP_NAME, DOWN_NAME))
    if is_up != is_down and width in (first, second):
        return is_up == (first == width)
    raise RecipeError(
        f"{place.name} has the shape {list(place.parameter.shape)}, which could be [count, out, in] or "
        "[count, in, out]. In its route, give transposed=False for the first or transposed=True for the second."
    )


def experts_split(place: Place, transposed: bool) -> Split:
    if GATE_UP_NAME.search(place.attribute):
        if not transposed:
            return 2 if getattr(place.layer, "is_concatenated", True) else (1, 1)
        raise RecipeError(
            f"{place.name} is [count, in, out] and fuses gate and up, which such models order in different ways. In "
            "its route, give split=2 for halves (Llama 4), split=(1, 1) for turns (gpt-oss), or split=1 for one matrix."
        )
    outputs, second = place.parameter.size(-1 if transposed else -2), getattr(place.parent, "output_linear", None)
    is_gated = place.links[-1].name == "input_linear" and outputs == 2 * getattr(second, "input_size", 0)  # JetMoE
    return 2 if is_gated else 1


def shape_settings(place: Place, given: Mapping[str, Any]) -> dict[str, Any]:
    """What `read_matrices` needs: the given settings, and for the rest what the model shows."""
    layer, ndim = place.layer, place.parameter.ndim
    given = {key: value for key, value in given.items() if value is not None}
    if isinstance(layer, CONVOLUTIONS) and place.is_layer_weight:
        return {"layout": "conv", "transposed": layer.transposed, "split": layer.groups} | given
    if "DbrxExpertGLU" in class_names(layer):
        return {"layout": "stack", "transposed": place.attribute == "w2", "split": layer.moe_num_experts} | given
    if ndim > 2 and is_experts(place) and given.get("layout", "stack") == "stack":
        # A layout="stack" that is given means [count, out, in], unless `transposed` is given too.
        is_said = "transposed" in given or "layout" in given
        transposed = bool(given.get("transposed")) if is_said else experts_are_transposed(place)
        split = given["split"] if "split" in given else experts_split(place, transposed)
        return {"layout": "stack", "transposed": transposed, "split": split}
    found = {"transposed": is_conv1d_of_transformers(layer) and place.is_layer_weight} | given
    if "split" not in found and "layout" not in found and ndim == 2:
        found["split"] = matrix_split(place, found["transposed"])
    return found
