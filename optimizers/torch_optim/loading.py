"""Load saved state as it was saved. PyTorch's own loader would cast it to each parameter's dtype."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from optimizers.engine.optimizer import upcast
from optimizers.stage import RecipeError, State
from optimizers.torch_optim.batch import SAVED_AS
from optimizers.torch_optim.groups import GROUP_FORMAT
from optimizers.torch_optim.sharing import is_distributed, spread


def merged_group(group: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that the saved group lacks, as one of `torch.optim.Muon` does, stay as they are."""
    if saved.get("format", GROUP_FORMAT) != GROUP_FORMAT:
        raise RecipeError(f"the saved state has format {saved['format']}; this release reads {GROUP_FORMAT}")
    if saved.get("adamw", "betas" in saved) != group["adamw"] or len(saved["params"]) != len(group["params"]):
        raise RecipeError("the saved state is of another model, or of other routes: its parameter groups differ")
    return {**group, "step": 0, **saved}


def own_copy(name: str, parameter: Tensor, key: str, value: Tensor) -> Tensor:
    copy = upcast(value.to(parameter.device), copy=True)
    if key not in SAVED_AS.values():
        return copy
    if value.shape != parameter.shape:
        raise RecipeError(f"the saved {key} of {name} has the shape {list(value.shape)}, not {list(parameter.shape)}")
    return copy if is_distributed(copy) else spread(copy, parameter)


def read_saved(
    saved: Mapping[str, Any], groups: Sequence[Mapping[str, Any]], names: Mapping[Tensor, str]
) -> tuple[list[dict[str, Any]], dict[Tensor, State]]:
    """The groups and the state of each parameter. A refusal changes nothing."""
    if len(saved.get("param_groups", ())) != len(groups):
        raise RecipeError(f"the saved state has {len(saved.get('param_groups', ()))} groups, not {len(groups)}")
    merged = [merged_group(group, other) for group, other in zip(groups, saved["param_groups"], strict=True)]
    state = {
        parameter: {key: own_copy(names[parameter], parameter, key, value) for key, value in saved["state"][at].items()}
        for group, other in zip(groups, merged, strict=True)
        for parameter, at in zip(group["params"], other["params"], strict=True)
        if at in saved["state"]
    }
    return merged, state
