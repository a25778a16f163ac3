"""The optimizer that runs a recipe, on any number of ranks."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optimizers.checks import RecipeError
from optimizers.engine.background import Background
from optimizers.engine.bucket import BoundGroup, Bucket
from optimizers.engine.lane import Lane, copy_pairs
from optimizers.engine.layout import Stack, plan_lanes, plan_stacks
from optimizers.engine.overlap import Overlap
from optimizers.engine.probes import Probes
from optimizers.engine.saving import STATE_FORMAT, gather_state, scatter_state
from optimizers.engine.workers import CPU_STACK_ENTRIES, run_side_by_side
from optimizers.matrices import frobenius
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
        self.stacks = plan_stacks(self.parameters, groups, self.ranks.count, most_entries)
        own, names = [stack for stack in self.stacks if stack.owner == self.ranks.rank], list(self.parameters)
        self.buckets = {stack: Bucket(stack, self.groups[stack.group], backend, compiled) for stack in own}
        self.positions = {s: torch.tensor([names.index(p.name) for p in s.pieces], device=self.device) for s in own}
        grads = {p: grad for bucket in self.buckets.values() for p, grad in bucket.by_piece(bucket.grad).items()}
        weights = {p: weight for bucket in self.buckets.values() for p, weight in bucket.weights.items()}
        self.lanes: dict[Lane, list[Stack]] = {}  # each with the stacks that no earlier lane waits for
        for hands in plan_lanes(self.stacks, names, self.ranks.count):
            lane = Lane(hands, self.ranks, grads, weights)
            self.lanes[lane] = [stack for stack in own if set(stack.pieces) & set(lane.own)]
            own = [stack for stack in own if stack not in self.lanes[lane]]
        self.early: Overlap | None = None
        if self.recipe.measures:
            self.probes = Probes(model, groups)
            self.probes.arm(self.t)
        if self.recipe.refreshes:
            # On a CPU the forward pass needs the same cores, so there is nothing to gain.
            self.background, self.overlaps = Background(self.device), self.device.type == "cuda"

    @property
    def eager_cpu(self) -> bool:
        return self.device.type == "cpu" and not self.compiled

    def overlap(self, model: nn.Module, parts: Sequence[nn.Module], passes: int) -> None:
        """Hide the collectives behind computation, for steps of exactly `passes` backward passes.

        From now on each part of the model gets its new weights when it is called, or in `finish_step`; and
        gradients leave as they are finished, so a change to `.grad` before `step` is not seen.
        """
        self.early = Overlap(model, parts, list(self.lanes), passes)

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
        live = self.sum_grads()
        if self.recipe.measures:
            self.measured = self.probes.collect(self.t, live)
        for lane, stacks in self.lanes.items():  # earlier lanes leave while this one is worked on
            if self.eager_cpu and sum(stack.shape.numel() for stack in stacks) > CPU_STACK_ENTRIES:
                run_side_by_side(lambda stack: self.step_stack(stack, live), stacks)
            else:
                for stack in stacks:
                    self.step_stack(stack, live)
            lane.start_gather()
        if self.early is None:
            self.finish_step()
        if self.recipe.refreshes and self.overlaps and self.has_refresh_due():
            self.background.start(partial(self.refresh_all, self.t, live))
        self.t += 1
        if self.recipe.measures:
            self.measured = {}
            self.probes.arm(self.t)

    def finish_step(self) -> None:
        """Put all the new weights into the model. Only after `overlap` does `step` leave any out."""
        for lane in self.lanes:
            lane.finish_gather()

    def finish_reduces(self) -> None:
        for lane in self.lanes:
            lane.finish_reduce()
        if self.early is not None:
            self.early.forget()

    def sum_grads(self) -> Tensor:
        """Fill the buckets, and agree on which parameters take this step. The answer stays on the device."""
        self.finish_step()
        for lane in reversed(self.lanes):
            lane.start_reduce()
        self.finish_reduces()
        votes = torch.ones(len(self.parameters) + 1, device=self.device)
        for index, parameter in enumerate(self.parameters.values()):
            if parameter.grad is None:
                votes[index].zero_()
        for bucket in self.buckets.values():
            votes[-1].add_(frobenius(bucket.grad).sum())
        self.ranks.sum_(votes)
        self.finite = votes[-1].isfinite()
        return (votes[:-1] > 0) & self.finite

    def step_stack(self, stack: Stack, live: Tensor) -> None:
        self.buckets[stack].read_weights()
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

    def has_refresh_due(self) -> bool:
        return any(stage.refresh_due(self.t) for bucket in self.buckets.values() for stage in bucket.group.stages)

    def refresh_all(self, t: int, live: Tensor) -> None:
        for stack, bucket in self.buckets.items():
            bucket.refresh(t, live[self.positions[stack]])

    def finish_refresh(self) -> None:
        """Every method that needs to does so itself; a clock must too."""
        if self.recipe.refreshes:
            self.background.wait()

    def zero_grad(self) -> None:
        """Forget the backward passes since the last step."""
        self.finish_reduces()
        for parameter in self.parameters.values():
            parameter.grad = None
        if self.recipe.measures:
            self.probes.arm(self.t)

    def warm_up(self, backward: Callable[[], object]) -> None:
        """Compile what a run needs, changing no weight or state. `backward` makes the passes of one step."""
        if self.recipe.measures:
            self.probes.rehearse(backward, self.zero_grad, range(self.t, self.steps))
        else:
            backward()
        self.zero_grad()
        now = self.t
        for t in self.one_step_of_each_phase() if self.recipe.branches else [now]:
            self.t = t
            self.step()  # with no gradients, every graph runs and every result is masked
        self.t = now
        self.finish_step()
        if self.recipe.measures:
            self.probes.arm(self.t)

    def one_step_of_each_phase(self) -> list[int]:
        clocks = (Clock(t, self.steps, self.recipe.steps) for t in reversed(range(self.t, self.steps)))
        phases = {repr([group.branch_values(clock) for group in self.groups.values()]): clock.t for clock in clocks}
        return sorted(phases.values())

    @contextmanager
    def evaluation(self, raw: bool = False) -> Iterator[None]:
        """Within this block the model holds the weights that validation should see or, if `raw`, no average of them."""
        self.finish_step()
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
        for bucket in self.buckets.values():
            bucket.read_weights()
            bucket.show_evaluated(raw)
        for lane in self.lanes:
            lane.start_gather()
        self.finish_step()

    def state_dict(self) -> dict[str, Any]:
        """A copy of all state, by parameter name, on the CPU. Any number of ranks can load it."""
        self.finish_step()
        self.finish_refresh()
        state = gather_state(self.stacks, self.buckets, self.ranks, self.device)
        return {"format": STATE_FORMAT, "t": self.t, "steps": self.steps, "state": state}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved.get("format") != STATE_FORMAT:
            raise RecipeError(f"the saved state has format {saved.get('format')}; this release reads {STATE_FORMAT}")
        if saved["steps"] != self.steps:
            raise RecipeError(f"the saved state is of a run of {saved['steps']} steps, not {self.steps}")
        self.finish_step()
        self.finish_refresh()
        scatter_state(saved["state"], self.stacks, self.buckets.values())
        self.t = saved["t"]
        if self.recipe.measures:
            self.probes.arm(self.t)
