"""Read a saved state. PyTorch's own loader would cast it to each parameter's dtype."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from optimizers.engine.optimizer import upcast
from optimizers.stage import RecipeError
from optimizers.torch_optim.distributed import distribute_like, is_dtensor
from optimizers.torch_optim.stacks import SAVED_AS


def merged_group(group: Mapping[str, Any], saved: Mapping[str, Any], newest: int) -> dict[str, Any]:
    """Settings that the saved group lacks, as one of `torch.optim.Muon` does, stay as they are."""
    if saved.get("format", 1) not in range(1, newest + 1):
        raise RecipeError(f"the saved state has format {saved['format']}; this release reads up to {newest}")
    if saved.get("adamw", "betas" in saved) != group["adamw"] or len(saved["params"]) != len(group["params"]):
        raise RecipeError(
            "the saved state is of another model, or of other routes: its parameter groups differ. If an earlier "
            "release gave a head or an embedding to Muon, say so with routes={name: 'muon'}."
        )
    if saved.get("stages") != group.get("stages") and not group["adamw"]:
        raise RecipeError(f"the saved state is of the stages {saved.get('stages')}, not of {group.get('stages')}")
    return {**group, "step": 0, **saved}


def loaded_copy(name: str, parameter: Tensor, key: str, value: Any) -> Any:
    """A wrapper may keep anything in the state. Its tensors keep their dtype, and its counters stay on the host."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if key not in SAVED_AS.values():
        return value.detach().to(parameter.device if value.ndim else value.device, copy=True)
    if value.shape != parameter.shape:
        raise RecipeError(f"the saved {key} of {name} has the shape {list(value.shape)}, not {list(parameter.shape)}")
    value = upcast(value.to(parameter.device), copy=True)
    return value if is_dtensor(value) else distribute_like(value, parameter)


def read_saved(
    saved: Mapping[str, Any], groups: Sequence[Mapping[str, Any]], names: Mapping[Tensor, str], newest: int
) -> tuple[list[dict[str, Any]], dict[Any, Any]]:
    """The groups and the state. All is checked here, before anything is changed."""
    if len(saved.get("param_groups", ())) != len(groups):
        raise RecipeError(f"the saved state has {len(saved.get('param_groups', ()))} groups, not {len(groups)}")
    merged = [merged_group(group, other, newest) for group, other in zip(groups, saved["param_groups"], strict=True)]
    parameters = {
        at: parameter
        for group, other in zip(groups, merged, strict=True)
        for parameter, at in zip(group["params"], other["params"], strict=True)
    }
    state = {}
    for at, kept in saved["state"].items():
        if (parameter := parameters.get(at)) is None:  # a wrapper's own
            state[at] = copy.deepcopy(kept)
        else:
            state[parameter] = {key: loaded_copy(names[parameter], parameter, key, one) for key, one in kept.items()}
    return merged, state
