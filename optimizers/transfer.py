"""Carry a recipe's settings from the benchmark over to a shorter run of a narrower model.

The run is k times as short, and the model w times as narrow. Every recipe gets the same rules:

1. Memories last 1/√k as long. A decay rate β becomes β^√k, and a period p becomes p/√k.
2. Where the weight's norm is fixed or scheduled, the learning rate is √k times as large. A free norm has less time to
   grow, which makes each step a larger share of it without any rule.
3. An average of the weights covers the same share of the run.
4. An update whose entries have size 1, such as Adam's, is √w times as large, so that its rows keep their length.
   This is for the hidden matrices and the head.
"""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from optimizers.recipe import Group, Recipe
from optimizers.schedules import Clock, Schedule
from optimizers.settings import Entry, holder_of, is_number, list_entries, with_changes
from optimizers.stage import Stage, is_ours, overrides
from optimizers.stages.bases import RotatedAdam
from optimizers.stages.moments import Adam, Graft
from optimizers.stages.newton import Newton
from optimizers.stages.shampoo import Shampoo
from optimizers.stages.sizes import Hyperball, Normalize, RootWidth, RowDirections, Scale
from optimizers.stages.spectral import IteratedPower, Mixture, Power, Spectral
from optimizers.stages.trajectory import OuterStep, TailAverage
from optimizers.stages.wrapper import TorchOptimizer, wrapper_in

DECAY_RATES = ("momentum", "beta", "beta1", "beta2", "beta3", "betas", "fast", "slow")
UNIT_ENTRIES = (Adam, RotatedAdam, Graft, RootWidth)
SIZE_SETTERS = (*UNIT_ENTRIES, Spectral, Mixture, Power, IteratedPower, Shampoo, Normalize, Hyperball, TorchOptimizer)
HIDDEN_MATRICES = ("attn.q", "attn.k", "attn.v", "attn.proj", "mlp.fc", "mlp.proj")


@dataclass(frozen=True)
class Rescaled(Schedule):
    """factor · setting^power"""

    setting: Schedule
    factor: float = 1
    power: float = 1

    def at(self, clock: Clock) -> float:
        return self.factor * self.setting.at(clock) ** self.power


def rounded(number: float) -> float:
    """Short enough to read in a script, which is then the same on every machine."""
    return float(f"{number:.10g}")


def rescaled(setting: Any, factor: float = 1, power: float = 1) -> Any:
    if isinstance(setting, Schedule):
        return Rescaled(setting, rounded(factor), rounded(power))
    return rounded(factor * setting**power) if is_number(setting) and setting else setting


def shorter_period(period: int, k: float) -> int:
    return max(1, round(period / k**0.5))


def shorter_memory(rate: Any, power: float) -> Any:
    if isinstance(rate, tuple):
        return tuple(shorter_memory(one, power) for one in rate)
    return rescaled(rate, power=power) if isinstance(rate, Schedule) or (is_number(rate) and 0 < rate < 1) else rate


def for_shorter_run(entry: Entry, holder: Any, k: float) -> Any:
    """The new value of one setting, by the rules 1 to 3."""
    name, value = entry.route[-1], entry.value
    if name in getattr(holder, "not_transferred", ()) or isinstance(holder, OuterStep):  # its own steps are as before
        return value
    if name == "period" and isinstance(value, int):
        return shorter_period(value, k)
    if name == "beta" and isinstance(holder, Newton):  # it acts once in a period
        return shorter_memory(value, k**0.5 * shorter_period(holder.period, k) / holder.period)
    if name in DECAY_RATES and isinstance(holder, Stage):
        return shorter_memory(value, k**0.5)
    if isinstance(holder, Group) and name == "lr":
        has_set_norm = any(isinstance(stage, Hyperball | RowDirections) for stage in holder.stages)
        return rescaled(value, k**0.5) if has_set_norm else value
    if isinstance(holder, TailAverage) and name == "rate":
        return min(1.0, rescaled(value, k)) if is_number(value) else rescaled(value, k)
    return value


