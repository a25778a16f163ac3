"""The base of the classes: PyTorch's step and saved state, over stages for the matrices and AdamW for the rest."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor, nn

from optimizers.engine.extensions import set_branches
from optimizers.engine.optimizer import BoundGroup
from optimizers.recipe import Group
from optimizers.schedules import Clock
from optimizers.stage import Backend, check_choice
from optimizers.torch_optim.distributed import (
    GradCheck,
    Replicated,
    distribution_of,
    find_replicas,
    process_groups_of,
    to_local,
)
from optimizers.torch_optim.entrywise import EntrywiseStack
from optimizers.torch_optim.groups import GroupedOptimizer, Parameters
from optimizers.torch_optim.regrouping import regroup
from optimizers.torch_optim.rounds import StackRunner
from optimizers.torch_optim.saving import read_saved
from optimizers.torch_optim.settings import (
    SCHEDULED_KEYS,
    hold_down,
)
from optimizers.torch_optim.stacks import ParamInfo, ParamStack, StackKey


@dataclass
class StepPlan:
    """How steps are taken for as long as the parameter groups keep this `signature`."""

    signature: list[object]
    infos: list[ParamInfo]
    groups: dict[BoundGroup, Group]
    runner: StackRunner
    process_groups: list[Any]


class MatrixOptimizer(GroupedOptimizer):
    """Steps each matrix that a parameter holds by the stages of `matrix_stages`.

    If a gradient is not finite on any rank, the step changes nothing.
    """

    COPIED: ClassVar[tuple[str, ...]] = ("model", "backend", "compiled", "adamw", "adamw_limits", "warned", "frozen")

    def __init__(
        self,
        params: Parameters,
        settings: Mapping[str, Any],
        *,
        process_group: Any = None,
        backend: Backend | None = None,
        compiled: bool | None = None,
        **options: Any,
    ) -> None:
        if backend is not None:
            check_choice("backend", backend, get_args(Backend))
        self.backend, self.compiled = backend, compiled
        super().__init__(params, settings, **options)
        model = params if isinstance(params, nn.Module) else options.get("model")
        own_group = False if self.is_zero_shard else getattr(model, "process_group", None)
        self.process_group = own_group if process_group is None else process_group

    def start_afresh(self) -> None:
        super().start_afresh()
        self.plan: StepPlan | None = None
        self.replicas: Replicated | None = None
        self.unread_check: GradCheck | None = None
        self.warned: set[str] = set()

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
        self.shown = {p: self.shown[p] for p in parameters if p in self.shown}  # frees those that were swapped out
        if self.replicas is None or self.replicas.group is not None:  # ranks that work alone do not replan together
            self.replicas = find_replicas(parameters, self.process_group)
        if not parameters:
            return None
        infos = {p: ParamInfo(index, names[p], p) for index, p in enumerate(parameters)}
        by_key, bound = defaultdict(list), dict[BoundGroup, Group]()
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
            order, names = [] if self.model is None else list(self.model.parameters()), self.names()
            ours, saved, moved = regroup(saved, self.param_groups, order, names) or (self.param_groups, saved, [])
            groups, state = read_saved(saved, ours, names, self.FORMAT)
            self.param_groups[:] = ours
            if moved:
                listed = ", ".join(names[parameter] for parameter in moved)
                self.warn_once("routes", f"the saved run stepped {listed} as matrices, and goes on doing so")
            loaded.update(state)
            return {"state": {}, "param_groups": [self.migrated({**one, "params": [*one["params"]]}) for one in groups]}

        with (
            self.register_load_state_dict_pre_hook(set_state_aside),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)
        self.plan = self.replicas = None
        for number, group in enumerate(self.param_groups):
            if group["step"]:  # a rate that it has been trained with is its own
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
