"""Optimizers as chains of small stages, run by one sharded engine."""

from typing import get_args

from torch import nn

from optimizers.checks import check_fit, check_run, with_work_due
from optimizers.engine import ShardedOptimizer
from optimizers.inits import default_init, normal_init, signed_gains_init, uniform_init
from optimizers.recipe import Group, Recipe, UncheckedRecipe
from optimizers.recipes import RECIPE_NAMES, load_recipe
from optimizers.schedules import (
    Clock,
    Knots,
    LinearCooldown,
    PowerCooldown,
    Ramp,
    Schedule,
    Setting,
    Span,
    Switch,
    Warmup,
)
from optimizers.stage import Backend, RecipeError, Stage, State, Step, check_choice, check_counts, when
from optimizers.stages.moments import Adam, Momentum, Nesterov, NorMuon, RoundedMoments, SummedNesterov, TwoMemories
from optimizers.stages.newton import Newton
from optimizers.stages.newton_schulz import NS5, NS12, Iteration
from optimizers.stages.shampoo import Residual, Shampoo
from optimizers.stages.sizes import (
    Aspect,
    CautiousDecay,
    Decay,
    Floor,
    RadialBrake,
    RadiusPin,
    RootWidth,
    RowFloor,
    RowGains,
    Scale,
)
from optimizers.stages.soap import Anneal, Eigenbasis, Soap, TrustGate
from optimizers.stages.spectral import (
    Contra,
    ContraToSoft,
    IteratedPower,
    Mixture,
    Power,
    Spectral,
    fit_weights,
    power_weights,
)
from optimizers.stages.trajectory import Anchor, Lookahead, MasterCopy, TailAverage
from optimizers.torch_optim.methods import ContraMuon, ContraSoftMuon, HTMuon, Muon, SoftMuon
from optimizers.torch_optim.newton import NewtonMuon

__all__ = [
    "NS5", "NS12", "RECIPE_NAMES", "Adam", "Anchor", "Anneal", "Aspect", "Backend", "CautiousDecay", "Clock", "Contra",
    "ContraMuon", "ContraSoftMuon", "ContraToSoft", "Decay", "Eigenbasis", "Floor", "Group", "HTMuon", "IteratedPower",
    "Iteration", "Knots", "LinearCooldown", "Lookahead", "MasterCopy", "Mixture", "Momentum", "Muon", "Nesterov",
    "Newton", "NewtonMuon", "NorMuon", "Power", "PowerCooldown", "RadialBrake", "RadiusPin", "Ramp", "Recipe",
    "RecipeError", "Residual", "RootWidth", "RoundedMoments", "RowFloor", "RowGains", "Scale", "Schedule", "Setting",
    "Shampoo", "ShardedOptimizer", "Soap", "SoftMuon", "Span", "Spectral", "Stage", "State", "Step", "SummedNesterov",
    "Switch", "TailAverage", "TrustGate", "TwoMemories", "Warmup", "build_optimizer", "default_init", "fit_weights",
    "load_recipe", "normal_init", "power_weights", "signed_gains_init", "uniform_init", "when",
]  # fmt: skip


def build_optimizer(
    recipe: str | Recipe,
    model: nn.Module,
    steps: int | None = None,
    *,
    backend: Backend | None = None,
    compiled: bool | None = None,
) -> ShardedOptimizer:
    """The optimizer of a recipe, with its schedules stretched to `steps`. The weights stay as they are.

    Move and cast the model first, and call a compiled model only afterwards. By default the iteration is
    compiled and in bf16 on a GPU, and eager and in float32 or better on a CPU.
    """
    recipe = load_recipe(recipe)
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper would change every name
    steps = recipe.steps if steps is None else steps
    check_counts(steps=steps)
    if backend is not None:
        check_choice("backend", backend, get_args(Backend))
    check_fit(recipe, model)
    if not isinstance(recipe, UncheckedRecipe):
        check_run(recipe := with_work_due(recipe, steps), steps)
    compiled = next(model.parameters()).is_cuda if compiled is None else compiled
    return ShardedOptimizer(recipe, model, steps, backend, compiled)
