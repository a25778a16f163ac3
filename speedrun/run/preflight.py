"""Turn the trainer's options into the configuration of a run, refusing what cannot work."""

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
from optimizers.checks import check_run, with_dependants, with_work_due
from optimizers.recipe import UncheckedRecipe
from optimizers.recipes.common import with_newton
from optimizers.settings import apply_changes, sets_length
from optimizers.transfer import remarks, transferred
from speedrun.bundle.host import Host
from speedrun.bundle.recipe_file import read_recipe_file, refuse_training_script
from speedrun.data.shards import FINEWEB_FOLDER, VOCABULARIES, list_shards
from speedrun.data.sources import (
    Dataset,
    ShardFiles,
    assume_fineweb,
    check_tokens,
    find_python_text,
    find_shards,
    fineweb_shards_for,
)
from speedrun.data.windows import find_windows, text_of
from speedrun.errors import Refusal
from speedrun.presets import (
    BENCHMARK,
    BENCHMARK_GPT,
    PRESETS,
    PROXY,
    SIZE_OPTIONS,
    Architecture,
    Preset,
    architecture_of,
    check_ranks,
    resized,
)
from speedrun.run.checkpoints import resumed_run, unchecked_run
from speedrun.run.config import Config
from speedrun.run.forks import Fork
from speedrun.run.machine import asked_for, check_compiler, check_gpu_generation, choose_device, fitted_to_gpus


def find_fineweb(steps: int, preset: Preset) -> Dataset:
    return find_shards(FINEWEB_FOLDER, steps, preset)


def fetch_and_find_fineweb(steps: int, preset: Preset) -> Dataset:
    from speedrun.data.fetching import fetch_fineweb

    fetch_fineweb(fineweb_shards_for(steps, preset), FINEWEB_FOLDER)
    return find_fineweb(steps, preset)


def usual_preset(device: str) -> str:
    return BENCHMARK if device == "cuda" else "tiny"


def wanted_device(options: Namespace) -> str | None:
    """The proxy is too small to gain from a GPU."""
    return options.device or ("cpu" if options.preset == PROXY else None)


def preset_of(options: Namespace, device: str) -> Preset:
    return resized(PRESETS[options.preset or usual_preset(device)], vars(options))


def settings_for(model: Architecture, preset: Preset, dataset: Dataset) -> dict[str, Any]:
    """Those in which another model's own benchmark differs from the preset."""
    if model is BENCHMARK_GPT:
        return {}
    vocab_size = model.vocab_size if dataset.vocab_size == VOCABULARIES["gpt2"].padded_size else dataset.vocab_size
    if isinstance(text := text_of(dataset.data), ShardFiles):
        for name in text.tokens:
            check_tokens(text.folder / name, vocab_size)
    every = min(preset.val_every, model.val_every or preset.val_every)
    found = {"head_dim": min(preset.head_dim, model.head_dim), "vocab_size": vocab_size}
    found |= {"val_every": every, "val_every_late": every}
    return found | {"loss_scale": 1 / preset.batch_tokens if model.takes_mean_loss else 1}


def length_of(options: Namespace, written: Recipe, usual_steps: int | None, is_checked: bool) -> int:
    lengths = [change for change in options.set if sets_length(change)]
    if not lengths:
        return options.steps or usual_steps or written.steps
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
    return UncheckedRecipe(**vars(recipe) | {key: ast.literal_eval(identity[f"the recipe's {key}"]) for key in keys})


def built_in_recipe(options: Namespace) -> Recipe:
    """Before release 0.8, two recipes had Newton-Muon as it was published. A run that began then goes on with that."""
    if options.recipe in ("newton-contra-soft", "newton-frontier"):
        stored = resumed_run(options)
        if stored is not None and not stored.get("begun_by"):
            return with_newton(load_recipe(options.recipe.removeprefix("newton-")), period=64)
    return load_recipe(options.recipe)


def recipe_settings(options: Namespace, usual_steps: int | None) -> dict[str, Any]:
    """The fields of a `Config` that the recipe, its changes and the seed give."""
    refuse_training_script(options.recipe)
    file = read_recipe_file(Path(options.recipe)) if options.recipe.endswith(".py") else None
    written, stored = file.recipe if file else built_in_recipe(options), unchecked_run(options)
    steps = length_of(options, written, usual_steps, is_checked=stored is None)
    changes = with_dependants(written, options.set) if stored is None else options.set
    recipe = checked_recipe(written, changes, steps) if stored is None else recipe_as_begun(written, changes, stored)
    name = " ".join([Path(options.recipe).name, *changes])
    # Runs count as evidence only if they are independent, so the default is not a fixed seed.
    seed = secrets.randbelow(2**32) if options.seed is None else options.seed
    return {"recipe": recipe, "recipe_name": name, "recipe_file": file, "steps": steps, "seed": seed}


def proxy_settings(options: Namespace, preset: Preset) -> dict[str, Any]:
    """As `recipe_settings`, with the recipe carried over to the proxy's sizes.

    Every recipe is scored after as many steps, and gets gradients as large as the benchmark's batch gives.
    """
    chosen, benchmark = recipe_settings(options, preset.steps), PRESETS[BENCHMARK]
    recipe, steps = replace(chosen["recipe"], validated_finely_from=None), chosen["steps"]
    if not any(map(sets_length, options.set)):
        steps = round(steps * recipe.steps / (recipe.scored_at or recipe.steps))
    if "RANK" not in os.environ:
        for remark in remarks(recipe, steps):
            print(f"note: on the proxy, {remark}", file=sys.stderr)
    check_run(recipe := transferred(recipe, steps, benchmark.model_dim / preset.model_dim, preset.num_layers), steps)
    return chosen | {"recipe": recipe, "steps": steps, "loss_scale": benchmark.batch_tokens / preset.batch_tokens}


