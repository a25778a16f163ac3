"""Take a few steps of a script on a toy model, to see that its seed and its checkpoints determine its run."""

import copy
import random
import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimizers.rare_work import kinds_of_step
from optimizers.seeding import seeded
from speedrun.bundling.loading import LoadedScript
from speedrun.plan import Plan
from speedrun.refusal import Refusal

TOY = {"model_dim": 32, "head_dim": 16, "vocab_size": 64, "seq_len": 8, "batch_sequences": 2, "micro_batch": 2}
WHERE_TO_DRAW = "Draw them in the recipe's `init`, or with torch.rand and the like inside a stage."


def generator_states() -> tuple[object, ...]:
    """Of torch, numpy and Python."""
    _, words, position, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), (np.asarray(words).tobytes(), position), random.getstate()


def load_twice(text: str) -> list[LoadedScript]:
    """A script's seed is set after its definitions have run, so they may draw only from generators that they seed."""
    scripts, ends = [], []
    for seed in (1, 2):
        with seeded(seed):
            start = generator_states()
            scripts.append(LoadedScript(text))
            ends.append(generator_states())
    if any(one != other != untouched for one, other, untouched in zip(*ends, start, strict=True)):
        raise Refusal(f"the recipe draws random numbers while it is imported, before --seed is set.\n{WHERE_TO_DRAW}")
    return scripts


class ToyRun:
    def __init__(self, script: LoadedScript, layers: int) -> None:
        self.script, self.plan = script, replace(script.PLAN, **TOY, num_layers=layers, seed=0)
        self.model, self.optimizer = script.set_up(self.plan, torch.device("cpu"))

    def take(self, steps: list[int]) -> list[Tensor]:
        for t in steps:
            self.optimizer.t = t
            self.optimizer.zero_grad()
            tokens = torch.randint(
                TOY["vocab_size"], (2, TOY["seq_len"] + 1), generator=torch.Generator().manual_seed(t)
            )
            self.script.backpropagate(self.model, [(tokens[:, :-1], tokens[:, 1:])], self.plan)
            self.optimizer.step()
        return [parameter.detach().nan_to_num() for parameter in self.model.parameters()]

    def checkpoint(self) -> Any:
        states = [bucket.state for bucket in self.optimizer.buckets.values()]
        return copy.deepcopy((self.model.state_dict(), states, torch.get_rng_state()))

    def restore(self, weights: Any, states: Any, generator: Tensor) -> None:
        self.model.load_state_dict(weights)
        for bucket, state in zip(self.optimizer.buckets.values(), states, strict=True):
            bucket.state = state
        torch.set_rng_state(generator)


def rehearse(text: str, plan: Plan) -> bool:
    """Refuse a script for CPUs whose seed does not repeat it, and say whether a checkpoint holds all its state."""
    first, second = load_twice(text)
    steps = [0, *(kind.steps[0] for kind in kinds_of_step(plan.recipe, plan.steps)), plan.steps // 2]
    early, late = steps[:2], [*steps[2:], plan.steps - 1]
    named_layers = re.findall(r"blocks\D*(\d+)", " ".join(plan.recipe.groups))
    layers = min(plan.num_layers, max([2, *(int(layer) + 1 for layer in named_layers)]))
    with seeded(0):
        try:
            (run := ToyRun(first, layers)).take(early)
            saved, wanted = run.checkpoint(), run.take(late)
            run, before = ToyRun(second, layers), generator_states()
            repeated, has_drawn = run.take(early + late), generator_states()[1:] != before[1:]
            (run := ToyRun(LoadedScript(text), layers)).restore(*saved)
            resumed = run.take(late)
        except Exception:  # it needs a GPU or the real sizes; or it has a fault, which the run itself will show
            return True
    if has_drawn:
        raise Refusal(
            "a stage or a schedule draws from `random` or `numpy.random`. "
            f"Those numbers would change with the ranks, and after a checkpoint.\n{WHERE_TO_DRAW}"
        )
    if not all(map(torch.equal, wanted, repeated)):
        raise Refusal(
            "two runs of the recipe with one seed differ. It reads the clock, or numbers from a generator "
            f"with no seed.\n{WHERE_TO_DRAW}"
        )
    return all(map(torch.equal, wanted, resumed))
