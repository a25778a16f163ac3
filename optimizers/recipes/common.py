"""Settings that several records share."""

from collections.abc import Callable

from optimizers import Adam, Group, Schedule, Stage


def auxiliary(embedding: Schedule, head: Schedule, vectors: Schedule, *more: Stage) -> dict[str, Group]:
    """Adam with β = (0.8, 0.95) for all but the hidden matrices, at these rates."""
    stages = [Adam(0.8, 0.95), *more]
    vector_group = Group(stages, lr=vectors)
    return {
        "embed.weight": Group(stages, lr=embedding),
        "proj.weight": Group(stages, lr=head),
        "*.bias": vector_group,
        "*.gains": vector_group,
    }


def standard_auxiliary(schedule: Callable[[float], Schedule]) -> dict[str, Group]:
    return auxiliary(schedule(0.3), schedule(1 / 320), schedule(0.01))
