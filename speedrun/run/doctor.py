"""Check a machine before the money is spent, take a few real steps on it, and estimate the whole run."""

import platform
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import nn

from optimizers import RecipeError
from optimizers.engine.collectives import all_gather, rank, reduce_scatter, sum_over_ranks, world_size
from optimizers.engine.optimizer import Engine
from speedrun.bundle.checks import check_script
from speedrun.data.fetching import SHARD_BYTES, missing_shards
from speedrun.data.sources import FineWeb, MadeUpText, assume_fineweb
from speedrun.disk import check_room
from speedrun.errors import Diverged, Refusal
from speedrun.presets import check_ranks
from speedrun.run.config import Config, validates_at
from speedrun.run.launcher import count_ranks, start_trainer
from speedrun.run.machine import checkpoint_bytes, choose_attention, choose_device, fitted_to_gpus
from speedrun.run.monitor import Monitor
from speedrun.run.preflight import check_machine, check_supervision, find_fineweb, fork_of, make_config, wanted_device

OLDEST_TORCH = "2.11"
TIMED_STEPS = 10  # one period of contra-soft's refresh


class Checkup:
    def __init__(self, options: Namespace) -> None:
        self.options, self.device, self.to_fetch = options, "cpu", 0

    @cached_property
    def config(self) -> Config:
        """Whatever the state of the data."""
        return make_config(Namespace(**vars(self.options) | {"data": None}), self.device, assume_fineweb)

    def torch_version(self) -> str:
        if torch.__version__ < OLDEST_TORCH:
            raise Refusal(f"torch {torch.__version__} is older than {OLDEST_TORCH}. Install a later one.")
        return f"{torch.__version__}, Python {platform.python_version()}"

    def gpus(self) -> str:
        self.device = choose_device(wanted_device(self.options))
        check_machine(self.options, self.device)
        if self.device == "cpu":
            return f"none in use; {torch.get_num_threads()} CPU cores"
        found = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        kinds = Counter(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GB)" for gpu in found)
        return ", ".join(f"{count} × {kind}" for kind, count in kinds.items())

    def run(self) -> str:
        check_supervision(self.options)
        fork_of(self.options, self.config)
        check_ranks(self.config.batch_sequences, ranks := count_ranks(self.options, self.device)[1])
        check_script(self.config)
        return f"{self.config.recipe_name}, {self.config.preset}, {self.config.steps} steps on {ranks} ranks"

    def data(self) -> str:
        source = self.config.data
        if self.options.data is None and isinstance(source, FineWeb) and self.device == "cuda":
            self.to_fetch = len(missing_shards(source.train_shards, source.folder)) * SHARD_BYTES
            if self.to_fetch:
                check_room(source.folder, self.to_fetch, "the shards")
                return f"{self.to_fetch / 1e9:.1f} GB of FineWeb will be fetched into {source.folder} first"
        self.config = make_config(self.options, self.device, find_fineweb)
        return f"{self.config.data}: enough, and every token is in the vocabulary"

    def disk(self) -> str:
        free = check_room(self.options.log_dir, self.to_fetch + 1e6, "the logs")
        folder: Path | None = self.options.checkpoint_dir
        if folder is None:
            return f"{free / 1e9:.0f} GB free; no --checkpoint-dir, so an interrupted run would start again"
        # Two are kept while a third is written.
        needed = 3 * checkpoint_bytes(self.config)
        free = check_room(folder, needed, "the checkpoints")
        return f"{free / 1e9:.0f} GB free; checkpoints take up to {needed / 1e9:.2f} GB"


def passes(what: str, check: Callable[[], str]) -> bool:
    try:
        print(f"ok    {what:<12}{check()}", flush=True)
    except (Refusal, RecipeError, OSError) as error:
        print(f"FAIL  {what:<12}{' '.join(str(error).splitlines())}", flush=True)
        return False
    return True


def doctor(options: Namespace) -> int:
    checkup = Checkup(options)
    checks = {"torch": checkup.torch_version, "GPUs": checkup.gpus, "run": checkup.run}
    checks |= {"data": checkup.data, "disk": checkup.disk}
    results = [passes(what, check) for what, check in checks.items()]
    if not all(results):
        print("The collectives and the steps are tried once all of that is in order.")
        return 2
    return start_trainer(options, checkup.device, f"--trial={options.trial or TIMED_STEPS}", shown=False)


