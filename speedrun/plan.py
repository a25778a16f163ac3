"""All the settings of one run."""

from dataclasses import dataclass
from pathlib import Path

from optimizers import Backend, Recipe
from speedrun.logs.rules import OTHER_MODEL, wrong_sizes
from speedrun.presets import BENCHMARK, Preset
from speedrun.sources import Source


@dataclass(frozen=True, kw_only=True)
class Plan(Preset):
    recipe: Recipe
    recipe_name: str
    preset: str
    steps: int
    seed: int
    data: Source
    vocab_size: int
    device: str
    bf16: bool
    compiled: bool
    cudnn_attention: bool | None = None  # whether to try cuDNN; None if that is left to torch
    benchmark_model: bool | None = None  # whether it gave the benchmark's loss and gradients; None if not checked
    log_dir: Path = Path("logs")
    recipe_file: Path | None = None

    @property
    def scored_step(self) -> int:
        return self.recipe.scored_step(self.steps)

    @property
    def backend(self) -> Backend | None:
        """None leaves the choice to the engine, which on a CPU goes by the size of each matrix."""
        if self.bf16:
            return "bfloat16"
        return "float32" if self.device == "cuda" else None

    def validates_at(self, step: int) -> bool:
        every = self.val_every if 10 * step < 9 * self.steps else self.val_every_late
        if self.recipe.validated_finely_from:
            is_fine = step * self.recipe.steps >= self.recipe.validated_finely_from * self.steps
            every = 5 if is_fine else every
        return step % every == 0 or step in (self.scored_step, self.steps)

    def departures(self) -> list[str]:
        """The ways in which this run is not the benchmark."""
        found = {
            f"the preset is {self.preset}, not {BENCHMARK}": self.preset != BENCHMARK,
            "the model is that of Track 1's record 4": self.recipe.older_model,
            OTHER_MODEL: self.benchmark_model is False and not self.recipe.older_model,
            "the data is not FineWeb": str(self.data) != "FineWeb",
            "the activations are not bf16": not self.bf16,
        }
        reasons = [reason for reason, holds in found.items() if holds]
        return reasons or wrong_sizes(vars(self))
