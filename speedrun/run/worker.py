"""What each rank does around `train` when the project starts it: check, agree with the others and supervise."""

import sys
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
from optimizers.engine.collectives import rank
from speedrun.bundle.checks import Checked, check_script
from speedrun.bundle.script import write_script
from speedrun.disk import check_room, locked
from speedrun.errors import Refusal, brief_errors, stop
from speedrun.presets import check_ranks
from speedrun.run.checkpoints import FORK, WEIGHTS_FILE, CheckpointFolder, describe_run, unchecked_run
from speedrun.run.config import Config
from speedrun.run.doctor import run_trial, trial_config
from speedrun.run.launcher import die_with_launcher, fresh_meeting
from speedrun.run.machine import gpu_limits_explained
from speedrun.run.monitor import Monitor, process_group
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import check_supervision, config_here, fork_of
from speedrun.run.supervisor import Supervisor

Trainer: TypeAlias = Callable[[Config, torch.device, Monitor], None]
Result = TypeVar("Result")


def from_first_rank(work: Callable[[], Result]) -> Result:
    """Rank 0 does the work. All get its result, or its refusal."""
    outcome: list = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except (Refusal, OSError) as error:
            outcome[1] = str(error)
    if dist.is_initialized():
        dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise Refusal(outcome[1])
    return outcome[0]


def agree(config: Config, options: Namespace, device: torch.device) -> Config:
    """On rank 0's seed and the smallest micro-batch; and on resuming, if torchrun has restarted any node."""
    largest = torch.tensor([-config.micro_batch, int(getenv("TORCHELASTIC_RESTART_COUNT", 0))], device=device)
    if dist.is_initialized():
        dist.all_reduce(largest, dist.ReduceOp.MAX)
    options.resume |= bool(largest[1]) and options.checkpoint_dir is not None
    return replace(config, seed=from_first_rank(lambda: config.seed), micro_batch=-int(largest[0]))


@contextmanager
def lost_ranks_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(words in str(error) for words in ("Connection closed by peer", "Connection reset", "Broken pipe")):
            raise
        stop("another rank has ended, so this one stops too", 1, wait=False)


def run_supervised(
    train: Trainer, trainer_file: Path, checked: Checked, options: Namespace, device: torch.device
) -> None:
    config = checked.config
    if options.fork_from:  # one rank reads all of the file
        from_first_rank(lambda: bool(fork_of(options, config)))
    if fork := fork_of(options, config, verify=False):
        options.seed = fork.identity["seed"]
        checked = replace(checked, config=(config := replace(config, seed=options.seed)))
    with ExitStack() as held:

        def claim_folder() -> tuple:
            held.enter_context(locked(folder.path, "training with checkpoints in"))
            described = describe_run(checked, trainer_file)
            described["identity"] |= {FORK: fork.checksum()} if fork else {}
            return folder.begin(config, options, described)

        if options.save_weights:
            from_first_rank(lambda: check_room(options.save_weights.parent, 0, "the weights"))
        if options.checkpoint_dir:
            folder = CheckpointFolder(options.checkpoint_dir)
            start, run = from_first_rank(claim_folder)
            config = replace(config, seed=start.seed)
            if start.has_nothing_to_do:
                said = f"This run has finished already.\nLog: {config.log_dir / start.log_name}"
                from_first_rank(lambda: print(f"{said}\nWeights: {folder.path / WEIGHTS_FILE}", flush=True))
                return
        supervisor, status = Supervisor(config, device, write_script(config, trainer_file), options), 1
        if options.checkpoint_dir:
            supervisor.use_folder(folder, start, run)
            supervisor.kept = {step: folder.kept_at(step) for step in options.keep_at}
        if fork:
            supervisor.use_fork(fork)
        try:
            train(config, device, supervisor)
            supervisor.finish()
            status = 0
        finally:
            if supervisor.tracker:
                supervisor.tracker.finish(status)


def checked_run(options: Namespace, trainer_file: Path) -> Checked:
    checked = check_script(config_here(options), trainer_file, is_unchecked=unchecked_run(options) is not None)
    if (options.checkpoint_dir or options.fork_from) and not checked.is_resumable:
        raise Refusal(
            "a stage keeps something outside step.state, such as a counter or a generator, so a resumed run would "
            "differ.\nDeclare it in init_state, or leave out --checkpoint-dir and --from."
        )
    return checked


def supervise(train: Trainer, trainer_file: Path) -> None:
    die_with_launcher()
    sys.modules["train_gpt"] = sys.modules[train.__module__]  # run as a script, it would be imported a second time
    with brief_errors(RecipeError), lost_ranks_explained():
        options = trainer_parser("train_gpt.py").parse_args()
        check_supervision(options)
        checked = Checked(trial_config(options), [], True) if options.trial else checked_run(options, trainer_file)
        config = checked.config
        check_ranks(config.batch_sequences, int(getenv("WORLD_SIZE", 1)))
        with gpu_limits_explained(config.device), process_group(config.device, **fresh_meeting()) as device:
            config = agree(config, options, device)
            if options.trial:
                run_trial(train, config, device, options.trial)
            else:
                run_supervised(train, trainer_file, replace(checked, config=config), options, device)
