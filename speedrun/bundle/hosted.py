"""What the engine needs in upstream's loop. A script in upstream's form holds this class."""

from typing import Any

from optimizers.engine.collectives import LateRead
from optimizers.engine.optimizer import Engine
from optimizers.engine.stack import initial_state


class Hosted(Engine):
    """One optimizer serves all the trials, because the compiled model would not notice a later trial's new hooks."""

    was_finite: Any = None

    def restart(self) -> None:
        """Forget the last trial, and begin from the model's present weights."""
        self.finish_step()
        self.t, self.was_finite = 0, None
        for stack in self.stacks:
            stack.state = initial_state(stack.group.stages, stack.weight())
        self.zero_grad()

    def step(self) -> None:
        super().step()
        self.was_finite = LateRead(self.finite)

    def has_diverged(self) -> bool:
        """Whether a gradient of the last step was not finite. That step changed nothing."""
        return self.was_finite is not None and not self.was_finite.tolist()
