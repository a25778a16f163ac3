"""Watch a run: keep its clock and its log, and stop it when it diverges."""

import math
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor, nn

from optimizers import ShardedOptimizer
from optimizers.late_read import LateRead
from optimizers.ranks import Ranks
from speedrun.logs.format import LOG_SEPARATOR
from speedrun.plan import Plan
from speedrun.refusal import Diverged
from speedrun.runlog import log_header


class Monitor:
    """Every rank has one and comes to the same verdicts. Only rank 0 prints and writes."""

    def __init__(self, plan: Plan, device: torch.device, script: str) -> None:
        self.plan, self.device, self.script, self.ranks = plan, device, script, Ranks.current()
        self.path = plan.log_dir / f"{uuid.uuid4()}.txt"
        self.unread: tuple[int, LateRead] | None = None
        self.seconds, self.since, self.last_validation = 0.0, 0.0, (0, 0.0)

    def start(self) -> None:
        header = log_header(self.plan, self.device)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        head = "\n".join([self.script.rstrip(), LOG_SEPARATOR, header, LOG_SEPARATOR])
        self.log(head, shown=f"{header}\nLogging to {self.path}")

    def log(self, text: str, shown: str = "") -> None:
        if self.ranks.rank == 0:
            with self.path.open("a", encoding="utf-8") as file:
                print(text, file=file)
            print(shown or text, flush=True)

    def note_attention(self, backend: str) -> None:
        self.log(f"Attention: {backend}")

    def resume(self, model: nn.Module, optimizer: ShardedOptimizer) -> int:
        """The steps that are done already."""
        return 0

    def backpropagated(self, summed_loss: Tensor) -> None:
        self.sums = self.ranks.sum_(summed_loss.view(-1))  # after the step, this would wait behind all the weights

    def stepped(self, step: int, finite_gradient: Tensor) -> None:
        """Note step `step` (from 1) and read the one before it, so that the host never holds up the device."""
        figures = LateRead(torch.cat([self.sums, finite_gradient.float().view(1)]))
        self.read_last_step()
        self.unread = (step, figures)

    def between_steps(self, step: int) -> None:
        """A script does nothing here; the project's trainer may save a checkpoint."""

    def read_last_step(self) -> None:
        if self.unread is not None:
            (step, figures), self.unread = self.unread, None
            self.check_step(step, figures.tolist())

    def check_step(self, step: int, figures: list[float]) -> None:
        summed_loss, *_, finite_gradient = figures
        if not math.isfinite(summed_loss):
            self.diverged(f"the training loss is {summed_loss} at step {step}")
        if not finite_gradient:
            self.diverged(f"a gradient is not finite at step {step}")

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        self.read_last_step()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        if self.since:  # the clock starts after the first validation
            self.seconds += time.perf_counter() - self.since
        yield
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.since = time.perf_counter()

    def validated(self, step: int, losses: dict[str, float]) -> None:
        (last_step, last_seconds), self.last_validation = self.last_validation, (step, self.seconds)
        pace = 1000 * (self.seconds - last_seconds) / max(step - last_step, 1)
        times = f"train_time:{self.seconds:.3f}s step_avg:{pace:.2f}ms"
        fields = " ".join(f"{name}:{loss:.5f}" for name, loss in losses.items())
        self.log(f"step:{step}/{self.plan.steps} {fields} {times}")
        if not math.isfinite(losses["val_loss"]):
            self.diverged(f"the validation loss is {losses['val_loss']} at step {step}")

    def diverged(self, what: str) -> NoReturn:
        self.log(f"Diverged: {what}")
        raise Diverged(f"{what}, so the run has stopped. Log: {self.path}")
