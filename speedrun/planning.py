"""Turn the trainer's options into the plan of a run, refusing what cannot work."""

import ast
import os
import secrets
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from optimizers import Recipe, load_recipe
from optimizers.changes import apply_changes, sets_length, with_dependants
from optimizers.rare_work import with_work_due
from optimizers.validity import check_run
from speedrun.catalogue import FINEWEB_FOLDER, VOCABULARIES
from speedrun.checkpoints import unchecked_run
from speedrun.dataset import Dataset, assume_fineweb, check_tokens, find_python_text, find_shards, fineweb_shards_for
from speedrun.machine import check_compiler, check_gpu_generation, choose_device
from speedrun.memory import fitted_to_gpus
from speedrun.plan import Plan
from speedrun.presets import BENCHMARK, PRESETS, Preset
from speedrun.refusal import Refusal
from speedrun.sources import ShardFiles


def find_fineweb(steps: int, preset: Preset) -> Dataset:
    return find_shards(FINEWEB_FOLDER, steps, preset)


def fetch_and_find_fineweb(steps: int, preset: Preset) -> Dataset:
    from speedrun.hub import fetch_fineweb

    fetch_fineweb(fineweb_shards_for(steps, preset), FINEWEB_FOLDER)
    return find_fineweb(steps, preset)


def usual_preset(device: str) -> str:
    return BENCHMARK if device == "cuda" else "tiny"


def older_sizes(preset: Preset, dataset: Dataset) -> dict[str, int]:
    """Track 1's record 4 has narrower heads, does not pad GPT-2's vocabulary, and validates every 100 steps."""
    gpt2, every = VOCABULARIES["gpt2"], min(preset.val_every, 100)
    vocab_size = gpt2.end_of_text + 1 if dataset.vocab_size == gpt2.padded_size else dataset.vocab_size
    if isinstance(dataset.data, ShardFiles):
        for name in dataset.data.tokens:
            check_tokens(dataset.data.folder / name, vocab_size)
    return {"head_dim": min(preset.head_dim, 64), "vocab_size": vocab_size, "val_every": every, "val_every_late": every}


def length_of(options: Namespace, written: Recipe, preset: Preset, is_checked: bool) -> int:
    lengths = [change for change in options.set if sets_length(change)]
    if not lengths:
        return options.steps or preset.steps or written.steps
    steps = apply_changes(written, lengths).steps
    if is_checked and options.steps not in (None, steps):
        raise Refusal(f"{lengths[-1].strip()} and --steps {options.steps} both give the run's length. Leave out one.")
    return options.steps or steps


def checked_recipe(written: Recipe, changes: list[str], steps: int) -> Recipe:
    """A period that the recipe gives may shrink to fit a short run. One that the changes give never does."""
    fitted = with_work_due(written, steps)
    check_run(recipe := apply_changes(fitted, changes), steps)
    if fitted is not written and repr(recipe) != repr(apply_changes(written, changes)) and "RANK" not in os.environ:
        print(
            f"note: a stage's period would not come round in {steps} steps, so it shrinks with the run.",
            file=sys.stderr,
        )
    return recipe


def recipe_as_begun(written: Recipe, changes: list[str], identity: Mapping[str, str]) -> Recipe:
    """A run that release 0.3 began goes on as it was: no stage was checked, and a new length moved no step."""
    recipe = apply_changes(written, changes)
    keys = ("scored_at", "validated_finely_from") if any(map(sets_length, changes)) else ()
    return replace(recipe, **{key: ast.literal_eval(identity[f"the recipe's {key}"]) for key in keys})


def make_plan(options: Namespace, device: str, default_data: Callable[[int, Preset], Dataset]) -> Plan:
    preset_name = options.preset or usual_preset(device)
    preset = PRESETS[preset_name]
    written, stored = load_recipe(options.recipe), unchecked_run(options)
    steps = length_of(options, written, preset, is_checked=stored is None)
    changes = with_dependants(written, options.set) if stored is None else options.set
    recipe = checked_recipe(written, changes, steps) if stored is None else recipe_as_begun(written, changes, stored)
    if options.data is not None:
        dataset = find_shards(options.data, steps, preset)
    else:
        dataset = find_python_text(steps, preset) if preset_name == "tiny" else default_data(steps, preset)
    chosen: dict[str, Any] = {"steps": steps, "micro_batch": options.micro_batch or preset.micro_batch}
    if recipe.older_model:
        chosen |= older_sizes(preset, dataset)
    return Plan(
        **asdict(preset) | dataset._asdict() | chosen,
        recipe=recipe,
        recipe_name=" ".join([Path(options.recipe).name, *changes]),
        recipe_file=Path(options.recipe) if options.recipe.endswith(".py") else None,
        preset=preset_name,
        # Runs count as evidence only if they are independent, so the default is not a fixed seed.
        seed=secrets.randbelow(2**32) if options.seed is None else options.seed,
        device=device,
        bf16=device == "cuda" if options.bf16 is None else options.bf16,
        compiled=device == "cuda" if options.compile is None else options.compile,
        cudnn_attention=options.cudnn_attention,
        log_dir=options.log_dir,
    )


def check_machine(options: Namespace, device: str) -> None:
    if device == "cuda" and options.bf16 is not False:
        check_gpu_generation()
    if options.compile or (device == "cuda" and options.compile is None):
        check_compiler(device)


def check_supervision(options: Namespace) -> None:
    if (options.resume or options.checkpoint_every) and options.checkpoint_dir is None:
        raise Refusal(f"{'--resume' if options.resume else '--checkpoint-every'} needs --checkpoint-dir.")
    if options.save_weights is not None and options.save_weights.exists() and not options.resume:
        raise Refusal(f"{options.save_weights} exists. Give another --save-weights, or remove it.")
    if (options.wandb or options.wandb_matrices) and find_spec("wandb") is None:
        raise Refusal(f"--wandb needs the package: {shlex.quote(sys.executable)} -m pip install wandb")


def plan_run(options: Namespace, ranks: int | None = None, fetch: bool = False) -> Plan:
    """A run on this machine. With `fetch`, GPUs get the FineWeb shards that they lack, once all else is in order."""
    check_machine(options, device := choose_device(options.device))
    PRESETS[options.preset or usual_preset(device)].check_ranks(ranks or 1)
    plan = make_plan(options, device, fetch_and_find_fineweb if fetch and device == "cuda" else find_fineweb)
    return plan if options.micro_batch else fitted_to_gpus(plan)


def plan_elsewhere(options: Namespace) -> Plan:
    """A run on a machine that is not at hand: the benchmark on GPUs, unless the options say otherwise."""
    device = options.device or (choose_device(None) if options.preset == "tiny" else "cuda")
    return make_plan(options, device, assume_fineweb)
