"""Start ranks under torchrun, let them find each other after a restart, and let them stop together."""

import ctypes
import logging
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from argparse import Namespace
from typing import Any
from uuid import uuid4

import torch.distributed as dist
from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from speedrun import ROOT
from speedrun.errors import Refusal, stop
from speedrun.run.machine import choose_device, rank_environment, usual_ranks
from speedrun.run.options import RENDEZVOUS_OPTIONS, TORCHRUN_OPTIONS, Parser, add_launch_options
from speedrun.run.preflight import check_supervision, config_here, fork_of, wanted_device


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
    command += [f"--nproc-per-node={ranks}", str(ROOT / "train_gpt.py"), *passed_on, *more]
    os.environ.update(rank_environment(device, ranks))
    if shown:
        print(shlex.join(["torchrun", *command]), flush=True)
    return run_torchrun(command)


def launch_training(options: Namespace) -> int:
    device = choose_device(wanted_device(options))
    check_supervision(options)
    fork_of(options, config_here(options, count_ranks(options, device)[1], fetch=True), verify=False)
    return start_trainer(options, device)


def unused_prefix(store: dist.Store, rank: int, ranks: int) -> str:
    """Rank 0 answers each numbered question until all have heard. Nodes need not agree on the count of restarts."""
    if rank:
        prefix = store.get(f"speedrun/answer-{store.add('speedrun/asked', 1)}").decode()
        store.add(prefix, 1)
        return prefix
    prefix, answered = str(uuid4()), 0
    while store.add(prefix, 0) < ranks - 1:
        asked = store.add("speedrun/asked", 0)
        for question in range(answered + 1, asked + 1):
            store.set(f"speedrun/answer-{question}", prefix)
        answered = asked
        time.sleep(0.005)
    return prefix


def fresh_meeting() -> dict[str, Any]:
    """Arguments for `init_process_group`. torchrun's store outlives a restart, with the old ranks' addresses in it."""
    if os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return {}
    store, rank, ranks = next(dist.rendezvous("env://"))
    return {"store": dist.PrefixStore(unused_prefix(store, rank, ranks), store), "rank": rank, "world_size": ranks}


LEAST_PATIENCE_S = 8
PR_SET_PDEATHSIG = 1


def die_with_launcher() -> None:
    """torchrun gives each rank a session of its own. If it were killed, they would keep the GPUs and the folder."""
    if "TORCHELASTIC_RUN_ID" in os.environ and sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))


class StopRequest:
    """The handler only notes the signal. Ranks that cannot agree on it, since one has died, leave on their own."""

    def __init__(self) -> None:
        self.heard, self.agreed, self.is_saving = 0, False, False
        self.longest_pause, self.last_progress = 0.0, time.monotonic()

    def listen(self) -> None:
        self.last_progress = time.monotonic()
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        signal.set_wakeup_fd(writing, warn_on_full_buffer=False)  # a handler cannot run inside a stuck collective
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.note)
        threading.Thread(target=self.leave_if_stuck, args=(reading,), daemon=True).start()

    def stop_listening(self) -> None:
        """A rank that is ending has nothing to save, so torchrun's signal may end it at once."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def note(self, number: int, frame: object) -> None:
        self.heard = number

    def progressed(self) -> None:
        now = time.monotonic()
        self.longest_pause, self.last_progress = max(self.longest_pause, now - self.last_progress), now

    def leave_if_stuck(self, reading: int) -> None:
        while (number := os.read(reading, 1)[0]) not in (signal.SIGINT, signal.SIGTERM):
            pass
        while not self.agreed:
            time.sleep(0.25)
            patience = max(LEAST_PATIENCE_S, 3 * self.longest_pause)
            is_late = self.longest_pause and time.monotonic() - self.last_progress > patience
            if is_late and not (self.agreed or self.is_saving):
                print("error: told to stop, but the other ranks do not answer", file=sys.stderr, flush=True)
                os._exit(128 + number)


def sample(options: Namespace) -> int:
    return subprocess.run([sys.executable, ROOT / "sample_gpt.py", *options.arguments], check=False).returncode
