"""Start the trainer under torchrun, on all of this machine's GPUs."""

import logging
import os
import shlex
import signal
from importlib.util import find_spec

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from optimizers import RecipeError
from speedrun.dataset import fineweb_shards_for
from speedrun.options import Parser, positive_int, trainer_parser
from speedrun.plan import plan_run
from speedrun.refusal import brief_errors, stop
from speedrun.shards import FINEWEB_FOLDER

MOST_CPU_RANKS = 2
# By default glibc maps each large tensor afresh, and with GPT-2's logits the page faults outweigh the arithmetic.
REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def add_ranks_option(parser: Parser) -> Parser:
    about = f"ranks; default: all GPUs, or up to {MOST_CPU_RANKS} on a CPU"
    parser.add_argument("--nproc-per-node", "--nproc_per_node", type=positive_int, metavar="N", help=about)
    return parser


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


def launch_training(arguments: list[str]) -> int:
    options = add_ranks_option(trainer_parser("speedrun train")).parse_args(arguments)
    _, passed_on = add_ranks_option(Parser(add_help=False, allow_abbrev=False)).parse_known_args(arguments)
    with brief_errors(RecipeError):
        plan = plan_run(options)
    usual_ranks = torch.cuda.device_count() if plan.device == "cuda" else min(torch.get_num_threads(), MOST_CPU_RANKS)
    ranks = options.nproc_per_node or usual_ranks
    plan.check_ranks(ranks)
    if plan.device == "cuda" and options.data is None and plan.data == FINEWEB_FOLDER:
        from speedrun.hub import fetch_fineweb

        fetch_fineweb(fineweb_shards_for(plan.steps, plan.preset), FINEWEB_FOLDER)

    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks))}
    for variable, value in (threads | REUSE_MEMORY if plan.device == "cpu" else threads).items():
        os.environ.setdefault(variable, value)
    trainer = find_spec("train_gpt")
    assert trainer is not None and trainer.origin is not None, "train_gpt.py is installed beside this package"
    command = ["--standalone", f"--nproc-per-node={ranks}", trainer.origin, *passed_on]
    print(shlex.join(["torchrun", *command]), flush=True)
    return run_torchrun(command)
