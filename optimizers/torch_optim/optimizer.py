"""The base of the classes: PyTorch's interface, over stages for the hidden matrices and AdamW for the rest."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias, get_args

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from optimizers.engine.extensions import set_branches
from optimizers.engine.optimizer import BoundGroup
from optimizers.recipe import Group
from optimizers.schedules import Clock
from optimizers.stage import Backend, RecipeError, check_choice
from optimizers.torch_optim.distributed import (
    GradCheck,
    Replicated,
    distribution_of,
    find_replicas,
    is_built_by_zero,
    process_groups_of,
    to_local,
)
from optimizers.torch_optim.groups import (
    ADAMW_KEYS,
    MAX_ADAMW_LR,
    SCHEDULED_KEYS,
    adamw_stages,
    check_keys,
    check_range,
    hold_down,
)
from optimizers.torch_optim.layouts import shape_settings
from optimizers.torch_optim.places import Places, check_not_flat, places_of, unwrapped
from optimizers.torch_optim.rounds import StackRunner
from optimizers.torch_optim.routing import Routes, adamw_parameters, route_parameters
from optimizers.torch_optim.saving import read_saved
from optimizers.torch_optim.shapes import SHAPE_KEYS, Matrices, read_matrices
from optimizers.torch_optim.stacks import EntrywiseStack, ParamInfo, ParamStack, StackKey

Parameters: TypeAlias = nn.Module | Iterable[Any]
Read: TypeAlias = dict[Tensor, Matrices | None]  # the matrices of each parameter that is stepped, or None for AdamW


@dataclass
class StepPlan:
    """How steps are taken for as long as the parameter groups keep this `signature`."""

    signature: list[object]
    infos: list[ParamInfo]
    groups: dict[BoundGroup, Group]
    runner: StackRunner
    process_groups: list[Any]


def is_vector(parameter: Tensor) -> bool:
    return not is_lazy(parameter) and parameter.ndim < 2


def parameter_in(item: Any) -> Any:
    """A group holds parameters, or pairs of a name and a parameter."""
    return item[1] if isinstance(item, tuple) else item


class MatrixOptimizer(torch.optim.Optimizer):
    """Steps each matrix that a parameter holds by the stages of `matrix_stages`.

    Given a module, embeddings, the output layer and vectors go to AdamW; `routes` overrides that by name, and
    `repr` shows the outcome. If a gradient is not finite on any rank, the step changes nothing.
    """

    FORMAT: ClassVar[int] = 1  # of the saved state
    COPIED: ClassVar[tuple[str, ...]] = ("model", "backend", "compiled", "adamw", "adamw_limits", "warned", "frozen")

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
        process_group: Any = None,
        backend: Backend | None = None,
        compiled: bool | None = None,
    ) -> None:
        if backend is not None:
            check_choice("backend", backend, get_args(Backend))
        check_range("lr", settings["lr"])
        self.start_afresh()
        model = params if isinstance(params, nn.Module) else model
        self.model = None if model is None else unwrapped(model)
        self.is_zero_shard = is_built_by_zero()
        own_group = False if self.is_zero_shard else getattr(model, "process_group", None)
        self.process_group = own_group if process_group is None else process_group
        self.backend, self.compiled = backend, compiled
        adamw_lr = min(float(settings["lr"]), MAX_ADAMW_LR) if (is_default := adamw_lr is None) else adamw_lr
        self.adamw = {"lr": adamw_lr, "betas": adamw_betas, "eps": adamw_eps, "weight_decay": adamw_weight_decay}
        self.adamw_limits = {None: MAX_ADAMW_LR if is_default else adamw_lr}  # by the number of the group, or for any
        if isinstance(params, nn.Module):
            self.frozen = {p for p in params.parameters() if not p.requires_grad}
            params = route_parameters(unwrapped(params), routes or {})
        elif routes:
            raise RecipeError("routes need a module. With parameters, give each group its own settings.")
        super().__init__(params, {**settings, "adamw": False, **dict.fromkeys(SHAPE_KEYS)})

    def start_afresh(self) -> None:
        """What a copy of the optimizer starts with, unless it is in `COPIED`."""
        self.plan: StepPlan | None = None
        self.replicas: Replicated | None = None
        self.unread_check: GradCheck | None = None
        self.warned: set[str] = set()
        self.frozen: set[Tensor] = set()
        self.masters: set[Tensor] = set()  # are given gradients, though they require none
        self.adamw_limits: dict[int | None, Any] = {None: MAX_ADAMW_LR}
        self.is_zero_shard = False

    def matrix_stages(self, group: Mapping[str, Any]) -> Group:
        raise NotImplementedError

    # ---- Groups ----

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in PyTorch. If the group does not say `adamw` and the optimizer has a model, each parameter is routed."""
        given = param_group["params"]
        if isinstance(given, Tensor):
            given = [given]
        elif not isinstance(given, set):  # a set stays one, for PyTorch to refuse
            given = list(given)
        kinds = self.kinds_of(param_group, given)
        # A group that was part of an optimizer has all its keys, and ZeRO adds the constructor's arguments.
        if "format" not in param_group:
            ours = {key: value for key, value in param_group.items() if not self.is_copied_by_zero(key)}
            check_keys(ours, self.defaults, set(kinds))
        parts = [param_group | {"params": given}]
        if len(set(kinds)) > 1:
            if self.is_zero_shard:
                raise RecipeError("under ZeroRedundancyOptimizer, each group must say adamw=True or adamw=False")
            by_kind = ([item for item, own in zip(given, kinds, strict=True) if own == kind] for kind in (False, True))
            parts = [param_group | {"params": items, "adamw": bool(at)} for at, items in enumerate(by_kind)]
        else:
            parts[0] = param_group
            param_group |= {"params": given} | ({"adamw": kinds[0]} if kinds else {})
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

    # ---- The plan ----

    def signature(self) -> list[object]:
        """All that a `StepPlan` depends on. When it changes, the plan is made again."""
        keys = [key for key in self.defaults if key not in SCHEDULED_KEYS]
        return [
            (
                id(group),
                [group.get(key) for key in keys],
                [(id(p), p.shape, p.dtype, p.device) for p in group["params"] if self.is_stepped(p)],
            )
            for group in self.param_groups
        ]

    def current_plan(self) -> StepPlan | None:
        """None if nothing is trained."""
        signature = self.signature()
        if self.plan is None or self.plan.signature != signature:
            self.plan = self.make_plan(signature)
        return self.plan

    def make_plan(self, signature: list[object]) -> StepPlan | None:
        places, names = self.places(), self.names()
        by_group = [self.read_group(group, places, names) for group in self.param_groups]
        parameters = [parameter for found in by_group for parameter in found]
        if self.replicas is None or self.replicas.group is not None:  # ranks that work alone do not replan together
            self.replicas = find_replicas(parameters, self.process_group)
        if not parameters:
            return None
        infos = {p: ParamInfo(index, names[p], p) for index, p in enumerate(parameters)}
        by_key, bound = defaultdict(list), {}
        for group, found in zip(self.param_groups, by_group, strict=True):
            stages = self.stages_of(group)
            on_device = {device: BoundGroup(stages, device) for device in {p.device for p in found}}
            bound |= dict.fromkeys(on_device.values(), stages)
            for p, matrices in found.items():
                shared = on_device[p.device], matrices, distribution_of(names[p], p, self.replicas)
                by_key[StackKey(*shared, p.shape, p.dtype, p.device, self.covariance_shape(p))].append(infos[p])
        runner = StackRunner(by_key, self.make_stack, self.compiled)
        return StepPlan(signature, list(infos.values()), bound, runner, process_groups_of(parameters, self.replicas))

    def covariance_shape(self, parameter: Tensor) -> tuple[int, ...] | None:
        return None

    def make_stack(self, key: StackKey, infos: list[ParamInfo]) -> ParamStack:
        return EntrywiseStack(key, infos, self.backend, self.compiled)

    # ---- The step ----

    @property
    def steps_taken(self) -> int:
        return int(self.param_groups[0]["step"])

    def count_step(self, change: int) -> None:
        for group in self.param_groups:
            group["step"] += change

    def clock(self, t: int) -> Clock:
        return Clock(t, 1, 1)

    @torch._disable_dynamo  # the stages are compiled one stack at a time, whoever compiles the caller
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, and leave `.grad` as it is. All ranks call it together."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.read_grad_check()
        for number, group in enumerate(self.param_groups):
            limit = self.adamw_limits.get(number, self.adamw_limits[None])
            if group["adamw"] and hold_down(group, limit, self.param_groups):
                self.warn_once(
                    "lr", f"AdamW was given the matrices' lr. It stays at {limit:g}, unless you set adamw_lr."
                )
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            if (plan := self.current_plan()) is not None:
                self.take_step(plan)
        return loss

    def take_step(self, plan: StepPlan) -> None:
        given = [info.parameter.grad for info in plan.infos]
        grads = [None if grad is None else to_local(grad.to_dense() if grad.is_sparse else grad) for grad in given]
        for stack in plan.runner.stacks:
            stack.link_state(self.state, grads)
        self.unread_check = check = GradCheck(grads, plan.infos[0].parameter.device, plan.process_groups)
        t, clock = self.steps_taken, self.clock(self.steps_taken)
        self.count_step(1)
        if check.live.is_cpu and not self.read_grad_check():
            return
        for bound, group in plan.groups.items():
            bound.set_clock(clock)
            set_branches(bound, group, clock)
        self.before_update(plan, check)
        plan.runner.step(grads, check.live, t)

    def before_update(self, plan: StepPlan, check: GradCheck) -> None:
        """For a subclass. `steps_taken` already counts this step."""

    def read_grad_check(self) -> bool:
        """Whether the last step counted. On a GPU this is asked a step late, so that the host never waits."""
        check, self.unread_check = self.unread_check, None
        if check is None or self.plan is None:
            return True
        infos = self.plan.infos
        nonfinite, missing, unequal = (None if at is None else infos[at].name for at in check.first_faults())
        if nonfinite:
            self.count_step(-1)
            self.warn_once("not finite", f"the gradient of {nonfinite} is not finite; such steps change nothing")
        if missing:
            self.warn_once("missing", f"only some ranks have a gradient of {missing}, so it is left as it is")
        if unequal and self.replicas is not None and self.replicas.group is not None:
            raise RuntimeError(
                f"the ranks hold the same weights but different gradients of {unequal}. Wrap the model in "
                "DistributedDataParallel, or pass process_group=False to let each rank go its own way."
            )
        return not nonfinite

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            warnings.warn(f"{type(self).__name__}: {message}", stacklevel=2)

    # ---- Saving ----

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch: it needs no other rank."""
        self.read_grad_check()
        return super().state_dict()

    def migrated(self, group: dict[str, Any]) -> dict[str, Any]:
        """A saved group in today's format, with the settings that it was trained with."""
        return group

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state goes round PyTorch's loader, which would cast it to each parameter's dtype."""
        self.read_grad_check()
        loaded = {}

        def set_state_aside(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups, state = read_saved(saved, self.param_groups, self.names(), self.FORMAT)
            loaded.update(state)
            return {"state": {}, "param_groups": [self.migrated({**one, "params": [*one["params"]]}) for one in groups]}

        with (
            self.register_load_state_dict_pre_hook(set_state_aside),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)
        self.plan = self.replicas = None
        for number, group in enumerate(self.param_groups):
            own = (self.adamw_limits.get(number, 0), group["lr"], group.get("initial_lr", 0))
            self.adamw_limits[number] = max(map(float, own))

    def __getstate__(self) -> dict[str, Any]:
        self.read_grad_check()
        alone = False if self.process_group is False else None  # a process group cannot be copied
        return super().__getstate__() | {key: getattr(self, key) for key in self.COPIED} | {"process_group": alone}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not vars(self):  # a copy; `load_state_dict` calls this too
            self.start_afresh()
        super().__setstate__(state)
