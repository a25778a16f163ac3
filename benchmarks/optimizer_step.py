"""Time the optimizer step on a CPU at the benchmark's matrix shapes, beside the plain implementation.

    python -m benchmarks.optimizer_step muon contra-soft

Both get the same gradients and take turns, step by step. Step 0 is not timed. The ten steps after it are
one period of SOAP, so its refresh counts once. With fewer layers the vocabulary shrinks in proportion,
which keeps the full model's mix of Muon and AdamW.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.plain import PUBLISHED_STEPS, PlainOptimizer
from benchmarks.plain_best import PLAIN_BEST
from optimizers import build_optimizer
from train_gpt import build_model


def give_gradients(*models: nn.Module) -> None:
    """Random, with the falling spectrum of real gradients."""
    for twins in zip(*(model.parameters() for model in models), strict=True):
        grad = torch.randn_like(twins[0]) * torch.logspace(0, -2, twins[0].size(-1))
        for parameter in twins:
            parameter.grad = grad


def plain_stepper(recipe: str, model: nn.Module) -> Callable[[], object]:
    if recipe not in PLAIN_BEST:
        return PlainOptimizer(recipe, model).step
    plain = PLAIN_BEST[recipe](model)

    def step() -> None:
        plain.before_gradient()
        plain.step()

    return step


def compare(recipe: str, layers: int, width: int, steps: int) -> str:
    torch.manual_seed(0)
    model = build_model(recipe, 50304 * layers // 12, layers, width, head_dim=64)
    twin = copy.deepcopy(model)
    ours_step, plain_step = build_optimizer(recipe, model).step, plain_stepper(recipe, twin)
    seconds: list[list[float]] = [[], []]
    for _ in range(steps + 1):
        give_gradients(model, twin)
        for step, times in zip((plain_step, ours_step), seconds, strict=True):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    plain, ours = (times[1:] for times in seconds)
    ratios = [slow / fast for slow, fast in zip(plain, ours, strict=True)]
    return (
        f"{recipe}: plain {statistics.mean(plain):.3f} s, ours {statistics.mean(ours):.3f} s a step: "
        f"{sum(plain) / sum(ours):.2f} times as fast (single steps {min(ratios):.2f} to {max(ratios):.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="+", choices=[*PUBLISHED_STEPS, *PLAIN_BEST])
    parser.add_argument("--layers", type=int, default=2, help="12 is the whole model")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {options.layers} layers of {options.width}")
    for recipe in options.recipes:
        print(compare(recipe, options.layers, options.width, options.steps), flush=True)


if __name__ == "__main__":
    main()
