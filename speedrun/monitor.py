"""Watch a run: keep its clock, show and log its progress, and stop it when it diverges."""

import math
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor
from tqdm import tqdm

from optimizers.ranks import Ranks
from speedrun.cluster import LateRead
from speedrun.plan import Plan
from speedrun.refusal import Diverged
from speedrun.runlog import LOG_SEPARATOR, validation_line

PROGRESS_FORMAT = "{n}/{total} |{bar}| {remaining} left{postfix}"


class Monitor:
    """Every rank has one and comes to the same verdicts. Only rank 0 prints and writes."""

    def __init__(self, plan: Plan, device: torch.device, source: str, header: list[str]) -> None:
        self.plan, self.device, self.ranks = plan, device, Ranks.current()
        self.path = plan.log_dir / f"{uuid.uuid4()}.txt"
        self.unread: tuple[int, LateRead] | None = None
        self.losses: dict[int, float] = {}
        self.seconds, self.since = 0.0, time.perf_counter()
        self.last_validation = (0, 0.0)
        self.bar = tqdm(disable=True)
        self.log("\n".join([source, LOG_SEPARATOR, *header, LOG_SEPARATOR]))
        self.say("\n".join([*header, f"Logging to {self.path}"]))

    def log(self, text: str) -> None:
        if self.ranks.rank == 0:
            with self.path.open("a", encoding="utf-8") as file:
                print(text, file=file)

    def say(self, text: str) -> None:
        if self.ranks.rank == 0:
            self.bar.write(text)
            sys.stdout.flush()

    def wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def stepped(self, step: int, summed_loss: Tensor, finite_gradient: Tensor) -> None:
        """Note step `step` (from 1) and read the one before it, so that the host never holds up the device."""
        if step == 1 and self.ranks.rank == 0:
            every = 0.5 if sys.stderr.isatty() else 10  # a file keeps each redraw
            self.bar = tqdm(total=self.plan.steps, bar_format=PROGRESS_FORMAT, mininterval=every, leave=False)
        figures = LateRead(torch.stack([self.ranks.sum_(summed_loss), finite_gradient.float()]))
        self.read_last_step()
        self.unread = (step, figures)

    def read_last_step(self) -> None:
        if self.unread is None:
            return
        (step, figures), self.unread = self.unread, None
        summed_loss, finite_gradient = figures.tolist()
        if not math.isfinite(summed_loss):
            self.diverged(f"the training loss is {summed_loss} at step {step}")
        if not finite_gradient:
            self.diverged(f"a gradient is not finite at step {step}")
        batch = self.plan.preset.batch_tokens
        speed = step * batch / (self.seconds + time.perf_counter() - self.since)
        self.bar.set_postfix_str(f"loss {summed_loss / batch:.4f}, {speed:,.0f} tokens/s", refresh=False)
        self.bar.update()

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        self.wait_for_device()
        self.read_last_step()
        if self.losses:  # the clock starts after the first validation
            self.seconds += time.perf_counter() - self.since
        yield
        self.wait_for_device()
        self.since = time.perf_counter()

    def validated(self, step: int, loss: float) -> None:
        last_step, last_seconds = self.last_validation
        step_seconds = (self.seconds - last_seconds) / max(step - last_step, 1)
        line = validation_line(step, self.plan.steps, loss, self.seconds, step_seconds)
        self.log(line)
        self.say(line)
        self.losses[step], self.last_validation = loss, (step, self.seconds)
        if not math.isfinite(loss):
            self.diverged(f"the validation loss is {loss} at step {step}")

    def diverged(self, what: str) -> NoReturn:
        self.bar.close()
        self.log(f"Diverged: {what}")
        raise Diverged(f"{what}, so the run has stopped. Log: {self.path}")

    def finish(self) -> None:
        self.bar.close()
        steps, scored = self.plan.steps, self.plan.scored_step
        aside = f" ({self.losses[scored]:.5f} at the scored step, {scored})" if scored != steps else ""
        self.say(f"Final validation loss: {self.losses[steps]:.5f}{aside}\nLog: {self.path}")
