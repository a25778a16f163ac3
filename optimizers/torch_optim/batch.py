"""Parameters of one group, shape and dtype, which are stepped as one stack."""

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
from optimizers.stages.newton_schulz import fastest_backend
from optimizers.torch_optim.shapes import Matrices
from optimizers.torch_optim.sharing import Sharing, local_part, shaped_like

# PyTorch's names, so that its checkpoints of Muon load here.
SAVED_AS = {"momentum": "momentum_buffer", "mean": "exp_avg", "square": "exp_avg_sq"}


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
    return stack.reshape(len(stack), 1, stack[0].numel())


@dataclass(frozen=True, eq=False)
class Member:
    index: int  # among the parameters that are stepped
    name: str
    parameter: Tensor


@dataclass(frozen=True)
class Kind:
    """What the members of a batch have in common. AdamW's have no `matrices`."""

    group: BoundGroup
    matrices: Matrices | None
    sharing: Sharing
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Batch:
    """Stages that work entry by entry run on every rank's own part; those between them, on the owner alone."""

    def __init__(self, kind: Kind, members: list[Member], backend: Backend | None, compiled: bool | None) -> None:
        self.kind, self.members, self.backend, self.owner = kind, members, backend, 0
        compiled = kind.device.type == "cuda" if compiled is None else compiled
        self.direct: Callable[..., Tensor] = compiled_by_shape(direct) if compiled else direct
        self.advance = compiled_by_shape(run_stages) if compiled else run_stages
        self.positions = torch.tensor([member.index for member in members], device=kind.device)
        self.state = initial_state(kind.group.stages, as_rows(stacked(self.weights())))
        self.shown: dict[Member, State] = {}

    def weights(self) -> list[Tensor]:
        return [local_part(member.parameter) for member in self.members]

    def state_of(self, slot: int) -> State:
        """Views of one member's state, as the optimizer shows it. Those in PyTorch's names are like the parameter."""
        parameter = self.members[slot].parameter
        shape = local_part(parameter).shape
        return {
            SAVED_AS.get(key, key): shaped_like(value[slot].view(shape), parameter) if key in SAVED_AS else value[slot]
            for key, value in self.state.items()
        }

    def adopt(self, state: MutableMapping[Tensor, Any], grads: Sequence[Tensor | None]) -> None:
        """Show a member's state from its first gradient on, and take over what was loaded, replaced or removed."""
        for slot, member in enumerate(self.members):
            found, shown = state.get(member.parameter, {}), self.shown.get(member)
            if shown is None and not found and grads[member.index] is None:
                continue
            if shown is None or any(found.get(key) is not view for key, view in shown.items()):
                self.shown[member] = self.state_of(slot)
                for key, view in self.shown[member].items():
                    view.copy_(found[key]) if key in found else view.zero_()
                state[member.parameter].update(self.shown[member])

    def stack(self, grads: Sequence[Tensor | None]) -> Tensor:
        """The members' gradients, with zeros for those that have none."""
        pairs = zip(grads, self.members, strict=True)
        return stacked([torch.zeros_like(local_part(one.parameter)) if grad is None else grad for grad, one in pairs])

    def average(self, grad: Tensor, live: Tensor | None) -> Tensor:
        """The momentum, which is the group's first stage."""
        group = self.kind.group
        return self.direct(group.stages[:1], group.lr, "float32", as_rows(grad), self.state, live).view(grad.shape)

    def reshape_spectrum(self, whole: Tensor) -> Tensor:
        assert self.kind.matrices is not None
        stages = self.kind.group.stages[1:-1]
        iterations = max(getattr(getattr(stage, "iteration", None), "count", 0) for stage in stages)

        def mapped(x: Tensor) -> Tensor:
            return self.direct(stages, self.kind.group.lr, self.backend or fastest_backend(x, iterations), x, {}, None)

        return self.kind.matrices.apply(mapped, whole)

    def move(self, update: Tensor, live: Tensor | None) -> None:
        """Step by the update and decay, which is the last stage. For AdamW the update is still the gradient."""
        group, weights = self.kind.group, self.weights()
        stages, state = (group.stages, self.state) if self.kind.matrices is None else (group.stages[-1:], {})
        stack = stacked(weights).detach()
        self.advance(stages, group.lr, "float32", as_rows(update), as_rows(stack), state, live)
        if len(weights) > 1 or not weights[0].is_contiguous():
            torch._foreach_copy_(weights, list(stack))
