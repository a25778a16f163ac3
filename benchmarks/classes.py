"""Time each torch-style class on a GPT of its own: building it, its first step, and its later steps.

    python -m benchmarks.classes 64 768 [--compiled] [--only NAME …]

The classes take turns. The later steps hold two refreshes of Newton-Muon and Toner, but not their sums in the passes.
"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from optimizers import ContraMuon, ContraSoftMuon, HTMuon, Muon, NewtonMuon, SoftMuon, TonerMuon
from speedrun.errors import brief_errors
from speedrun.run.options import Parser, positive_int
from train_gpt import build_model

PERIOD, LAYERS, VOCABULARY = 16, 2, 320
CLASSES: dict[str, Any] = {
    "Muon": Muon,
    "Muon, 12 iterations": partial(Muon, ns_coefficients=(2, -1.5, 0.5), ns_steps=12),
    "ContraMuon": ContraMuon,
    "SoftMuon": SoftMuon,
    "ContraSoftMuon": partial(ContraSoftMuon, steps=PERIOD),
    "HTMuon": HTMuon,
    "HTMuon, ns": partial(HTMuon, method="ns"),
    "NewtonMuon": NewtonMuon,
    "TonerMuon": TonerMuon,
}


def timed(work: Callable[[], Any], device: str) -> tuple[float, Any]:
    torch.get_device_module(device).synchronize()
    start, result = time.perf_counter(), work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start, result


def time_classes(names: list[str], width: int, compiled: bool, device: str) -> None:
    torch.manual_seed(0)
    first = build_model("gpt2-muon", VOCABULARY, LAYERS, width, head_dim=32).to(device)
    models = {name: copy.deepcopy(first) for name in names}
    built = {name: timed(partial(CLASSES[name], models[name], compiled=compiled), device) for name in names}
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(1 + PERIOD):
        tokens = torch.randint(VOCABULARY, (8, 65), device=device)
        for name, (_, optimizer) in built.items():
            optimizer.zero_grad()
            models[name](tokens[:, :-1], tokens[:, 1:]).backward()
            seconds[name].append(timed(optimizer.step, device)[0])
    print(f"\n{LAYERS} layers of {width}, compiled={compiled}: ms to build, for the first step, and for each later one")
    for name, (opening, *later) in seconds.items():
        figures = (built[name][0], opening, statistics.mean(later))
        print(f"  {name:<22}" + "".join(f"{1000 * figure:10.1f}" for figure in figures), flush=True)


def main() -> None:
    parser = Parser(prog="python -m benchmarks.classes", description=__doc__)
    parser.add_argument("widths", nargs="+", type=positive_int, metavar="WIDTH", help="a multiple of 32")
    parser.add_argument("--compiled", action="store_true", help="as is the default on a GPU")
    parser.add_argument("--only", nargs="+", choices=CLASSES, default=list(CLASSES))
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    print(f"torch {torch.__version__} on {device}, {torch.get_num_threads()} threads")
    loading = timed(partial(torch.optim.SGD, [torch.zeros(1)]), device)[0]
    print(f"The first optimizer of any kind makes torch load its compiler: {loading:.1f} s")
    for width in options.widths:
        time_classes(options.only, width, options.compiled or device == "cuda", device)


if __name__ == "__main__":
    with brief_errors():
        main()
