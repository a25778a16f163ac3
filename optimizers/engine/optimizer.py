"""The optimizer that runs a recipe, on any number of ranks."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from optimizers.checks import RecipeError, check_choice, check_counts
from optimizers.engine.bucket import BoundGroup, Bucket
from optimizers.engine.lane import Lane, copy_pairs
from optimizers.engine.layout import plan_lanes
from optimizers.engine.saving import STATE_FORMAT, gather_state, outline_by_name, scatter_state
from optimizers.engine.workers import run_side_by_side
from optimizers.ranks import Ranks
from optimizers.recipe import Group, Recipe
from optimizers.schedules import Clock
from optimizers.stage import Backend, Measurement, Probe, Stage

# Run eagerly on a CPU, stacks of this many entries stay in the cache and reuse their memory.
CPU_STACK_ENTRIES = 2**20


def install_probes(model: nn.Module, groups: dict[str, Group]) -> dict[Measurement, Probe]:
    wanted: dict[Measurement, list[str]] = {}
    for name, group in groups.items():
        for stage in group.stages:
            if (measurement := stage.measurement()) is not None:
                wanted.setdefault(measurement, []).append(name)
    layers = dict(model.named_modules())
    return {measurement: measurement.install(layers, names) for measurement, names in wanted.items()}


class ShardedOptimizer:
    """Each matrix has one owner, which gets its summed gradient, holds its state and sends back its weight.

    All ranks call each method together. A parameter with no gradient on any rank is left alone. If a
    gradient is not finite on some rank, no weight or state changes and `finite` is false until the next step.
    """

    @torch.no_grad()
    def __init__(
        self, recipe: Recipe, model: nn.Module, steps: int, backend: Backend | None, compiled: bool | None
    ) -> None:
        check_counts(steps=steps)
        if backend is not None:
            check_choice("backend", backend, get_args(Backend))
        model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper would change every name
        groups = recipe.assign(name for name, _ in model.named_parameters())
        self.parameters: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        for name, parameter in self.parameters.items():
            if parameter.ndim > 2:
                raise RecipeError(f"{name} has the shape {list(parameter.shape)}; recipes take vectors and matrices")
        groups = {name: groups[name] for name in self.parameters}

        self.recipe, self.steps, self.t = recipe, steps, 0
        self.ranks = Ranks.current()
        self.device = next(model.parameters()).device
        compiled = self.device.type == "cuda" if compiled is None else compiled
        self.eager_cpu = self.device.type == "cpu" and not compiled
        self.finite = torch.ones((), dtype=torch.bool, device=self.device)

        most_entries = CPU_STACK_ENTRIES if self.eager_cpu else sys.maxsize
        plan = plan_lanes(self.parameters, groups, self.ranks.count, most_entries)
        self.stacks = [stack for stacks in plan for stack in stacks]
        outline_by_name(self.stacks)  # so that every rank refuses a faulty stage, not only the owners
        self.lanes = [Lane(stacks, self.ranks) for stacks in plan]
        self.groups = {group: BoundGroup(group, self.device) for group in dict.fromkeys(groups.values())}
        self.buckets = {}
        for lane in self.lanes:
            lane.read_weights()
            for stack in lane.own_stacks:
                grad, weight = lane.view(stack, lane.grads), lane.view(stack, lane.weights)
                self.buckets[stack] = Bucket(stack, self.groups[stack.group], grad, weight, backend, compiled)

        position = {name: index for index, name in enumerate(self.parameters)}
        self.positions = {
            stack: torch.tensor([position[piece.name] for piece in stack.pieces], device=self.device)
            for stack in self.buckets
        }
        self.probes = install_probes(model, groups)
        self.arm_probes()

    @torch.no_grad()
    def step(self) -> None:
        """Sum the gradients over the ranks and update the weights. It leaves `.grad` as it is."""
        clock = Clock(self.t, self.steps, self.recipe.steps)
        for group in self.groups.values():
            group.set_clock(clock)
        live = self.read_grads()
        measured = self.collect_measurements(live)

        # Later lanes arrive, and earlier ones leave, while this one is worked on.
        for lane in self.lanes:
            lane.start_reduce()
        for lane in self.lanes:
            lane.read_weights()
            lane.wait()
            self.step_lane(lane, live, measured)
            lane.start_gather()
        for lane in self.lanes:
            lane.write_weights()
        self.t += 1
        self.arm_probes()

    def read_grads(self) -> Tensor:
        """Load the lanes, and agree on which parameters take this step. The answer stays on the device."""
        votes = torch.ones(len(self.parameters) + 1, device=self.device)
        for index, parameter in enumerate(self.parameters.values()):
            if parameter.grad is None:
                votes[index].zero_()
        votes[-1:].copy_(torch.stack([lane.read_grads() for lane in self.lanes]).sum())
        self.ranks.sum_(votes)
        self.finite = votes[-1].isfinite()
        return (votes[:-1] > 0) & self.finite

    def collect_measurements(self, live: Tensor) -> dict[Measurement, Mapping[str, Tensor]]:
        due = [measurement for measurement in self.probes if measurement.due(self.t)]
        if not due:
            return {}
        trained = {name for name, is_live in zip(self.parameters, live.tolist(), strict=True) if is_live}
        return {measurement: self.probes[measurement].collect(trained) for measurement in due} if trained else {}

    def step_lane(self, lane: Lane, live: Tensor, measured: dict[Measurement, Mapping[str, Tensor]]) -> None:
        jobs = []
        for stack in lane.own_stacks:
            mask = live[self.positions[stack]]
            # A mask costs little in a compiled graph; on a CPU, looking at it costs less.
            needless = self.eager_cpu and mask.all()
            jobs.append(partial(self.buckets[stack].step, self.t, None if needless else mask, measured))
        if self.eager_cpu and len(jobs) >= 2 * torch.get_num_threads() > 2 and len(lane.weights) > CPU_STACK_ENTRIES:
            run_side_by_side(jobs)
        else:
            for job in jobs:
                job()

    def zero_grad(self) -> None:
        """Forget the backward passes since the last step."""
        for parameter in self.parameters.values():
            parameter.grad = None
        self.arm_probes()

    def arm_probes(self) -> None:
        for measurement, probe in self.probes.items():
            probe.arm(measurement.due(self.t))

    def warm_up(self, backward: Callable[[], object]) -> None:
        """Compile what a run needs, changing no weight or state. `backward` makes the passes of one step."""
        patterns = {tuple(measurement.due(t) for measurement in self.probes) for t in range(self.t, self.steps)}
        for pattern in sorted(patterns):
            for probe, armed in zip(self.probes.values(), pattern, strict=True):
                probe.arm(armed)
            backward()
            self.zero_grad()
        self.step()  # with no gradients, every graph runs and every result is masked
        self.t -= 1
        self.arm_probes()

    @contextmanager
    def evaluation(self) -> Iterator[None]:
        """Within this block the model holds the weights that validation should see."""
        if all(type(stage).evaluated is Stage.evaluated for group in self.groups for stage in group.stages):
            yield
            return
        parameters = [parameter.detach() for parameter in self.parameters.values()]
        trained = [parameter.clone() for parameter in parameters]
        try:
            self.show_evaluated()
            yield
        finally:
            copy_pairs(parameters, trained)

    @torch.no_grad()
    def show_evaluated(self) -> None:
        for lane in self.lanes:
            lane.read_weights()
            for stack in lane.own_stacks:
                self.buckets[stack].show_evaluated()
            lane.start_gather()
            lane.write_weights()

    def state_dict(self) -> dict[str, Any]:
        """A copy of all state, by parameter name, on the CPU. Any number of ranks can load it."""
        state = gather_state(self.stacks, self.buckets, self.ranks, self.device)
        return {"format": STATE_FORMAT, "t": self.t, "steps": self.steps, "state": state}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved.get("format") != STATE_FORMAT:
            raise RecipeError(f"the saved state has format {saved.get('format')}; this release reads {STATE_FORMAT}")
        if saved["steps"] != self.steps:
            raise RecipeError(f"the saved state is of a run of {saved['steps']} steps, not {self.steps}")
        scatter_state(saved["state"], self.stacks, self.buckets.values())
        self.t = saved["t"]
        self.arm_probes()