def make_config(options: Namespace, device: str, default_data: Callable[[int, Preset], Dataset]) -> Config:
    preset_name, preset = options.preset or usual_preset(device), preset_of(options, device)
    chosen = proxy_settings(options, preset) if preset_name == PROXY else recipe_settings(options, preset.steps)
    chosen["micro_batch"] = options.micro_batch or preset.micro_batch
    steps, bf16 = chosen["steps"], device == "cuda" if options.bf16 is None else options.bf16
    if preset_name == PROXY:
        dataset = find_windows(options.data, steps, preset)
    elif options.data is not None:
        dataset = find_shards(options.data, steps, preset)
    else:
        dataset = find_python_text(steps, preset) if preset_name == "tiny" else default_data(steps, preset)
    chosen |= settings_for(architecture_of(chosen["recipe"]), preset, dataset)
    # What the user gave wins over another model's own settings.
    chosen |= {"head_dim": preset.head_dim} if options.head_dim else {}
    chosen |= dict.fromkeys(("val_every", "val_every_late"), preset.val_every) if options.val_every else {}
    return Config(
        **asdict(preset) | dataset._asdict() | chosen,
        preset=preset_name,
        device=device,
        bf16=bf16,
        compiled=device == "cuda" if options.compile is None else options.compile,
        attention=asked_for(options.cudnn_attention, device, bf16),
        log_dir=options.log_dir,
    )


def hosts_data(options: Namespace, host: Host, steps: int, preset: Preset, find: Callable[..., Dataset]) -> Any:
    """The shards of `--data` or else, for a run here, the clone's own. `find` gives FineWeb if there are none."""
    if (folder := host.data_folder()) is None or not preset.batch_tokens:
        return "what upstream's script reads"
    if find is not assume_fineweb and (options.data or list_shards(host.clone / folder, "train")):
        return find_shards(options.data or host.clone / folder, steps, preset).data
    if folder == FINEWEB_FOLDER:
        return find(steps, preset).data
    return str(folder) if find is assume_fineweb else find_shards(host.clone / folder, steps, preset).data


def config_in_host(options: Namespace, host: Host, device: str, find: Callable[..., Dataset]) -> Config:
    """A run in upstream's form. The clone's script fixes all but the recipe, the length and the seed."""
    fixed = ["preset", "micro_batch", "bf16", "compile", "cudnn_attention", *SIZE_OPTIONS]
    fixed += ["data"] * (find is assume_fineweb)
    if given := [name for name in fixed if getattr(options, name) is not None]:
        raise Refusal(f"with --upstream, {host.path} decides that. Leave out --{given[0].replace('_', '-')}.")
    chosen, sizes = recipe_settings(options, None), host.sizes()
    if architecture_of(chosen["recipe"]) is not BENCHMARK_GPT:
        raise Refusal(f"{options.recipe} trains another model than upstream's baseline. Leave out --upstream.")
    vocab_size = sizes.pop("vocab_size")
    preset = replace(PRESETS[BENCHMARK], **sizes)
    chosen |= {"data": hosts_data(options, host, chosen["steps"], preset, find), "vocab_size": vocab_size}
    return Config(**asdict(preset) | chosen, preset=BENCHMARK, device=device, bf16=True, compiled=device == "cuda")


def check_machine(options: Namespace, device: str) -> None:
    if device == "cuda" and options.bf16 is not False:
        check_gpu_generation()
    if options.compile or (device == "cuda" and options.compile is None):
        check_compiler(device)


def check_supervision(options: Namespace) -> None:
    for name in ("resume", "checkpoint_every", "keep_at"):
        if getattr(options, name) and options.checkpoint_dir is None:
            raise Refusal(f"--{name.replace('_', '-')} needs --checkpoint-dir.")
    if options.save_weights is not None and options.save_weights.exists() and not options.resume:
        raise Refusal(f"{options.save_weights} exists. Give another --save-weights, or remove it.")
    check_wandb(options)


def check_wandb(options: Namespace) -> None:
    if (options.wandb or options.wandb_matrices) and find_spec("wandb") is None:
        raise Refusal(f"--wandb needs the package: {shlex.quote(sys.executable)} -m pip install wandb")


def fork_of(options: Namespace, config: Config, verify: bool = True) -> Fork | None:
    """It also checks the steps of `--keep-at`, which must lie after the fork."""
    fork = options.fork_from and Fork(options.fork_from, config, verify)
    if fork and options.seed not in (None, seed := fork.identity["seed"]):
        raise Refusal(f"a fork keeps the seed of its checkpoint, which is {seed}. Leave out --seed.")
    first = fork.step + 1 if fork else 1
    if outside := [step for step in options.keep_at if not first <= step <= config.steps]:
        raise Refusal(f"--keep-at {outside[0]} is not one of this run's steps, {first} to {config.steps}.")
    return fork


def config_here(options: Namespace, ranks: int | None = None, fetch: bool = False) -> Config:
    """A run on this machine. With `fetch`, GPUs get the FineWeb shards that they lack, once all else is in order."""
    check_machine(options, device := choose_device(wanted_device(options)))
    check_ranks(preset_of(options, device).batch_sequences, ranks or 1)
    config = make_config(options, device, fetch_and_find_fineweb if fetch and device == "cuda" else find_fineweb)
    return config if options.micro_batch else fitted_to_gpus(config)


def config_elsewhere(options: Namespace) -> Config:
    """A run on a machine that is not at hand: the benchmark on GPUs, unless the options say otherwise."""
    device = wanted_device(options) or (choose_device(None) if options.preset == "tiny" else "cuda")
    return make_config(options, device, assume_fineweb)
