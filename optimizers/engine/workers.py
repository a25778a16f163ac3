"""Spread one rank's buckets over its CPU cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch


def run_side_by_side(jobs: Sequence[Callable[[], None]]) -> None:
    """Give each core jobs of its own: eigh and QR scale far better across matrices than within one."""
    cores = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            list(pool.map(lambda job: job(), jobs))
    finally:
        torch.set_num_threads(cores)  # the workers also changed the default for new threads
