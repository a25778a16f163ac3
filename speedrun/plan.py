"""Turn the trainer's options into the settings of a run, refusing what cannot work."""

import secrets
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from optimizers import Backend, Recipe, load_recipe
from speedrun.machine import check_compiler, check_gpu_generation, choose_device
from speedrun.presets import PRESETS, Preset
from speedrun.refusal import Refusal
from speedrun.shards import FINEWEB_FOLDER


@dataclass(frozen=True, kw_only=True)
class Plan:
    recipe_name: str
    recipe: Recipe
    preset_name: str
    preset: Preset
    steps: int
    seed: int
    data: Path | None  # None for the text that ships with Python
    log_dir: Path
    micro_batch: int
    device: str
    bf16: bool
    compiled: bool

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
        every = self.preset.val_every if 10 * step < 9 * self.steps else self.preset.val_every_late
        return step % every == 0 or step in (self.scored_step, self.steps)

    def check_ranks(self, ranks: int) -> None:
        sequences = self.preset.batch_sequences
        if sequences % ranks:
            divisors = ", ".join(str(count) for count in range(1, sequences + 1) if sequences % count == 0)
            raise Refusal(
                f"{ranks} ranks do not divide the {sequences} sequences in a batch of {self.preset_name}. "
                f"Give --nproc-per-node so that there are {divisors}."
            )


def plan_run(options: Namespace) -> Plan:
    recipe = load_recipe(options.recipe)
    device = choose_device(options.device)
    on_gpu = device == "cuda"
    bf16 = on_gpu if options.bf16 is None else options.bf16
    compiled = on_gpu if options.compile is None else options.compile
    if on_gpu and bf16:
        check_gpu_generation()
    if compiled:
        check_compiler(device)
    preset_name = options.preset or ("track3" if on_gpu else "tiny")
    preset = PRESETS[preset_name]
    return Plan(
        recipe_name=options.recipe,
        recipe=recipe,
        preset_name=preset_name,
        preset=preset,
        steps=options.steps or preset.steps or recipe.steps,
        # Runs count as evidence only if they are independent, so the default is not a fixed seed.
        seed=secrets.randbelow(2**32) if options.seed is None else options.seed,
        data=options.data or (None if preset_name == "tiny" else FINEWEB_FOLDER),
        log_dir=options.log_dir,
        micro_batch=options.micro_batch or preset.micro_batch,
        device=device,
        bf16=bf16,
        compiled=compiled,
    )
