"""Build the stand-in for CUDA's libraries, and start a process that uses it."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from speedrun import ROOT
from speedrun.errors import Refusal
from speedrun.run.machine import check_compiler

CACHE = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "null_gpu"
SOURCE = Path(__file__).with_name("stand_in.c")
# Triton looks these up by name, so torch's libraries do not list them.
DRIVER_CALLS = (
    "cuInit", "cuCtxGetLimit", "cuCtxSetCurrent", "cuCtxSetLimit", "cuFuncSetAttribute", "cuFuncSetCacheConfig",
    "cuGetErrorString", "cuModuleUnload", "cuOccupancyMaxActiveClusters", "cuPointerGetAttributes",
    "cuTensorMapEncodeIm2col", "cuTensorMapEncodeTiled",
)  # fmt: skip
LEFT_REAL = {"cudaGetErrorString", "cudaGetErrorName", "ncclGetVersion", "ncclGetErrorString", "cublasLtGetVersion"}
DOES_WORK = (
    r"(cublas|cusolverDn)[SDCZX](?!et|estroy|reate|.*(bufferSize|Set)).*|nccl(Send|Recv|AlltoAll|Gather|\w+Config)"
)


def workspace_queries(header: Path) -> dict[str, str]:
    """A C definition of each of cuSOLVER's calls that ask for the size of a workspace. Each answers 256."""
    found = {}
    for name, listed in re.findall(r"(cusolverDn\w+_bufferSize)\s*\(([^)]*)\)", header.read_text()):
        parameters, answers = [], ""
        for place, parameter in enumerate(listed.split(",")):
            size = re.fullmatch(r"\s*(int|size_t)\s*\*\s*(lwork|workspace)\w*\s*", parameter, re.IGNORECASE)
            is_float = re.fullmatch(r"\s*(float|double)\s+\w+\s*", parameter)
            parameters.append(f"{size[1] + ' *' if size else 'double' if is_float else 'long'} a{place}")
            answers += f"*a{place} = 256; " if size else ""
        found[name] = f"int {name}({', '.join(parameters)}) {{ {answers}return 0; }}"
    return found


def default_calls(site: Path) -> str:
    """C source with a weak definition of every call that torch can make. One that does work is noted as uncosted."""
    callers = [
        site / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_cuda_linalg", "torch_python")
    ]
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", *callers], text=True)
    names = {*re.findall(r" ((?:_*cuda[A-Z]|cublas|cusolver|cusparse|nccl)\w+)", symbols), *DRIVER_CALLS} - LEFT_REAL
    lines = ["#include <stddef.h>", "int null_note(void *, char *);"]
    queries = workspace_queries(site / "nvidia/cu13/include/cusolverDn.h")
    for name in sorted(names):
        result = f'null_note(0, "uncosted {name}")' if re.fullmatch(DOES_WORK, name) else 0
        lines.append("__attribute__((weak)) " + queries.get(name, f"int {name}() {{ return {result}; }}"))
    return "\n".join(lines)


def build_stand_in() -> Path:
    if not (torch.version.cuda or "").startswith("13."):
        raise Refusal(f"the null GPU needs a CUDA 13 build of torch, not {torch.__version__}. ./run.sh installs one.")
    if not (shutil.which("gcc") and shutil.which("nm")):
        raise Refusal("the null GPU needs gcc and nm. Install them (apt-get install build-essential).")
    check_compiler("cuda")
    site = Path(torch.__file__).parents[1]
    key = hashlib.sha256(SOURCE.read_bytes() + Path(__file__).read_bytes() + torch.__version__.encode()).hexdigest()
    library = CACHE / key[:12] / "libcuda.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_name(f"draft{os.getpid()}")
        headers = [f"-I{site}/nvidia/cu13/include", f"-I{site}/triton/backends/nvidia/include"]
        command = ["gcc", "-std=gnu17", "-shared", "-fPIC", *headers, "-Wl,-soname,libcuda.so.1", f"-o{draft}"]
        subprocess.run([*command, str(SOURCE), "-xc", "-"], input=default_calls(site), text=True, check=True)
        draft.replace(library)
    return library


def null_environment(triton: bool) -> dict[str, str]:
    """The variables of a process that may call `device.switch_on`. With `triton`, kernels are really compiled."""
    library = build_stand_in()
    return {
        "LD_PRELOAD": str(library),
        "NULL_GPU_LIBRARY": str(library),
        "NULL_GPU_TRITON": "1" if triton else "",
        "CUDA_VISIBLE_DEVICES": "0",
        "TRITON_LIBCUDA_PATH": str(library.parent),
        # Kernels that were tuned on made-up times must never reach the caches of a real run.
        "TRITON_CACHE_DIR": str(CACHE / "ptx"),
        "TORCHINDUCTOR_CACHE_DIR": str(CACHE / ("triton" if triton else "inductor")),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "TORCH_NCCL_PROPAGATE_ERROR": "0",
    }


def run_rank(job: dict[str, Any], rank: int, ranks: int, environment: dict[str, str], folder: Path) -> int:
    """Run `worker.py` as one rank, with only these variables. It leaves `trace` and `output` in `folder`."""
    (folder / "job.json").write_text(json.dumps(job))
    place = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": 0}
    variables = environment | {key: str(value) for key, value in place.items()}
    path = os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")]))
    variables |= {"MASTER_ADDR": "localhost", "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    with (folder / "output").open("wb") as output:
        command = [sys.executable, "-m", "benchmarks.null_gpu.worker"]
        return subprocess.call(command, cwd=folder, env=variables, stdout=output, stderr=output)
