"""A monitor for someone who is watching: it adds a progress bar and a summary."""

import sys
import time
from typing import NoReturn

import torch
from tqdm import tqdm

from speedrun.monitor import Monitor
from speedrun.plan import Plan

PROGRESS_FORMAT = "{n}/{total} |{bar}| {remaining} left{postfix}"


class ProgressMonitor(Monitor):
    def __init__(self, plan: Plan, device: torch.device, script: str) -> None:
        super().__init__(plan, device, script)
        self.bar = tqdm(disable=True)
        self.losses: dict[int, float] = {}

    def start(self) -> None:
        super().start()
        if self.plan.compiled and self.ranks.rank == 0:
            print("Compiling; the clock starts afterwards.", flush=True)

    def log(self, text: str, shown: str = "") -> None:
        with tqdm.external_write_mode():
            super().log(text, shown)

    def check_step(self, step: int, figures: list[float]) -> None:
        super().check_step(step, figures)
        speed = step * self.plan.batch_tokens / (self.seconds + time.perf_counter() - self.since)
        self.bar.set_postfix_str(f"loss {figures[0] / self.plan.batch_tokens:.4f}, {speed:,.0f} tokens/s", False)
        self.bar.update()

    def diverged(self, what: str) -> NoReturn:
        self.bar.close()
        super().diverged(what)

    def open_bar(self, done: int) -> None:
        if self.ranks.rank == 0:
            every = 0.5 if sys.stderr.isatty() else 10  # a file keeps each redraw
            self.bar = tqdm(
                total=self.plan.steps, initial=done, bar_format=PROGRESS_FORMAT, mininterval=every, leave=False
            )

    def validated(self, step: int, losses: dict[str, float]) -> None:
        super().validated(step, losses)
        self.losses[step] = losses["val_loss"]
        if step == 0:
            self.open_bar(0)

    def sum_up(self) -> None:
        self.bar.close()
        if self.ranks.rank == 0:
            scored, last = self.plan.scored_step, self.plan.steps
            aside = f" ({self.losses[scored]:.5f} at the scored step, {scored})" if scored != last else ""
            print(f"Final validation loss: {self.losses[last]:.5f}{aside}\nLog: {self.path}", flush=True)
