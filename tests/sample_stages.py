"""A stage, a recipe and a trained optimizer that several tests use."""

from dataclasses import dataclass

from helpers import (
    seeded_gradients,
    synthetic_step,
    toy_batch,
    toy_model,
)

from optimizers import (
    Group,
    Recipe,
    Stage,
    build_optimizer,
    default_init,
)


def recipe_of(*stages, lr=0.1):
    return Recipe(steps=10, init=default_init, groups={"*": Group(stages, lr=lr)})


@dataclass(frozen=True)
class Lookahead(Stage):
    """Train on from W + reach · (the last move), and validate on W."""

    reach: float

    def init_state(self, weight):
        return {"unshifted": weight}

    def constrain(self, weight, step):
        move = weight - step.state["unshifted"]
        step.state["unshifted"] = weight
        return weight + self.reach * move

    def evaluated(self, weight, state):
        return state["unshifted"]


def trained(recipe, steps, **options):
    model = toy_model(recipe, num_layers=1)
    optimizer = build_optimizer(recipe, model, 70, **options)
    for step in range(steps):
        synthetic_step(model, optimizer, step)
    return model, optimizer


def give_gradients(model, step):
    model(*toy_batch(step)).backward()
    for parameter, grad in zip(model.parameters(), seeded_gradients(model, step), strict=True):
        parameter.grad = grad
