"""Check a machine before the money is spent. Every check is made, whichever fail."""

import platform
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch

from optimizers import RecipeError
from speedrun.bundling.script import write_script
from speedrun.dataset import assume_fineweb
from speedrun.disk import check_room
from speedrun.hub import SHARD_BYTES, missing_shards
from speedrun.launch import count_ranks, start_trainer
from speedrun.machine import choose_device
from speedrun.memory import checkpoint_bytes
from speedrun.plan import Plan
from speedrun.planning import check_machine, check_supervision, find_fineweb, make_plan
from speedrun.refusal import Refusal
from speedrun.sources import FineWeb
from speedrun.vetting import vet

OLDEST_TORCH = "2.11"
TIMED_STEPS = 10  # one period of contra-soft's refresh


class Checkup:
    def __init__(self, options: Namespace) -> None:
        self.options, self.device, self.to_fetch = options, "cpu", 0

    @cached_property
    def plan(self) -> Plan:
        """Whatever the state of the data."""
        return make_plan(Namespace(**vars(self.options) | {"data": None}), self.device, assume_fineweb)

    def torch_version(self) -> str:
        if torch.__version__ < OLDEST_TORCH:
            raise Refusal(f"torch {torch.__version__} is older than {OLDEST_TORCH}. Install a later one.")
        return f"{torch.__version__}, Python {platform.python_version()}"

    def gpus(self) -> str:
        self.device = choose_device(self.options.device)
        check_machine(self.options, self.device)
        if self.device == "cpu":
            return f"none in use; {torch.get_num_threads()} CPU cores"
        found = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        kinds = Counter(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GB)" for gpu in found)
        return ", ".join(f"{count} × {kind}" for kind, count in kinds.items())

    def run(self) -> str:
        check_supervision(self.options)
        self.plan.check_ranks(ranks := count_ranks(self.options, self.device)[1])
        write_script(vet(self.plan).plan)
        return f"{self.plan.recipe_name}, {self.plan.preset}, {self.plan.steps} steps on {ranks} ranks"

    def data(self) -> str:
        source = self.plan.data
        if self.options.data is None and isinstance(source, FineWeb) and self.device == "cuda":
            self.to_fetch = len(missing_shards(source.train_shards, source.folder)) * SHARD_BYTES
            if self.to_fetch:
                check_room(source.folder, self.to_fetch, "the shards")
                return f"{self.to_fetch / 1e9:.1f} GB of FineWeb will be fetched into {source.folder} first"
        self.plan = make_plan(self.options, self.device, find_fineweb)
        return f"{self.plan.data}: enough, and every token is in the vocabulary"

    def disk(self) -> str:
        free = check_room(self.options.log_dir, self.to_fetch + 1e6, "the logs")
        folder: Path | None = self.options.checkpoint_dir
        if folder is None:
            return f"{free / 1e9:.0f} GB free; no --checkpoint-dir, so an interrupted run would start again"
        needed = 3 * checkpoint_bytes(self.plan, self.plan.recipe.refreshes)  # two are kept while a third is written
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
