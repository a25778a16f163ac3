"""The ranks' half of `doctor`: check the collectives, take a few real steps, and estimate the whole run."""

import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
import torch.distributed as dist

from optimizers.ranks import Ranks, all_gather, reduce_scatter
from speedrun.dataset import assume_fineweb
from speedrun.machine import choose_device
from speedrun.memory import fitted_to_gpus
from speedrun.monitor import Monitor
from speedrun.plan import Plan
from speedrun.planning import make_plan
from speedrun.refusal import Refusal
from speedrun.sources import MadeUpText

UNTIMED_STEPS = 2


def plan_trial(options: Namespace) -> Plan:
    """The run as asked for, but on made-up text, so that nothing needs to be fetched."""
    plan = make_plan(options, choose_device(options.device), assume_fineweb)
    plan = plan if options.micro_batch else fitted_to_gpus(plan)
    return replace(plan, data=MadeUpText(plan.vocab_size, max(plan.val_tokens, 4 * plan.batch_tokens)))


def say(what: str, text: str) -> None:
    if Ranks.current().rank == 0:
        print(f"ok    {what:<12}{text}", flush=True)


def check_collectives(device: torch.device) -> None:
    ranks = Ranks.current()
    buffer = torch.empty(ranks.count, 2**22 if device.type == "cuda" else 2**18, device=device)
    for _ in range(2):  # the first sets up the connections
        buffer.fill_(ranks.rank + 1)
        total = ranks.sum_(buffer[0, :1].clone()).item()
        start = time.perf_counter()
        reduce_scatter(buffer[ranks.rank], buffer.view(-1))
        all_gather(buffer.view(-1), buffer[ranks.rank])
        is_right = bool((buffer == total).all()) and total == ranks.count * (ranks.count + 1) / 2
        seconds = time.perf_counter() - start
    if not is_right:
        raise Refusal(f"the collectives give wrong sums on rank {ranks.rank}. Do not train on this machine.")
    speed = 2 * buffer.nbytes * (ranks.count - 1) / ranks.count / seconds / 1e9
    say(
        "collectives", f"{dist.get_backend()} on {ranks.count} ranks" + f", {speed:.3g} GB/s a rank" * (ranks.count > 1)
    )


def duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


class TrialOver(Exception):
    pass


class Trial(Monitor):
    """It writes nothing."""

    def __init__(self, plan: Plan, device: torch.device, timed_steps: int) -> None:
        super().__init__(plan, device, "")
        self.began, self.last_step = time.perf_counter(), min(UNTIMED_STEPS + timed_steps, plan.steps)
        self.first_step = min(UNTIMED_STEPS, self.last_step - 1)
        self.untimed_seconds = 0.0

    def start(self) -> None:
        pass

    def log(self, text: str, shown: str = "") -> None:
        pass

    def note_attention(self, backend: str) -> None:
        say("attention", backend)

    def between_steps(self, step: int) -> None:
        if step in (self.first_step, self.last_step):
            with self.clock_stopped():
                if step == self.last_step:
                    raise TrialOver
                self.untimed_seconds = self.seconds

    def validated(self, step: int, losses: dict[str, float]) -> None:
        super().validated(step, losses)
        if step == 0:
            self.start_up = time.perf_counter() - self.began


def run_trial(
    train: Callable[[Plan, torch.device, Monitor], None], plan: Plan, device: torch.device, steps: int
) -> None:
    check_collectives(device)
    with suppress(TrialOver):
        train(plan, device, trial := Trial(plan, device, steps))
    pace = (trial.seconds - trial.untimed_seconds) / (trial.last_step - trial.first_step)
    peak = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB at most" if device.type == "cuda" else ""
    say("steps", f"{1000 * pace:.1f} ms each with a micro-batch of {plan.micro_batch}{peak}")
    # A forward pass is about a third of a step.
    passes = sum(map(plan.validates_at, range(plan.steps + 1))) * (1 + plan.recipe.evaluates_other_weights)
    validation = passes * plan.val_tokens / plan.batch_tokens * pace / 3
    parts = {"training": plan.steps * pace, "validation": validation, "start-up": trial.start_up}
    shares = ", ".join(f"{name} {duration(seconds)}" for name, seconds in parts.items())
    say("estimate", f"{duration(sum(parts.values()))} for {plan.steps} steps of {plan.recipe_name}: {shares}")
