"""Run a group's stages on one stack, and keep its state."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from optimizers.backends import fastest_backend
from optimizers.checks import RecipeError
from optimizers.engine.lane import copy_pairs
from optimizers.engine.layout import Piece, Stack
from optimizers.engine.probes import Measured
from optimizers.recipe import Group
from optimizers.schedules import Clock, Schedule, Setting, value_at
from optimizers.stage import Backend, Stage, State, Step


class BoundGroup:
    """A group whose rate and schedules are 0-d tensors, so that a new value compiles nothing."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.dials: list[tuple[Setting, Tensor]] = []
        self.device, self.written = device, group.stages
        self.lr = self.new_dial(group.lr)
        self.stages = [copy.copy(stage) for stage in group.stages]
        for stage in self.stages:
            settings = vars(stage)
            settings |= {key: self.new_dial(value) for key, value in settings.items() if isinstance(value, Schedule)}

    def new_dial(self, setting: Setting) -> Tensor:
        dial = torch.zeros((), dtype=torch.float32, device=self.device)
        self.dials.append((setting, dial))
        return dial

    def branch_values(self, clock: Clock) -> list[dict[str, Setting]]:
        return [{key: value_at(getattr(stage, key), clock) for key in stage.branches_on} for stage in self.written]

    def set_branches(self, clock: Clock) -> None:
        for stage, values in zip(self.stages, self.branch_values(clock), strict=True):
            vars(stage).update(values)

    def set_clock(self, clock: Clock) -> None:
        for setting, dial in self.dials:
            dial.fill_(value_at(setting, clock))


def widened(tensor: Tensor, copy: bool = False) -> Tensor:
    if tensor.is_floating_point() and tensor.itemsize < 4:
        return tensor.float()
    return tensor.clone() if copy else tensor


def initial_state(stages: Sequence[Stage], weight: Tensor) -> State:
    state: State = {}
    for stage in stages:
        for key, value in stage.init_state(widened(weight)).items():
            dtype = weight.dtype if key in stage.narrow_state else value.dtype
            state[key] = value.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return state


def where_live(live: Tensor, new: Tensor, old: Tensor | float) -> Tensor:
    return new.where(live.view([-1] + [1] * (new.ndim - 1)), old)


def live_grad(grad: Tensor, live: Tensor | None) -> Tensor:
    return widened(grad) if live is None else where_live(live, widened(grad), 0.0)


def check_out(stored: State, live: Tensor | None) -> State:
    """The state as stages see it: at least float32, and a copy if some changes may have to be dropped."""
    return {key: widened(value, copy=live is not None) for key, value in stored.items()}


def check_in(stored: State, changed: State, live: Tensor | None) -> None:
    """Keep the changes to the matrices that are live, or to all if there is no mask."""
    for key, value in changed.items():
        if key not in stored or value.shape != stored[key].shape:
            raise RecipeError(f"the state {key!r} is not as init_state declared it")
        if live is not None:
            stored[key].copy_(where_live(live, value, stored[key]))
        elif value is not stored[key]:
            stored[key] = torch.empty_like(stored[key]).copy_(value)


def advance_stack(
    stages: list[Stage], lr: Tensor, backend: Backend, grad: Tensor, weight: Tensor, state: State, live: Tensor | None
) -> None:
    """W ← constrain(W − lr · direction(G)), in place. A matrix that is not live keeps its weight and state."""
    grad = live_grad(grad, live)
    step = Step(grad, widened(weight), lr, check_out(state, live), backend, weight.dtype)
    for stage in reversed(stages):
        step.weight = stage.origin(step.weight, step.state)
    update = grad
    for stage in stages:
        update = stage.direction(update, step)
    for stage in reversed(stages):
        update = stage.map_back(update, step)
    step.update = update
    moved = step.weight.addcmul(update, lr, value=-1)
    for stage in stages:
        moved = stage.constrain(moved, step)
    check_in(state, step.state, live)
    weight.copy_(moved if live is None else where_live(live, moved, weight))


@cache
def compiled_by_shape(function: Callable[..., Any]) -> Callable[..., Any]:
    # Inductor advises TF32 for float32 products. Taking that advice would change the mathematics.
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
    # Each bucket is a graph of the same function, and a recipe can have more than the 8 allowed by default.
    settings = {"recompile_limit": 1024, "accumulated_recompile_limit": 1024}
    # Graphs are shared by all models in a process, so one that was traced with no hooks must not serve one with hooks.
    settings["skip_nnmodule_hook_guards"] = False
    return torch._dynamo.config.patch(settings)(torch.compile(function, fullgraph=True, dynamic=False))


class Bucket:
    """One of this rank's stacks, with its summed gradient, its weight and its state."""

    def __init__(self, stack: Stack, group: BoundGroup, backend: Backend | None, compiled: bool) -> None:
        self.stack, self.group = stack, group
        self.grad, self.weight = (stack.pieces[0].parameter.new_zeros(stack.shape) for _ in range(2))
        self.weights = self.by_piece(self.weight)
        self.read_weights()
        self.backend = fastest_backend(self.weight) if backend is None else backend
        self.advance = compiled_by_shape(advance_stack) if compiled else advance_stack
        self.state = initial_state(group.stages, self.weight)

    def by_piece(self, stacked: Tensor) -> dict[Piece, Tensor]:
        return {p: slot.view(p.of(p.parameter).shape) for p, slot in zip(self.stack.pieces, stacked, strict=True)}

    def read_weights(self) -> None:
        # The model is the only lasting copy, so weights that a caller loads or edits are respected.
        copy_pairs(list(self.weights.values()), [piece.of(piece.parameter) for piece in self.weights])

    def step(self, live: Tensor | None) -> None:
        self.advance(self.group.stages, self.group.lr, self.backend, self.grad, self.weight, self.state, live)

    def absorb(self, measured: Measured, live: Tensor | None) -> None:
        for stage in self.group.stages:
            if (wanted := stage.measurement()) is not None and wanted in measured:
                stacked = torch.stack([measured[wanted][piece.name] for piece in self.stack.pieces])
                self.change_state(partial(stage.absorb, stacked), live)

    def prepare(self, t: int, live: Tensor | None) -> None:
        for stage in self.group.stages:
            if stage.prepare_due(t):
                self.change_state(partial(stage.prepare, live_grad(self.grad, live)), live)

    def refresh(self, t: int, live: Tensor | None) -> None:
        for stage in self.group.stages:
            if stage.refresh_due(t):
                self.change_state(partial(stage.refresh, t), live)

    def change_state(self, change: Callable[[State], None], live: Tensor | None) -> None:
        state = check_out(self.state, live)
        change(state)
        check_in(self.state, state, live)

    def show_evaluated(self, raw: bool) -> None:
        weight, state = widened(self.weight), check_out(self.state, None)
        for stage in reversed(self.group.stages):
            weight = stage.unshifted(weight, state)
        for stage in () if raw else self.group.stages:
            weight = stage.evaluated(weight, state)
        self.weight.copy_(weight)
