"""Load a state that was saved when more of the model went to the matrices, and fewer routes were needed.

A saved state has no names. But each of its groups follows the model's order, and its tensors have their parameters'
shapes. If only one assignment fits those, it is the one that was trained.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from optimizers.torch_optim.shapes import SHAPE_KEYS


class Regrouped(NamedTuple):
    groups: list[dict[str, Any]]  # the optimizer's
    saved: dict[str, Any]
    moved: list[Tensor]  # from AdamW back to the matrices


def fits(parameter: Tensor, state: Mapping[str, Any]) -> bool:
    return all(state[key].shape == parameter.shape for key in ("momentum_buffer", "exp_avg") if key in state)


def last_of_numbered(parameters: Iterable[Tensor], names: Mapping[Tensor, str]) -> set[Tensor]:
    """Of heads such as `lm_heads.0` and `lm_heads.1`, releases before 0.7.0 gave AdamW only the last."""
    return set({found[1]: p for p in parameters if (found := re.fullmatch(r"(.*?)\d+\.weight", names[p]))}.values())


def only_assignment(
    order: Sequence[Tensor], for_adamw: set[Tensor], surely: set[Tensor], states: Sequence[Sequence[Any]]
) -> list[bool]:
    """For each parameter, whether it had AdamW. `states` are those of the matrices, and AdamW's. Empty if unsure."""
    ways: dict[int, list[list[bool]]] = {0: [[]]}  # by how many have had AdamW; two are enough to be unsure
    for done, parameter in enumerate(order):
        before, ways = ways, {}
        kinds = [False] * (parameter.ndim > 1 and parameter not in surely) + [True] * (parameter in for_adamw)
        for count, kind in ((count, kind) for count in before for kind in kinds):
            at = count if kind else done - count
            if at < len(states[kind]) and fits(parameter, states[kind][at]):
                ways[count + kind] = [*ways.get(count + kind, []), *([*way, kind] for way in before[count])][:2]
    found = ways.get(len(states[True]), [])
    return found[0] if len(found) == 1 and len(order) == sum(map(len, states)) else []


def regroup(
    saved: dict[str, Any], groups: Sequence[dict[str, Any]], order: Sequence[Tensor], names: Mapping[Tensor, str]
) -> Regrouped | None:
    """None unless the state has just the two groups that a module gets, and ours hold that module in other ways."""
    theirs, for_adamw = saved.get("param_groups", ()), {p for one in groups if one["adamw"] for p in one["params"]}
    if [one.get("adamw") for one in theirs] != [False, True] or groups[0]["adamw"]:
        return None
    if [len(one["params"]) for one in theirs] == [len(one["params"]) for one in groups]:
        return None
    if {p for one in groups for p in one["params"]} != set(order) or any("param_names" in one for one in groups):
        return None
    states = [[saved["state"].get(at, {}) for at in one["params"]] for one in theirs]
    last = last_of_numbered((p for p in order if p in for_adamw), names)
    kinds = only_assignment(order, for_adamw, set(), states) or only_assignment(order, for_adamw, last, states)
    if not kinds:
        return None
    indices = [iter(one["params"]) for one in theirs]
    index = {parameter: next(indices[kind]) for parameter, kind in zip(order, kinds, strict=True)}
    moved = [p for p, kind in zip(order, kinds, strict=True) if p in for_adamw and not kind]
    members = [set(one["params"]).difference(moved) for one in groups]
    members[0].update(moved)
    ours = [one | {"params": [p for p in order if p in own]} for one, own in zip(groups, members, strict=True)]
    renewed = [
        theirs[one["adamw"]] | {key: one[key] for key in SHAPE_KEYS} | {"params": [index[p] for p in one["params"]]}
        for one in ours
    ]
    return Regrouped(ours, saved | {"param_groups": renewed}, moved)
