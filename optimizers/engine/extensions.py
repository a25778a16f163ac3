"""What only some recipes need of the engine. A run's script holds those extensions that its stages ask for."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optimizers.engine.collectives import Shard, assign_shards, world_size
from optimizers.engine.optimizer import (
    BoundGroup,
    Engine,
    Stack,
    run_stages,
    store_state,
    upcast,
    where_live,
    working_state,
)
from optimizers.late_read import LateRead
from optimizers.noise import WORD
from optimizers.recipe import Group, Recipe
from optimizers.schedules import Clock, Setting, value_at
from optimizers.stage import Measurement, Stage, State, overrides
from optimizers.stages.wrapper import INSTANCES, Instance, wrapper_in

REFRESH_THREAD = "refresh"


def store_in_place(stored: State, changed: State, mask: Tensor | None) -> None:
    """The stored tensors stay the same ones, since views of them, or kernels of another stream, may be in use."""
    store_state(replaced := dict(stored), changed, mask)
    for key in (key for key in changed if replaced[key] is not stored[key]):
        stored[key].copy_(replaced[key])


def mask_of(stack: Stack, live: Tensor | None) -> Tensor | None:
    """None means all. Rare work may wait to learn that, which saves it a masked copy of the whole state."""
    return None if live is None else live[stack.positions]


def change_state(stored: State, change: Callable[[State], None], mask: Tensor | None) -> None:
    state = working_state(stored, mask)
    change(state)
    store_in_place(stored, state, mask)


class Refreshing(Engine):
    """Do each stage's `refresh` after the step, on a thread and a stream of its own, beside the next forward pass."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        # A solver is a chain of small kernels. At the default priority each would queue behind a product of the model.
        self.stream = torch.cuda.Stream(self.device, priority=-1) if self.device.type == "cuda" else None
        self.thread = ThreadPoolExecutor(1, REFRESH_THREAD)
        self.pending: Future[None] | None = None

    def sum_grads(self) -> Tensor:
        self.live = super().sum_grads()  # kept, so that it outlives the kernels of the refresh
        return self.live

    def step(self) -> None:
        self.finish_refresh()
        super().step()
        t = self.t - 1
        if stacks := [stack for stack in self.stacks if any(stage.refresh_due(t) for stage in stack.group.stages)]:
            self.start_refresh(stacks, t)

    def start_refresh(self, stacks: list[Stack], t: int) -> None:
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream())
        self.pending = self.thread.submit(self.refresh_on_stream, stacks, t)

    def refresh_on_stream(self, stacks: list[Stack], t: int) -> None:
        if self.stream is not None:
            torch.cuda.set_device(self.device)  # both for this thread only
            torch.cuda.set_stream(self.stream)
        for stack in stacks:
            self.refresh(t, stack)

    @torch.no_grad()
    def refresh(self, t: int, stack: Stack) -> None:
        mask = mask_of(stack, None if self.live.all() else self.live)
        for stage in stack.group.stages:
            if stage.refresh_due(t):
                change_state(stack.state, partial(stage.refresh, t), mask)

    def finish_refresh(self) -> None:
        """The host waits until the refresh has been launched, and the current stream until it has run."""
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()
            if self.stream is not None:
                torch.cuda.current_stream().wait_stream(self.stream)

    def finish_step(self) -> None:
        super().finish_step()
        self.finish_refresh()


def branch_values(group: Group, clock: Clock) -> list[dict[str, Setting]]:
    return [{key: value_at(getattr(stage, key), clock) for key in stage.branches_on} for stage in group.stages]


def set_branches(bound: BoundGroup, group: Group, clock: Clock) -> None:
    for stage, values in zip(bound.stages, branch_values(group, clock), strict=True):
        vars(stage).update(values)


class Branching(Engine):
    """Give the settings in a stage's `branches_on` as Python numbers. Each of their values is a graph of its own."""

    def sum_grads(self) -> Tensor:
        for group, bound in self.groups.items():
            set_branches(bound, group, Clock(self.t, self.steps, self.recipe.steps))
        return super().sum_grads()

    def warm_up(self, backward: Callable[[], object]) -> None:
        now, phases = self.t, dict[str, int]()
        for t in range(now, self.steps):
            clock = Clock(t, self.steps, self.recipe.steps)
            phases.setdefault(repr([branch_values(group, clock) for group in self.groups]), t)
        super().warm_up(backward)
        for t in list(phases.values())[1:]:
            self.t = t
            self.step()
        self.finish_step()
        self.t = now


class Eager(Engine):
    """Do not compile a group that has an `eager` stage."""

    def step_stacks(self, stacks: list[Stack], live: Tensor) -> None:
        for stack in stacks:
            is_eager = any(stage.eager for stage in stack.group.stages)
            stack.step(run_stages if is_eager else self.run, live[stack.positions])


