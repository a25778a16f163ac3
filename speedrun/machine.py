"""Find out, before any time is paid for, whether this machine's GPUs can be used."""

import os
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from speedrun.refusal import Refusal

MOST_CPU_RANKS = 2
# By default glibc maps each large tensor afresh, and with GPT-2's logits the page faults outweigh the arithmetic.
REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}
CPU_WAY_OUT = "To train on the CPU anyway, pass --device cpu."
MENDED = "in a clone, ./run.sh installs a build of torch that fits the driver"


def count_listed_gpus() -> int:
    """The GPUs that the driver knows, whatever torch makes of them."""
    if shutil.which("nvidia-smi") is None:
        return 0
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=False)
    except subprocess.TimeoutExpired:
        raise Refusal(f"nvidia-smi does not answer, so the GPU driver needs attention.\n{CPU_WAY_OUT}") from None
    said = (listing.stdout + listing.stderr).strip()
    if listing.returncode and "No devices" not in said:
        raise Refusal(f"nvidia-smi fails, so the GPU driver needs attention: {' '.join(said.split())}\n{CPU_WAY_OUT}")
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
    raise Refusal(f"nvidia-smi lists {listed} GPUs and torch can use {usable}: {why}.\n{CPU_WAY_OUT}")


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
