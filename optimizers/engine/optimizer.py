"""The optimizer that runs a recipe, on any number of ranks."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optimizers.checks import RecipeError
from optimizers.engine.background import Background
from optimizers.engine.bucket import BoundGroup, Bucket
from optimizers.engine.lane import Lane, copy_pairs
from optimizers.engine.layout import Stack, plan_lanes
from optimizers.engine.probes import Probes
from optimizers.engine.saving import STATE_FORMAT, gather_state, scatter_state
from optimizers.engine.workers import CPU_STACK_ENTRIES, run_side_by_side
from optimizers.ranks import Ranks
from optimizers.recipe import Recipe
from optimizers.schedules import Clock
from optimizers.stage import Backend


class ShardedOptimizer:
    """Each matrix has one owner, which gets its summed gradient, holds its state and sends back its weight.

    All ranks call each method together. A parameter with no gradient on any rank is left alone. If a
    gradient is not finite on some rank, no weight or state changes and `finite` is false until the next step.
    """

    @torch.no_grad()
    def __init__(self, recipe: Recipe, model: nn.Module, steps: int, backend: Backend | None, compiled: bool) -> None:
        self.recipe, self.steps, self.compiled, self.t = recipe, steps, compiled, 0
        self.ranks, self.device = Ranks.current(), next(model.parameters()).device
        self.parameters: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.finite = torch.ones((), dtype=torch.bool, device=self.device)
        groups = {name: recipe.groups[recipe.pattern_of(name)] for name in self.parameters}
        self.groups = {group: BoundGroup(group, self.device) for group in dict.fromkeys(groups.values())}
        most_entries = CPU_STACK_ENTRIES if self.eager_cpu else sys.maxsize
        plan = plan_lanes(self.parameters, groups, self.ranks.count, most_entries)
        self.lanes = [Lane(stacks, self.ranks) for stacks in plan]
        self.buckets, self.positions, names = {}, {}, list(self.parameters)
        for lane in self.lanes:
            lane.read_weights()
            for stack in lane.own_stacks:
                grad, weight = lane.view(stack, lane.grads), lane.view(stack, lane.weights)
                self.buckets[stack] = Bucket(stack, self.groups[stack.group], grad, weight, backend, compiled)
                self.positions[stack] = torch.tensor([names.index(p.name) for p in stack.pieces], device=self.device)
        if self.recipe.measures:
            self.probes = Probes(model, groups)
            self.probes.arm(self.t)
        if self.recipe.refreshes:
            # On a CPU the forward pass needs the same cores, so there is nothing to gain.
            self.background, self.overlaps = Background(self.device), self.device.type == "cuda"

    @property
    def eager_cpu(self) -> bool:
        return self.device.type == "cpu" and not self.compiled

    def all_stacks(self) -> list[Stack]:
        return [stack for lane in self.lanes for stack in lane.stacks]

    @torch.no_grad()
    def step(self) -> None:
        """Sum the gradients over the ranks and update the weights. It leaves `.grad` as it is."""
        clock = Clock(self.t, self.steps, self.recipe.steps)
        if self.recipe.refreshes:
            self.finish_refresh()
        for group in self.groups.values():
            group.set_clock(clock)
            if self.recipe.branches:
                group.set_branches(clock)
        live = self.read_grads()
        if self.recipe.measures:
            self.measured = self.probes.collect(self.t, live)
        # Later lanes arrive, and earlier ones leave, while this one is worked on.
        for lane in self.lanes:
            lane.start_reduce()
        for lane in self.lanes:
            lane.read_weights()
            lane.wait()
            if self.eager_cpu and len(lane.weights) > CPU_STACK_ENTRIES:
                run_side_by_side(lambda stack: self.step_stack(stack, live), lane.own_stacks)
            else:
                for stack in lane.own_stacks:
                    self.step_stack(stack, live)
            lane.start_gather()
        for lane in self.lanes:
            lane.write_weights()
        if self.recipe.refreshes and self.overlaps:
            self.background.start(partial(self.refresh_all, self.t, live))
        self.t += 1
        if self.recipe.measures:
            self.measured = {}
            self.probes.arm(self.t)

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

    def step_stack(self, stack: Stack, live: Tensor) -> None:
        mask: Tensor | None = live[self.positions[stack]]
        if self.eager_cpu and live.all():
            mask = None  # a mask costs little in a compiled graph; on a CPU, looking at it costs less
        if self.recipe.measures:
            self.buckets[stack].absorb(self.measured, mask)
        if self.recipe.prepares:
            self.buckets[stack].prepare(self.t, mask)
        self.buckets[stack].step(mask)
        if self.recipe.refreshes and not self.overlaps:
            self.buckets[stack].refresh(self.t, mask)

    def refresh_all(self, t: int, live: Tensor) -> None:
        for stack, bucket in self.buckets.items():
            bucket.refresh(t, live[self.positions[stack]])

    def finish_refresh(self) -> None:
        """Every method that needs to does so itself; a clock must too."""
        if self.recipe.refreshes:
            self.background.wait()

    def zero_grad(self) -> None:
        """Forget the backward passes since the last step."""
        for parameter in self.parameters.values():
            parameter.grad = None
        if self.recipe.measures:
            self.probes.arm(self.t)

    def warm_up(self, backward: Callable[[], object]) -> None:
        """Compile what a run needs, changing no weight or state. `backward` makes the passes of one step."""
        if self.recipe.measures:
            self.probes.rehearse(backward, range(self.t, self.steps))
        else:
            backward()
        self.zero_grad()
        now = self.t
        for t in self.one_step_of_each_phase() if self.recipe.branches else [now]:
            self.t = t
            self.step()  # with no gradients, every graph runs and every result is masked
        self.t = now
        if self.recipe.measures:
            self.probes.arm(self.t)

    def one_step_of_each_phase(self) -> list[int]:
        clocks = (Clock(t, self.steps, self.recipe.steps) for t in reversed(range(self.t, self.steps)))
        phases = {repr([group.branch_values(clock) for group in self.groups.values()]): clock.t for clock in clocks}
        return sorted(phases.values())

    @contextmanager
    def evaluation(self, raw: bool = False) -> Iterator[None]:
        """Within this block the model holds the weights that validation should see or, if `raw`, no average of them."""
        if self.recipe.evaluates_other_weights:
            parameters = [parameter.detach() for parameter in self.parameters.values()]
            trained = [parameter.clone() for parameter in parameters]
            try:
                self.show_evaluated(raw)
                yield
            finally:
                copy_pairs(parameters, trained)
        else:
            yield

    @torch.no_grad()
    def show_evaluated(self, raw: bool) -> None:
        if self.recipe.refreshes:
            self.finish_refresh()
        for lane in self.lanes:
            lane.read_weights()
            for stack in lane.own_stacks:
                self.buckets[stack].show_evaluated(raw)
            lane.start_gather()
            lane.write_weights()

    def state_dict(self) -> dict[str, Any]:
        """A copy of all state, by parameter name, on the CPU. Any number of ranks can load it."""
        self.finish_refresh()
        state = gather_state(self.all_stacks(), self.buckets, self.ranks, self.device)
        return {"format": STATE_FORMAT, "t": self.t, "steps": self.steps, "state": state}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved.get("format") != STATE_FORMAT:
            raise RecipeError(f"the saved state has format {saved.get('format')}; this release reads {STATE_FORMAT}")
        if saved["steps"] != self.steps:
            raise RecipeError(f"the saved state is of a run of {saved['steps']} steps, not {self.steps}")
        self.finish_refresh()
        scatter_state(saved["state"], self.all_stacks(), self.buckets.values())
        self.t = saved["t"]
        if self.recipe.measures:
            self.probes.arm(self.t)
