"""Parameters that are stepped as one tensor, and the short route that Muon and AdamW take."""

from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optimizers.engine.optimizer import (
    BoundGroup,
    compiled_by_shape,
    initial_state,
    run_stages,
    store_state,
    upcast,
    where_live,
    working_state,
)
from optimizers.stage import Backend, Stage, State, Step
from optimizers.stages.newton_schulz import NS12, fastest_backend
from optimizers.torch_optim.distributed import Distribution, from_local, to_local
from optimizers.torch_optim.shapes import Matrices

# What rounding to bf16 or fp16 took off a weight. The next step adds it again, so that small steps add up.
ROUNDING = "rounding_error"
# State that is shaped like its parameter. It has PyTorch's names, so that its checkpoints of Muon load here.
SAVED_AS = {"momentum": "momentum_buffer", "mean": "exp_avg", "square": "exp_avg_sq", ROUNDING: ROUNDING}


def direct(stages: list[Stage], lr: Tensor, backend: Backend, x: Tensor, state: State, live: Tensor | None) -> Tensor:
    """X after each stage's `direction`. These stages do not read the weight."""
    update = where_live(live, upcast(x), 0.0)
    step = Step(update, update, lr, working_state(state, live), backend)
    for stage in stages:
        update = stage.direction(update, step)
    store_state(state, step.state, live)
    return update


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None].contiguous() if len(tensors) == 1 else torch.stack(list(tensors))


def as_rows(stack: Tensor) -> Tensor:
    return stack.reshape(len(stack), 1, stack.shape[1:].numel())


@dataclass(frozen=True, eq=False)
class ParamInfo:
    index: int  # among the parameters that are stepped
    name: str
    parameter: Tensor


@dataclass(frozen=True)
class StackKey:
    """What the parameters of a stack have in common."""

    group: BoundGroup
    matrices: Matrices | None  # None for AdamW
    distribution: Distribution
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    covariances: tuple[int, ...] | None  # their shape, if the inputs are measured


