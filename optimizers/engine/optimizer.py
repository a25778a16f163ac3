"""The step that every recipe takes, on any number of ranks."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimizers.engine.collectives import Bucket, Shard, assign_shards, make_buckets, rank, sum_over_ranks, world_size
from optimizers.engine.stack import BoundGroup, Stack, compiled_by_shape, run_stages
from optimizers.recipe import Recipe
from optimizers.schedules import Clock
from optimizers.stage import Backend


class Engine:
    """Each matrix has one owner, which gets its summed gradient, holds its state and sends back its weight.

    A parameter with no gradient is left alone. If a gradient is not finite, nothing changes and `finite` is false.
    """

    shows_other_weights = False  # to validation

    def __init__(self, recipe: Recipe, model: nn.Module, steps: int, backend: Backend, compiled: bool) -> None:
        self.recipe, self.steps, self.t, self.device = recipe, steps, 0, next(model.parameters()).device
        self.parameters: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.run = compiled_by_shape(run_stages) if compiled else run_stages
        self.groups = {group: BoundGroup(group, self.device) for group in recipe.groups.values()}
        self.layout, names = self.assign_shards(), list(self.parameters)
        own = ((shards, recipe.group_of(shards[0].name)) for shards in self.layout if shards[0].owner == rank())
        self.stacks = [Stack(shards, self.groups[group], backend, names) for shards, group in own]
        self.buckets = make_buckets(self.layout, names) if dist.is_initialized() else []
        self.finite, self.passes, self.passes_done = torch.ones((), device=self.device).bool(), 0, Counter[str]()

    def assign_shards(self) -> list[list[Shard]]:
        return assign_shards(self.parameters, self.recipe, world_size())

    def overlap(self, model: nn.Module, parts: Sequence[nn.Module], passes: int) -> None:
        """Hide the collectives behind the passes.

        Gradients leave during the last of a step's `passes`, and each part gets its weights when it is called.
        """
        self.passes = passes
        for name, parameter in self.parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(self.count_pass, name))
        outside = set(model.parameters()).difference(*(part.parameters() for part in parts))
        for part, read in [(model, outside), *((part, set(part.parameters())) for part in parts)]:
            if needed := [bucket for bucket in self.buckets if any(s.parameter in read for s in bucket.shards)]:
                part.register_forward_pre_hook(partial(self.receive, "weights", needed))

    def count_pass(self, name: str, parameter: Tensor) -> None:
        self.passes_done[name] += 1
        if self.passes_done[name] > self.passes:
            raise RuntimeError(f"a step has over the {self.passes} backward passes that `overlap` was told of")
        for bucket in reversed(self.buckets):  # all ranks must send them in one order
            if bucket.holds != "grads" and any(self.passes_done[s.name] < self.passes for s in bucket.shards):
                break
            bucket.send_grads()

    def receive(self, what: str, buckets: list[Bucket], *hook_arguments: object) -> None:
        for bucket in buckets:
            if bucket.holds == what:
                bucket.release()

    @torch.no_grad()
    def step(self) -> None:
        """Sum the gradients over the ranks and update the weights. It leaves `.grad` as it is."""
        for group in self.groups.values():
            group.set_clock(Clock(self.t, self.steps, self.recipe.steps))
        live = self.sum_grads()
        for bucket in self.buckets:  # each leaves while the next is worked on
            self.step_stacks([stack for stack in self.stacks if stack.shards[0] in bucket.shards], live)
            bucket.send_weights()
        if not self.buckets:
            self.step_stacks(self.stacks, live)
        if not self.passes:
            self.receive("weights", self.buckets)
        self.t += 1

    def sum_grads(self) -> Tensor:
        """The ranks also agree on which parameters are live. The answer stays on the device."""
        for bucket in reversed(self.buckets):
            bucket.send_grads()
        self.receive("grads", self.buckets)
        self.passes_done.clear()
        votes = torch.ones(len(self.parameters) + 1, device=self.device)
        for index in (index for index, p in enumerate(self.parameters.values()) if p.grad is None):
            votes[index].zero_()
        votes[-1].add_(nn.utils.get_total_norm([grad for stack in self.stacks for grad in stack.summed_grads()]))
        self.finite = sum_over_ranks(votes)[-1].isfinite()
        return (votes[:-1] > 0) & self.finite

    def step_stacks(self, stacks: list[Stack], live: Tensor) -> None:
        for stack in stacks:
            stack.step(self.run, live[stack.positions])

    def finish_step(self) -> None:
        """Wait for all that the last step left under way."""
        self.receive("weights", self.buckets)

    def zero_grad(self) -> None:
        self.receive("grads", self.buckets)
        self.passes_done.clear()
        for parameter in self.parameters.values():
            parameter.grad = None

    def warm_up(self, backward: Callable[[], object]) -> None:
        """Compile what a run needs, changing no weight or state.

        `backward` makes the passes of one step.
        """
        backward()
        self.zero_grad()
        self.step()  # with no gradients, every graph runs and every result is masked
        self.t -= 1

    @contextmanager
    def evaluation(self, raw: bool = False) -> Iterator[None]:
        """In this block the model holds the weights that validation should see.

        If `raw`, they are no average.
        """
        self.finish_step()
        yield
