"""The settings of a parameter group, and the stages that they stand for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from optimizers.recipe import Group
from optimizers.schedules import Clock, Schedule
from optimizers.stage import RecipeError, Stage, check_counts
from optimizers.stages.moments import Adam, Momentum, Nesterov
from optimizers.stages.newton_schulz import Iteration
from optimizers.stages.sizes import Aspect, Decay, RootWidth, Scale

GROUP_FORMAT = 1
ADAMW_KEYS = ("weight_decay", "betas", "eps")
MAX_ADAMW_LR = 1e-3
# A scheduler may change these on every step. Nothing is planned or compiled again.
SCHEDULED_KEYS = ("lr", "momentum", "weight_decay", "betas", "contra", "soft")
SIZES: dict[str | None, list[Stage]] = {
    None: [Aspect()],
    "original": [Aspect()],
    "match_rms_adamw": [RootWidth(), Scale(0.2)],
}


@dataclass(frozen=True, eq=False)
class GroupSetting(Schedule):
    """A setting that is read from its group on each step, since a scheduler may have changed it."""

    group: Mapping[str, Any]
    key: str
    index: int | None = None

    def at(self, clock: Clock) -> Any:
        value = self.group[self.key] if self.index is None else self.group[self.key][self.index]
        return value.reshape(()) if isinstance(value, Tensor) else value


def check_range(name: str, value: Any, below: float = math.inf) -> None:
    is_number = value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "__float__")
    if not (is_number and 0 <= value < below):
        limit = f" and below {below}" if below < math.inf else ""
        raise RecipeError(f"{name} must be a number of at least 0{limit}, not {value!r}")


def check_group(group: Mapping[str, Any]) -> None:
    for key in ("lr", "weight_decay", "eps"):
        check_range(key, group[key])
    check_range("momentum", group["momentum"], below=1)
    if group["adamw"]:
        if len(group["betas"]) != 2:
            raise RecipeError(f"betas must be two numbers, not {group['betas']!r}")
        for beta in group["betas"]:
            check_range("each of betas", beta, below=1)
    if group["adjust_lr_fn"] not in SIZES:
        raise RecipeError(f"adjust_lr_fn must be 'original' or 'match_rms_adamw', not {group['adjust_lr_fn']!r}")


def iteration_of(group: Mapping[str, Any]) -> Iteration:
    check_counts(ns_steps=group["ns_steps"])
    if len(group["ns_coefficients"]) != 3:
        raise RecipeError(f"ns_coefficients must be three numbers, not {group['ns_coefficients']!r}")
    a, b, c = map(float, group["ns_coefficients"])
    return Iteration(a, b, c, group["ns_steps"])


def adamw_stages(group: Mapping[str, Any]) -> Group:
    adam = Adam(GroupSetting(group, "betas", 0), GroupSetting(group, "betas", 1), group["eps"], wide=True)
    return Group([adam, Decay(GroupSetting(group, "weight_decay"))], GroupSetting(group, "lr"))


def matrix_stages(group: Mapping[str, Any], spectrum: Stage) -> Group:
    momentum = (Nesterov if group["nesterov"] else Momentum)(GroupSetting(group, "momentum"))
    stages = [momentum, spectrum, *SIZES[group["adjust_lr_fn"]], Decay(GroupSetting(group, "weight_decay"))]
    return Group(stages, GroupSetting(group, "lr"))


def groups_signature(groups: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> list[object]:
    """All that a `StepPlan` depends on. When it changes, the plan is made again."""
    return [
        (
            id(group),
            [group.get(key) for key in keys],
            [(id(p), p.requires_grad, p.dtype, p.device) for p in group["params"]],
        )
        for group in groups
    ]


def merged_group(group: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that the saved group lacks, as one of `torch.optim.Muon` does, stay as they are."""
    if saved.get("format", GROUP_FORMAT) != GROUP_FORMAT:
        raise RecipeError(f"the saved state has format {saved['format']}; this release reads {GROUP_FORMAT}")
    if saved.get("adamw", "betas" in saved) != group["adamw"] or len(saved["params"]) != len(group["params"]):
        raise RecipeError("the saved state is of another model, or of other routes: its parameter groups differ")
    return {**group, "step": 0, **saved}
