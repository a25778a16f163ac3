"""The text of a run's log, in the benchmark's format."""

import sys
from dataclasses import asdict
from pathlib import Path

import torch

from speedrun.dataset import Dataset
from speedrun.plan import Plan
from speedrun.presets import BENCHMARK

LOG_FORMAT = 1
LOG_SEPARATOR = "=" * 100


def run_source(trainer: Path, recipe_name: str) -> str:
    """The trainer, the recipe file if there is one, and every module of this project that the run has loaded."""
    files = {trainer.name: trainer}
    if recipe_name.endswith(".py"):
        files[f"recipe {Path(recipe_name).name}"] = Path(recipe_name)
    root = Path(__file__).parent.parent
    for name, module in sorted(sys.modules.items()):
        if name.partition(".")[0] in ("optimizers", "speedrun") and module.__file__:
            files[Path(module.__file__).relative_to(root).as_posix()] = Path(module.__file__)
    return "\n\n".join(f"# file: {name}\n{path.read_text('utf-8-sig')}" for name, path in files.items()).rstrip()


def departures(plan: Plan, dataset: Dataset) -> list[str]:
    """The ways in which this run is not the benchmark."""
    found = {
        f"the preset is {plan.preset_name}, not {BENCHMARK}": plan.preset_name != BENCHMARK,
        "the data is not FineWeb": not dataset.is_fineweb,
        "the activations are not bf16": not plan.bf16,
    }
    return [reason for reason, holds in found.items() if holds]


def header_lines(plan: Plan, dataset: Dataset, device: torch.device, ranks: int) -> list[str]:
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    settings = {
        "recipe": Path(plan.recipe_name).name,
        "seed": plan.seed,
        "steps": plan.steps,
        "scored_step": plan.scored_step,
        "preset": plan.preset_name,
        "data": dataset.name,
        "micro_batch": plan.micro_batch,
        "bf16": plan.bf16,
        "compile": plan.compiled,
        "log_format": LOG_FORMAT,
    }
    sizes = asdict(plan.preset) | {"vocab_size": dataset.vocab_size, "val_tokens": len(dataset.val) - 1}
    del sizes["steps"], sizes["micro_batch"]
    reasons = departures(plan, dataset)
    return [
        f"Running PyTorch {torch.__version__} compiled for CUDA {torch.version.cuda} on {hardware} "
        f"with world_size {ranks}",
        "Settings: " + " ".join(f"{key}={value!r}" for key, value in settings.items()),
        "Sizes: " + " ".join(f"{key}={value}" for key, value in sizes.items()),
        *([f"NOT THE BENCHMARK: {'; '.join(reasons)}."] if reasons else []),
    ]


def validation_line(step: int, steps: int, loss: float, seconds: float, step_seconds: float) -> str:
    return f"step:{step}/{steps} val_loss:{loss:.5f} train_time:{seconds:.3f}s step_avg:{1000 * step_seconds:.2f}ms"
