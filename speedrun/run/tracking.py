"""Send a run's figures to Weights & Biases, from rank 0. Nothing that goes wrong there can end the run."""

import io
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from optimizers import Clock
from optimizers.settings import list_entries
from speedrun.run.config import Config

PATIENCE_S = 20


def settings_of(config: Config) -> dict[str, Any]:
    plain = {key: value for key, value in vars(config).items() if isinstance(value, int | float | str)}
    entries = (entry for entry in list_entries(config.recipe) if isinstance(entry.value, int | float | str))
    named = {"recipe": config.recipe_name, "data": str(config.data)}
    return plain | named | {f"recipe/{entry.key}": entry.value for entry in entries}


@contextmanager
def without_input() -> Iterator[None]:
    """So that wandb never asks for a key."""
    stdin, sys.stdin = sys.stdin, io.StringIO()
    try:
        yield
    finally:
        sys.stdin = stdin


class Tracker:
    def __init__(self, config: Config, run_id: str, world_size: int, **naming: str) -> None:
        self.config, self.run = config, None
        entries = list_entries(config.recipe)
        scheduled = [
            entry for entry in entries if entry.name == "lr" or hasattr(entry.value, "at")
        ]  # a script has its own classes
        outermost = (one for one in scheduled if not any(one.key.startswith(f"{other.key}.") for other in scheduled))
        self.schedules = {f"{'lr' if one.name == 'lr' else 'schedule'}/{one.key}": one.value for one in outermost}
        given = {"id": run_id, "resume": "allow", **naming, "config": settings_of(config) | {"world_size": world_size}}
        given |= {"project": os.getenv("WANDB_PROJECT", "optimizer-speedrun")}
        for hint, mode in (("it is kept offline, for `wandb sync`", {}), ("it is off", {"mode": "offline"})):
            with self.guarded(hint), without_input():
                import wandb

                patience: dict[str, Any] = {"init_timeout": PATIENCE_S, "console": "off"}
                if "finish_timeout" in wandb.Settings.model_fields:  # from wandb 0.27
                    patience["finish_timeout"] = PATIENCE_S
                self.run = wandb.init(**given, **mode, settings=wandb.Settings(**patience))  # type: ignore[arg-type]
                return

    @contextmanager
    def guarded(self, hint: str = "it is off from now on") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            cause = str(error).partition("\n")[0] or type(error).__name__
            print(f"warning: wandb failed ({cause}), so {hint}. The run goes on.", file=sys.stderr, flush=True)

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        if self.run is not None:
            with self.guarded():
                self.run.log(dict(figures), step=step)

    def log_step(self, step: int, loss: float) -> None:
        clock = Clock(step - 1, self.config.steps, self.config.recipe.steps)
        scheduled: dict[str, Any] = {
            key: one.at(clock) if hasattr(one, "at") else one for key, one in self.schedules.items()
        }
        self.log(step, {"train_loss": loss, **scheduled})

    def finish(self, status: int) -> None:
        if self.run is not None:
            with self.guarded("some figures may be missing there"):
                self.run.finish(exit_code=status)
