"""Count a step of the benchmark on any number of ranks, on meta tensors and PyTorch's fake process group.

The code that is counted is the real one in a GPU's dtypes, but not compiled. Compilation leaves the products and the
collectives as they are; it lowers the peak of memory, and the baseline's more than ours.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.contenders import Contender, Ours, baseline_for, made_up_config
from benchmarks.timing import LATE_STEP
from speedrun.presets import BENCHMARK
from speedrun.run.config import Config

META = torch.device("meta")
KNOWN_RESULTS: dict[object, Tensor | None] = {}  # None for a result that is the first argument


def outline(value: Any) -> object:
    return (value.shape, value.stride(), value.dtype, value.is_meta) if isinstance(value, Tensor) else type(value)


def run_on_meta(operation: Any, args: Any, kwargs: Any) -> Any:
    """PyTorch takes most of a millisecond to work out the shape of a pointwise result, so each is worked out once."""
    if torch.Tag.pointwise not in operation.tags or kwargs.keys() - {"alpha", "value"}:
        return operation(*args, **kwargs)
    if (key := (operation, *map(outline, args))) in KNOWN_RESULTS:
        known = KNOWN_RESULTS[key]
        return args[0] if known is None else known.new_empty_strided(known.shape, known.stride())
    result = operation(*args, **kwargs)
    if isinstance(result, Tensor) and result.is_meta:
        KNOWN_RESULTS[key] = None if result is args[0] else result.new_empty_strided(result.shape, result.stride())
    return result


class Meter(TorchDispatchMode):
    """Products' FLOPs, live bytes, and the bytes that a ring makes one rank send."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks, self.flops, self.live, self.peak = ranks, 0, 0, 0
        self.collectives: list[tuple[str, float]] = []
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def free(self, size: int) -> None:
        self.live -= size

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten.geqrf.default:  # which has no meta form
            return torch.empty_like(args[0]), torch.empty_like(args[0][..., 0])
        if operation is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return True  # a decomposition asks whether its result is finite, and a refresh whether all are live
        result = run_on_meta(operation, args, kwargs := kwargs or {})
        if operation.namespace == "c10d":
            sizes = [sum(leaf.nbytes for leaf in tree_leaves(arg) if isinstance(leaf, Tensor)) for arg in args]
            laps = 2 if "allreduce" in operation.__name__ else 1
            self.collectives.append((operation.__name__, laps * max(sizes) * (self.ranks - 1) / self.ranks))
        elif operation.namespace.startswith("tf32"):  # Shampoo's own operator
            self.flops += 2 * result.numel() * args[0].size(-1)
        elif operation.overloadpacket in flop_registry:
            self.flops += flop_registry[operation.overloadpacket](*args, **kwargs, out_val=result)
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if storage not in self.storages:
                self.storages.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self.free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result


def flash_attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)[0]


@contextmanager
def pretended(rank: int, ranks: int) -> Iterator[Meter]:
    with patch.object(sys, "excepthook", sys.excepthook):  # each group would add its rank to every traceback
        dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        # On meta tensors, PyTorch would take the attention that holds all the scores.
        with patch("torch.nn.functional.scaled_dot_product_attention", flash_attention), Meter(ranks) as meter:
            yield meter
    finally:
        dist.destroy_process_group()


def made(is_ours: bool, config: Config) -> Contender:
    with META:
        if not is_ours:
            return baseline_for(config, META)
        ours: Any = Ours(config, META)
    ours.optimizer.refreshes_at_once = True  # the meter does not see other threads
    return ours


def update_flops(contender: Contender, meter: Meter, late: bool) -> int:
    """Of the second step, since SOAP skips the first; if `late`, of the second in the last phase."""
    if late:
        contender.skip_to(LATE_STEP)
    for _ in range(2):
        getattr(contender.optimizer, "before_gradient", lambda: None)()
        for parameter in contender.model.parameters():
            parameter.grad = torch.empty_like(parameter)
        before = meter.flops
        contender.update()
    contender.finish()
    return meter.flops - before


def count_step(is_ours: bool, recipe: str, ranks: int) -> dict[str, float]:
    """Of rank 0. One micro-batch is run, and its FLOPs are multiplied."""
    config = made_up_config(recipe.removesuffix("-late"), BENCHMARK, "meta", compiled=False)
    rows = min(config.micro_batch, config.batch_sequences // ranks)
    with pretended(0, ranks) as meter:
        contender = made(is_ours, replace(config, batch_sequences=rows * ranks))
        optimizer_flops = update_flops(contender, meter, recipe.endswith("-late"))
        meter.flops, meter.peak, meter.collectives = 0, meter.live, []
        tokens = torch.empty(rows, config.seq_len, dtype=torch.int64, device=META)
        contender.backpropagate([(tokens, tokens)])
        model_flops = meter.flops * (config.batch_sequences // (rows * ranks))
        contender.update()
        contender.finish()
    sent = sum(size for _, size in meter.collectives)
    found = {"model_flops": model_flops, "optimizer_flops": optimizer_flops, "peak_bytes": meter.peak}
    return found | {"collectives": len(meter.collectives), "sent_bytes": sent, "hidden_share": hidden_share(contender)}


def hidden_share(contender: Contender) -> float:
    """Of the bytes, those that travel beside a block's pass: all but the buckets of the embedding and block 0."""
    if not isinstance(contender, Ours):
        return 0
    sizes = {bucket: bucket.buffer.nbytes for bucket in contender.optimizer.buckets}
    first = ("embed.", "norm1.", "blocks.0.")
    hidden = sum(size for one, size in sizes.items() if not any(s.name.startswith(first) for s in one.shards))
    return hidden / sum(sizes.values())


def busiest_over_mean(is_ours: bool, recipe: str, ranks: int) -> float:
    """Of the FLOPs in the optimizer's products."""
    config, work = made_up_config(recipe.removesuffix("-late"), BENCHMARK, "meta", compiled=False), []
    for rank in range(ranks):
        with pretended(rank, ranks) as meter:
            work.append(update_flops(made(is_ours, config), meter, recipe.endswith("-late")))
    return max(work) * ranks / sum(work)


def count_all(recipe: str, rank_counts: list[int]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for ranks in rank_counts:
        found[str(ranks)] = {side: count_step(side == "ours", recipe, ranks) for side in ("baseline", "ours")}
        if ranks == 8:
            for side, counted in found[str(ranks)].items():
                counted["busiest_over_mean"] = busiest_over_mean(side == "ours", recipe, ranks)
    return found
