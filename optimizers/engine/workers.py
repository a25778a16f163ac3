"""Spread one rank's stacks over its CPU cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")

# Run eagerly on a CPU, stacks of this many entries stay in the cache and reuse their memory.
CPU_STACK_ENTRIES = 2**20


def run_side_by_side(work: Callable[[Item], None], stacks: list[Item]) -> None:
    """Give each core stacks of its own, if there are enough: eigh and QR scale far better that way."""
    cores = torch.get_num_threads()
    if cores == 1 or len(stacks) < 2 * cores:
        for stack in stacks:
            work(stack)
        return
    try:
        with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            list(pool.map(torch.no_grad()(work), stacks))
    finally:
        torch.set_num_threads(cores)  # the workers also changed the default for new threads