UNTIMED_STEPS = 2


def trial_config(options: Namespace) -> Config:
    """The run as asked for, but on made-up text, so that nothing needs to be fetched."""
    config = make_config(options, choose_device(wanted_device(options)), assume_fineweb)
    config = config if options.micro_batch else fitted_to_gpus(config)
    return replace(config, data=MadeUpText(config.vocab_size, max(config.val_tokens, 4 * config.batch_tokens)))


def say(what: str, text: str) -> None:
    if rank() == 0:
        print(f"ok    {what:<12}{text}", flush=True)


def check_collectives(device: torch.device) -> None:
    ranks = world_size()
    buffer = torch.empty(ranks, 2**22 if device.type == "cuda" else 2**18, device=device)
    for _ in range(2):  # the first sets up the connections
        buffer.fill_(rank() + 1)
        total = sum_over_ranks(buffer[0, :1].clone()).item()
        start = time.perf_counter()
        reduce_scatter(buffer[rank()], buffer.view(-1))
        all_gather(buffer.view(-1), buffer[rank()])
        is_right = bool((buffer == total).all()) and total == ranks * (ranks + 1) / 2
        seconds = time.perf_counter() - start
    if not is_right:
        raise Refusal(f"the collectives give wrong sums on rank {rank()}. Do not train on this machine.")
    speed = 2 * buffer.nbytes * (ranks - 1) / ranks / seconds / 1e9
    say("collectives", f"{dist.get_backend()} on {ranks} ranks" + f", {speed:.3g} GB/s a rank" * (ranks > 1))


def duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


class Trial(Monitor):
    """It writes nothing."""

    def __init__(self, config: Config, device: torch.device, timed_steps: int) -> None:
        super().__init__(config, "")
        self.device = device
        self.began, self.last_step = time.perf_counter(), min(UNTIMED_STEPS + timed_steps, config.steps)
        self.first_step = min(UNTIMED_STEPS, self.last_step - 1)
        self.untimed_seconds = 0.0

    def start(self, model: nn.Module, optimizer: Engine) -> None:
        self.optimizer = optimizer
        if self.device.type == "cuda":
            say("attention", choose_attention(model, optimizer, self.config, self.device))

    def log(self, text: str, shown: str = "") -> None:
        pass

    def diverged(self, what: str) -> NoReturn:
        raise Diverged(f"{what}, so the trial has stopped.")

    def steps(self) -> Iterator[int]:
        for step in range(self.last_step + 1):
            yield step
            if step in (self.first_step, self.last_step):
                with self.clock_stopped():
                    self.untimed_seconds = self.seconds if step == self.first_step else self.untimed_seconds

    def validated(self, step: int, losses: dict[str, float]) -> None:
        super().validated(step, losses)
        if step == 0:
            self.start_up = time.perf_counter() - self.began


def run_trial(
    train: Callable[[Config, torch.device, Monitor], None], config: Config, device: torch.device, steps: int
) -> None:
    check_collectives(device)
    train(config, device, trial := Trial(config, device, steps))
    pace = (trial.seconds - trial.untimed_seconds) / (trial.last_step - trial.first_step)
    peak = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB at most" if device.type == "cuda" else ""
    say("steps", f"{1000 * pace:.1f} ms each with a micro-batch of {config.micro_batch}{peak}")
    # A forward pass is about a third of a step.
    passes = sum(validates_at(config, step) for step in range(config.steps + 1)) * (
        1 + trial.optimizer.shows_other_weights
    )
    validation = passes * config.val_tokens / config.batch_tokens * pace / 3
    parts = {"training": config.steps * pace, "validation": validation, "start-up": trial.start_up}
    shares = ", ".join(f"{name} {duration(seconds)}" for name, seconds in parts.items())
    say("estimate", f"{duration(sum(parts.values()))} for {config.steps} steps of {config.recipe_name}: {shares}")