def changes_for_shorter_run(recipe: Recipe, k: float) -> dict[Entry, Any]:
    entries = [entry for entry in list_entries(recipe) if entry.group]
    new = {entry: for_shorter_run(entry, holder_of(entry, recipe), k) for entry in entries}
    return {entry: value for entry, value in new.items() if value is not entry.value}


def has_unit_entries(stage: Stage) -> bool:
    return getattr(stage, "unit_entries", isinstance(stage, UNIT_ENTRIES))


def with_longer_rows(group: Group, factor: float) -> Group:
    if wrapper := wrapper_in(group.stages):
        if not getattr(wrapper.optimizer, "unit_entries", not is_muon_or_sgd(wrapper.optimizer)):
            return group
        decay = wrapper.all_settings().get("weight_decay")
        new = replace(wrapper, weight_decay=rescaled(decay, 1 / factor)) if decay else wrapper  # type: ignore[call-arg]
        return Group([new if one is wrapper else one for one in group.stages], rescaled(group.lr, factor))
    # A later stage that sets the size again, as a polar step does, undoes this. So the last one to set it decides.
    stages = [new for one in group.stages for new in [one, Scale(rounded(factor))][: 1 + has_unit_entries(one)]]
    return group if len(stages) == len(group.stages) else replace(group, stages=stages)


def is_muon_or_sgd(kind: type) -> bool:
    return any("Muon" in base.__name__ or base.__name__ == "SGD" for base in kind.__mro__)


def for_narrower_model(recipe: Recipe, w: float, layers: int) -> Recipe:
    """Rule 4. A pattern that has other parameters too gives its matrices to patterns of their own."""
    head = "embed.weight" if recipe.older_model else "proj.weight"
    left = [head, *(f"blocks.{at}.{part}.weight" for at in range(layers) for part in HIDDEN_MATRICES)]
    widened, groups = cache(lambda group: with_longer_rows(group, w**0.5)), dict[str, Group]()
    for pattern, group in recipe.groups.items():
        matrices = [name for name in left if fnmatchcase(name, pattern)]
        left = [name for name in left if name not in matrices]
        has_only_matrices = pattern.endswith("weight") and (pattern == head or not fnmatchcase("embed.weight", pattern))
        if not has_only_matrices and widened(group) is not group:
            groups |= dict.fromkeys(matrices, widened(group))
        groups.setdefault(pattern, widened(group) if has_only_matrices else group)
    return replace(recipe, groups=groups)


def transferred(recipe: Recipe, steps: int, narrowing: float, layers: int) -> Recipe:
    """For a run of `steps` steps, and a model of `layers` layers that is `narrowing` times as narrow."""
    changes = changes_for_shorter_run(recipe, recipe.steps / steps) if steps != recipe.steps else {}
    shortened = with_changes(recipe, {entry.route: value for entry, value in changes.items()})
    return shortened if narrowing == 1 else for_narrower_model(shortened, narrowing, layers)


def remarks(recipe: Recipe, steps: int) -> list[str]:
    """What the rules must guess about the user's own stages."""
    found = []
    for entry, new in changes_for_shorter_run(recipe, recipe.steps / steps).items():
        if not is_ours(kind := type(holder_of(entry, recipe))):
            name = entry.route[-1]
            found.append(
                f"{kind.__name__}.{name} is taken for a decay rate or a period, so it becomes {new}. "
                f'If it is neither, set `not_transferred = ("{name}",)` in that class.'
            )
    for entry in list_entries(recipe):
        if isinstance(stage := entry.value, Stage) and not is_ours(type(stage)) and overrides(stage, "direction"):
            stages: Any = holder_of(entry, recipe)
            if not any(isinstance(one, SIZE_SETTERS) or hasattr(one, "unit_entries") for one in stages):
                found.append(
                    f"{type(stage).__name__}'s update is taken to be as large as Muon's. If its entries have size 1, "
                    "as Adam's do, set `unit_entries = True` in that class."
                )
    return list(dict.fromkeys(found))
