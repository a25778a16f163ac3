"""What each rank does around `train` when the project starts it: plan, agree, supervise and explain."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import getenv
from pathlib import Path
from typing import TypeAlias, TypeVar
from uuid import uuid4

import torch
import torch.distributed as dist

from optimizers import RecipeError
from optimizers.ranks import Ranks
from speedrun.bundling.script import write_script
from speedrun.checkpoints import CheckpointFolder
from speedrun.cluster import process_group
from speedrun.disk import check_room, locked
from speedrun.machine import gpu_limits_explained
from speedrun.monitor import Monitor
from speedrun.options import trainer_parser
from speedrun.plan import Plan
from speedrun.planning import check_supervision, plan_run
from speedrun.refusal import Refusal, brief_errors, stop
from speedrun.restarts import fresh_meeting
from speedrun.stopping import die_with_launcher
from speedrun.supervisor import Supervisor
from speedrun.trial import plan_trial, run_trial

Trainer: TypeAlias = Callable[[Plan, torch.device, Monitor], None]
Result = TypeVar("Result")


def from_first_rank(work: Callable[[], Result]) -> Result:
    """Rank 0 does the work. All get its result, or its refusal."""
    outcome: list = [None, None]
    if Ranks.current().rank == 0:
        try:
            outcome[0] = work()
        except (Refusal, OSError) as error:
            outcome[1] = str(error)
    if dist.is_initialized():
        dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise Refusal(outcome[1])
    return outcome[0]


def agree(plan: Plan, options: Namespace, device: torch.device) -> Plan:
    """On rank 0's seed and the smallest micro-batch; and on resuming, if torchrun has restarted any node."""
    largest = torch.tensor([-plan.micro_batch, int(getenv("TORCHELASTIC_RESTART_COUNT", 0))], device=device)
    if dist.is_initialized():
        dist.all_reduce(largest, dist.ReduceOp.MAX)
    options.resume |= bool(largest[1]) and options.checkpoint_dir is not None
    return replace(plan, seed=from_first_rank(lambda: plan.seed), micro_batch=-int(largest[0]))


@contextmanager
def lost_ranks_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(words in str(error) for words in ("Connection closed by peer", "Connection reset", "Broken pipe")):
            raise
        stop("another rank has ended, so this one stops too", 1, wait=False)


def run_supervised(train: Trainer, trainer_file: Path, plan: Plan, options: Namespace, device: torch.device) -> None:
    with ExitStack() as held:

        def claim_folder() -> tuple:
            held.enter_context(locked(folder.path, "training with checkpoints in"))
            return folder.begin(plan, options.resume, options.seed is not None, f"{uuid4()}.txt")

        if options.save_weights:
            from_first_rank(lambda: check_room(options.save_weights.parent, 0, "the weights"))
        if options.checkpoint_dir:
            folder = CheckpointFolder(options.checkpoint_dir)
            start, run = from_first_rank(claim_folder)
            plan = replace(plan, seed=start.seed)
        supervisor, status = Supervisor(plan, device, write_script(plan, trainer_file), options), 1
        if options.checkpoint_dir:
            supervisor.use_folder(folder, start, run)
        try:
            train(plan, device, supervisor)
            supervisor.finish()
            status = 0
        finally:
            if supervisor.tracker:
                supervisor.tracker.finish(status)


def supervise(train: Trainer, trainer_file: Path) -> None:
    die_with_launcher()
    with brief_errors(RecipeError), lost_ranks_explained():
        options = trainer_parser("train_gpt.py").parse_args()
        check_supervision(options)
        plan = plan_trial(options) if options.trial else plan_run(options)
        with gpu_limits_explained(plan.device), process_group(plan.device, **fresh_meeting()) as device:
            plan = agree(plan, options, device)
            if options.trial:
                run_trial(train, plan, device, options.trial)
            else:
                run_supervised(train, trainer_file, plan, options, device)
