"""Parameters that are stepped as one tensor, and the three phases of their step."""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optimizers.engine.optimizer import (
    BoundGroup,
    store_state,
    upcast,
    where_live,
    working_state,
)
from optimizers.stage import Backend, Stage, State, Step
from optimizers.stages.newton_schulz import NS12, fastest_backend
from optimizers.torch_optim.distributed import Distribution, to_local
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

    def backend_for(self, rows: int, columns: int) -> Backend:
        return self.backend or fastest_backend(self.positions.new_empty(0, rows, columns), self.iterations)

    def weights(self) -> list[Tensor]:
        return [to_local(info.parameter) for info in self.infos]

    def own_grads(self, grads: Sequence[Tensor | None]) -> list[Tensor]:
        """One for each parameter of this stack. Zeros stand for None."""
        pairs = ((grads[info.index], info.parameter) for info in self.infos)
        return [torch.zeros_like(to_local(parameter)) if grad is None else grad for grad, parameter in pairs]
