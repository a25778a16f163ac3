"""Time our step beside the baseline's, and Newton-Muon's beside Muon's, in one process or on each rank."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.contenders import BASELINE_RECIPES, Contender, MicroBatches, Ours, baseline_for, batches_of
from optimizers import load_recipe
from optimizers.engine.extensions import Refreshing, extensions_for
from optimizers.stages.decompositions import CHOLESKY_FROM_STEP
from speedrun.run.config import Config

TIMED = (*BASELINE_RECIPES, "frontier-late", "newton")
NEWTON_PERIOD = 64
ROUND_STEPS = 10  # one period of contra-soft's refresh
LATE_STEP, LATE_PERIOD = 2200, 8  # from there every stage of frontier is at work, and its head renews a basis


def now(contender: Contender, device: torch.device) -> float:
    """The time when all ranks have finished all their work."""
    contender.finish()
    if dist.is_initialized():
        dist.barrier()
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def spread_of(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def whole_steps(contender: Contender, batches: Iterator[MicroBatches], device: torch.device, count: int) -> float:
    """Milliseconds a step, with no wait between the steps, so that what overlaps in training does here."""
    start = now(contender, device)
    for _ in range(count):
        contender.backpropagate(next(batches))
        contender.update()
    return 1000 * (now(contender, device) - start) / count


def updates_alone(contender: Contender, batches: Iterator[MicroBatches], device: torch.device, count: int) -> float:
    """Milliseconds an optimizer step, with its collectives and its refreshes, and nothing to hide them behind."""
    generator, seconds = torch.Generator(device).manual_seed(0), 0.0
    parameters = list(contender.model.parameters())
    for _ in range(count):
        for p in parameters:
            p.grad = torch.randn(p.shape, generator=generator, dtype=p.dtype, device=device)
        start = now(contender, device)
        contender.update()
        seconds += now(contender, device) - start
    return 1000 * seconds / count


def settled(make: Callable[..., Contender], config: Config, device: torch.device, late: bool) -> tuple[Contender, int]:
    """A contender that has compiled and allocated all it needs, and the peak of its memory on a GPU."""
    gc.collect()
    held = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    contender, batches = make(config, device), batches_of(config, device)
    if late:
        contender.skip_to(LATE_STEP)
    whole_steps(contender, batches, device, 2)
    if isinstance(contender, Ours) and Refreshing in extensions_for(
        config.recipe
    ):  # SOAP's first refreshes take a slower route
        updates_alone(contender, batches, device, CHOLESKY_FROM_STEP)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    whole_steps(contender, batches, device, 1)
    return contender, torch.cuda.max_memory_allocated() - held if device.type == "cuda" else 0


def beside_baseline(config: Config, device: torch.device, rounds: int, late: bool = False) -> dict[str, Any]:
    """They take turns, round by round. Each ratio is the baseline's time over ours in one round."""
    ours, our_peak = settled(Ours, config, device, late)
    if isinstance(ours, Ours) and "failed" in ours.attention:
        torch.backends.cuda.enable_cudnn_sdp(False)  # as upstream's records do where cuDNN fails
    plain, plain_peak = settled(baseline_for, config, device, late)
    batches, count = batches_of(config, device), ROUND_STEPS if config.recipe_name == "contra-soft" else 2
    count = LATE_PERIOD if late else ROUND_STEPS if device.type == "cpu" else count
    found: dict[str, Any] = {}
    for key, measure in (("step", whole_steps), ("optimizer", updates_alone)):
        pairs = [[measure(contender, batches, device, count) for contender in (plain, ours)] for _ in range(rounds)]
        found[key] = {
            "baseline_ms": spread_of([slow for slow, _ in pairs]),
            "ours_ms": spread_of([fast for _, fast in pairs]),
            "ratio": spread_of([slow / fast for slow, fast in pairs]),
        }
    return found | ({"peak_bytes": {"baseline": plain_peak, "ours": our_peak}} if our_peak else {})


def newton_over_muon(config: Config, device: torch.device, rounds: int) -> dict[str, Any]:
    """The extra time over a period, as a share of Muon's: from ordinary steps, and from the step that refreshes."""
    plans = (replace(config, recipe=load_recipe(name), recipe_name=name) for name in ("muon", "newton"))
    muon, newton = (Ours(each, device) for each in plans)
    batches, shares = batches_of(config, device), []
    for _ in range(rounds + 1):  # the first compiles
        plain, usual = (whole_steps(contender, batches, device, 3) for contender in (muon, newton))
        newton.skip_to((newton.optimizer.t // NEWTON_PERIOD + 1) * NEWTON_PERIOD - 1)
        refreshing = whole_steps(newton, batches, device, 1)
        shares.append(((NEWTON_PERIOD - 1) * usual + refreshing) / (NEWTON_PERIOD * plain) - 1)
    return {"extra": spread_of(shares[1:])}


def time_one(name: str, plan_of: Callable[[str], Config], device: torch.device, rounds: int) -> dict[str, Any]:
    """`name` is one of TIMED."""
    if name == "newton":
        return newton_over_muon(plan_of(name), device, rounds)
    return beside_baseline(plan_of(name.removesuffix("-late")), device, rounds, late=name.endswith("-late"))
