"""What the six classes share: PyTorch's interface, over a momentum, a spectral stage, a size and a decay."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, get_args

import torch
from torch import Tensor, nn

from optimizers.engine.optimizer import BoundGroup
from optimizers.recipe import Group
from optimizers.schedules import Clock
from optimizers.stage import Backend, RecipeError, Stage, check_choice
from optimizers.stages.newton_schulz import NS12
from optimizers.torch_optim.batch import Batch, Kind, Member
from optimizers.torch_optim.groups import (
    ADAMW,
    DIALS,
    GROUP_FORMAT,
    MOST_ADAMW_LR,
    adamw_stages,
    check_group,
    matrix_stages,
    outline,
)
from optimizers.torch_optim.loading import read_saved
from optimizers.torch_optim.routing import Place, Routes, places_of, route_parameters, unwrapped
from optimizers.torch_optim.shapes import SHAPE_KEYS, Matrices, read_matrices
from optimizers.torch_optim.sharing import Sharing, agreeing_groups, find_replicas, local_part, sharing_of
from optimizers.torch_optim.verdict import Verdict
from optimizers.torch_optim.waves import Waves

Parameters: TypeAlias = nn.Module | Iterable[Any]


@dataclass
class Layout:
    """How steps are taken for as long as the groups keep this `outline`."""

    outline: list[object]
    members: list[Member]
    groups: list[BoundGroup]
    waves: Waves
    replicas: Sharing
    voters: list[Any]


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
        self.layout: Layout | None = None
        self.unread: Verdict | None = None
        self.warned: set[str] = set()
        self.frozen = (
            {p for p in params.parameters() if not p.requires_grad} if isinstance(params, nn.Module) else set()
        )
        defaults = {"nesterov": nesterov, "ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "eps": eps}
        defaults |= {"adjust_lr_fn": adjust_lr_fn, "adamw": False, **dict.fromkeys(SHAPE_KEYS), **settings}
        check_group(defaults)
        if isinstance(params, nn.Module):
            params = route_parameters(unwrapped(params), routes or {})
            if unknown := {key for group in params for key in group} - {"params", *defaults, *ADAMW}:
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
        given = [given] if isinstance(given, Tensor) else given if isinstance(given, set) else list(given)
        is_vector = [isinstance(p, Tensor) and p.ndim < 2 for p in given]
        if self.model is not None and "adamw" not in param_group and any(is_vector):
            for adamw in sorted(set(is_vector)):
                alike = [p for p, vector in zip(given, is_vector, strict=True) if vector == adamw]
                self.add_param_group({**param_group, "params": alike, "adamw": adamw})
            return
        param_group |= {"params": given, "format": GROUP_FORMAT, "step": self.steps_taken if self.param_groups else 0}
        if param_group.get("adamw"):
            usual = {"lr": min(float(self.defaults["lr"]), MOST_ADAMW_LR)} if self.adamw["lr"] is None else {}
            param_group |= self.adamw | usual | param_group
        before = [(group, group["params"]) for group in self.param_groups]
        self.release_frozen(given)
        try:
            super().add_param_group(param_group)
            self.stages_of(param_group)
            self.read_group(param_group, self.places(), self.names())
        except Exception:
            self.param_groups[:] = [group for group, _ in before]
            for group, parameters in before:
                group["params"] = parameters
            raise

    def release_frozen(self, wanted: Iterable[Any]) -> None:
        """A module's frozen parameters are in its groups too. Unfrozen, they may move to one of their own."""
        leaving = {p for p in wanted if isinstance(p, Tensor) and p in self.frozen and not self.state.get(p)}
        for group in self.param_groups if leaving else ():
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
            if parameter.requires_grad and parameter.numel():
                if parameter.is_complex():
                    raise RecipeError(f"{names[parameter]} is complex, which is not supported")
                sharing_of(names[parameter], parameter, Sharing(), under_fsdp or parameter not in places)
                settings = {key: group[key] for key in SHAPE_KEYS}
                if parameter in places and not group["adamw"]:
                    settings = places[parameter][0].shape_settings(settings)
                found[parameter] = (
                    None if group["adamw"] else read_matrices(names[parameter], parameter.shape, settings)
                )
        return found

    def remark_on(self, parameter: Tensor) -> str:
        return ""

    def __repr__(self) -> str:
        lines, places, names = [f"{type(self).__name__} ("], self.places(), self.names()
        hidden = {"params", "param_names", "adamw", "format", "step", *SHAPE_KEYS}
        for number, group in enumerate(self.param_groups):
            keys = ["lr", *ADAMW] if group["adamw"] else [key for key in group if key not in hidden]
            method, read = "AdamW" if group["adamw"] else type(self).__name__, self.read_group(group, places, names)
            lines.append(f"Group {number}: " + ", ".join(f"{key}={group[key]}" for key in keys))
            for parameter in group["params"]:
                shape = read.get(parameter) or list(parameter.shape)
                told = f"{method}, {shape}{self.remark_on(parameter)}" if parameter in read else "frozen"
                lines.append(f"    {names[parameter]}: {told}")
        return "\n".join([*lines, ")"])

    # ---- The step ----

    @property
    def steps_taken(self) -> int:
        return int(self.param_groups[0]["step"])

    def count_step(self, change: int) -> None:
        for group in self.param_groups:
            group["step"] += change

    def current_layout(self) -> Layout | None:
        """None if nothing is trained."""
        now = outline(self.param_groups, [key for key in self.defaults if key not in DIALS])
        if self.layout is None or self.layout.outline != now:
            self.layout = self.plan(now)
        return self.layout

    def plan(self, now: list[object]) -> Layout | None:
        places, names = self.places(), self.names()
        read = [self.read_group(group, places, names) for group in self.param_groups]
        parameters = [parameter for found in read for parameter in found]
        if not parameters:
            return None
        members = {p: Member(index, names[p], p) for index, p in enumerate(parameters)}
        replicas = find_replicas(parameters, self.process_group)
        kinds = defaultdict(list)
        bound: list[BoundGroup] = []
        for group, found in zip(self.param_groups, read, strict=True):
            on_device = {device: BoundGroup(self.stages_of(group), device) for device in {p.device for p in found}}
            bound += on_device.values()
            for p, matrices in found.items():
                sharing = sharing_of(names[p], p, replicas)
                kinds[Kind(on_device[p.device], matrices, sharing, p.shape, p.dtype, p.device)].append(members[p])
        waves = Waves(kinds, self.backend, self.compiled)
        return Layout(now, list(members.values()), bound, waves, replicas, agreeing_groups(parameters, replicas))

    @torch._disable_dynamo  # the stages are compiled one stack at a time, whoever compiles the caller
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights, and leave `.grad` as it is. All ranks call it together."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.read_verdict()
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            if (layout := self.current_layout()) is not None:
                self.take_step(layout)
        return loss

    def take_step(self, layout: Layout) -> None:
        given = [member.parameter.grad for member in layout.members]
        grads = [None if grad is None else local_part(grad.to_dense() if grad.is_sparse else grad) for grad in given]
        self.unread = verdict = Verdict(grads, layout.members[0].parameter.device, layout.voters)
        clock = Clock(self.steps_taken, 1, 1)
        self.count_step(1)
        if verdict.live.is_cpu and not self.read_verdict():
            return
        for group in layout.groups:
            group.set_clock(clock)
        for batch in layout.waves.batches:
            batch.adopt(self.state, grads)
        layout.waves.step(self.gradient_reader(layout, grads, verdict), verdict.live)

    def gradient_reader(
        self, layout: Layout, grads: Sequence[Tensor | None], verdict: Verdict
    ) -> Callable[[Batch], Tensor]:
        return lambda batch: batch.stack([grads[member.index] for member in batch.members])

    def read_verdict(self) -> bool:
        """Whether the last step counted. On a GPU this is asked a step late, so that the host never waits."""
        verdict, self.unread = self.unread, None
        if verdict is None or self.layout is None:
            return True
        members = self.layout.members
        broken, one_sided, unequal = (None if at is None else members[at].name for at in verdict.first_faults())
        if broken:
            self.count_step(-1)
            self.warn_once("broken", f"the gradient of {broken} is not finite; such steps change nothing")
        if one_sided:
            self.warn_once("one-sided", f"only some ranks have a gradient of {one_sided}, so it is left as it is")
        if unequal and self.layout.replicas.group is not None:
            raise RuntimeError(
                f"the ranks hold the same weights but different gradients of {unequal}. Wrap the model in "
                "DistributedDataParallel, or pass process_group=False to let each rank go its own way."
            )
        return not broken

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            warnings.warn(f"{type(self).__name__}: {message}", stacklevel=2)

    # ---- Saving ----

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch: it needs no other rank."""
        self.read_verdict()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.read_verdict()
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
        self.layout = None

    def __getstate__(self) -> dict[str, Any]:
        self.read_verdict()
        kept = {key: getattr(self, key) for key in ("model", "backend", "compiled", "adamw", "warned", "frozen")}
        alone = False if self.process_group is False else None  # a process group cannot be copied
        return super().__getstate__() | kept | {"process_group": alone, "layout": None, "unread": None}
