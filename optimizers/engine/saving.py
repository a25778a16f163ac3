"""Move an engine's state between the ranks' stacks and a form that knows only parameter names."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from optimizers.engine.collectives import Shard, broadcast
from optimizers.engine.instance_state import check_instance_state, is_instance_key, load_instance, save_instance
from optimizers.engine.optimizer import Engine, initial_state
from optimizers.stage import RecipeError, State
from optimizers.stages.wrapper import Instance, wrapper_in

STATE_FORMAT = 1


def outline_state(engine: Engine, shard: Shard, *shape: int) -> State:
    """The shapes and dtypes of the state of a stack of such shards, on the meta device."""
    weight = torch.empty(shape, dtype=shard.parameter.dtype, device="meta")
    return initial_state(engine.recipe.group_of(shard.name).stages, weight)


def outline_by_name(engine: Engine) -> dict[str, State]:
    by_name: dict[str, State] = {}
    for shards in engine.layout:
        if any(shard.name not in by_name for shard in shards):
            outline = outline_state(engine, shards[0], 1, *torch.atleast_2d(shards[0].parameter).shape)
            by_name |= {shard.name: {key: value[0] for key, value in outline.items()} for shard in shards}
    return by_name


def instances_of(engine: Engine) -> dict[str, Instance]:
    """This rank's. The engine of a script has none unless its recipe has a `TorchOptimizer`."""
    return getattr(engine, "instances", {})


def instance_state_from_owner(engine: Engine, shard: Shard) -> State:
    """Its keys and shapes are known only to the owner. If it cannot be saved, every rank says so."""
    message: list[Any] = [None]
    if instance := instances_of(engine).get(shard.name):
        try:
            message = [save_instance(instance)]
        except RecipeError as error:
            message = [error]
    if dist.is_initialized():
        dist.broadcast_object_list(message, shard.owner)
    if isinstance(message[0], RecipeError):
        raise message[0]
    return message[0]


def load_instances(engine: Any, by_name: Mapping[str, State]) -> None:
    if instances_of(engine):
        engine.make_instances()
    for name, instance in instances_of(engine).items():
        load_instance(instance, by_name[name])


def gather_state(engine: Engine) -> dict[str, Any]:
    """A copy of all state, on the CPU of every rank. Only one tensor of another rank is on the device at a time."""
    engine.finish_step()
    saved = {
        name: {key: torch.empty_like(value, device="cpu") for key, value in outline.items()}
        for name, outline in outline_by_name(engine).items()
    }
    own = {stack.shards[0]: stack.state for stack in engine.stacks}
    for shards in engine.layout:
        first = shards[0]
        for key, outline in outline_state(engine, first, len(shards), *torch.atleast_2d(first.weight()).shape).items():
            stacked = own[first][key] if first in own else torch.empty_like(outline, device=engine.device)
            for shard, value in zip(shards, broadcast(stacked, first.owner), strict=True):
                saved[shard.name][key][shard.rows].copy_(value)
        if wrapper_in(engine.recipe.group_of(first.name).stages):
            for shard in shards:
                saved[shard.name] |= instance_state_from_owner(engine, shard)
    return {"format": STATE_FORMAT, "t": engine.t, "steps": engine.steps, "state": saved}


def scatter_state(engine: Engine, saved: Mapping[str, Any]) -> None:
    """Take this rank's share. Every rank checks all of it first, so a refusal changes nothing anywhere."""
    if saved.get("format") != STATE_FORMAT:
        raise RecipeError(f"the saved state has format {saved.get('format')}; this release reads {STATE_FORMAT}")
    if saved["steps"] != engine.steps:
        raise RecipeError(f"the saved state is of a run of {saved['steps']} steps, not {engine.steps}")
    given, expected = saved["state"], outline_by_name(engine)
    if odd := expected.keys() ^ given.keys():
        raise RecipeError(f"the saved state is of another model: only one of them has {min(odd)}")
    for name, outline in expected.items():
        declared = given[name]
        if wrapper := wrapper_in(engine.recipe.group_of(name).stages):
            check_instance_state(name, declared, wrapper, engine.parameters[name])
            declared = {key: value for key, value in declared.items() if not is_instance_key(key)}
        found, wanted = ({key: list(value.shape) for key, value in state.items()} for state in (declared, outline))
        if found != wanted:
            raise RecipeError(f"the saved state of {name} is {found}, but this recipe and model need {wanted}")
    engine.finish_step()
    for stack in engine.stacks:
        for key, stacked in stack.state.items():
            for shard, value in zip(stack.shards, stacked, strict=True):
                value.copy_(given[shard.name][key][shard.rows])
    load_instances(engine, given)
    engine.t = saved["t"]
