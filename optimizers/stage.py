"""What a stage is: mathematics on a stack of matrices `[count, out, in]`, with no idea of ranks or names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol, TypeAlias

import torch
from torch import Tensor, nn

from optimizers.noise import uniform

State: TypeAlias = dict[str, Tensor]
Backend: TypeAlias = Literal["bfloat16", "float32", "eigen"]


# The keys of `Step.notes` that the library's stages use.
RAW_GRAD = "raw_grad"  # G, if `Newton` has replaced it
MOMENTUM = "momentum"  # μ of `Nesterov`
RESIDUAL = "residual"  # T, from `Residual` to `Shampoo`
BEFORE_SOAP = "before_soap"  # what `Soap` was given
GRAMS = "grams"  # GGᵀ and GᵀG, if `Anneal` has formed them
ROTATION = "rotation"  # the bases that `Bases` has rotated the update into
BEFORE_AURORA = "before_aurora"  # what `Aurora` was given
GAIN_GRAD = "gain_grad"  # h of `RowDirections`
DRAWS = "draws"  # how often `rand_like` has been called


@dataclass
class Step:
    """What the stages of one stack share during one step. Tensors are at least float32.

    Stages change `state`, in place or by assignment, and change no other tensor that they are given.
    """

    grad: Tensor  # G, summed over the ranks; after `Newton`, G·P
    weight: Tensor  # W before the step
    lr: Tensor
    state: State
    backend: Backend  # how Newton-Schulz iterates are evaluated
    dtype: torch.dtype = torch.float32  # in which the weight is stored
    notes: dict[str, Any] = field(default_factory=dict)  # for the other stages of this step
    t: Any = 0  # the step's index, from 0, as a 0-d tensor
    seeds: Tensor | None = None  # of each matrix, if a stage `draws`
    reports: dict[str, Tensor] = field(default_factory=dict)
    update: Tensor = field(init=False)  # U, by the time of `constrain`

    def as_stored(self, x: Tensor) -> Tensor:
        """X rounded to the weight's dtype. The compiler drops a cast to bf16 and back, so that is done on the bits."""
        if self.dtype != torch.bfloat16:
            return x.to(self.dtype).to(x.dtype)
        bits = x.view(torch.int32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).view(torch.float32)

    def report(self, name: str, value: Tensor | float) -> None:
        """Show a number for each matrix beside the log: the mean of its part of `[count, ...]`, or one for all."""
        values = self.lr.new_zeros(()) + value
        if values.ndim and len(values) != len(self.grad):
            raise RecipeError(f"the report {name!r} must be one number, or have the shape [count, ...]")
        self.reports[name] = values.reshape(len(values) if values.ndim else 1, -1).mean(1).expand(len(self.grad))

    def rand_like(self, x: Tensor) -> Tensor:
        """Uniform in (0, 1), for an x `[count, rows, columns]`. It is the same on any ranks, and after a resume."""
        if self.seeds is None:
            raise RecipeError("a stage that draws random numbers from its step must set `draws = True`")
        self.notes[DRAWS] = self.notes.get(DRAWS, 0) + 1
        return uniform(self.seeds, self.t, self.notes[DRAWS], *x.shape[1:]).to(x.dtype)

    def randn_like(self, x: Tensor) -> Tensor:
        """The same from N(0, 1)."""
        return 2**0.5 * (2 * self.rand_like(x) - 1).erfinv()


def when(condition: Tensor | float, new: Tensor, old: Tensor) -> Tensor:
    """`new` where the condition is not zero, chosen on the device if it is a tensor."""
    if isinstance(condition, Tensor):
        return new.where(condition != 0, old)
    return new if condition else old


class Probe(Protocol):
    """A measurement, installed in a model."""

    def arm(self, armed: bool) -> None:
        """Say whether the coming passes are measured, and forget the earlier ones."""

    def collect(self, trained: set[str]) -> Mapping[str, Tensor]:
        """The result for each parameter, over all ranks. Those in `trained` have a gradient on this rank."""


class Measurement(Protocol):
    """Something that a stage needs from the model besides gradients. Equal measurements are taken once."""

    def due(self, t: int) -> bool: ...

    def install(self, layers: Mapping[str, nn.Module], names: list[str]) -> Probe: ...


