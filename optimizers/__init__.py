"""Optimizers as chains of small stages, run by one sharded engine."""

from typing import get_args

from torch import nn

from optimizers.checks import check_fit, check_run, check_start, with_work_due
from optimizers.engine import ShardedOptimizer
from optimizers.inits import (
    default_init,
    normal_init,
    normal_sphere_init,
    signed_gains_init,
    uniform_init,
    uniform_sphere_init,
)
from optimizers.recipe import Group, Recipe, UncheckedRecipe
from optimizers.recipes import RECIPE_NAMES, load_recipe
from optimizers.schedules import (
    Clock,
    Cooldown,
    Cosine,
    Every,
    Floored,
    Knots,
    LinearCooldown,
    PowerCooldown,
    Ramp,
    Repeat,
    Schedule,
    Setting,
    Sigmoid,
    Span,
    Switch,
    Warmup,
)
from optimizers.stage import Backend, RecipeError, Stage, State, Step, check_choice, check_counts, when
from optimizers.stages.bases import Bases, KLBases, RotatedAdam, Sinkhorn, TrackedBases, TwoSidedPower, Unrotate
from optimizers.stages.moments import (
    Adam,
    Graft,
    Momentum,
    Nesterov,
    NorMuon,
    RoundedMoments,
    SummedNesterov,
    TwoMemories,
)
from optimizers.stages.newton import Newton, TangentDecay, Tone, TonedDecay, Toner
from optimizers.stages.newton_schulz import NS5, NS12, POLAR_EXPRESS, Iteration
from optimizers.stages.shampoo import Residual, Shampoo
from optimizers.stages.sizes import (
    Aspect,
    CautiousDecay,
    Decay,
    Floor,
    Hyperball,
    Normalize,
    RadialBrake,
    RadiusPin,
    RootWidth,
    RowDirections,
    RowFloor,
    RowGains,
    Scale,
)
from optimizers.stages.soap import Anneal, Eigenbasis, Soap, TrustGate
from optimizers.stages.spectral import (
    Aurora,
    Contra,
    ContraToSoft,
    IteratedPower,
    Mixture,
    Power,
    SeriesPower,
    Spectral,
    fit_weights,
    power_weights,
)
from optimizers.stages.trajectory import Anchor, Lookahead, MasterCopy, OuterStep, TailAverage
from optimizers.stages.wrapper import TorchOptimizer
from optimizers.torch_optim.methods import ContraMuon, ContraSoftMuon, HTMuon, Muon, SoftMuon
from optimizers.torch_optim.newton import NewtonMuon, TonerMuon
from optimizers.torch_optim.staged import StageOptimizer

__all__ = [
    "NS5", "NS12", "POLAR_EXPRESS", "RECIPE_NAMES", "Adam", "Anchor", "Anneal", "Aspect", "Aurora", "Backend", "Bases",
    "CautiousDecay", "Clock", "Contra", "ContraMuon", "ContraSoftMuon", "ContraToSoft", "Cooldown", "Cosine", "Decay",
    "Eigenbasis", "Every", "Floor", "Floored", "Graft", "Group", "HTMuon", "Hyperball", "IteratedPower", "Iteration",
    "KLBases", "Knots", "LinearCooldown", "Lookahead", "MasterCopy", "Mixture", "Momentum", "Muon", "Nesterov",
    "Newton", "NewtonMuon", "NorMuon", "Normalize", "OuterStep", "Power", "PowerCooldown", "RadialBrake", "RadiusPin",
    "Ramp", "Recipe", "RecipeError", "Repeat", "Residual", "RootWidth", "RotatedAdam", "RoundedMoments",
    "RowDirections", "RowFloor", "RowGains", "Scale", "Schedule", "SeriesPower", "Setting", "Shampoo",
    "ShardedOptimizer", "Sigmoid", "Sinkhorn", "Soap", "SoftMuon", "Span", "Spectral", "Stage", "StageOptimizer",
    "State", "Step", "SummedNesterov", "Switch", "TailAverage", "TangentDecay", "Tone", "TonedDecay", "Toner",
    "TonerMuon", "TorchOptimizer", "TrackedBases", "TrustGate", "TwoMemories", "TwoSidedPower", "Unrotate", "Warmup",
    "build_optimizer", "default_init", "fit_weights", "load_recipe", "normal_init", "normal_sphere_init",
    "power_weights", "signed_gains_init", "uniform_init", "uniform_sphere_init", "when",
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
        check_start(recipe, model)
    compiled = next(model.parameters()).is_cuda if compiled is None else compiled
    return ShardedOptimizer(recipe, model, steps, backend, compiled)