class ParamStack:
    """A step has three phases. Each rank `start`s on its own part, the owner `work`s on whole matrices, and each
    rank `finish`es. Unlike in the engine's `Stack`, every rank holds state.
    """

    returned: Sequence[str]  # the names of what `work` gives

    def __init__(self, key: StackKey, infos: list[ParamInfo], backend: Backend | None, compiled: bool | None) -> None:
        self.key, self.infos, self.backend, self.owner = key, infos, backend, 0
        self.compiled = key.device.type == "cuda" if compiled is None else compiled
        self.positions = torch.tensor([info.index for info in infos], device=key.device)
        self.cost = len(infos) * key.matrices.cost if key.matrices else 0
        self.is_narrow = key.dtype.itemsize < 4
        counts = [stage.iteration.count for stage in key.group.stages if hasattr(stage, "iteration")]
        self.iterations = max(counts, default=NS12.count)

    def link_state(self, state: MutableMapping[Tensor, Any], grads: Sequence[Tensor | None]) -> None:
        """Before each step: take in whatever was loaded, replaced or removed in `optimizer.state`."""
        raise NotImplementedError

    def start(self, grads: list[Tensor], live: Tensor | None) -> State:
        raise NotImplementedError

    def work(self, whole: State, live: Tensor | None, t: int) -> State:
        raise NotImplementedError

    def finish(self, results: State, live: Tensor | None) -> None:
        raise NotImplementedError

    def step_alone(self, grads: list[Tensor], live: Tensor | None, t: int) -> None:
        self.finish(self.work(self.start(grads, live), live, t), live)

    def distribution_of(self, name: str) -> Distribution:
        return self.key.distribution

    def backend_for(self, matrices: Tensor) -> Backend:
        return self.backend or fastest_backend(matrices, self.iterations)

    def weights(self) -> list[Tensor]:
        return [to_local(info.parameter) for info in self.infos]

    def own_grads(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        """One for each parameter of this stack. Zeros stand for None."""
        pairs = ((grads[info.index], info.parameter) for info in self.infos)
        return [torch.zeros_like(to_local(parameter)) if grad is None else grad for grad, parameter in pairs]

    def set_weights(self, exact: Tensor, errors: list[Tensor]) -> None:
        """Narrow weights are rounded, and what that takes off is kept in `errors`."""
        weights, rows = self.weights(), list(exact)
        torch._foreach_copy_(weights, rows)
        if errors:
            torch._foreach_copy_(errors, rows)
            torch._foreach_sub_(errors, weights)


class EntrywiseStack(ParamStack):
    """For AdamW, and for a momentum, stages with no state and a decay.

    Momentum and decay work entry by entry, so each rank runs them on its own part. Only the update travels.
    """

    returned = ("update",)

    def __init__(self, key: StackKey, infos: list[ParamInfo], backend: Backend | None, compiled: bool | None) -> None:
        super().__init__(key, infos, backend, compiled)
        self.direct: Callable[..., Tensor] = compiled_by_shape(direct) if self.compiled else direct
        self.run_stages = compiled_by_shape(run_stages) if self.compiled else run_stages
        weight = stacked(self.weights())
        self.state = initial_state(key.group.stages, as_rows(weight))
        self.errors = torch.zeros_like(upcast(weight)) if self.is_narrow else None
        self.views: dict[ParamInfo, State] = {}  # those that `optimizer.state` was given

    def state_views(self, slot: int) -> State:
        """Views of one parameter's state. Those with PyTorch's names are shaped and sharded as the parameter is."""
        parameter, views = self.infos[slot].parameter, {}
        for key, value in (self.state if self.errors is None else {**self.state, ROUNDING: self.errors}).items():
            if key in SAVED_AS:
                views[SAVED_AS[key]] = from_local(value[slot].view(to_local(parameter).shape), parameter)
            else:
                views[key] = value[slot]
        return views

    def link_state(self, state: MutableMapping[Tensor, Any], grads: Sequence[Tensor | None]) -> None:
        """`optimizer.state` holds views of this stack's state, from each parameter's first gradient on."""
        for slot, info in enumerate(self.infos):
            found, views = state.get(info.parameter, {}), self.views.get(info)
            if views is None and not found and grads[info.index] is None:
                continue
            if views is None or any(found.get(key) is not view for key, view in views.items()):
                views = self.views[info] = self.state_views(slot)
                for key, view in views.items():
                    if key in found:
                        view.copy_(found[key])
                    else:
                        view.zero_()
                state.setdefault(info.parameter, found).update(views)

    def start(self, grads: list[Tensor], live: Tensor | None) -> State:
        """Momentum, which is the first stage."""
        group, grad = self.key.group, stacked(grads)
        if self.key.matrices is None:
            return {"update": grad}
        update = self.direct(group.stages[:1], group.lr, "float32", as_rows(grad), self.state, live)
        return {"update": update.view(grad.shape)}

    def work(self, whole: State, live: Tensor | None, t: int) -> State:
        """The stages between momentum and decay."""
        group, matrices = self.key.group, self.key.matrices
        if matrices is None:
            return whole
        parts = matrices.split(whole["update"])
        mapped = [self.direct(group.stages[1:-1], group.lr, self.backend_for(x), x, {}, None) for x in parts]
        return {"update": matrices.join(mapped, whole["update"].shape)}

    def finish(self, results: State, live: Tensor | None) -> None:
        """Decay, which is the last stage, and the step. For AdamW the update is the gradient, and all stages run."""
        group, weights = self.key.group, self.weights()
        stages, state = (group.stages, self.state) if self.key.matrices is None else (group.stages[-1:], {})
        weight = stacked(weights).detach() if self.errors is None else self.errors + stacked(weights)
        self.run_stages(stages, group.lr, "float32", as_rows(results["update"]), as_rows(weight), state, live)
        if weight.data_ptr() != weights[0].data_ptr():  # or else `weight` is a view, and this is done
            self.set_weights(weight, [] if self.errors is None else list(self.errors))
