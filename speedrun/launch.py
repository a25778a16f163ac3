"""Start the trainer under torchrun, on all of this machine's GPUs."""

import logging
import os
import shlex
import signal
from argparse import Namespace

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from speedrun.bundling.script import trainer_path
from speedrun.machine import choose_device, rank_environment, usual_ranks
from speedrun.options import Parser, add_ranks_option
from speedrun.planning import plan_run
from speedrun.refusal import stop


def run_torchrun(arguments: list[str]) -> int:
    """torchrun, less its own traceback when a rank fails: the rank has already said why."""
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        torchrun.main(arguments)
    except SignalException as interruption:
        return 128 + interruption.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            stop(f"rank {rank} was ended by {signal.Signals(-failure.exitcode).name}", 1)
        return failure.exitcode
    return 0


def launch_training(options: Namespace) -> int:
    add_ranks_option(own := Parser(add_help=False, allow_abbrev=False), "")
    passed_on = own.parse_known_args(options.arguments)[1]
    device = choose_device(options.device)
    ranks = options.nproc_per_node or usual_ranks(device)
    plan_run(options, ranks, fetch=True)
    os.environ.update(rank_environment(device, ranks))
    command = ["--standalone", f"--nproc-per-node={ranks}", str(trainer_path()), *passed_on]
    print(shlex.join(["torchrun", *command]), flush=True)
    return run_torchrun(command)
