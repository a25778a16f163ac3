"""Find out what this machine's GPUs can do: whether they work, what fits in them, and which attention to take."""

import os
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention
from torch.nn.attention import SDPBackend

from optimizers import Group
from optimizers.engine.collectives import rank, sum_over_ranks, world_size
from optimizers.engine.optimizer import Engine, initial_state
from optimizers.stages.wrapper import wrapper_in
from speedrun.errors import Refusal
from speedrun.run.config import Config

MOST_CPU_RANKS = 2
# By default glibc maps each large tensor afresh, and with GPT-2's logits the page faults outweigh the arithmetic.
REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}
CPU_HINT = "To train on the CPU anyway, pass --device cpu."
MENDED = "in a clone, ./run.sh installs a CUDA build of torch, which needs driver 580 or later"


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
GUESSED_COPIES = 8  # of a weight in float32, for state that cannot be outlined
LOG_BYTES = 2**20  # ample for the rest of a checkpoint: its log, the generators and the names of its tensors


def weight_bytes(config: Config) -> int:
    return 4 * config.model_dim * (12 * config.num_layers * config.model_dim + 2 * config.vocab_size)


def outline_weights(config: Config) -> dict[str, Tensor]:
    """The model's parameters, on the meta device."""
    width, is_older = config.model_dim, config.recipe.older_model
    block = {f"attn.{name}": (width, width) for name in ("q", "k", "v", "proj")}
    block |= {"mlp.fc": (4 * width, width), "mlp.proj": (width, 4 * width)}
    prefixes = [f"blocks.{depth}." for depth in range(config.num_layers)]
    layers = {prefix + name: shape for prefix in prefixes for name, shape in block.items()}
    shapes: dict[str, tuple[int, ...]] = {}
    if not is_older:
        layers["proj"] = (config.vocab_size, width)
        shapes |= {f"{path}.bias": shape[:1] for path, shape in layers.items()}
        shapes |= {f"{prefix}{norm}.gains": (width,) for prefix in ("", *prefixes) for norm in ("norm1", "norm2")}
    shapes |= {f"{path}.weight": shape for path, shape in layers.items()}
    weights = {name: torch.empty(shape, dtype=torch.float32, device="meta") for name, shape in shapes.items()}
    dtype = torch.bfloat16 if config.bf16 and not is_older else torch.float32
    return weights | {"embed.weight": torch.empty(config.vocab_size, width, dtype=dtype, device="meta")}


def matrix_state_bytes(group: Group, shape: tuple[int, ...], dtype: torch.dtype) -> int:
    weight = torch.empty(shape, dtype=dtype, device="meta")
    wrapped = 2 * weight.nbytes if wrapper_in(group.stages) else 0  # a guess: as much as Adam keeps
    try:
        return wrapped + sum(value.nbytes for value in initial_state(group.stages, weight).values())
    except Exception:  # a user's stage may read values, which a meta tensor lacks; a faulty one is reported later
        return GUESSED_COPIES * 4 * weight.numel()


def state_bytes(config: Config) -> int:
    """Of all that the recipe's stages declare. A parameter that no pattern matches is left to the recipe's checks."""
    counts = Counter(
        (config.recipe.group_of(name), (1, 1, *weight.shape)[-3:], weight.dtype)
        for name, weight in outline_weights(config).items()
        if any(fnmatchcase(name, pattern) for pattern in config.recipe.groups)
    )
    return sum(count * matrix_state_bytes(*kind) for kind, count in counts.items())


def checkpoint_bytes(config: Config) -> int:
    return sum(weight.nbytes for weight in outline_weights(config).values()) + state_bytes(config) + LOG_BYTES


def gpu_bytes(config: Config, micro_batch: int) -> float:
    """For one rank that holds all the state."""
    tokens, size = micro_batch * config.seq_len, 2 if config.bf16 else 4
    kept_widths, logit_bytes = (20, 2 * size) if config.compiled else (45, 16)
    activations = tokens * config.num_layers * config.model_dim * kept_widths * size
    logits = min(tokens * config.vocab_size, 2**30) * logit_bytes  # of one chunk
    state = 2 * state_bytes(config)  # a step and a refresh work on copies of it
    weights = 6 * weight_bytes(config)  # with their gradients, the buckets and a step's temporaries
    return CONTEXT_BYTES + state + weights + activations + logits


