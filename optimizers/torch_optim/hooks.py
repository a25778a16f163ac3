"""Hooks that show each `Tap` the products in which its weight takes part. Copies of the model do not get them."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from optimizers.torch_optim.places import CONVOLUTIONS, Place, class_names, is_linear
from optimizers.torch_optim.taps import Patches, Tap

PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "bmm", "_grouped_mm", "grouped_mm_fallback")
OUR_HOOK_IDS: set[int] = set()


def without_our_hooks(hooks: Mapping[int, Any], protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter([item for item in hooks.items() if item[0] not in OUR_HOOK_IDS])


def is_plain_convolution(layer: nn.Module) -> bool:
    """A subclass may pad or crop in ways that its settings do not show."""
    methods = ("forward", "_conv_forward")
    return any(all(getattr(type(layer), name) is getattr(kind, name) for name in methods) for kind in CONVOLUTIONS)


def is_measuring(taps: Mapping[str, Tap]) -> bool:
    if not (torch.is_grad_enabled() and any(tap.armed for tap in taps.values())):
        return False
    is_transformed = not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
    return not is_transformed and torch.autograd.forward_ad._current_level < 0


class Watch:
    """The hooks of one layer, which is given a tensor and returns its product with the weight."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.has_run = layer, False
        self.taps: dict[str, Tap] = {}  # by the name of the weight

    def register(self) -> list[RemovableHandle]:
        return [self.layer.register_forward_hook(self.after, with_kwargs=True, prepend=True)]

    def install(self) -> list[RemovableHandle]:
        handles = self.register()
        OUR_HOOK_IDS.update(handle.id for handle in handles)
        for name, hooks in vars(self.layer).items():
            if name.startswith("_forward") and isinstance(hooks, OrderedDict):
                vars(hooks)["__reduce_ex__"] = partial(without_our_hooks, hooks)  # which deepcopy and pickle call
        return handles

    def after(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.has_run = True
        if not is_measuring(self.taps):
            return None
        tap, inputs = self.taps["weight"], args[0] if args else next(iter(kwargs.values()))
        if not (isinstance(inputs, Tensor) and isinstance(outputs, Tensor) and outputs.requires_grad):
            return None
        if isinstance(layer, CONVOLUTIONS):
            padding = layer.padding
            if layer.padding_mode != "zeros":
                inputs, padding = F.pad(inputs, layer._reversed_padding_repeated_twice, layer.padding_mode), "valid"
            patches = Patches(layer.kernel_size, layer.stride, padding, layer.dilation, layer.transposed)
            return tap.count(outputs, inputs, 0, patches, is_saved=padding != "same")
        if inputs.shape != (*outputs.shape[:-1], tap.matrices.columns) or inputs.is_sparse:
            return None
        is_saved = type(layer).forward is nn.Linear.forward and inputs.is_contiguous()
        return tap.count_tokens(outputs, inputs, is_saved=is_saved)


class ProductWatch(Watch, TorchFunctionMode):
    """For a layer with bare weights, such as experts. While it runs, this looks at each product that it takes."""

    def register(self) -> list[RemovableHandle]:
        before = self.layer.register_forward_pre_hook(self.enter)
        return [before, self.layer.register_forward_hook(self.leave, always_call=True, prepend=True)]

    def enter(self, *_: Any) -> None:
        # A compiled graph does not show which tensor is a view of which.
        if not torch.compiler.is_compiling() and is_measuring(self.taps):
            self.__enter__()

    def leave(self, *_: Any) -> None:
        if is_measuring(self.taps) and torch.overrides._get_current_function_mode() is self:
            self.__exit__(None, None, None)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = function(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or getattr(function, "__name__", "") not in PRODUCTS or len(args) < 2:
            return outputs
        inputs, right = args[0], args[1].mT if function is F.linear and args[1].ndim == 2 else args[1]
        for name, tap in self.taps.items():
            weight = getattr(self.layer, name)
            is_view = (right is weight or right._base is weight) and weight.is_contiguous() and right.ndim > 1
            if tap.armed and is_view and outputs.requires_grad:
                offset = right.storage_offset() - weight.storage_offset()
                return count_product(tap, outputs, inputs, right, offset, (kwargs or {}).get("offs"))
        return outputs


def count_product(tap: Tap, outputs: Tensor, inputs: Tensor, right: Tensor, offset: int, ends: Tensor | None) -> Tensor:
    """`right` is one of the tap's matrices as `[in, out]`, or all of them. Grouped rows have their `ends`."""
    matrices = tap.matrices
    if (right.size(-2), right.stride(-2)) != (matrices.columns, matrices.outputs if matrices.transposed else 1):
        return outputs
    if right.ndim == 2:
        return tap.count_tokens(outputs, inputs, offset // (matrices.outputs * matrices.columns))
    if right.shape[:-2] != (matrices.count,):
        return outputs
    if ends is not None:
        *sizes, rest = (end - start for start, end in pairwise([0, *ends.tolist(), len(inputs)]))
        *parts, unused = zip(outputs.split([*sizes, rest]), inputs.split([*sizes, rest]), strict=True)
        return torch.cat([*(tap.count_tokens(*part, slot) for slot, part in enumerate(parts)), unused[0]])
    if inputs.shape[:-2] != right.shape[:-2]:
        return outputs
    return torch.stack([tap.count_tokens(*part, slot) for slot, part in enumerate(zip(outputs, inputs, strict=True))])


class AttentionWatch(ProductWatch):
    """`nn.MultiheadAttention` is one function. Its projections are taken outside it, and it is given identities."""

    def enter(self, *_: Any) -> None:
        if is_measuring(self.taps):
            self.__enter__()

    def project(self, name: str, inputs: Tensor, weight: Tensor, bias: Tensor | None, part: int = 0) -> Tensor:
        outputs, tap = F.linear(inputs, weight, bias), self.taps.get(name)
        if tap is None or not tap.armed:
            return outputs
        return tap.count_tokens(outputs, inputs, part if len(tap.slots) == 3 else 0)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.multi_head_attention_forward:
            return function(*args, **(kwargs or {}))
        *inputs, width, heads, packed, bias, bias_k, bias_v, add_zeros, dropout, out_weight, out_bias = args
        names = [f"{letter}_proj_weight" for letter in "qkv"]
        weights = [kwargs[name] for name in names] if packed is None else packed.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        q, k, v = (
            self.project(names[at] if packed is None else "in_proj_weight", inputs[at], weights[at], biases[at], at)
            for at in range(3)
        )
        identity = torch.eye(width, dtype=q.dtype, device=q.device)
        kwargs = {**kwargs, "use_separate_proj_weight": True, **dict.fromkeys(names, identity)}
        mixed, scores = function(
            q, k, v, width, heads, None, None, bias_k, bias_v, add_zeros, dropout, identity, None, **kwargs
        )
        return self.project("out_proj", mixed, out_weight, out_bias), scores


def watcher_of(place: Place) -> tuple[Callable[[nn.Module], Watch], nn.Module, str] | None:
    """What can see the inputs at this place: a kind of watch, its layer, and its name for the weight."""
    layer = place.layer
    if isinstance(place.parent, nn.MultiheadAttention) and layer is place.parent.out_proj:
        return AttentionWatch, place.parent, "out_proj"
    if isinstance(layer, nn.MultiheadAttention):
        return AttentionWatch, layer, place.attribute
    if place.is_layer_weight:
        return (Watch, layer, "weight") if is_linear(layer) or is_plain_convolution(layer) else None
    is_opaque = isinstance(layer, nn.RNNBase | nn.RNNCellBase | nn.Bilinear | nn.ParameterList | nn.ParameterDict)
    is_scripted = "ScriptModule" in class_names(layer)  # which takes no hooks
    is_own = not is_scripted and layer._parameters.get(place.attribute) is place.parameter
    is_part = place.parameter.ndim > 2 or len([*layer.parameters()]) == len([*layer.parameters(recurse=False)])
    return (ProductWatch, layer, place.attribute) if is_own and is_part and not is_opaque else None
