"""Draw what the methods do to singular values. Each curve comes from running the real stage on a diagonal matrix."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import torch
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from optimizers import NS5, NS12, Clock, IteratedPower, Mixture, Power, Recipe, Spectral, Stage, Step, load_recipe
from optimizers.engine.extensions import set_branches
from optimizers.engine.optimizer import BoundGroup, initial_state
from optimizers.settings import apply_changes
from optimizers.stages.spectral import iterate_curves, power_weights
from speedrun.bundle.recipe_file import refuse_training_script
from speedrun.errors import Refusal
from speedrun.logs.plot import STYLE, save_figure

SIGMA = torch.logspace(-3, 0, 256, dtype=torch.float64)
SPECTRAL_STAGES = (Spectral, Mixture, Power, IteratedPower)


def response(stages: Sequence[Stage]) -> Tensor:
    """The singular values that these stages make of SIGMA."""
    update = SIGMA.diag()[None]
    step = Step(update, update, torch.ones(()), initial_state(stages, update), "eigen")
    for stage in stages:
        update = stage.direction(update, step)
    return update[0].diagonal()


def draw_curves(axes: Axes, title: str, curves: dict[str, Tensor], ordered: bool = False, log: bool = True) -> None:
    for index, (label, curve) in enumerate(curves.items()):
        color = colormaps["viridis"](0.9 * index / max(len(curves) - 1, 1)) if ordered else f"C{index}"
        axes.plot(SIGMA.log10() if log else SIGMA, curve, label=label, color=color)
    if log:
        axes.set_xticks([-3, -2, -1, 0], ["0.001", "0.01", "0.1", "1"])
    axes.set(title=title, xlabel="σ / σ₁ of the momentum", ylabel="singular value of the update")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))


def draw_methods(axes: Axes, options: Namespace) -> None:
    power, contra = options.power or 0.1, options.contra or 0.25
    stages = {
        "Muon, NS12": Mixture(),
        "Muon, NS5": Mixture(iteration=NS5),
        f"Contra-Muon, c = {contra:g}": Mixture(contra=contra),
        f"Soft-Muon, p = {power:g}": Mixture(weights=power_weights(power)),
        f"HTMuon, p = {options.power or 0.125:g}": Power(options.power or 0.125),
    }
    draw_curves(axes, "The methods", {label: response([stage]) for label, stage in stages.items()} | {"SGD": SIGMA})


def draw_iterates(axes: Axes, options: Namespace) -> None:
    curves = {f"X{index}": curve for index, curve in enumerate(iterate_curves(SIGMA, NS12))}
    draw_curves(axes, "The iterates of NS12", curves, ordered=True)


def draw_sums(axes: Axes, options: Namespace) -> None:
    weights = power_weights(power := options.power or 0.1)
    sums = (SIGMA.new_tensor(weights)[:, None] * iterate_curves(SIGMA, NS12)).cumsum(0)
    curves = {f"+ {weight:.3f}·X{index}": sums[index] for index, weight in enumerate(weights)}
    draw_curves(axes, f"The running sums that build σ^{power:g}", curves, ordered=True)
    print("Weights:", ", ".join(f"{weight:.6f}" for weight in weights))


def draw_fit(axes: Axes, options: Namespace) -> None:
    curves = {}
    for power in [options.power] if options.power else [0.05, 0.1, 0.25, 0.5, 0.75]:
        fitted = response([Mixture(weights=power_weights(power))])
        curves[f"p = {power:g}, off by {(fitted - SIGMA**power).abs().max():.4f}"] = fitted
        axes.plot(SIGMA.log10()[::15], SIGMA[::15] ** power, "k.", markersize=4, zorder=3)
    draw_curves(axes, "Soft-Muon's fit (lines) against σ^p (dots)", curves)


def draw_shares(axes: Axes, options: Namespace) -> None:
    curves = {"Muon: r": SIGMA}
    for contra in [options.contra] if options.contra else [0.25, 0.5, 1]:
        curves[f"c = {contra:g}" + ": 2r − r²" * (contra == 1)] = SIGMA * response([Mixture(contra=contra)])
    draw_curves(axes, "Contra-Muon: each direction's share of the loss change", curves, log=False)
    axes.set(xlabel="r = σ / σ₁", ylabel="(1 + c)·r − c·r²")


def recipe_curves(recipe: Recipe) -> dict[str, Tensor]:
    """Of its last group with a spectral stage, at the steps where the curve has changed."""
    groups = [group for group in recipe.groups.values() if any(isinstance(s, SPECTRAL_STAGES) for s in group.stages)]
    if not groups:
        raise Refusal("this recipe has no spectral stage, so there is no curve to draw.")
    bound = BoundGroup(groups[-1], torch.device("cpu"))
    curves: list[tuple[int, Tensor]] = []
    for t in sorted({round(share * (recipe.steps - 1) / 24) for share in range(25)}):
        bound.set_clock(clock := Clock(t, recipe.steps, recipe.steps))
        set_branches(bound, groups[-1], clock)
        curve = response([stage for stage in bound.stages if isinstance(stage, SPECTRAL_STAGES)])
        if not curves or (curve - curves[-1][1]).abs().max() > 0.02:
            curves.append((t, curve))
    return {f"step {t}" if len(curves) > 1 else "every step": curve for t, curve in curves}


PICTURES: dict[str, Callable[[Any, Namespace], None]] = {
    "methods": draw_methods,
    "iterates": draw_iterates,
    "sums": draw_sums,
    "fit": draw_fit,
    "shares": draw_shares,
}


def spectrum(options: Namespace) -> None:
    what = options.recipe or options.what
    is_recipe = bool(options.recipe) or what not in PICTURES
    if options.power is not None:
        power_weights(options.power)
    if options.contra is not None and not 0 < options.contra <= 1:
        raise Refusal(f"--contra must be above 0 and at most 1, not {options.contra:g}.")
    if (options.power or options.contra) if is_recipe else options.set:
        raise Refusal("--set changes a recipe; --power and --contra change the other pictures.")
    with rc_context(STYLE):
        figure = Figure(figsize=(7.5, 4), layout="constrained")
        if is_recipe:
            refuse_training_script(what)
            curves = recipe_curves(apply_changes(load_recipe(what), options.set))
            draw_curves(figure.subplots(), f"The spectral stage of {what}", curves, ordered=True)
        else:
            PICTURES[what](figure.subplots(), options)
        save_figure(figure, options.out)
    print(f"Wrote {options.out}")
