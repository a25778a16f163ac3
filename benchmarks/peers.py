"""Time the torch-style classes beside other libraries' Muon, at equal iterations, on this machine's CPU or GPU.

    pip install -e '.[bench]'
    python -m benchmarks.peers small large

All get the same gradients and take turns. The peers iterate in bf16 or fp16, which most CPUs only emulate, so
each also runs with those casts turned into float32.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import heavyball
import pytorch_optimizer
import torch
from pytorch_optimizer.optimizer.muon import base as muon_base
from torch import nn

from optimizers import NS5, NS12, ContraMuon, ContraSoftMuon, HTMuon, Iteration, Muon, SoftMuon

# The width and the number of a transformer's layers.
SIZES = {
    "toy": (32, 4),
    "tiny": (64, 4),
    "narrow": (128, 4),
    "small": (256, 4),
    "medium": (512, 2),
    "large": (768, 2),
    "huge": (1536, 1),
}


@contextmanager
def peers_in_float32() -> Iterator[None]:
    plain, gram = muon_base.zero_power_via_newton_schulz_5, muon_base.zero_power_via_gram_newton_schulz
    with (
        patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor.clone()),
        patch.object(torch, "bfloat16", torch.float32),
        patch.object(muon_base, "zero_power_via_newton_schulz_5", partial(plain, dtype=torch.float32)),
        patch.object(muon_base, "zero_power_via_gram_newton_schulz", partial(gram, dtype=torch.float32)),
    ):
        yield


def in_float32(step: Callable[[], object]) -> Callable[[], object]:
    return peers_in_float32()(step)


def contestants(iteration: Iteration, low_precision: bool) -> dict[str, Callable[[list[Any]], Callable[[], object]]]:
    abc, count = (iteration.a, iteration.b, iteration.c), iteration.count
    same: dict[str, Any] = {"ns_coefficients": abc, "ns_steps": count}

    def kozistr(parameters: list[Any], **options: Any) -> Any:
        groups = [{"params": parameters, "use_muon": True}]
        return pytorch_optimizer.Muon(groups, weight_decay=0.1, ns_steps=count, ns_coeffs=abc, **options).step

    restarts = {"ns_method": "gram_newton_schulz", "ns_reset_steps": (2,) if count <= 5 else (6,)}
    found: dict[str, Callable[[list[Any]], Callable[[], object]]] = {
        "ours Muon": lambda given: Muon(given, **same).step,
        "torch.optim, float32": lambda given: in_float32(torch.optim.Muon(given, **same).step),
        "pytorch-optimizer, float32": lambda given: in_float32(kozistr(given)),
        "pytorch-optimizer's Gram form, float32": lambda given: in_float32(kozistr(given, **restarts)),
    }
    if count == 5:  # HeavyBall has five iterations only, with coefficients of its own
        found[f"HeavyBall, {'bf16' if low_precision else 'float32'}"] = lambda given: heavyball.Muon(given).step
    if low_precision:
        found["torch.optim, bf16"] = lambda given: torch.optim.Muon(given, **same).step
        found["pytorch-optimizer, bf16"] = kozistr
    if iteration == NS12:
        ours: dict[str, Any] = {"ContraMuon": ContraMuon, "SoftMuon": SoftMuon, "HTMuon": HTMuon}
        ours |= {"ContraSoftMuon": partial(ContraSoftMuon, steps=10), "HTMuon ns": partial(HTMuon, method="ns")}
        found |= {f"ours {name}": partial(lambda kind, given: kind(given).step, kind) for name, kind in ours.items()}
    return found


def compare(size: str, iteration: Iteration, low_precision: bool, steps: int, device: str) -> None:
    width, layers = SIZES[size]
    shapes = ([(width, width)] * 4 + [(4 * width, width), (width, 4 * width)]) * layers
    makers = contestants(iteration, low_precision)
    weights = {name: [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes] for name in makers}
    steppers = {name: make(weights[name]) for name, make in makers.items()}
    seconds: dict[str, list[float]] = {name: [] for name in makers}
    for _ in range(steps + 2):  # the first two compile and allocate
        grads = [torch.randn(shape) * torch.logspace(0, -2, shape[1]) for shape in shapes]
        for name, step in steppers.items():
            for weight, grad in zip(weights[name], grads, strict=True):
                weight.grad = grad.to(device, copy=True)
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            step()
            torch.get_device_module(device).synchronize()
            seconds[name].append(time.perf_counter() - start)
    print(f"\n{size} ({layers} layers of {width}), {iteration.count} iterations: median ms, and times ours Muon")
    for name, times in seconds.items():
        ratios = [one / ours for one, ours in zip(times[2:], seconds["ours Muon"][2:], strict=True)]
        spread = f"{statistics.median(ratios):6.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {name:<42}{1000 * statistics.median(times[2:]):9.1f} {spread}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="+", choices=SIZES)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--iterations", type=int, nargs="+", choices=(5, 12), default=[5, 12])
    parser.add_argument("--bf16", action="store_true", help="also time the peers as they ship; always on a GPU")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    if not (low_precision := options.bf16 or device == "cuda"):
        heavyball.utils.stochastic_round_ = lambda tensor, source=None: tensor if source is None else source
    print(f"torch {torch.__version__} on {device}, {torch.get_num_threads()} threads")
    for size in options.sizes:
        for count in options.iterations:
            compare(size, NS5 if count == 5 else NS12, low_precision, options.steps, device)


if __name__ == "__main__":
    main()
