"""What all the pictures share."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from speedrun.errors import Refusal
from speedrun.logs import rules
from speedrun.logs.figures import read_figures
from speedrun.logs.reading import Run, Validation
from speedrun.logs.reports import printable
from speedrun.logs.result import gather, loss_fields, without_seed

STYLE: Any = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}


def save_figure(figure: Figure, out: Path) -> None:
    if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise Refusal(f"{out} must end in the name of a picture format, such as .png, .svg or .pdf.")
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=130)


CLOSE_UP = 0.1  # the last part of each run


@dataclass
class Curve:
    label: str
    x: list[float]
    losses: list[list[float]]  # of the runs at each x


def other_figures(run: Run) -> dict[int, dict[str, float]]:
    found = read_figures(run.path)
    return {step: found.get(step, {}) | {"train_loss": loss} for step, loss in run.train_losses.items()}


def with_field(run: Run, field: str) -> Run:
    """A field that is no validation loss is the mean of the figures that it matches, as `NAME` or `NAME/PATTERN`."""
    if field in loss_fields([run]):
        return run
    validations = {}
    for step, figures in other_figures(run).items():
        if values := [one for name, one in figures.items() if name == field or fnmatchcase(name, pattern_of(field))]:
            validations[step] = Validation({field: rules.mean(values)}, run.validations[step].seconds)
    return replace(run, validations=validations)


def pattern_of(field: str) -> str:
    return field if "/" in field else f"{field}/*"


def known_fields(runs: list[Run]) -> list[str]:
    others = {name.partition("/")[0] for run in runs for figures in other_figures(run).values() for name in figures}
    return [*loss_fields(runs), *sorted(others)]


def make_curve(label: str, runs: list[Run], field: str, by_time: bool) -> Curve:
    """Steps that all running seeds have. A seed that ends early or diverges is named in the label."""
    usable = {
        run: {step: one for step, one in run.validations.items() if math.isfinite(one.losses.get(field, math.inf))}
        for run in (with_field(run, field) for run in runs)
    }
    ends = [max(points, default=-1) for points in usable.values()]
    x, losses = [], []
    for step in sorted({step for points in usable.values() for step in points}):
        found = [points[step] for points in usable.values() if step in points]
        times = [one.seconds for one in found if one.seconds is not None]
        if len(found) == sum(end >= step for end in ends) and (times or not by_time):
            x.append(rules.mean(times) if by_time else step)
            losses.append([one.losses[field] for one in found])
    if not x:
        raise Refusal(f"{label} has no {field} to draw. Its logs have: {', '.join(known_fields(runs)) or 'no loss'}.")
    diverged = sum(run.diverged for run in runs)
    short = sum(end < max(ends) and not run.diverged for run, end in zip(runs, ends, strict=True))
    remarks = [f"n = {len(runs)}", *[f"{diverged} diverged"] * bool(diverged), *[f"{short} cut short"] * bool(short)]
    remarks += ["not the benchmark"] * any(run.departure for run in runs)
    return Curve(f"{printable(label)} ({', '.join(remarks)})", x, losses)


def labelled_results(paths: list[Path]) -> list[tuple[str, list[Run]]]:
    """One for each configuration in each folder, and in the files that are named one by one."""
    files = [path for path in paths if not path.is_dir()]
    results = []
    for given in [[path] for path in paths if path.is_dir()] + [files] * bool(files):
        kinds = defaultdict(list)
        for run in gather(given).runs:
            kinds[run.planned, without_seed(run) if "log_format" in run.settings else None].append(run)
        for runs in kinds.values():
            place = runs[0].path.resolve().parent if len(runs) > 1 else runs[0].path
            usual = given[0].resolve().name if len(kinds) == 1 and given[0].is_dir() else runs[0].settings.get("recipe")
            results.append((str(usual or place.name[:40]), runs))
    return results


def draw_panel(axes: Axes, curves: list[Curve], target: float | None, first: list[float], marker: str) -> None:
    """The limits hold what each curve does from its `first` x on."""
    for index, curve in enumerate(curves):
        look: dict[str, Any] = {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
        axes.plot(
            curve.x, [rules.mean(one) for one in curve.losses], label=curve.label, marker=marker, markersize=3, **look
        )
        lows, highs = [min(one) for one in curve.losses], [max(one) for one in curve.losses]
        axes.vlines(curve.x[-1], lows[-1], highs[-1], color=look["color"], linewidth=1)
        axes.fill_between(curve.x, lows, highs, color=look["color"], alpha=0.2, linewidth=0)
    shown = [
        loss
        for curve, x0 in zip(curves, first, strict=True)
        for x, one in zip(curve.x, curve.losses, strict=True)
        if x >= x0
        for loss in one
    ]
    low, high = min(shown), max(shown)
    if target is not None:
        if low - 0.5 * (high - low) - 0.01 <= target <= high + 0.5 * (high - low) + 0.01:
            low, high = min(low, target), max(high, target)
        axes.axhline(target, color="black", linewidth=0.8, linestyle="--", label=f"target {target:g}")
    room = 0.05 * (high - low) or 0.01
    axes.set_ylim(low - room, high + room)
    axes.ticklabel_format(useOffset=False)
    axes.grid(alpha=0.25)


def draw(results: list[tuple[str, list[Run]]], out: Path, field: str, by_time: bool, target: float) -> None:
    curves = [make_curve(label, runs, field, by_time) for label, runs in results]
    line = target if any(field in loss_fields(runs) for _, runs in results) else None
    with rc_context(STYLE):
        figure = Figure(figsize=(12, 4.6 + 0.2 * (len(curves) // 2)), layout="constrained")
        whole, end = figure.subplots(1, 2)
        # The untrained loss would flatten all the rest.
        trained = [curve.x[1] if curve.x[0] == 0 and len(curve.x) > 2 else curve.x[0] for curve in curves]
        draw_panel(whole, curves, line, trained, marker="")
        last_part = [min(curve.x[-1] * (1 - CLOSE_UP), curve.x[-2:][0] or math.inf) for curve in curves]
        draw_panel(end, curves, line, last_part, marker="o")
        left, right = min(last_part), max(curve.x[-1] for curve in curves)
        end.set_xlim(left, right + (0.03 * (right - left) or 1))
        for axes, title in ((whole, "Mean, with the range over seeds"), (end, "The end")):
            axes.set(title=title, xlabel="training time (s)" if by_time else "step", ylabel=field)
        lines = whole.get_lines()
        figure.legend(lines, [line.get_label() for line in lines], loc="outside lower center", ncols=2, frameon=False)
        save_figure(figure, out)
