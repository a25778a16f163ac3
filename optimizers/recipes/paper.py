"""What the three recipes of the Newton-Muon paper share."""

from optimizers import NS5, Adam, Group, LinearCooldown, Recipe, RootWidth, Spectral, SummedNesterov, uniform_init

STEPS = 6200
COOLING = 1800 / STEPS


def paper_adam(rate: float) -> Group:
    return Group([Adam(0.9, 0.95, eps=1e-8)], lr=LinearCooldown(rate, COOLING))


def paper_muon(rate: float) -> Group:
    stages = [SummedNesterov(0.95), Spectral(iteration=NS5), RootWidth()]
    return Group(stages, lr=LinearCooldown(rate, COOLING).scaled(0.1))


def paper_recipe(rate: float, hidden: Group) -> Recipe:
    groups = {"blocks.*.weight": hidden, "embed.weight": paper_adam(rate)}
    return Recipe(steps=STEPS, init=uniform_init, groups=groups, older_model=True)
