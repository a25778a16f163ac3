"""The text of a run's log, in the benchmark's format."""

import torch

from optimizers.ranks import Ranks
from speedrun.logs.format import LOG_FORMAT, NOT_THE_BENCHMARK
from speedrun.plan import Plan


def machine_text(device: torch.device) -> str:
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    software = f"PyTorch {torch.__version__} compiled for CUDA {torch.version.cuda}"
    return f"{software} on {hardware} with world_size {Ranks.current().count}"


def departure_line(plan: Plan) -> str:
    return f"{NOT_THE_BENCHMARK}: {'; '.join(plan.departures())}."


def log_header(plan: Plan, device: torch.device) -> str:
    given = {"recipe": plan.recipe_name, "data": str(plan.data), "scored_step": plan.scored_step}
    given |= {key: value for key, value in vars(plan).items() if not key.startswith(("recipe", "data", "log_dir"))}
    settings = " ".join(f"{key}={value!r}" for key, value in given.items())
    warning = f"\n{departure_line(plan)}" if plan.departures() else ""
    return f"Running {machine_text(device)}\nSettings: {settings} log_format={LOG_FORMAT}{warning}"
