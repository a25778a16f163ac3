"""What a stage is: mathematics on a stack of matrices `[count, out, in]`, with no idea of ranks or names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol, TypeAlias

from torch import Tensor, nn

State: TypeAlias = dict[str, Tensor]
Backend: TypeAlias = Literal["bfloat16", "float32", "eigen"]


@dataclass
class Step:
    """What the stages of one stack share during one step. Tensors are at least float32.

    Stages change `state`, in place or by assignment, and change nothing else that they are given.
    """

    grad: Tensor  # G, summed over the ranks and touched by no stage
    weight: Tensor  # W before the step
    lr: Tensor
    state: State
    backend: Backend  # how Newton-Schulz iterates are evaluated


class Probe(Protocol):
    """A measurement, installed in a model."""

    def arm(self, armed: bool) -> None:
        """Say whether the coming passes are measured, and forget the earlier ones."""

    def collect(self, trained: set[str]) -> Mapping[str, Tensor]:
        """The result for each parameter, over all ranks. Those in `trained` have a gradient."""


class Measurement(Protocol):
    """Something that a stage needs from the model besides gradients. Equal measurements are taken once."""

    def due(self, t: int) -> bool: ...

    def install(self, layers: Mapping[str, nn.Module], names: list[str]) -> Probe: ...


class Stage:
    """One idea in an optimizer. Override what the idea needs; most need only `direction`.

    A step is `W ← constrain(W − lr · direction(G))`, each applied for every stage in order. Those two
    are compiled on a GPU. `absorb` and `refresh` are for rare work, and run eagerly before and after.
    """

    # Rows never meet and all state is [count, out, ...], so one matrix can be shared among ranks.
    rowwise: ClassVar[bool] = False
    # State that is stored in the parameter's dtype between steps.
    narrow_state: ClassVar[tuple[str, ...]] = ()

    def init_state(self, weight: Tensor) -> State:
        """Named tensors `[count, ...]`. The stages of a group can read each other's."""
        return {}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        return update

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        """Map the new weight; `step.weight` is still the old one."""
        return weight

    def evaluated(self, weight: Tensor, state: State) -> Tensor:
        """Map the weight that validation sees."""
        return weight

    def measurement(self) -> Measurement | None:
        return None

    def absorb(self, measured: Tensor, state: State) -> None:
        """Take in the stacked measurement, before a step on which it is due."""

    def refresh_due(self, t: int) -> bool:
        return False

    def refresh(self, t: int, state: State) -> None:
        """Work on the state after step `t`, if `refresh_due(t)`."""
