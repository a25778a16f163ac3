"""What each rank does around `train` when the project starts it: plan, agree, supervise and explain."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import getenv
from pathlib import Path
from typing import TypeAlias, TypeVar

import torch
import torch.distributed as dist

from optimizers import RecipeError
from optimizers.ranks import Ranks
from speedrun.bundling.script import write_script
from speedrun.checkpoints import WEIGHTS_FILE, CheckpointFolder, unchecked_run
from speedrun.cluster import process_group
from speedrun.disk import check_room, locked
from speedrun.identity import describe_run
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
from speedrun.vetting import Vetted, vet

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


def run_supervised(
    train: Trainer, trainer_file: Path, vetted: Vetted, options: Namespace, device: torch.device
) -> None:
    plan = vetted.plan
    with ExitStack() as held:

        def claim_folder() -> tuple:
            held.enter_context(locked(folder.path, "training with checkpoints in"))
            return folder.begin(plan, options, describe_run(vetted, trainer_file))

        if options.save_weights:
            from_first_rank(lambda: check_room(options.save_weights.parent, 0, "the weights"))
        if options.checkpoint_dir:
            folder = CheckpointFolder(options.checkpoint_dir)
            start, run = from_first_rank(claim_folder)
            plan = replace(plan, seed=start.seed)
            if start.has_nothing_to_do:
                said = f"This run has finished already.\nLog: {plan.log_dir / start.log_name}"
                from_first_rank(lambda: print(f"{said}\nWeights: {folder.path / WEIGHTS_FILE}", flush=True))
                return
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


def vetted_run(options: Namespace, trainer_file: Path) -> Vetted:
    vetted = vet(plan_run(options), trainer_file, rehearsed=unchecked_run(options) is None)
    if options.checkpoint_dir and not vetted.is_resumable:
        raise Refusal(
            "a stage keeps something outside step.state, such as a counter or a generator, so a resumed run would "
            "differ.\nDeclare it in init_state, or leave out --checkpoint-dir."
        )
    return vetted


def supervise(train: Trainer, trainer_file: Path) -> None:
    die_with_launcher()
    with brief_errors(RecipeError), lost_ranks_explained():
        options = trainer_parser("train_gpt.py").parse_args()
        check_supervision(options)
        vetted = Vetted(plan_trial(options), [], True) if options.trial else vetted_run(options, trainer_file)
        plan = vetted.plan
        with gpu_limits_explained(plan.device), process_group(plan.device, **fresh_meeting()) as device:
            plan = agree(plan, options, device)
            if options.trial:
                run_trial(train, plan, device, options.trial)
            else:
                run_supervised(train, trainer_file, replace(vetted, plan=plan), options, device)