class Wrapping(Engine):
    """Give each parameter of a `TorchOptimizer` an instance of its class, on its owner.

    No mask can undo the step of such a class. So the host waits to learn which parameters are live.
    """

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.make_instances()

    def rate_at(self, t: int, group: Group) -> float:
        return value_at(group.lr, Clock(t, self.steps, self.recipe.steps))

    def make_instances(self) -> None:
        """As under one of torch's schedulers, the constructor gets the peak of the learning rate."""
        self.instances: dict[str, Instance] = {}
        for group, bound in self.groups.items():
            if wrapper := wrapper_in(group.stages):
                peak = max(self.rate_at(t, group) for t in range(self.steps))
                shards = (shard for stack in self.stacks if stack.group is bound for shard in stack.shards)
                self.instances |= {shard.name: wrapper.new_torch_instance(shard.weight(), peak) for shard in shards}

    def sum_grads(self) -> Tensor:
        live = super().sum_grads()
        if stacks := [stack for stack in self.stacks if stack.shards[0].name in self.instances]:
            is_live = dict(zip(self.parameters, live.cpu().tolist(), strict=True))
            for stack in stacks:
                names = [shard.name for shard in stack.shards]
                due = {place: self.instances[name] for place, name in enumerate(names) if is_live[name]}
                notes: Any = {INSTANCES: (due, self.rate_at(self.t, self.recipe.group_of(names[0])))}
                stack.step_fields["notes"] = notes
        return live


class Drawing(Engine):
    """Give each step the seeds of its random numbers. The run's is the one that torch was last given."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        for stack in (stack for stack in self.stacks if any(stage.draws for stage in stack.group.stages)):
            seeds = [[0, zlib.crc32(one.name.encode()), getattr(one.rows, "start", 0)] for one in stack.shards]
            stack.step_fields["seeds"] = torch.tensor(seeds, device=self.device)

    def sum_grads(self) -> Tensor:
        for stack in (stack for stack in self.stacks if "seeds" in stack.step_fields):
            stack.step_fields["seeds"][:, 0].fill_(torch.initial_seed() & WORD)
        return super().sum_grads()


class Preparing(Engine):
    """Do each stage's `prepare`, with the summed gradient and before the step."""

    def sum_grads(self) -> Tensor:
        live = super().sum_grads()
        for stack in self.stacks:
            for stage in (stage for stage in stack.group.stages if stage.prepare_due(self.t)):
                grad = upcast(torch.stack(stack.summed_grads()).reshape(stack.shape))
                mask = mask_of(stack, None if live.all() else live)
                change_state(stack.state, partial(stage.prepare, where_live(mask, grad, 0.0)), mask)
        return live


class Reader(NamedTuple):
    """A matrix, among those that read one input and share their state."""

    stored: State  # views `[1, ...]` of its stack's state
    mask: Tensor | None


def leading_state(readers: list[Reader]) -> State:
    """That of the first reader that is live."""
    state = readers[-1].stored
    for stored, mask in reversed(readers[:-1]):
        state = {key: where_live(mask, stored[key], value) for key, value in state.items()}
    return state


def absorb_once(stage: Stage, inputs: dict[Tensor, list[Reader]]) -> None:
    """One call for measurements of one shape, whatever the number of their readers."""
    leading = [leading_state(readers) for readers in inputs.values()]
    state = {key: upcast(torch.cat([one[key] for one in leading])) for key in stage.shared_state}
    masks = ([mask for _, mask in readers if mask is not None] for readers in inputs.values())
    measured = [one.where(torch.cat(own).any(), 0) if own else one for one, own in zip(inputs, masks, strict=True)]
    stage.absorb(torch.stack(measured), state)
    for at, readers in enumerate(inputs.values()):
        for stored, mask in readers:
            store_in_place(stored, {key: value[at : at + 1] for key, value in state.items()}, mask)


