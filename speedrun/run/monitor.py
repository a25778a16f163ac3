"""What every run has, with or without this project: a process group, a clock and a log."""

import math
import os
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimizers.engine.collectives import rank, world_size
from optimizers.engine.optimizer import Engine
from speedrun.logs.reading import LOG_FORMAT, LOG_SEPARATOR
from speedrun.run.config import Config


@contextmanager
def process_group(device_type: str, **meeting: Any) -> Iterator[torch.device]:
    """It gives this rank's device."""
    gpu = torch.device("cuda", int(os.getenv("LOCAL_RANK", 0))) if device_type == "cuda" else None
    if gpu:
        torch.cuda.set_device(gpu)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if gpu else "gloo", device_id=gpu, **meeting)
    yield gpu or torch.device("cpu")
    if dist.is_initialized():  # not after a failure: the other ranks may be inside a collective
        dist.destroy_process_group()


def machine_text(config: Config) -> str:
    hardware = torch.cuda.get_device_name() if config.device == "cuda" else "CPU"
    software = f"PyTorch {torch.__version__} compiled for CUDA {torch.version.cuda}"
    return f"{software} on {hardware} with world_size {world_size()}"


class Monitor:
    """The clock and the log. All ranks come to the same verdicts, and only rank 0 writes."""

    were_finite: Any = True  # all the gradients so far; kept on the device, so that the host never waits

    def __init__(self, config: Config, script: str, departure: str = "") -> None:
        self.config, self.script, self.departure = config, script, departure
        self.path = config.log_dir / f"{uuid.uuid4()}.txt"
        self.seconds, self.since, self.last_validation = 0.0, 0.0, (0, 0.0)

    def header(self) -> str:
        config, scored_step = self.config, self.config.recipe.scored_step(self.config.steps)
        given = {"recipe": config.recipe_name, "data": str(config.data), "scored_step": scored_step}
        given |= {key: value for key, value in vars(config).items() if not key.startswith(("recipe", "data", "log"))}
        settings = " ".join(f"{key}={value!r}" for key, value in (given | {"log_format": LOG_FORMAT}).items())
        return f"Running {machine_text(config)}\nSettings: {settings}\n{self.departure}".rstrip()

    def start(self, model: nn.Module, optimizer: Engine) -> None:
        self.optimizer, header = optimizer, self.header()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        head = "\n".join([self.script.rstrip(), LOG_SEPARATOR, header, LOG_SEPARATOR])
        self.log(head, shown=f"{header}\nLogging to {self.path}")

    def log(self, text: str, shown: str = "") -> None:
        if rank() == 0:
            with self.path.open("a", encoding="utf-8") as file:
                print(text, file=file)
            print(shown or text, flush=True)

    def steps(self) -> Iterable[int]:
        """Step 0 only validates."""
        return range(self.config.steps + 1)

    def backpropagated(self, summed_loss: Tensor) -> None:
        self.were_finite = self.optimizer.finite & self.were_finite

    def read_clock(self) -> float:
        self.optimizer.finish_step()
        torch.get_device_module(self.config.device).synchronize()
        return time.perf_counter()

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        self.seconds += self.read_clock() - self.since if self.since else 0  # it starts after the first validation
        yield
        self.since = self.read_clock()

    def validated(self, step: int, losses: dict[str, float]) -> None:
        (last_step, last_seconds), self.last_validation = self.last_validation, (step, self.seconds)
        pace = 1000 * (self.seconds - last_seconds) / max(step - last_step, 1)
        fields = " ".join(f"{name}:{loss:.5f}" for name, loss in losses.items())
        self.log(f"step:{step}/{self.config.steps} {fields} train_time:{self.seconds:.3f}s step_avg:{pace:.2f}ms")
        if not (math.isfinite(losses["val_loss"]) and self.optimizer.finite & self.were_finite):
            self.diverged(f"the validation loss, or a gradient before it, is not finite at step {step}")

    def diverged(self, what: str) -> NoReturn:
        self.log(f"Diverged: {what}")
        sys.exit(1)
