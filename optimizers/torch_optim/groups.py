"""The parameter groups of the classes: what goes into them, how each parameter is read, and their `repr`."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from optimizers.recipe import Group
from optimizers.stage import RecipeError
from optimizers.torch_optim.distributed import (
    Replicated,
    distribution_of,
    is_built_by_zero,
)
from optimizers.torch_optim.layouts import shape_settings
from optimizers.torch_optim.places import Places, check_not_flat, places_of, unwrapped
from optimizers.torch_optim.routing import Routes, adamw_parameters, route_parameters
from optimizers.torch_optim.settings import (
    ADAMW_KEYS,
    MAX_ADAMW_LR,
    adamw_stages,
    check_keys,
    check_range,
)
from optimizers.torch_optim.shapes import SHAPE_KEYS, Matrices, read_matrices

Parameters: TypeAlias = nn.Module | Iterable[Any]
Read: TypeAlias = dict[Tensor, Matrices | None]  # the matrices of each parameter that is stepped, or None for AdamW


def is_vector(parameter: Tensor) -> bool:
    return not is_lazy(parameter) and parameter.ndim < 2


def parameter_in(item: Any) -> Any:
    """A group holds parameters, or pairs of a name and a parameter."""
    return item[1] if isinstance(item, tuple) else item


class GroupedOptimizer(torch.optim.Optimizer):
    """Given a module, embeddings, the output layer and vectors go to AdamW, and the rest are matrices.

    `routes` overrides that by name, and `repr` shows the outcome.
    """

    FORMAT: ClassVar[int] = 1  # of the saved state

    def __init__(
        self,
        params: Parameters,
        settings: Mapping[str, Any],
        *,
        routes: Routes | None = None,
        model: nn.Module | None = None,
        adamw_lr: float | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-10,
        adamw_weight_decay: float = 0.0,
    ) -> None:
        check_range("lr", settings["lr"])
        self.start_afresh()
        model = params if isinstance(params, nn.Module) else model
        self.model = None if model is None else unwrapped(model)
        self.is_zero_shard = is_built_by_zero()
        if adamw_lr is None:
            adamw_lr = min(float(settings["lr"]), MAX_ADAMW_LR)
        else:
            self.adamw_limits[None] = adamw_lr
        self.adamw = {"lr": adamw_lr, "betas": adamw_betas, "eps": adamw_eps, "weight_decay": adamw_weight_decay}
        defaults = {**settings, "adamw": False, **dict.fromkeys(SHAPE_KEYS)}
        if isinstance(params, nn.Module):
            self.frozen.update(p for p in params.parameters() if not p.requires_grad)
            routed = route_parameters(unwrapped(params), routes or {}, partial(check_keys, defaults))
            params = [group | {"format": self.FORMAT} for group in routed]
        elif routes:
            raise RecipeError("routes need a module. With parameters, give each group its own settings.")
        super().__init__(params, defaults)

    def start_afresh(self) -> None:
        """What a new optimizer starts with, and a copy too."""
        self.frozen: set[Tensor] = set()
        self.masters: set[Tensor] = set()  # are given gradients, though they require none
        # The most that a rate for all groups may give AdamW, by the number of the group. None is for any.
        self.adamw_limits: dict[int | None, Any] = {None: MAX_ADAMW_LR}
        self.shown: dict[Tensor, dict[str, Any]] = {}  # the shape settings that the model last showed
        self.is_zero_shard = False

    def matrix_stages(self, group: Mapping[str, Any]) -> Group:
        raise NotImplementedError

    @property
    def steps_taken(self) -> int:
        return int(self.param_groups[0]["step"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in PyTorch. If the group does not say `adamw` and the optimizer has a model, each parameter is routed."""
        given = param_group["params"]
        if isinstance(given, Tensor):
            given = [given]
        elif not isinstance(given, set):  # a set stays one, for PyTorch to refuse
            given = list(given)
        kinds = self.kinds_of(param_group, given)
        # A group with a format has been checked: as a route, or by the optimizer that it comes from.
        if "format" not in param_group:
            ours = {key: value for key, value in param_group.items() if not self.is_copied_by_zero(key)}
            check_keys(self.defaults, ours, set(kinds))
        if len(set(kinds)) < 2:
            param_group |= {"params": given} | ({"adamw": kinds[0]} if kinds else {})
            parts = [param_group]
        elif self.is_zero_shard:
            raise RecipeError("under ZeroRedundancyOptimizer, each group must say adamw=True or adamw=False")
        else:
            by_kind = ([item for item, own in zip(given, kinds, strict=True) if own == kind] for kind in (False, True))
            parts = [param_group | {"params": items, "adamw": bool(at)} for at, items in enumerate(by_kind)]
        before = [(group, group["params"]) for group in self.param_groups]
        self.release_frozen(map(parameter_in, given))
        try:
            for part in parts:
                self.add_alike(part)
        except Exception:  # a group that is refused changes nothing
            self.param_groups[:] = [group for group, _ in before]
            for group, parameters in before:
                group["params"] = parameters
            raise

    def is_copied_by_zero(self, key: str) -> bool:
        """ZeRO puts the constructor's arguments into each group."""
        options = ("model", "backend", "compiled", "paper", "curve")
        return self.is_zero_shard and (key.startswith("adamw_") or key in options)

    def kinds_of(self, group: Mapping[str, Any], given: Iterable[Any]) -> list[bool]:
        """For each parameter, whether it goes to AdamW."""
        if self.model is None or "adamw" in group:
            return [bool(group.get("adamw"))] * len(list(given))
        for_adamw = adamw_parameters(self.model, self.places())
        return [isinstance(p, Tensor) and (p in for_adamw or is_vector(p)) for p in map(parameter_in, given)]

    def add_alike(self, group: dict[str, Any]) -> None:
        group |= {"format": self.FORMAT, "step": self.steps_taken if self.param_groups else 0}
        self.adamw_limits[len(self.param_groups)] = group.get("lr", self.adamw_limits[None])
        if group.get("adamw"):
            group |= self.adamw | group
        super().add_param_group(group)
        self.stages_of(group)
        self.read_group(group, self.places(), self.names())

    def release_frozen(self, wanted: Iterable[Any]) -> None:
        """A module's frozen parameters are in its groups too. Unfrozen, they may move to one of their own."""
        leaving = {p for p in wanted if isinstance(p, Tensor) and p in self.frozen and not self.state.get(p)}
        if leaving:
            for group in self.param_groups:
                group["params"] = [p for p in group["params"] if p not in leaving]

    def stages_of(self, group: Mapping[str, Any]) -> Group:
        check_range("lr", group["lr"])
        return adamw_stages(group) if group["adamw"] else self.matrix_stages(group)

    def places(self) -> Places:
        return {} if self.model is None else places_of(self.model)

    def names(self) -> dict[Tensor, str]:
        names: dict[Tensor, str] = {}
        for number, group in enumerate(self.param_groups):
            unnamed = (f"parameter {at} of group {number}" for at in range(len(group["params"])))
            names |= dict(zip(group["params"], group.get("param_names", unnamed), strict=True))
        return names | {parameter: tied[0].name for parameter, tied in self.places().items()}

    def is_stepped(self, parameter: Tensor) -> bool:
        if not parameter.requires_grad and parameter.grad is not None:
            self.masters.add(parameter)
        return (parameter.requires_grad or parameter in self.masters) and not is_lazy(parameter)

    def read_group(self, group: Mapping[str, Any], places: Places, names: Mapping[Tensor, str]) -> Read:
        found: Read = {}
        under_fsdp = self.model is None or any(hasattr(layer, "unshard") for layer in self.model.modules())
        for parameter in group["params"]:
            check_not_flat(name := names[parameter], parameter)
            if not self.is_stepped(parameter) or not parameter.numel():
                continue
            if parameter.is_complex():
                raise RecipeError(f"{name} is complex, which is not supported")
            # This refuses tensor parallelism when the optimizer is built, not at its first step.
            distribution_of(name, parameter, Replicated(), under_fsdp or parameter not in places)
            if group["adamw"]:
                found[parameter] = None
                continue
            settings = {key: group[key] for key in SHAPE_KEYS}
            if parameter in places:
                settings = shape_settings(places[parameter][0], settings)
                self.shown[parameter] = settings
            else:  # its layer may have been replaced since
                settings = self.shown.get(parameter, settings)
            found[parameter] = read_matrices(name, parameter.shape, settings)
        return found

    def repr_suffix(self, parameter: Tensor, group: Mapping[str, Any]) -> str:
        return ""

    def __repr__(self) -> str:
        lines, places, names = [f"{type(self).__name__} ("], self.places(), self.names()
        hidden = {"params", "param_names", "adamw", "format", "step", "betas", *SHAPE_KEYS}
        for number, group in enumerate(self.param_groups):
            keys = ADAMW_KEYS if group["adamw"] else [key for key in group if key not in hidden]
            method = "AdamW" if group["adamw"] else type(self).__name__
            read = self.read_group(group, places, names)
            lines.append(f"Group {number}: " + ", ".join(f"{key}={group[key]}" for key in keys))
            for parameter in group["params"]:
                text = method if is_lazy(parameter) else "frozen"
                if parameter in read:
                    text = f"{method}, {read[parameter] or list(parameter.shape)}{self.repr_suffix(parameter, group)}"
                lines.append(f"    {names[parameter]}: {text}")
        return "\n".join([*lines, ")"])
