"""Settings that several records share."""

from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase

from optimizers import Adam, Group, Nesterov, Newton, PowerCooldown, Recipe, Schedule, Stage, Tone, Toner, TwoMemories


def auxiliary(
    embedding: Schedule, head: Schedule, vectors: Schedule, *more: Stage, beta2: float = 0.95
) -> dict[str, Group]:
    """Adam with β = (0.8, beta2) for all but the hidden matrices, at these rates."""
    stages = [Adam(0.8, beta2), *more]
    matrices = {"embed.weight": Group(stages, lr=embedding), "proj.weight": Group(stages, lr=head)}
    return matrices | dict.fromkeys(["*.bias", "*.gains"], Group(stages, lr=vectors))


def standard_auxiliary(schedule: Callable[[float], Schedule], *more: Stage) -> dict[str, Group]:
    return auxiliary(schedule(0.3), schedule(1 / 320), schedule(0.01), *more)


def uncorrected_vectors(rate: Schedule, *more: Stage) -> dict[str, Group]:
    """Adam with no bias correction for the gains and biases, as in record 46."""
    second_betas = {"*.gains": 0.99, "*.attn.proj.bias": 0.9965, "*.bias": 0.997}
    return {
        pattern: Group([Adam(0.8, beta, corrected=False), *more], lr=rate) for pattern, beta in second_betas.items()
    }


def power_cooldowns(end: int) -> list[Schedule]:
    """The rates of the embedding, the head, the vectors and the hidden matrices, since record 20."""
    return [
        PowerCooldown(0.3, scale=4.976805410800738e-05, end=end),
        PowerCooldown(1 / 320, scale=5.184172302917436e-07, end=end),
        PowerCooldown(0.01, scale=1.6589351369335795e-06, end=end),
        PowerCooldown(0.0375, scale=3.3169534699576625e-06, end=end),
    ]


def with_newton(recipe: Recipe, period: int) -> Recipe:
    """The recipe with Newton-Muon's preconditioner first on each hidden matrix, in four blocks for `mlp.proj`."""
    wide = "blocks.*.mlp.proj.weight"
    groups = {**({} if wide in recipe.groups else {wide: recipe.group_of(wide)}), **recipe.groups}
    for pattern, group in groups.items():
        if fnmatchcase(pattern, "blocks.*.weight"):
            newton = Newton(period, blocks=4 if fnmatchcase(pattern, wide) else 1)
            groups[pattern] = replace(group, stages=[newton, *group.stages])
    return replace(recipe, groups=groups)


def with_toner(recipe: Recipe, outer_before: type[Stage]) -> Recipe:
    """The recipe with Toner's two factors on each hidden matrix: one after the momentum, and one before that stage."""
    groups = dict(recipe.groups)
    for pattern, group in groups.items():
        if fnmatchcase(pattern, "blocks.*.weight"):
            stages, kinds = list(group.stages), [type(stage) for stage in group.stages]
            stages.insert(kinds.index(outer_before), Tone(keeps_norm=True))
            stages.insert(kinds.index(TwoMemories if TwoMemories in kinds else Nesterov) + 1, Toner())
            groups[pattern] = replace(group, stages=stages)
    return replace(recipe, groups=groups)
