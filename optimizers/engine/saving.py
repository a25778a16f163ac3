"""Move state between the ranks' stacks and a form that knows only parameter names."""

from collections.abc import Iterable, Mapping

import torch

from optimizers.checks import RecipeError
from optimizers.engine.bucket import Bucket, initial_state
from optimizers.engine.layout import Stack
from optimizers.ranks import Ranks
from optimizers.stage import State

STATE_FORMAT = 1


def outline_state(stack: Stack, shape: Iterable[int]) -> State:
    """The shapes and dtypes of the state of a stack like this one, on the meta device."""
    return initial_state(stack.group.stages, torch.empty(*shape, dtype=stack.pieces[0].parameter.dtype, device="meta"))


def outline_by_name(stacks: Iterable[Stack]) -> dict[str, State]:
    outlines: dict[tuple[object, ...], State] = {}
    by_name = {}
    for stack in stacks:
        for piece in stack.pieces:
            kind = (stack.group, piece.parameter.dtype, shape := torch.atleast_2d(piece.parameter).shape)
            if kind not in outlines:
                outlines[kind] = {key: value[0] for key, value in outline_state(stack, (1, *shape)).items()}
            by_name[piece.name] = outlines[kind]
    return by_name


def gather_state(
    stacks: list[Stack], buckets: Mapping[Stack, Bucket], ranks: Ranks, device: torch.device
) -> dict[str, State]:
    """All state, on the CPU of every rank. Only one tensor of another rank is on the device at a time."""
    saved = {
        name: {key: torch.empty_like(value, device="cpu") for key, value in outline.items()}
        for name, outline in outline_by_name(stacks).items()
    }
    for stack in stacks:
        for key, outline in outline_state(stack, stack.shape).items():
            stacked = buckets[stack].state[key] if stack in buckets else torch.empty_like(outline, device=device)
            for piece, value in zip(stack.pieces, ranks.broadcast_(stacked, stack.owner), strict=True):
                piece.of(saved[piece.name][key]).copy_(value)
    return saved


def scatter_state(saved: Mapping[str, State], stacks: list[Stack], buckets: Iterable[Bucket]) -> None:
    """Take this rank's share. Every rank checks all of it first, so a refusal changes nothing anywhere."""
    expected = outline_by_name(stacks)
    if odd := expected.keys() ^ saved.keys():
        raise RecipeError(f"the saved state is of another model: only one of them has {min(odd)}")
    for name, outline in expected.items():
        found, wanted = ({key: list(value.shape) for key, value in state.items()} for state in (saved[name], outline))
        if found != wanted:
            raise RecipeError(f"the saved state of {name} is {found}, but this recipe and model need {wanted}")
    for bucket in buckets:
        for key, stacked in bucket.state.items():
            for piece, value in zip(bucket.stack.pieces, stacked, strict=True):
                value.copy_(piece.of(saved[piece.name][key]))
