"""The base of the six classes: PyTorch's interface, over a momentum, a spectral stage, a size and a decay."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, get_args

import torch
from torch import Tensor, nn

from optimizers.engine.optimizer import BoundGroup, upcast
from optimizers.recipe import Group
from optimizers.schedules import Clock
from optimizers.stage import Backend, RecipeError, Stage, State, check_choice
from optimizers.stages.newton_schulz import NS12
from optimizers.torch_optim.distributed import (
    GradCheck,
    Replicated,
    distribute_like,
    distribution_of,
    find_replicas,
    is_dtensor,
    process_groups_of,
    to_local,
)
from optimizers.torch_optim.groups import (
    ADAMW_KEYS,
    GROUP_FORMAT,
    MAX_ADAMW_LR,
    SCHEDULED_KEYS,
    adamw_stages,
    check_group,
    groups_signature,
    matrix_stages,
    merged_group,
)
from optimizers.torch_optim.routing import (
    SHAPE_KEYS,
    Matrices,
    Place,
    Routes,
    places_of,
    read_matrices,
    route_parameters,
    unwrapped,
)
from optimizers.torch_optim.stacks import SAVED_AS, ParamInfo, ParamStack, StackKey, StackRunner

Parameters: TypeAlias = nn.Module | Iterable[Any]


@dataclass
class StepPlan:
    """How steps are taken for as long as the parameter groups keep this `signature`."""

    signature: list[object]
    infos: list[ParamInfo]
    groups: list[BoundGroup]
    runner: StackRunner
    replicas: Replicated
    process_groups: list[Any]


class SpectralOptimizer(torch.optim.Optimizer):
    """W ← (1 − lr·weight_decay)·W − lr·size·spectrum(momentum(G)), for each matrix that a parameter holds.

    Given a module, embeddings, the output layer and vectors go to AdamW; `routes` overrides that by name, and
    `repr` shows the outcome. If a gradient is not finite on any rank, the step changes nothing.
    """

    def __init__(
        self,
        params: Parameters,
        settings: Mapping[str, Any],
        *,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (NS12.a, NS12.b, NS12.c),
        ns_steps: int = NS12.count,
        eps: float = 0.0,
        adjust_lr_fn: str | None = None,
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
        model = params if isinstance(params, nn.Module) else model
        self.model = None if model is None else unwrapped(model)
        self.process_group = getattr(model, "process_group", None) if process_group is None else process_group
        self.backend, self.compiled = backend, compiled
        self.adamw = {"lr": adamw_lr, "betas": adamw_betas, "eps": adamw_eps, "weight_decay": adamw_weight_decay}
        self.plan: StepPlan | None = None
        self.unread_check: GradCheck | None = None
        self.warned: set[str] = set()
        self.frozen: set[Tensor] = set()
        defaults = {"nesterov": nesterov, "ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "eps": eps}
        defaults |= {"adjust_lr_fn": adjust_lr_fn, "adamw": False, **dict.fromkeys(SHAPE_KEYS), **settings}
        check_group(defaults)
        if isinstance(params, nn.Module):
            self.frozen = {p for p in params.parameters() if not p.requires_grad}
            params = route_parameters(unwrapped(params), routes or {})
            if unknown := {key for group in params for key in group} - {"params", *defaults, *ADAMW_KEYS}:
                raise RecipeError(f"a route sets {min(unknown)!r}, which is none of {', '.join([*defaults, 'betas'])}")
        elif routes:
            raise RecipeError("routes need a module. With parameters, give each group its own settings.")
        super().__init__(params, defaults)

    def spectrum(self, group: Mapping[str, Any]) -> Stage:
        raise NotImplementedError

    # ---- Groups ----

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in PyTorch. A group with `adamw=True` goes to AdamW, as do its vectors if the optimizer has a model."""
        given = param_group["params"]
        if isinstance(given, Tensor):
            given = [given]
        elif not isinstance(given, set):  # a set stays one, for PyTorch to refuse
            given = list(given)
        is_vector = [isinstance(p, Tensor) and p.ndim < 2 for p in given]
        if self.model is not None and "adamw" not in param_group and any(is_vector):
            for adamw in sorted(set(is_vector)):
                alike = [p for p, vector in zip(given, is_vector, strict=True) if vector == adamw]
                self.add_param_group({**param_group, "params": alike, "adamw": adamw})
            return
        param_group |= {"params": given, "format": GROUP_FORMAT, "step": self.steps_taken if self.param_groups else 0}
        if param_group.get("adamw"):
            default_lr = {"lr": min(float(self.defaults["lr"]), MAX_ADAMW_LR)} if self.adamw["lr"] is None else {}
            param_group |= self.adamw | default_lr | param_group
        before = [(group, group["params"]) for group in self.param_groups]
        self.release_frozen(given)
        try:
            super().add_param_group(param_group)
            self.stages_of(param_group)
            self.read_group(param_group, self.places(), self.names())
        except Exception:  # a group that is refused changes nothing
            self.param_groups[:] = [group for group, _ in before]
            for group, parameters in before:
                group["params"] = parameters
            raise

    def release_frozen(self, wanted: Iterable[Any]) -> None:
        """A module's frozen parameters are in its groups too. Unfrozen, they may move to one of their own."""
        leaving = {p for p in wanted if isinstance(p, Tensor) and p in self.frozen and not self.state.get(p)}
        if leaving:
            for group in self.param_groups:
                group["params"] = [p for p in group["params"] if p not in leaving]

    def stages_of(self, group: Mapping[str, Any]) -> Group:
        check_group(group)
        return adamw_stages(group) if group["adamw"] else matrix_stages(group, self.spectrum(group))

    def places(self) -> dict[Tensor, list[Place]]:
        return {} if self.model is None else places_of(self.model)

    def names(self) -> dict[Tensor, str]:
        names: dict[Tensor, str] = {}
        for number, group in enumerate(self.param_groups):
            unnamed = (f"parameter {at} of group {number}" for at in range(len(group["params"])))
            names |= dict(zip(group["params"], group.get("param_names", unnamed), strict=True))
        return names | {parameter: tied[0].name for parameter, tied in self.places().items()}

    def read_group(
        self, group: Mapping[str, Any], places: Mapping[Tensor, list[Place]], names: Mapping[Tensor, str]
    ) -> dict[Tensor, Matrices | None]:
        """The matrices of each parameter that is stepped, or None for AdamW."""
        found: dict[Tensor, Matrices | None] = {}
        under_fsdp = self.model is None or any(hasattr(layer, "unshard") for layer in self.model.modules())
        for parameter in group["params"]:
            if not parameter.requires_grad or not parameter.numel():
                continue
            name = names[parameter]
            if parameter.is_complex():
                raise RecipeError(f"{name} is complex, which is not supported")
            # This refuses tensor parallelism when the optimizer is built, not at its first step.
            distribution_of(name, parameter, Replicated(), under_fsdp or parameter not in places)
            if group["adamw"]:
                found[parameter] = None
                continue
            settings = {key: group[key] for key in SHAPE_KEYS}
            if parameter in places:
                settings = places[parameter][0].shape_settings(settings)
            found[parameter] = read_matrices(name, parameter.shape, settings)
        return found

    def repr_suffix(self, parameter: Tensor) -> str:
        return ""

    def __repr__(self) -> str:
        lines, places, names = [f"{type(self).__name__} ("], self.places(), self.names()
        hidden = {"params", "param_names", "adamw", "format", "step", *SHAPE_KEYS}
        for number, group in enumerate(self.param_groups):
            keys = ["lr", *ADAMW_KEYS] if group["adamw"] else [key for key in group if key not in hidden]
            method = "AdamW" if group["adamw"] else type(self).__name__
            read = self.read_group(group, places, names)
            lines.append(f"Group {number}: " + ", ".join(f"{key}={group[key]}" for key in keys))
            for parameter in group["params"]:
                shape = read.get(parameter) or list(parameter.shape)
                text = f"{method}, {shape}{self.repr_suffix(parameter)}" if parameter in read else "frozen"
                lines.append(f"    {names[parameter]}: {text}")
        return "\n".join([*lines, ")"])

    # ---- The step ----

    @property
    def steps_taken(self) -> int:
        return int(self.param_groups[0]["step"])

    def count_step(self, change: int) -> None:
        for group in self.param_groups:
            group["step"] += change

    def current_plan(self) -> StepPlan | None:
        """None if nothing is trained."""
        signature = groups_signature(self.param_groups, [key for key in self.defaults if key not in SCHEDULED_KEYS])
        if self.plan is None or self.plan.signature != signature:
            self.plan = self.make_plan(signature)
        return self.plan

    def make_plan(self, signature: list[object]) -> StepPlan | None:
        places, names = self.places(), self.names()
        by_group = [self.read_group(group, places, names) for group in self.param_groups]
        parameters = [parameter for found in by_group for parameter in found]
        if not parameters:
            return None
        infos = {p: ParamInfo(index, names[p], p) for index, p in enumerate(parameters)}
        replicas = find_replicas(parameters, self.process_group)
        by_key = defaultdict(list)
        bound: list[BoundGroup] = []
        for group, found in zip(self.param_groups, by_group, strict=True):
            on_device = {device: BoundGroup(self.stages_of(group), device) for device in {p.device for p in found}}
            bound += on_device.values()
            for p, matrices in found.items():
                distribution = distribution_of(names[p], p, replicas)
                key = StackKey(on_device[p.device], matrices, distribution, p.shape, p.dtype, p.device)
                by_key[key].append(infos[p])
        runner, process_groups = (
            StackRunner(by_key, self.backend, self.compiled),
            process_groups_of(parameters, replicas),
        )
        return StepPlan(signature, list(infos.values()), bound, runner, replicas, process_groups)

    @torch._disable_dynamo  # the stages are compiled one stack at a time, whoever compiles the caller
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, and leave `.grad` as it is. All ranks call it together."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.read_grad_check()
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            if (plan := self.current_plan()) is not None:
                self.take_step(plan)
        return loss

    def take_step(self, plan: StepPlan) -> None:
        given = [info.parameter.grad for info in plan.infos]
        grads = [None if grad is None else to_local(grad.to_dense() if grad.is_sparse else grad) for grad in given]
        self.unread_check = check = GradCheck(grads, plan.infos[0].parameter.device, plan.process_groups)
        clock = Clock(self.steps_taken, 1, 1)
        self.count_step(1)
        if check.live.is_cpu and not self.read_grad_check():
            return
        for group in plan.groups:
            group.set_clock(clock)
        for stack in plan.runner.stacks:
            stack.link_state(self.state, grads)
        self.before_update(plan, check)
        plan.runner.step(lambda stack: self.stacked_grad(stack, grads), check.live)

    def before_update(self, plan: StepPlan, check: GradCheck) -> None:
        """For a subclass. `steps_taken` already counts this step."""

    def stacked_grad(self, stack: ParamStack, grads: Sequence[Tensor | None]) -> Tensor:
        return stack.stack_grads([grads[info.index] for info in stack.infos])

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
        if unequal and self.plan.replicas.group is not None:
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

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state goes round PyTorch's loader, which would cast it to each parameter's dtype."""
        self.read_grad_check()
        loaded = {}

        def set_state_aside(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups, state = read_saved(saved, self.param_groups, self.names())
            loaded.update(state)
            return {"state": {}, "param_groups": [{**group, "params": list(group["params"])} for group in groups]}

        with (
            self.register_load_state_dict_pre_hook(set_state_aside),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)
        self.plan = None

    def __getstate__(self) -> dict[str, Any]:
        self.read_grad_check()
        kept = {key: getattr(self, key) for key in ("model", "backend", "compiled", "adamw", "warned", "frozen")}
        alone = False if self.process_group is False else None  # a process group cannot be copied
        return super().__getstate__() | kept | {"process_group": alone, "plan": None, "unread_check": None}


def loaded_copy(name: str, parameter: Tensor, key: str, value: Tensor) -> Tensor:
    copy = upcast(value.to(parameter.device), copy=True)
    if key not in SAVED_AS.values():
        return copy
    if value.shape != parameter.shape:
        raise RecipeError(f"the saved {key} of {name} has the shape {list(value.shape)}, not {list(parameter.shape)}")
    return copy if is_dtensor(copy) else distribute_like(copy, parameter)


def read_saved(
    saved: Mapping[str, Any], groups: Sequence[Mapping[str, Any]], names: Mapping[Tensor, str]
) -> tuple[list[dict[str, Any]], dict[Tensor, State]]:
    """The groups and the state of each parameter. All is checked here, before anything is changed."""
    if len(saved.get("param_groups", ())) != len(groups):
        raise RecipeError(f"the saved state has {len(saved.get('param_groups', ()))} groups, not {len(groups)}")
    merged = [merged_group(group, other) for group, other in zip(groups, saved["param_groups"], strict=True)]
    state = {
        parameter: {
            key: loaded_copy(names[parameter], parameter, key, value) for key, value in saved["state"][at].items()
        }
        for group, other in zip(groups, merged, strict=True)
        for parameter, at in zip(group["params"], other["params"], strict=True)
        if at in saved["state"]
    }
    return merged, state
