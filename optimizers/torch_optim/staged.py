"""Any list of stages, or the hidden group of any recipe, as a `torch.optim.Optimizer`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch

from optimizers.checks import check_run, check_state, with_work_due
from optimizers.inits import default_init
from optimizers.recipe import Group, Recipe
from optimizers.recipes import load_recipe
from optimizers.schedules import Clock, Schedule, Setting, value_at
from optimizers.stage import RecipeError, Stage, check_counts
from optimizers.stages.sizes import Hyperball
from optimizers.stages.wrapper import wrapper_in
from optimizers.torch_optim.chains import WEIGHT, ChainStack
from optimizers.torch_optim.distributed import GradCheck, full_tensor
from optimizers.torch_optim.groups import Parameters
from optimizers.torch_optim.measuring import ChainOptimizer
from optimizers.torch_optim.optimizer import StepPlan
from optimizers.torch_optim.rounds import StackRunner
from optimizers.torch_optim.settings import GroupSetting

Stages: TypeAlias = Sequence[Stage] | Group | Recipe | str

HIDDEN_MATRIX = "blocks.1.mlp.fc.weight"  # where a recipe has several hidden groups, this one's is taken
DEFAULT_LR = 0.01
ENDLESS = 10**6  # the steps of a run whose length is not given
MOST_SAMPLES = 20_000  # of a schedule, to find its peak


@dataclass(frozen=True)
class ShapedRate(Schedule):
    """A group's `lr`, which is the peak, times a schedule's share of its own peak."""

    lr: GroupSetting
    schedule: Setting
    peak: float

    def at(self, clock: Clock) -> float:
        return self.lr.at(clock) * (value_at(self.schedule, clock) / self.peak)


class StageOptimizer(ChainOptimizer):
    """W ← constrain(W − lr · direction(G)) for each hidden matrix, by these stages. The rest goes to AdamW.

    `stages` is a list, a `Group`, or a recipe or its name. Schedules need `steps`, the length of the run, and a
    recipe's are stretched to it. `lr` is the peak of the learning rate; AdamW's follows the same curve.
    """

    COPIED = (*ChainOptimizer.COPIED, "chains", "steps", "recipe_steps")

    def __init__(
        self,
        params: Parameters,
        stages: Stages,
        lr: Setting | None = None,
        *,
        steps: int | None = None,
        **options: Any,
    ) -> None:
        if steps is not None:
            check_counts(steps=steps)
        recipe = load_recipe(stages) if isinstance(stages, Recipe | str) else None
        self.steps, self.recipe_steps = steps, recipe.steps if recipe else steps or ENDLESS
        # A group names its stages by a key of this dict, so that it can be saved. Each comes with its peak rate.
        self.chains: dict[str, tuple[Group, float]] = {}
        name = self.add_chain(recipe or stages, lr if isinstance(lr, Schedule) else None)
        lr = self.chains[name][1] if lr is None or isinstance(lr, Schedule) else lr
        super().__init__(params, {"lr": lr, "stages": name}, **options)

    def add_chain(self, stages: Stages, lr: Setting | None) -> str:
        if isinstance(stages, Recipe | str):
            if (recipe := load_recipe(stages)).steps != self.recipe_steps:
                raise RecipeError("a group or route takes a list of stages, or a Group of the optimizer's recipe")
            stages = hidden_group(recipe)
        group = stages if isinstance(stages, Group) else Group(list(stages), DEFAULT_LR)
        group = self.checked(group if lr is None else replace(group, lr=lr))
        steps = self.steps or 1
        peak = max(value_at(group.lr, self.clock(t)) for t in range(0, steps, 1 + steps // MOST_SAMPLES))
        name = ", ".join(type(stage).__name__ for stage in group.stages)
        for other, (known, _) in self.chains.items():
            if (list(known.stages), known.lr) == (list(group.stages), group.lr):
                return other
        name += f" ({len(self.chains)})" * (name in self.chains)
        self.chains[name] = group, peak
        return name

    def checked(self, group: Group) -> Group:
        """As a recipe is. In a short run, a period that would never come round shrinks."""
        if wrapper := wrapper_in(group.stages):
            raise RecipeError(f"TorchOptimizer is for recipes. Use {wrapper.optimizer.__name__} itself.")
        settings = [group.lr, *(setting for stage in group.stages for setting in vars(stage).values())]
        if self.steps is None and any(isinstance(setting, Schedule) for setting in settings):
            raise RecipeError("these stages or their learning rate follow a schedule. Give steps=, the run's length.")
        steps = self.steps or self.recipe_steps
        recipe = with_work_due(Recipe(steps=self.recipe_steps, init=default_init, groups={"*": group}), steps)
        check_run(recipe, steps)
        return recipe.groups["*"]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """A group or a route may have `stages` of its own. With a `Group`, that is its learning rate too."""
        stages = param_group.get("stages", self.defaults["stages"])
        if not (isinstance(stages, str) and stages in self.chains):
            is_list = not isinstance(stages, Group | Recipe | str)
            name = self.add_chain(stages, self.chains[self.defaults["stages"]][0].lr if is_list else None)
            param_group = ({} if is_list else {"lr": self.chains[name][1]}) | param_group | {"stages": name}
        super().add_param_group(param_group)

    def clock(self, t: int) -> Clock:
        """After the last step, each schedule keeps its last value."""
        steps = self.steps or self.recipe_steps
        return Clock(t if self.steps is None else min(t, steps - 1), steps, self.recipe_steps)

    def stages_of(self, group: Mapping[str, Any]) -> Group:
        chain, peak = self.chains[self.defaults["stages"] if group["adamw"] else group["stages"]]
        plain, rate = super().stages_of(group), GroupSetting(group, "lr")
        return Group(plain.stages, ShapedRate(rate, chain.lr, peak) if isinstance(chain.lr, Schedule) else rate)

    def matrix_stages(self, group: Mapping[str, Any]) -> Group:
        return self.chains[group["stages"]][0]

    def add_alike(self, group: dict[str, Any]) -> None:
        super().add_alike(group)
        if not group["adamw"]:
            chain = self.matrix_stages(group)
            found = self.read_group(group, self.places(), self.names())
            for shape in {shape for matrices in found.values() if matrices for shape in matrices.shapes}:
                check_state(chain, torch.empty(3, *shape, device="meta" if max(shape) > 512 else "cpu"))

    def make_plan(self, signature: list[object]) -> StepPlan | None:
        plan = super().make_plan(signature)
        for stack in plan.runner.stacks if plan else ():
            if any(isinstance(stage, Hyperball) for stage in stack.key.group.stages):
                for info in (info for info in stack.infos if not full_tensor(info.parameter).any()):
                    raise RecipeError(f"{info.name} is all zeros, and Hyperball would keep it so. Route it to AdamW.")
        return plan

    def before_update(self, plan: StepPlan, check: GradCheck) -> None:
        super().before_update(plan, check)
        for bound in plan.groups:
            bound.t.fill_(self.steps_taken - 1)  # which goes on after the last step

    @contextmanager
    def evaluation(self, raw: bool = False) -> Iterator[None]:
        """In this block the matrices are those that validation should see, as after `TailAverage` or `Lookahead`.

        If `raw`, they are no average. All ranks enter it together.
        """
        self.reshard()
        with torch.no_grad():
            plan = self.current_plan() if self.steps_taken else None
            rounds = [] if plan is None else plan.runner.rounds
            weights = [weight.detach() for stacks in rounds for stack in stacks for weight in stack.weights()]
        trained = [weight.clone() for weight in weights]
        try:
            if plan is not None:
                self.show_evaluated(plan.runner, raw)
            yield
        finally:
            for weight, before in zip(weights, trained, strict=True):
                weight.copy_(before)
            self.reshard()

    @torch.no_grad()
    def show_evaluated(self, runner: StackRunner, raw: bool) -> None:
        for stacks in runner.rounds:
            for stack in stacks:
                stack.link_state(self.state, [])
            local = {stack: stack.lend() for stack in stacks if isinstance(stack, ChainStack)}
            for chain, results in runner.on_owners(local, partial(ChainStack.evaluated, raw=raw)):
                chain.set_weights(results[WEIGHT], [])

    def reshard(self) -> None:
        """After a forward pass with no backward one, FSDP2 keeps whole copies of some weights, and would reuse them."""
        for layer in () if self.model is None else self.model.modules():
            if callable(reshard := getattr(layer, "reshard", None)):
                reshard()


def hidden_group(recipe: Recipe) -> Group:
    try:
        return recipe.group_of(HIDDEN_MATRIX)
    except StopIteration:
        raise RecipeError(f"the recipe has no group for {HIDDEN_MATRIX}. Pass one of its `groups`.") from None