class Stage:
    """One idea in an optimizer. Override what the idea needs; most need only `direction`.

    A step is `W ← constrain(W − lr · direction(G))`, each applied for every stage in order. That is
    compiled on a GPU. Rare work runs eagerly, before or after it.
    """

    rowwise: ClassVar[bool] = False  # rows never meet and all state is [count, out, ...], so ranks can share a matrix
    eager: ClassVar[bool] = False  # its group is not compiled, so it may look at values, as eigh does
    draws: ClassVar[bool] = False  # it calls `step.rand_like` or `step.randn_like`
    # Settings that stay Python numbers. Each of their values is a graph of its own, made in the warm-up.
    branches_on: ClassVar[tuple[str, ...]] = ()
    # Settings that only `evaluated` reads. A fork that changes no others costs only a validation.
    for_validation: ClassVar[tuple[str, ...]] = ()
    # The stages whose notes or state it uses, which must come before it; and those that must come after, to use its.
    needs: ClassVar[tuple[type["Stage"], ...]] = ()
    feeds: ClassVar[tuple[type["Stage"], ...]] = ()

    @property
    def narrow_state(self) -> tuple[str, ...]:
        """State that is stored in the parameter's dtype between steps."""
        return ()

    @property
    def shared_state(self) -> tuple[str, ...]:
        """All that `absorb` uses, if only the measurement decides it. Layers with one input then share one call."""
        return ()

    def init_state(self, weight: Tensor) -> State:
        """Named tensors `[count, ...]`. The stages of a group can read each other's."""
        return {}

    def direction(self, update: Tensor, step: Step) -> Tensor:
        return update

    def after_direction(self, step: Step) -> None:
        """Update state from the notes of later stages, after every `direction` and in reverse order."""

    def map_back(self, update: Tensor, step: Step) -> Tensor:
        """Undo a change of basis, after every `direction` and in reverse order."""
        return update

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        """Map the new weight; `step.weight` is still the old one."""
        return weight

    def origin(self, weight: Tensor, state: State) -> Tensor:
        """The step's start, if the gradient was taken elsewhere. In reverse order."""
        return weight

    def unshifted(self, weight: Tensor, state: State) -> Tensor:
        """The weight before this stage's `constrain` shifted it. In reverse order, before any `evaluated`."""
        return weight

    def evaluated(self, weight: Tensor, state: State) -> Tensor:
        """Map the weight that validation sees."""
        return weight

    def measurement(self) -> Measurement | None:
        return None

    def absorb(self, measured: Tensor, state: State) -> None:
        """Take in the stacked measurement, before a step on which it is due."""

    def prepare_due(self, t: int) -> bool:
        return False

    def prepare(self, grad: Tensor, state: State) -> None:
        """Work on the state with the gradient of step `t`, before that step, if `prepare_due(t)`."""

    def refresh_due(self, t: int) -> bool:
        return False

    def refresh(self, t: int, state: State) -> None:
        """Work on the state after step `t`, if `refresh_due(t)`. On a GPU it overlaps the next forward pass."""


def overrides(stage: Stage, hook: str) -> bool:
    return getattr(type(stage), hook) is not getattr(Stage, hook)


class RecipeError(ValueError):
    """A recipe is unknown, or does not fit the model or the saved state."""


def check_decay_rates(owner: object, *rates: object) -> None:
    if any(isinstance(rate, int | float) and not 0 <= rate < 1 for rate in rates):
        raise RecipeError(f"{owner}: a decay rate must be at least 0 and below 1")


def check_not_negative(owner: object, **settings: object) -> None:
    for name, value in settings.items():
        if isinstance(value, int | float) and not value >= 0:
            raise RecipeError(f"{type(owner).__name__}.{name} must be at least 0, not {value}")


def check_positive(owner: object, **settings: object) -> None:
    for name, value in settings.items():
        if isinstance(value, int | float) and not value > 0:
            raise RecipeError(f"{type(owner).__name__}.{name} must be above 0, not {value}")


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or isinstance(count, bool) or count < 1:
            raise RecipeError(f"{name} must be a whole number of at least 1, not {count!r}")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise RecipeError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("optimizers.")
