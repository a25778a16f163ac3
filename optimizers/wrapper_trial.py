"""Try the class of a `TorchOptimizer` on small tensors, and refuse one that the engine would get wrong."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from optimizers.engine.instance_state import load_instance, save_instance
from optimizers.inits import seeded
from optimizers.stage import RecipeError
from optimizers.stages.wrapper import Instance, TorchOptimizer

SHAPES: dict[int, list[tuple[int, ...]]] = {0: [(), ()], 1: [(32,), (64,)], 2: [(64, 32), (32, 96)]}
RATES = (0.02, 0.01, 0.03, 0.02, 0.01, 0.02)
# Of the two gradients on each step. They vary widely, or else Adam would hide a clip of the global norm.
SIZES = ((1, 1), (1e-3, 1e-2), (0.1, 100), (30, 1e-3), (1, 0.1), (0.1, 1))
SAVED_BEFORE = (0, 3)


def made_up(like: Sequence[Tensor], sizes: Sequence[float], seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [
        (size * torch.randn(one.shape, generator=generator)).to(one.dtype)
        for one, size in zip(like, sizes, strict=True)
    ]


def gradients(weights: list[Tensor]) -> list[list[Tensor]]:
    return [made_up(weights, sizes, seed) for seed, sizes in enumerate(SIZES, start=1)]


@seeded(0)  # so that a class that draws random numbers gets the same ones in each trial
def together(stage: TorchOptimizer, weights: list[Tensor]) -> list[Tensor]:
    parameters = [nn.Parameter(weight.clone()) for weight in weights]
    optimizer = stage.optimizer(parameters, lr=max(RATES), **stage.settings)
    if [group.get("lr") for group in optimizer.param_groups] != [max(RATES)]:
        raise RecipeError(f"{stage.optimizer.__name__} must make one parameter group, with the lr that it is given.")
    for t, grads in enumerate(gradients(weights)):
        optimizer.param_groups[0]["lr"] = RATES[t]
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        optimizer.step()
    return [parameter.detach() for parameter in parameters]


@seeded(0)
def resumed(instance: Instance, weight: Tensor) -> Instance:
    load_instance(new := Instance(instance.stage, weight, max(RATES)), save_instance(instance))
    return new


@seeded(0)
def apart(
    stage: TorchOptimizer, weights: list[Tensor], rates: Sequence[float] = RATES, saved_before: Sequence[int] = ()
) -> list[Tensor]:
    instances = [Instance(stage, weight, max(RATES)) for weight in weights]
    for t, grads in enumerate(gradients(weights)):
        if t in saved_before:
            instances = list(map(resumed, instances, weights))
        weights = [
            one.step(weight, grad, rates[t]) for one, weight, grad in zip(instances, weights, grads, strict=True)
        ]
    return weights


def agree(found: list[Tensor], wanted: list[Tensor], within: float = 0) -> bool:
    return all(x.allclose(y, rtol=0, atol=within, equal_nan=True) for x, y in zip(found, wanted, strict=True))


@torch.no_grad()
def try_wrapper(stage: TorchOptimizer, name: str, parameter: Tensor, has_schedule: bool) -> None:
    """On a CPU, with the dtype and the number of dimensions of that parameter."""
    kind = stage.optimizer.__name__
    weights = made_up([torch.empty(shape, dtype=parameter.dtype) for shape in SHAPES[parameter.ndim]], (1, 0.1), 0)
    try:
        plain, ours = together(stage, weights), apart(stage, weights)
        after_saving = apart(stage, weights, saved_before=SAVED_BEFORE)
        faster = apart(stage, weights, rates=[RATES[0], *(30 * rate for rate in RATES[1:])])
    except RecipeError:
        raise
    except Exception as error:
        raise RecipeError(
            f"{kind} fails on a small parameter like {name}, on a CPU and with no closure: "
            f"{type(error).__name__}: {error}"
        ) from error
    if not agree(ours, plain, within=1e-6):
        raise RecipeError(
            f"{kind} steps two parameters together otherwise than each by itself, as with a global norm. "
            "Here each parameter has an optimizer of its own, on the rank that owns it."
        )
    if not agree(after_saving, ours):
        raise RecipeError(
            f"the state of {kind} cannot be saved: after loading it, other steps follow. Keep it in `self.state[p]`."
        )
    if has_schedule and agree(faster, ours):
        raise RecipeError(
            f'{kind} would not follow the schedule: it ignores changes of `param_groups[0]["lr"]`. '
            "Give its group a number as lr."
        )
