"""The short route, for AdamW and for Muon's relatives: a momentum, stages that have no state, and a decay."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from optimizers.engine.optimizer import compiled_by_shape, initial_state, run_stages, upcast
from optimizers.stage import Backend, Stage, State
from optimizers.torch_optim.distributed import from_local, to_local
from optimizers.torch_optim.shapes import Matrices
from optimizers.torch_optim.small_cpu import SmallMuon, is_small_muon
from optimizers.torch_optim.stacks import ROUNDING, SAVED_AS, ParamInfo, ParamStack, StackKey, direct, stacked

# From this size, a launch for each parameter costs a GPU less than copying them all into one tensor and back.
APART_FROM_ENTRIES = 2**21

Tensors: TypeAlias = Tensor | list[Tensor]  # stacked or apart


def as_rows(stack: Tensor) -> Tensor:
    return stack.reshape(len(stack), 1, stack.shape[1:].numel())


def momentum_of(stages: list[Stage], lr: Tensor, grads: Tensors, state: State, live: Tensor | None) -> Tensor:
    """The first stage, which is a momentum or Adam."""
    grad = stacked(grads) if isinstance(grads, list) else grads
    return direct(stages[:1], lr, "float32", as_rows(grad), state, live).view(grad.shape)


def spectrum_of(stages: list[Stage], lr: Tensor, matrices: Matrices, backends: list[Backend], whole: Tensor) -> Tensor:
    """The stages between the first and the last."""
    parts = enumerate(matrices.split(whole))
    return matrices.join([direct(stages[1:-1], lr, backends[at], x, {}, None) for at, x in parts], whole.shape)


def decay_and_move_on_cpu(
    stages: list[Any], lr: Tensor, weights: list[Tensor], update: Tensor, size: float = 1
) -> None:
    rate = float(lr)
    if decay := float(stages[-1].rate):
        torch._foreach_mul_(weights, torch.tensor(1 - rate * decay, dtype=weights[0].dtype, device="cpu"))
    torch._foreach_add_(weights, update.unbind(), alpha=-rate * size)


def decay_and_move(stages: list[Stage], lr: Tensor, weights: Tensors, update: Tensor, live: Tensor | None) -> None:
    """The last stage, and the step."""
    if not isinstance(weights, list):
        run_stages(stages[-1:], lr, "float32", update, weights, {}, live)
    elif live is None:
        decay_and_move_on_cpu(stages, lr, weights, update)
    else:
        for at, weight in enumerate(weights):
            run_stages(stages[-1:], lr, "float32", update[at : at + 1], weight[None], {}, live[at : at + 1])


def whole_step(
    stages: list[Stage],
    lr: Tensor,
    matrices: Matrices | None,
    backends: list[Backend],
    grads: Tensors,
    weights: Tensors,
    state: State,
    live: Tensor | None,
) -> None:
    update = momentum_of(stages, lr, grads, state, live)
    if matrices is not None:
        update = spectrum_of(stages, lr, matrices, backends, update)
    decay_and_move(stages, lr, weights, update, live)


class EntrywiseStack(ParamStack):
    """Momentum and decay work entry by entry, so each rank runs them on its own part. Only the update travels."""

    returned = ("update",)

    def __init__(self, key: StackKey, infos: list[ParamInfo], backend: Backend | None, compiled: bool | None) -> None:
        super().__init__(key, infos, backend, compiled)
        self.part_backends = [self.backend_for(*shape) for shape in key.matrices.shapes] if key.matrices else []
        weight = stacked(self.weights())
        self.state = initial_state(key.group.stages, as_rows(weight))
        self.errors = torch.zeros_like(upcast(weight)) if self.is_narrow else None
        self.views: dict[ParamInfo, State] = {}  # those that `optimizer.state` was given
        self.small: SmallMuon | None = None
        if key.matrices and weight.is_cpu and is_small_muon(key.group.stages, key.matrices, self.part_backends[0]):
            self.small = SmallMuon(key.group.stages, key.matrices, self.state["momentum"].dtype)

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
        return {"update": self.run(momentum_of, self.as_given(grads, live), self.state, live)}

    def work(self, whole: State, live: Tensor | None, t: int) -> State:
        return {"update": self.run(spectrum_of, self.key.matrices, self.part_backends, whole["update"])}

    def finish(self, results: State, live: Tensor | None) -> None:
        with self.exact_weights(live) as weights:
            self.run(decay_and_move, weights, results["update"], live)

    def step_alone(self, grads: list[Tensor], live: Tensor | None, t: int) -> None:
        """All three phases in one graph."""
        with self.exact_weights(live) as weights:
            if self.small is not None and live is None:
                update, group = self.small.update(grads, self.state["momentum"]), self.key.group
                decay_and_move_on_cpu(group.stages, group.lr, list(weights), update, self.small.size)
            else:
                given = self.as_given(grads, live)
                self.run(whole_step, self.key.matrices, self.part_backends, given, weights, self.state, live)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        group = self.key.group
        return (compiled_by_shape(function) if self.compiled else function)(group.stages, group.lr, *arguments)

    def as_given(self, tensors: list[Tensor], live: Tensor | None) -> Tensors:
        return tensors if live is None or self.key.shape.numel() >= APART_FROM_ENTRIES else torch.stack(tensors)

    @contextmanager
    def exact_weights(self, live: Tensor | None) -> Iterator[Tensors]:
        """The weights, to be changed in place. Narrow ones are added to their rounding errors, and changed there."""
        weights = self.weights()
        if self.errors is None:
            yield (exact := self.as_given(weights, live))
        else:
            torch._foreach_add_(list(self.errors), weights)
            yield (exact := self.errors)
        if exact is not weights:
            torch._foreach_copy_(weights, list(exact))
        if self.errors is not None:
            torch._foreach_sub_(list(self.errors), weights)
