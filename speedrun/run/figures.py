"""Figures that show what an optimizer does. They are read at validations, while the clock is stopped."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimizers.engine.collectives import world_size
from optimizers.engine.optimizer import Engine
from optimizers.matrices import small_gram

TOP_VALUES = 3


def matrices_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.detach() for name, parameter in model.named_parameters() if parameter.ndim == 2}


def matrix_figures(before: Mapping[str, Tensor], model: nn.Module) -> dict[str, float]:
    """‖ΔW‖/‖W‖ of the last step, and the largest singular values of ΔW and of W."""
    figures = {}
    for name, weight in matrices_of(model).items():
        parts = {"update": weight.float() - before[name].float(), "weight": weight.float()}
        figures[f"update_to_weight/{name}"] = float(parts["update"].norm() / parts["weight"].norm())
        for kind, matrix in parts.items():
            if (square := small_gram(matrix)).isfinite().all():
                values = torch.linalg.eigvalsh(square).flip(0)[:TOP_VALUES].clamp(min=0).sqrt().tolist()
                figures |= {f"{kind}_sigma{place}/{name}": value for place, value in enumerate(values, start=1)}
    return figures


def stage_reports(optimizer: Engine) -> dict[str, float]:
    """What the stages reported in the last step, from all ranks. The shards of a matrix count by their rows."""
    own = [
        (f"{name}/{shard.name}", value, stack.shape[1])
        for stack in optimizer.stacks
        for name, values in getattr(stack, "reports", {}).items()  # a frozen script of an older release has none
        for shard, value in zip(stack.shards, values.tolist(), strict=True)
    ]
    of_ranks: list[Any] = [own] * world_size()
    if dist.is_initialized():
        dist.all_gather_object(of_ranks, own)
    shards = defaultdict(list)
    for name, value, rows in (one for reported in of_ranks for one in reported):
        shards[name].append((value * rows, rows))
    return {name: sum(x for x, _ in parts) / sum(rows for _, rows in parts) for name, parts in sorted(shards.items())}