class Measuring(Engine):
    """Take from the model what stages need besides gradients. A probe is armed only when its measurement is due."""

    def __init__(self, recipe: Recipe, model: nn.Module, *arguments: Any, **named: Any) -> None:
        wanted: dict[Measurement, list[str]] = {}
        for name in (name for name, parameter in model.named_parameters() if parameter.requires_grad):
            for stage in recipe.group_of(name).stages:
                if (measurement := stage.measurement()) is not None:
                    wanted.setdefault(measurement, []).append(name)
        layers = dict(model.named_modules())
        self.probes = {measurement: measurement.install(layers, names) for measurement, names in wanted.items()}
        super().__init__(recipe, model, *arguments, **named)
        self.arm(self.t)

    def assign_shards(self) -> list[list[Shard]]:
        """Layers whose common input is measured on every step get one owner, which works on it once."""
        alike = defaultdict(list)
        for probe in (probe for one, probe in self.probes.items() if one.due(0) and one.due(1)):
            for name, source in getattr(probe, "sources", {}).items():
                alike[probe, source, self.recipe.group_of(name), self.parameters[name].shape].append(name)
        followers = {first: rest for first, *rest in alike.values() if rest}
        left_out = {name for names in followers.values() for name in names}
        leading = {name: self.parameters[name] for name in (*followers, *self.parameters) if name not in left_out}
        layout = assign_shards(leading, self.recipe, world_size())
        for shards in layout:
            shards += [
                Shard(name, self.parameters[name], shard.rows, shard.owner)
                for shard in shards
                for name in followers.get(shard.name, ())
            ]
        return layout

    def arm(self, t: int) -> None:
        for measurement, probe in self.probes.items():
            probe.arm(measurement.due(t))

    def sum_grads(self) -> Tensor:
        live = super().sum_grads()
        trained = {name for name, parameter in self.parameters.items() if parameter.grad is not None}
        for measurement in (measurement for measurement in self.probes if measurement.due(self.t)):
            if trained or live.any() or not self.finite:  # only a rank with no gradients must wait for the answer
                are_all_live = LateRead(live.all())  # read while the ranks sum their measurements
                measured = self.probes[measurement].collect(trained)
                self.absorb(measurement, measured, None if are_all_live.tolist() else live)
        self.arm(self.t + 1)
        return live

    def absorb(self, measurement: Measurement, measured: Mapping[str, Tensor], live: Tensor | None) -> None:
        """A probe gives one and the same tensor to the layers that share an input."""
        sharing: dict[tuple[int, torch.Size], tuple[Stage, dict[Tensor, list[Reader]]]] = {}
        for stack in self.stacks:
            for stage in (stage for stage in stack.group.stages if stage.measurement() == measurement):
                own, mask = [measured[shard.name] for shard in stack.shards], mask_of(stack, live)
                if not stage.shared_state:
                    change_state(stack.state, partial(stage.absorb, where_live(mask, torch.stack(own), 0.0)), mask)
                    continue
                for at, tensor in enumerate(own):
                    stored = {key: stack.state[key][at : at + 1] for key in stage.shared_state}
                    inputs = sharing.setdefault((id(stage), tensor.shape), (stage, defaultdict(list)))[1]
                    inputs[tensor].append(Reader(stored, None if mask is None else mask[at : at + 1]))
        for stage, inputs in sharing.values():
            absorb_once(stage, inputs)

    def zero_grad(self) -> None:
        super().zero_grad()
        self.arm(self.t)

    def warm_up(self, backward: Callable[[], object]) -> None:
        def backward_with_each_arming() -> None:
            examples = {tuple(one.due(t) for one in self.probes): t for t in range(self.t, self.steps)}
            for t in examples.values():
                self.zero_grad()
                self.arm(t)
                backward()

        super().warm_up(backward_with_each_arming)
        self.arm(self.t)


def evaluated_weight(stages: list[Stage], weight: Tensor, state: State, raw: bool) -> Tensor:
    for stage in reversed(stages):
        weight = stage.unshifted(weight, state)
    if not raw:
        for stage in stages:
            weight = stage.evaluated(weight, state)
    return weight


class Evaluating(Engine):
    """Show validation the weights that the stages' `unshifted` and `evaluated` give."""

    shows_other_weights = True

    @contextmanager
    def evaluation(self, raw: bool = False) -> Iterator[None]:
        self.finish_step()
        if not self.shows_other_weights:
            yield
            return
        parameters = [parameter.detach() for parameter in self.parameters.values()]
        trained = [parameter.clone() for parameter in parameters]
        try:
            self.show_evaluated(raw)
            yield
        finally:
            torch._foreach_copy_(parameters, trained)

    @torch.no_grad()
    def show_evaluated(self, raw: bool) -> None:
        self.receive("grads", self.buckets)
        for stack in self.stacks:
            stored, state = stack.weight(), working_state(stack.state, None)
            stack.hand_over(stored.copy_(evaluated_weight(stack.group.stages, upcast(stored), state, raw)))
        for bucket in self.buckets:
            bucket.send_weights()
        self.finish_step()


# Each extension, and the hooks of a stage that ask for it. In a list of base classes they keep this order.
HOOKS: dict[type[Engine], tuple[str, ...]] = {
    Refreshing: ("refresh_due",),
    Evaluating: ("unshifted", "evaluated"),
    Preparing: ("prepare_due",),
    Measuring: ("measurement",),
    Branching: ("branches_on",),
    Drawing: ("draws",),
    Eager: ("eager",),
}


def extensions_for(recipe: Recipe) -> list[type[Engine]]:
    stages = [stage for group in recipe.groups.values() for stage in group.stages]
    asked = [kind for kind, hooks in HOOKS.items() if any(overrides(stage, hook) for stage in stages for hook in hooks)]
    return [*asked, Wrapping] if wrapper_in(stages) else asked