def fitted_to_gpus(config: Config) -> Config:
    """The micro-batch is halved until it fits the smallest GPU. That changes only rounding."""
    if config.device != "cuda":
        return config
    memory = min(torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count()))
    micro_batch = config.micro_batch
    while micro_batch > 1 and gpu_bytes(config, micro_batch) > USABLE_SHARE * memory:
        micro_batch //= 2
    return replace(config, micro_batch=micro_batch)


CUDNN, FLASH, EFFICIENT = "CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"
BACKEND_NAMES = {CUDNN: "cuDNN", FLASH: "FlashAttention", EFFICIENT: "memory-efficient"}
ATTENTION_TOLERANCE = 0.05  # relative; rounding to bf16 explains up to about 0.015


def use_attention(model: Any, backend: str) -> None:
    """The back end goes into a block's graph. The compiler and its cache do not notice a change of torch's flags."""
    for block in model.blocks:
        block.attn.backend = backend


def block_results(model: Any, config: Config, device: torch.device) -> list[Tensor]:
    """A block's outputs and gradients at the run's shapes, with random matrices: zeros would hide attention."""
    block, generator = model.blocks[0], torch.Generator(device).manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    weights: dict[str, Tensor] = {
        name: nn.Parameter(draw(*p.shape) / p.size(1) ** 0.5 if p.ndim == 2 else p.detach())
        for name, p in block.named_parameters()
    }
    sequences = min(config.micro_batch, config.batch_sequences // world_size())
    x = (0.02 * draw(sequences, config.seq_len, config.model_dim)).type_as(model.embed.weight)
    with torch.no_grad():  # validation has a graph of its own
        validated = torch.func.functional_call(block, weights, x)
    x.requires_grad_()
    trained = torch.func.functional_call(block, weights, x)
    trained.backward(draw(*x.shape).type_as(trained))
    return [validated, trained.detach(), *(p.grad for p in weights.values() if p.grad is not None and p.ndim == 2)]


def asked_for(cudnn: bool | None, device: str, bf16: bool) -> str:
    """The back end of a script that runs by itself. It is empty if torch is to choose."""
    if cudnn is None or device != "cuda":
        return ""
    return (CUDNN if cudnn else FLASH) if bf16 else EFFICIENT


def trial_fault(model: Any, backend: str, reference: str, config: Config, device: torch.device) -> str:
    """What goes wrong with `backend` in the graphs that the run will use, if anything. It issues no collective."""
    use_attention(model, reference)
    with torch.compiler.set_stance("force_eager"):
        wanted = block_results(model, config, device)
    use_attention(model, backend)
    try:
        found = block_results(model, config, device)
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    errors = [(x.float() - y.float()).norm() / y.float().norm() for x, y in zip(found, wanted, strict=True)]
    worst = torch.stack(errors).max()
    return "" if worst < ATTENTION_TOLERANCE else f"it differs from {BACKEND_NAMES[reference]} by {worst:.2g}"


def attention_on_offer(config: Config, device: torch.device) -> tuple[bool, str]:
    """Whether to try cuDNN, and the back end to take otherwise. That is never the slow math back end."""
    dtype = torch.bfloat16 if config.bf16 else torch.float32
    q = torch.empty(1, 1, config.seq_len, config.head_dim, dtype=dtype, device=device, requires_grad=True)
    problem = SDPAParams(q, q, q, None, 0.0, True, False)
    is_wanted = config.attention == CUDNN
    if not config.attention:
        is_wanted = torch._fused_sdp_choice(q, q, q, is_causal=True) == SDPBackend.CUDNN_ATTENTION.value
    return is_wanted and can_use_cudnn_attention(problem), FLASH if can_use_flash_attention(problem) else EFFICIENT


def choose_attention(model: nn.Module, optimizer: Engine, config: Config, device: torch.device) -> str:
    """Take cuDNN only if it passes its trial on every rank. The result names the choice, for the log."""
    tries_cudnn, fallback = attention_on_offer(config, device)
    fault = trial_fault(model, CUDNN, fallback, config, device) if tries_cudnn else ""
    if fault:
        print(f"cuDNN's attention failed its trial on rank {rank()}: {fault}", file=sys.stderr, flush=True)
    votes = sum_over_ranks(torch.tensor([bool(fault), not tries_cudnn], dtype=torch.float32, device=device))
    has_failed, is_untried = bool(fault or votes[0].any()), bool(not tries_cudnn or votes[1].any())
    backend = fallback if has_failed or is_untried else CUDNN
    use_attention(model, backend)
    optimizer.zero_grad()  # or else a measurement would count the trial's pass
    return BACKEND_NAMES[backend] + (", since cuDNN failed its trial" if has_failed else "")
