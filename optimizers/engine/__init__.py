"""The sharded engine: who works on what, and how gradients and weights travel. It holds no mathematics."""

from collections.abc import Mapping
from typing import Any

from optimizers.engine.cpu import OnCpu
from optimizers.engine.extensions import (
    Branching,
    Drawing,
    Eager,
    Evaluating,
    Measuring,
    Preparing,
    Wrapping,
    extensions_for,
)
from optimizers.engine.saving import gather_state, scatter_state


class ShardedOptimizer(OnCpu, Evaluating, Preparing, Measuring, Branching, Drawing, Eager, Wrapping):
    """The engine with all its extensions. All ranks call each method together."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.shows_other_weights = Evaluating in extensions_for(self.recipe)

    def state_dict(self) -> dict[str, Any]:
        """A copy of all state, by parameter name, on the CPU. Any number of ranks can load it."""
        return gather_state(self)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        scatter_state(self, saved)
        self.arm(self.t)
