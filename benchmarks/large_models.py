"""Time one step of the classes beside torch.optim.Muon and dion, on the hidden matrices of a 124M and a 1B model.

    python -m benchmarks.large_models          on this machine's GPU
    python -m benchmarks.large_models --null   estimates, from the null GPU

The three Muons take five iterations in bf16 on float32 weights. dion is left out unless it can be imported.
The other classes take twelve iterations; name them with --only. Those that measure inputs are timed over one period.
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

import optimizers

# The layers, and the (outputs, inputs) of each one's matrices: GPT-2 small and Llama 3.2 1B.
MODELS = {
    "124M": (12, [(768, 768)] * 4 + [(3072, 768), (768, 3072)]),
    "1B": (16, [(2048, 2048)] * 2 + [(512, 2048)] * 2 + [(8192, 2048)] * 2 + [(2048, 8192)]),
}
PEERS = ("torch.optim.Muon", "dion")
OURS = ("Muon", "ContraMuon", "SoftMuon", "NewtonMuon", "TonerMuon")
TOKENS = 1024


def build(name: str, layers: nn.ModuleList) -> Any:
    if name == "torch.optim.Muon":
        return torch.optim.Muon(layers.parameters())
    if name.startswith("dion"):
        return import_module("dion").Muon(layers.parameters(), nesterov=True, use_triton=name != "dion")
    return getattr(optimizers, name)(layers, routes={"*": "muon"})


def take_steps(model: str, name: str, steps: int, timer: Callable[[str], Any]) -> None:
    count, shapes = MODELS[model]
    layers = nn.ModuleList(nn.Linear(inputs, outputs, False, "cuda") for outputs, inputs in shapes * count)
    optimizer = build(name, layers)
    period = optimizer.defaults.get("period", 0)
    for t in range(2 * period or 2 + steps):  # the first ones compile and allocate
        if not t or (period and (t + 1) % period == 0):
            optimizer.zero_grad()
            for layer in layers:
                outputs = layer(torch.randn(TOKENS, layer.get_parameter("weight").size(1), device="cuda"))
                outputs.backward(torch.randn_like(outputs))
        with timer(f"{model},{name}" if t >= (period or 2) else "warm-up"):
            optimizer.step()


def show(seconds: dict[str, list[float]]) -> None:
    means = {label: 1000 * statistics.mean(times) for label, times in seconds.items() if label != "warm-up"}
    for label, ms in means.items():
        model, name = label.split(",")
        peers = [one for other, one in means.items() if other.startswith((f"{model},torch", f"{model},dion"))]
        ratio = f"{min(peers) / ms:7.2f} times the speed of the faster peer" if peers else ""
        print(f"{model:<6}{name:<20}{ms:9.1f} ms{ratio}")


def run(options: argparse.Namespace, timer: Callable[[str], Any]) -> Iterator[str]:
    for model in options.models:
        for name in options.only:
            if name.startswith("dion") and not find_spec("dion"):
                continue
            take_steps(model, name, options.steps, timer)
            gc.collect()
            yield f"{model} {name}"


def measure(options: argparse.Namespace) -> None:
    seconds, began = defaultdict(list), time.perf_counter()

    @contextmanager
    def timer(label: str) -> Iterator[None]:
        torch.cuda.synchronize()
        start = time.perf_counter()
        yield
        torch.cuda.synchronize()
        seconds[label].append(time.perf_counter() - start)

    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}")
    for done in run(options, timer):
        ms = 1000 * statistics.mean(seconds[done.replace(" ", ",", 1)])
        print(f"after {time.perf_counter() - began:.0f} s: {done}, {ms:.1f} ms", flush=True)
    show(seconds)


def trace(options: argparse.Namespace) -> None:
    """In the null GPU's process."""
    from benchmarks.null_gpu.device import mark

    @contextmanager
    def timer(label: str) -> Iterator[None]:
        mark("warm-up")
        torch.cuda.synchronize()
        yield
        mark(label)

    for _ in run(options, timer):
        mark("warm-up")


def estimate(options: argparse.Namespace) -> None:
    from benchmarks.null_gpu.launch import null_environment, run_rank
    from benchmarks.null_gpu.timeline import read_trace

    arguments = ["--steps=1", "--models", *options.models, "--only", *options.only]
    job = {"path": __file__, "steps": 1, "passes": 10**9, "arguments": arguments}
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        if run_rank(job, 0, 1, os.environ | null_environment(triton=False), Path(folder)):
            raise SystemExit(Path(folder, "output").read_text())
        for interval in read_trace(Path(folder, "trace"), 1):
            seconds[interval.label].append(interval.seconds)
    print("On a null H100. Every figure is an estimate.")
    show(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--null", action="store_true", help="estimate on the null GPU")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", nargs="+", choices=[*OURS, *PEERS, "dion+triton"], default=["Muon", *PEERS])
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    if not (options.null or torch.cuda.is_available()):
        parser.error("this machine has no GPU. With --null, the null GPU gives estimates.")
    if options.null and {"NewtonMuon", "TonerMuon"} & {*options.only}:
        parser.error("a refresh depends on values that the null GPU does not have. Time those classes on a real one.")
    (estimate if options.null else trace if "NULL_GPU_LIBRARY" in os.environ else measure)(options)


if __name__ == "__main__":
    main()
