"""The part that times one rank of a whole node on a single GPU. The collectives are left out."""

import statistics
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.contenders import MicroBatches, Ours, batches_of
from benchmarks.dry_run import telling_ranks
from benchmarks.report.accuracy import stir
from benchmarks.report.setting import Bench
from benchmarks.timing import now
from optimizers.checks import kinds_of_step
from optimizers.engine.collectives import Bucket
from speedrun.presets import NODE_GPUS
from speedrun.run.config import Config

TIMED_STEPS = 4
LEAST_SHARE = 0.005  # of the run's steps; a rarer kind of step is taken, but not timed


def keep_others_weights(bucket: Bucket) -> None:
    """In place of `send_weights`. No other rank answers, so their weights stay as they are."""
    if others := [shard for shard in bucket.shards if shard.owner != dist.get_rank()]:
        torch._foreach_copy_([shard.slot for shard in others], [shard.weight() for shard in others])  # type: ignore[misc]
    bucket.holds = "weights"


def as_rank(rank: int, config: Config, device: torch.device) -> Ours:
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=NODE_GPUS)
    Bucket.send_weights = keep_others_weights  # type: ignore[method-assign, assignment]
    ours = Ours(config, device)
    stir(ours.model)  # a GPU multiplies zeros faster
    return ours


def repeat_step(ours: Ours, t: int, count: int, batches: Iterator[MicroBatches], device: torch.device) -> float:
    """Milliseconds from the end of one step's passes to the end of the next one's, as a dry run counts them."""
    ours.skip_to(t)
    ours.backpropagate(next(batches))
    start = now(ours, device)
    for _ in range(count):
        ours.optimizer.step()
        ours.optimizer.t = t
        ours.optimizer.zero_grad()
        ours.backpropagate(next(batches))
    return 1000 * (now(ours, device) - start) / count


def time_kinds(ours: Ours, device: torch.device) -> dict[int, tuple[int, float]]:
    """By the first step of each common kind: the number of its steps, and the milliseconds of one."""
    config, found = ours.config, {}
    batches = batches_of(config, device)
    for kind in kinds_of_step(config.recipe, config.steps):
        repeat_step(ours, t := kind.steps[0], 1, batches, device)
        if len(kind.steps) >= LEAST_SHARE * config.steps:
            found[t + 1] = len(kind.steps), repeat_step(ours, t, TIMED_STEPS, batches, device)
    return found


def time_ranks(bench: Bench, recipe: str) -> Iterator[str]:
    config = bench.config(recipe)
    for rank in telling_ranks(config, NODE_GPUS):
        counts, times = zip(*time_kinds(as_rank(rank, config, bench.device), bench.device).values(), strict=True)
        bench.figures[f"rank_{rank}_ms"] = mean = statistics.fmean(times, counts)
        yield f"rank {rank} of {NODE_GPUS}, with no collectives: {mean:.1f} ms a step"
