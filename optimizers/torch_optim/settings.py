"""The settings of a parameter group: which keys it may have, and AdamW's share of a scheduler's learning rate."""

import difflib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from optimizers.recipe import Group
from optimizers.schedules import Clock, Schedule
from optimizers.stage import RecipeError
from optimizers.stages.moments import Adam
from optimizers.stages.sizes import Decay

ADAMW_KEYS = ("lr", "weight_decay", "betas", "eps")
MAX_ADAMW_LR = 1e-3
# A scheduler may change these on every step. Nothing is planned or compiled again.
SCHEDULED_KEYS = ("lr", "momentum", "weight_decay", "betas", "contra", "soft")
# Keys that are meant for others: labels, and what schedulers and wrappers such as SAM read.
FOREIGN_KEY = re.compile(
    r"_.*|params|(.*_)?(names?|label|tag|id)|(initial|base|max|min|swa)_(lr|momentum)|lr_(scale|mult)|rho|adaptive"
)
# What other libraries call our settings.
OTHER_SPELLINGS = {
    "adamw": ("use_muon", "is_muon", "muon", "algorithm", "optimizer", "kind", "use_adamw", "use_adam", "adam"),
    "lr": ("learning_rate", "muon_lr", "adamw_lr"),
    "momentum": ("mu", "muon_momentum"),
    "weight_decay": ("wd", "decay", "adamw_wd", "adamw_weight_decay"),
    "betas": ("beta1", "beta2", "adamw_betas"),
    "eps": ("epsilon", "adamw_eps"),
    "ns_steps": ("backend_steps", "num_ns_steps", "newton_schulz_steps"),
    "adjust_lr_fn": ("adjust_lr", "use_adjusted_lr", "scale_mode"),
    "split": ("split_sizes", "num_heads"),
    "layout": ("flatten",),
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


def check_keys(defaults: Mapping[str, Any], given: Mapping[str, Any], kinds: set[bool]) -> None:
    """Each key must have an effect. `kinds` holds True if some parameters go to AdamW, and False if some do not."""
    known = [*defaults, *ADAMW_KEYS]
    for key, value in given.items():
        if key not in known and not FOREIGN_KEY.fullmatch(key):
            ours = [name for name, others in OTHER_SPELLINGS.items() if key in others and name in known]
            nearest = ours or difflib.get_close_matches(key, known, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else "Begin a key of your own with an underscore."
            raise RecipeError(f"a group or route sets {key!r}, which is none of {', '.join(sorted({*known}))}. {hint}")
        is_read = (True in kinds and key in (*ADAMW_KEYS, "adamw")) or (False in kinds and key in defaults)
        if kinds and key in known and not is_read and value != defaults.get(key):
            whose = "that go to AdamW" if True in kinds else "that are matrices"
            raise RecipeError(f"a group or route sets {key!r}, which has no effect on parameters {whose}")


def adamw_stages(group: Mapping[str, Any]) -> Group:
    for key in ("weight_decay", "eps"):
        check_range(key, group[key])
    if len(group["betas"]) != 2:
        raise RecipeError(f"betas must be two numbers, not {group['betas']!r}")
    for beta in group["betas"]:
        check_range("each of betas", beta, below=1)
    adam = Adam(GroupSetting(group, "betas", 0), GroupSetting(group, "betas", 1), group["eps"], wide=True)
    return Group([adam, Decay(GroupSetting(group, "weight_decay"))], GroupSetting(group, "lr"))


def hold_down(group: dict[str, Any], limit: float, groups: Sequence[Mapping[str, Any]]) -> bool:
    """Keep an AdamW group from a learning rate that was meant for the matrices. Return whether it was cut off.

    A scheduler that is given one number writes it into every group. `OneCycleLR` keeps its whole curve there, so on
    its first step that curve is scaled to peak at `limit`. Any other such rate is cut off at `limit`.
    """

    def is_shared(key: str) -> bool:
        value = group.get(key)
        others = (other.get(key) for other in groups if not other["adamw"])
        return isinstance(value, int | float) and value > limit and any(value == other for other in others)

    if "max_lr" in group and "initial_lr" in group:
        is_first = not group["step"] or math.isclose(group["lr"], group["initial_lr"])
        if is_first and is_shared("max_lr"):
            share = limit / group["max_lr"]
            group |= {key: group[key] * share for key in ("lr", "initial_lr", "min_lr") if key in group}
            group["max_lr"] = limit
        return False
    if not is_shared("lr"):
        return False
    group |= {key: limit for key in ("lr", "initial_lr") if is_shared(key)}
    return True
