"""Start the trainer under torchrun, on all of this machine's GPUs."""

import logging
import os
import shlex
import signal
from argparse import Namespace

from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from speedrun.bundling.script import trainer_path
from speedrun.machine import choose_device, rank_environment, usual_ranks
from speedrun.options import RENDEZVOUS_OPTIONS, TORCHRUN_OPTIONS, Parser, add_launch_options
from speedrun.planning import check_supervision, plan_run
from speedrun.refusal import Refusal, stop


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
    except (RendezvousError, DistError) as error:
        stop(f"the nodes did not meet: {str(error).partition(chr(10))[0] or type(error).__name__}", 1)
    return 0


def count_ranks(options: Namespace, device: str) -> tuple[int, int]:
    """On this node, and on all of them. Of a range of nodes, the fewest counts."""
    fewest = (options.nnodes or "1").partition(":")[0]
    if not fewest.isdecimal() or int(fewest) < 1:
        raise Refusal(f"--nnodes must be a number, or two as MIN:MAX, not {options.nnodes!r}.")
    if int(fewest) > 1 and not (options.rdzv_endpoint or options.master_addr or options.master_port):
        raise Refusal("several nodes need to find each other: give --rdzv-backend c10d --rdzv-endpoint HOST:PORT.")
    here = options.nproc_per_node or usual_ranks(device)
    return here, here * int(fewest)


def start_trainer(options: Namespace, device: str, *more: str, shown: bool = True) -> int:
    add_launch_options(own := Parser(add_help=False, allow_abbrev=False))
    passed_on, ranks = own.parse_known_args(options.arguments)[1], count_ranks(options, device)[0]
    given = {name: value for name in TORCHRUN_OPTIONS if (value := getattr(options, name)) is not None}
    command = [] if given.keys() & RENDEZVOUS_OPTIONS else ["--standalone"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    command += [f"--nproc-per-node={ranks}", str(trainer_path()), *passed_on, *more]
    os.environ.update(rank_environment(device, ranks))
    if shown:
        print(shlex.join(["torchrun", *command]), flush=True)
    return run_torchrun(command)


def launch_training(options: Namespace) -> int:
    device = choose_device(options.device)
    check_supervision(options)
    plan_run(options, count_ranks(options, device)[1], fetch=True)
    return start_trainer(options, device)
