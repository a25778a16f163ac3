"""A class of `torch.optim`, or one like it, as a stage."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from optimizers.stage import RecipeError, Stage, Step

INSTANCES = "instances"  # in `Step.notes`: those that take this step, by their places in the stack; and lr as a number


class Instance:
    """An optimizer of one parameter. That is a copy, with the shape and the dtype that the model's has."""

    def __init__(self, stage: "TorchOptimizer", weight: Tensor, lr: float) -> None:
        self.stage, self.parameter = stage, nn.Parameter(weight.clone())
        self.optimizer = stage.optimizer([self.parameter], lr=lr, **stage.settings)
        self.as_built = dict(self.optimizer.param_groups[0]), dict(vars(self.optimizer))  # which need not be saved

    def step(self, weight: Tensor, grad: Tensor, lr: float) -> Tensor:
        self.optimizer.param_groups[0]["lr"] = lr
        self.parameter.detach().copy_(weight.reshape_as(self.parameter))
        self.parameter.grad = torch.empty_like(self.parameter).copy_(grad.reshape_as(self.parameter))
        self.optimizer.step()
        self.parameter.grad = None
        return self.parameter.detach()


@dataclass(frozen=True, init=False)
class TorchOptimizer(Stage):
    """A step of `optimizer([W], lr=lr, **settings)` with U as the gradient, in place of W − lr · U."""

    optimizer: Any
    settings: Mapping[str, Any] = field(hash=False)

    eager = True

    def __init__(self, optimizer: type[torch.optim.Optimizer], **settings: Any) -> None:
        if not (isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer)):
            raise RecipeError(f"TorchOptimizer takes a subclass of torch.optim.Optimizer, not {optimizer!r}")
        earlier = settings.pop("settings", {})  # as `dataclasses.replace` gives them
        vars(self).update(optimizer=optimizer, settings={**earlier, **settings})

    def all_settings(self) -> dict[str, Any]:
        """With the defaults of the class."""
        _, *named = inspect.signature(self.optimizer).parameters.values()
        defaults = {one.name: one.default for one in named if one.default is not one.empty and one.name != "lr"}
        return {**defaults, **self.settings}

    def __getattr__(self, name: str) -> Any:
        """Each setting reads as a field does."""
        if not vars(self) or name not in (settings := self.all_settings()):
            raise AttributeError(name)
        return settings[name]

    def new_torch_instance(self, weight: Tensor, lr: float) -> Instance:
        return Instance(self, weight, lr)

    def constrain(self, weight: Tensor, step: Step) -> Tensor:
        instances, lr = step.notes[INSTANCES]
        moved = step.weight.clone()
        for place, instance in instances.items():
            moved[place] = instance.step(step.weight[place], step.update[place], lr)
        step.update = (step.weight - moved).mul_(1 / lr if lr else 0)  # for the later stages
        return moved


def is_wrapper(stage: object) -> bool:
    """A script has a class `TorchOptimizer` of its own, which `isinstance` would miss."""
    return hasattr(type(stage), "new_torch_instance")


def wrapper_in(stages: Sequence[Any]) -> TorchOptimizer | None:
    return next(filter(is_wrapper, stages), None)
