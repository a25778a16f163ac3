"""Check that a recipe fits a model. It needs only shapes, so every rank comes to the same verdict."""

from fnmatch import fnmatchcase

import torch
from torch import nn

from optimizers.checks import RecipeError
from optimizers.engine.bucket import widened
from optimizers.recipe import Group, Recipe


def trial_device(side: int) -> str:
    """Where to try out shapes. The meta device costs no memory, but seconds to load."""
    return "meta" if side > 512 else "cpu"


def check_state(group: Group, weight: torch.Tensor) -> None:
    declared = set()
    for stage in group.stages:
        state = stage.init_state(widened(weight))
        if unknown := set(stage.narrow_state) - state.keys():
            raise RecipeError(f"{type(stage).__name__}.narrow_state names {min(unknown)!r}, which is not its state")
        for key, value in state.items():
            if key in declared:
                raise RecipeError(f"two stages of one group both name their state {key!r}")
            declared.add(key)
            leading = weight.shape[: 2 if stage.rowwise else 1]
            if value.shape[: len(leading)] != leading:
                raise RecipeError(f"{stage}: the shape of the state {key!r} must begin with {list(leading)}")


def check_fit(recipe: Recipe, model: nn.Module) -> None:
    unused, kinds = list(recipe.groups), {}
    for name, parameter in model.named_parameters():
        pattern = recipe.pattern_of(name)
        if pattern not in recipe.groups:
            raise RecipeError(f"no pattern of the recipe matches the parameter {name}")
        # A general pattern may be left with nothing by a special one, as `blocks.*` is by `blocks.0` in one layer.
        unused = [other for other in unused if other != pattern and not fnmatchcase(pattern, other)]
        if parameter.requires_grad:
            if parameter.ndim > 2:
                raise RecipeError(f"{name} has the shape {list(parameter.shape)}; recipes take vectors and matrices")
            kinds[recipe.groups[pattern], torch.atleast_2d(parameter).shape] = parameter.dtype
    if unused:
        raise RecipeError(f"the recipe's pattern {unused[0]!r} is the first match of no parameter")
    for (group, shape), dtype in kinds.items():
        check_state(group, torch.empty(3, *shape, dtype=dtype, device=trial_device(max(shape))))
