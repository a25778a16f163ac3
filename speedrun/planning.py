"""Turn the trainer's options into the plan of a run, refusing what cannot work."""

import secrets
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from optimizers import load_recipe
from optimizers.changes import apply_changes
from speedrun.catalogue import FINEWEB_FOLDER, VOCABULARIES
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


def make_plan(options: Namespace, device: str, default_data: Callable[[int, Preset], Dataset]) -> Plan:
    written = load_recipe(options.recipe)
    recipe = apply_changes(written, options.set)
    preset_name = options.preset or usual_preset(device)
    preset = PRESETS[preset_name]
    if recipe.steps != written.steps and preset.steps and not options.steps:
        raise Refusal(f"--set steps does not change the length of a run of {preset_name}. Give --steps.")
    steps = options.steps or preset.steps or recipe.steps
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
        recipe_name=" ".join([Path(options.recipe).name, *options.set]),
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
