"""What every run has, with or without this project: a process group, a clock and a log."""

import math
import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimizers.engine.collectives import LateRead, rank, world_size
from optimizers.engine.optimizer import Engine
from speedrun.logs.reading import LOG_FORMAT, LOG_SEPARATOR
from speedrun.run.config import Config


@contextmanager
def process_group(device_type: str, **meeting: Any) -> Iterator[torch.device]:
    """This rank's device. Under torchrun there is a process group even for one rank."""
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

    def __init__(self, config: Config, script: str, departure: str = "") -> None:
        self.config, self.script, self.departure = config, script, departure
        self.path = config.log_dir / f"{uuid.uuid4()}.txt"
        self.unread: tuple[int, LateRead] | None = None
        self.seconds, self.since, self.last_validation = 0.0, 0.0, (0, 0.0)

    def header(self) -> str:
        config = self.config
        given = {"recipe": config.recipe_name, "data": str(config.data), "scored_step": config.scored_step}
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

    def resume(self) -> int:
        """The steps that are done already."""
        return 0

    def backpropagated(self, summed_loss: Tensor) -> None:
        """The project's trainer shows this loss."""

    def between_steps(self, step: int) -> None:
        """The project's trainer may save a checkpoint here."""

    def stepped(self, step: int) -> None:
        """Note step `step` (from 1) and check the one before it, so that the host never holds up the device."""
        is_finite = LateRead(self.optimizer.finite)
        self.check_last_step()
        self.unread = step, is_finite

    def check_last_step(self) -> None:
        unread, self.unread = self.unread, None
        if unread and not unread[1].tolist():
            self.diverged(f"a gradient is not finite at step {unread[0]}")

    def now(self) -> float:
        self.optimizer.finish_step()
        if self.config.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        self.check_last_step()
        self.seconds += self.now() - self.since if self.since else 0  # it starts after the first validation
        yield
        self.since = self.now()

    def validated(self, step: int, losses: dict[str, float]) -> None:
        (last_step, last_seconds), self.last_validation = self.last_validation, (step, self.seconds)
        pace = 1000 * (self.seconds - last_seconds) / max(step - last_step, 1)
        fields = " ".join(f"{name}:{loss:.5f}" for name, loss in losses.items())
        self.log(f"step:{step}/{self.config.steps} {fields} train_time:{self.seconds:.3f}s step_avg:{pace:.2f}ms")
        if not math.isfinite(losses["val_loss"]):
            self.diverged(f"the validation loss is {losses['val_loss']} at step {step}")

    def diverged(self, what: str) -> NoReturn:
        self.log(f"Diverged: {what}")
        sys.exit(1)
