"""All the settings of one run."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optimizers import Recipe
from speedrun.logs.reading import NOT_THE_BENCHMARK
from speedrun.logs.rules import OTHER_MODEL, wrong_sizes
from speedrun.presets import BENCHMARK, OLDER_GPT, PROXY, architecture_of


@dataclass(frozen=True, kw_only=True)
class Config:
    """A script holds these fields in a plain namespace, so the code that goes into one uses none of the methods."""

    seed: int
    recipe: Recipe
    recipe_name: str
    steps: int
    data: Any  # its `open_shards()` gives the validation shard, and then those for training
    preset: str
    vocab_size: int
    num_layers: int
    model_dim: int
    head_dim: int
    seq_len: int
    batch_sequences: int  # in a step, over all ranks
    micro_batch: int  # sequences in one forward pass
    val_tokens: int
    val_every: int
    val_every_late: int  # in the last tenth of the run
    device: str
    bf16: bool
    compiled: bool
    attention: str = ""  # the name of an SDPBackend; with none, torch chooses
    loss_scale: float = 1  # the optimizer gets the gradient of the summed loss times this
    benchmark_model: bool | None = None  # whether it gave the benchmark's loss and gradients; None if not checked
    log_dir: Path = Path("logs")
    recipe_file: Any = None  # where the recipe was read from, if it is not built in

    @property
    def batch_tokens(self) -> int:
        return self.batch_sequences * self.seq_len

    @property
    def scored_step(self) -> int:
        return self.recipe.scored_step(self.steps)

    @property
    def model_sizes(self) -> tuple[int, int, int, int]:
        """In the order of `build_model`'s arguments."""
        return self.vocab_size, self.num_layers, self.model_dim, self.head_dim

    def departure(self) -> str:
        """The line of the log that says why this run is not the benchmark. It is empty if the run is."""
        found = {
            f"the preset is {self.preset}, not {BENCHMARK}": self.preset != BENCHMARK,
            "the model is that of Track 1's record 4": (is_older := architecture_of(self.recipe) is OLDER_GPT),
            OTHER_MODEL: self.benchmark_model is False and not is_older and self.preset != PROXY,
            "the data is not FineWeb": str(self.data) != "FineWeb",
            "the activations are not bf16": not self.bf16,
        }
        reasons = [reason for reason, holds in found.items() if holds] or wrong_sizes(vars(self))
        return f"{NOT_THE_BENCHMARK}: {'; '.join(reasons)}." if reasons else ""


def validates_at(config: Config, step: int) -> bool:
    recipe, every = config.recipe, config.val_every if 10 * step < 9 * config.steps else config.val_every_late
    is_fine = step * recipe.steps >= (recipe.validated_finely_from or math.inf) * config.steps
    return step % (5 if is_fine else every) == 0 or step in (recipe.scored_step(config.steps), config.steps)
