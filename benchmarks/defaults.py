"""Train small models with the torch-style classes, and print the validation loss of each run as a line of JSON.

    python -m benchmarks.defaults AdamW ContraMuon 'NewtonMuon ridge=0.03 period=8' --text FILE.jsonl.xz

An optimizer is a class's name, and then any arguments. The images are those of Debian's dataset-fashion-mnist.
"""

import argparse
import ast
import json
import statistics
import time
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import optimizers
from benchmarks.small_tasks import TASKS, Task, labelled_images, read_images, read_text

VALIDATION_BATCHES = 48


def make_optimizer(described: str, model: nn.Module, steps: int) -> torch.optim.Optimizer:
    name, *given = described.split()
    settings: dict[str, Any] = {key: ast.literal_eval(value) for key, value in (one.split("=") for one in given)}
    if name == "AdamW":
        return torch.optim.AdamW(model.parameters(), **settings)
    return getattr(optimizers, name)(model, **settings | ({"steps": steps} if name == "ContraSoftMuon" else {}))


def validation_loss(task: Task, data: Tensor, described: str, steps: int, seed: int, cooldown: bool) -> float:
    """On the last tenth of the data, after training on the rest. Runs with one seed see the same batches."""
    training, validation = data.tensor_split([len(data) * 9 // 10])
    model, generator = task.build(seed).train(), torch.Generator().manual_seed(seed)
    optimizer = make_optimizer(described, model, steps)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(1, (1 - t / steps) / 0.7) if cooldown else 1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**task.batch(training, generator)).loss.backward()
        optimizer.step()
        scheduler.step()
    model.eval()
    generator.manual_seed(0)
    with torch.no_grad():
        return statistics.mean(
            float(model(**task.batch(validation, generator)).loss) for _ in range(VALIDATION_BATCHES)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("optimizers", nargs="+")
    parser.add_argument("--text", type=Path, required=True, help="JSON lines with a `text`, compressed with xz")
    parser.add_argument("--images", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--steps", nargs="+", type=int, default=[200])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--cooldown", action="store_true", help="a linear one, over the last 70%% of the steps")
    options = parser.parse_args()
    text, images = read_text(options.text), read_images(options.images)
    for seed, steps, described, name in product(options.seeds, options.steps, options.optimizers, options.models):
        data, start = images if TASKS[name].batch is labelled_images else text, time.perf_counter()
        loss = validation_loss(TASKS[name], data, described, steps, seed, options.cooldown)
        run = {"model": name, "optimizer": described, "steps": steps, "seed": seed, "cooldown": options.cooldown}
        print(json.dumps(run | {"loss": round(loss, 4), "seconds": round(time.perf_counter() - start, 1)}), flush=True)


if __name__ == "__main__":
    main()
