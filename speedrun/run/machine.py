"""Find out, before any time is paid for, whether this machine's GPUs can be used and what fits in them."""

import os
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from optimizers.engine.extensions import Refreshing, extensions_for
from speedrun.errors import Refusal
from speedrun.run.config import Config

MOST_CPU_RANKS = 2
# By default glibc maps each large tensor afresh, and with GPT-2's logits the page faults outweigh the arithmetic.
REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}
CPU_HINT = "To train on the CPU anyway, pass --device cpu."
MENDED = "in a clone, ./run.sh installs a build of torch that fits the driver"


def count_listed_gpus() -> int:
    """The GPUs that the driver knows, whatever torch makes of them."""
    if shutil.which("nvidia-smi") is None:
        return 0
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=False)
    except subprocess.TimeoutExpired:
        raise Refusal(f"nvidia-smi does not answer, so the GPU driver needs attention.\n{CPU_HINT}") from None
    said = (listing.stdout + listing.stderr).strip()
    if listing.returncode and "No devices" not in said:
        raise Refusal(f"nvidia-smi fails, so the GPU driver needs attention: {' '.join(said.split())}\n{CPU_HINT}")
    return sum(line.startswith("GPU ") for line in said.splitlines())


def choose_device(wanted: str | None) -> str:
    """'cuda' or 'cpu'; never 'cpu' on a machine with GPUs unless that was asked for."""
    if wanted == "cpu":
        return "cpu"
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    listed = count_listed_gpus()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if usable and (usable >= listed or visible is not None):
        return "cuda"
    if not listed and wanted is None:
        return "cpu"
    if torch.version.cuda is None:
        why = f"torch {torch.__version__} is built without CUDA; {MENDED}"
    elif complaints:
        why = f"{' '.join(str(complaints[0].message).split())}; {MENDED}"
    elif visible is not None:
        why = f"CUDA_VISIBLE_DEVICES is {visible!r}"
    else:
        why = f"check that the driver supports CUDA {torch.version.cuda}; {MENDED}"
    raise Refusal(f"nvidia-smi lists {listed} GPUs and torch can use {usable}: {why}.\n{CPU_HINT}")


def count_processors(device: str) -> int:
    return torch.cuda.device_count() if device == "cuda" else torch.get_num_threads()


def usual_ranks(device: str) -> int:
    return count_processors(device) if device == "cuda" else min(count_processors(device), MOST_CPU_RANKS)


def rank_environment(device: str, ranks: int) -> dict[str, str]:
    """Variables for each of the `ranks` ranks on this machine. Those that the user has set win."""
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks))}
    return {
        key: os.getenv(key, value) for key, value in (threads | REUSE_MEMORY if device == "cpu" else threads).items()
    }


def check_gpu_generation() -> None:
    if torch.cuda.get_device_capability(0) < (8, 0):
        raise Refusal(f"the {torch.cuda.get_device_name(0)} is too old for bf16; pass --no-bf16 --no-compile")


@contextmanager
def gpu_limits_explained(device: str) -> Iterator[None]:
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if device == "cuda" and ranks > gpus:
        raise Refusal(f"{ranks} ranks on this machine need {ranks} GPUs, and there are {gpus}.")
    try:
        yield
    except torch.OutOfMemoryError:
        raise Refusal("a GPU ran out of memory. Give a smaller --micro-batch; the mathematics stays.") from None


def check_compiler(device: str) -> None:
    """torch.compile builds a small C module for GPUs, and its kernels as C++ for a CPU."""
    variable, usual = ("CC", ("gcc", "clang")) if device == "cuda" else ("CXX", ("g++", "clang++"))
    candidates = (os.environ[variable],) if variable in os.environ else usual
    if not any(shutil.which(candidate) for candidate in candidates):
        raise Refusal(
            f"torch.compile needs a C compiler and found no {' or '.join(candidates)}.\n"
            "Install one (apt-get install build-essential), or pass --no-compile and train more slowly."
        )
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.is_file():
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        raise Refusal(
            f"torch.compile needs Python's headers and {header} is missing.\n"
            f"Install them (apt-get install {package}), or pass --no-compile and train more slowly."
        )


USABLE_SHARE, CONTEXT_BYTES = 0.9, 1e9


def weight_bytes(config: Config) -> int:
    return 4 * config.model_dim * (12 * config.num_layers * config.model_dim + 2 * config.vocab_size)


def checkpoint_bytes(config: Config, refreshes: bool) -> int:
    """At most. A recipe that refreshes has SOAP's Gram matrices and bases, and perhaps more of their size."""
    return weight_bytes(config) * (18 if refreshes else 4)


def gpu_bytes(config: Config, micro_batch: int) -> float:
    """For one rank that holds all the state."""
    tokens, size = micro_batch * config.seq_len, 2 if config.bf16 else 4
    kept_widths, logit_bytes = (20, 2 * size) if config.compiled else (45, 16)
    activations = tokens * config.num_layers * config.model_dim * kept_widths * size
    logits = min(tokens * config.vocab_size, 2**30) * logit_bytes  # of one chunk
    return (
        CONTEXT_BYTES
        + checkpoint_bytes(config, Refreshing in extensions_for(config.recipe))
        + 4 * weight_bytes(config)
        + activations
        + logits
    )


def fitted_to_gpus(config: Config) -> Config:
    """The micro-batch is halved until it fits the smallest GPU. That changes only rounding."""
    if config.device != "cuda":
        return config
    memory = min(torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count()))
    micro_batch = config.micro_batch
    while micro_batch > 1 and gpu_bytes(config, micro_batch) > USABLE_SHARE * memory:
        micro_batch //= 2
    return replace(config, micro_batch=micro_batch)
