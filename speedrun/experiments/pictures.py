"""The picture with which a sweep or a search ends."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from speedrun.experiments.space import Axis, Point
from speedrun.logs import rules
from speedrun.logs.plot import STYLE, save_figure

COLOURS = {"better": "tab:green", "worse": "tab:red", "unclear": "tab:gray"}
PANELS_IN_A_ROW, NAME_WIDTH = 4, 60


def labels_of(rows: Sequence[dict[str, Any]]) -> list[str]:
    [baseline] = [row["variant"] for row in rows if row["baseline"]]
    return [label_of(row, row["variant"].removeprefix(f"{baseline} ")) for row in rows]


def label_of(row: dict[str, Any], name: str) -> str:
    remarks = {
        "baseline": row["baseline"],
        f"{len(row['failed'])} failed": row["failed"],
        f"{row['steps']} steps": not row["same_length"],
    }
    said = ", ".join(remark for remark, holds in remarks.items() if holds)
    return textwrap.fill(name + f" ({said})" * bool(said), NAME_WIDTH)


def ranking_height(rows: Sequence[dict[str, Any]]) -> float:
    return 1.2 + 0.2 * len(rows) * (1 + max(label.count("\n") + 0.6 for label in labels_of(rows)))


def draw_ranking(axes: Axes, rows: Sequence[dict[str, Any]]) -> None:
    [baseline] = [row["losses"] for row in rows if row["baseline"]]
    for place, row in enumerate(rows):
        if row["baseline"] or not math.isfinite(row["difference"]):
            continue
        is_judged = row["interval"] is not None and row["same_length"]
        colour = COLOURS[rules.judge(row["difference"], row["interval"]) if is_judged else "unclear"]
        by_seed = [loss - other for loss, other in zip(row["losses"], baseline, strict=True)]
        axes.plot(by_seed, [place] * len(by_seed), "|", color="black", alpha=0.5, markersize=9)
        axes.errorbar(row["difference"], place, xerr=row["interval"], fmt="o", color=colour, capsize=3)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), labels_of(rows))
    axes.set(
        ylim=(len(rows) - 0.5, -0.5), xlabel="loss less the baseline's: each seed, and the mean with its 95% interval"
    )
    axes.locator_params(axis="x", nbins=6)
    axes.grid(alpha=0.25)


def draw_sweep(rows: Sequence[dict[str, Any]], out: Path) -> None:
    with rc_context(STYLE):
        figure = Figure(figsize=(11, ranking_height(rows)), layout="constrained")
        draw_ranking(figure.subplots(), rows)
        save_figure(figure, out)


def draw_trials(axes: Axes, axis: Axis, points: Sequence[Point], differences: Sequence[float]) -> None:
    """Later trials are darker. A failed one, and one far above the rest, is a cross at the top."""
    finite = sorted(one for one in differences if math.isfinite(one))
    low = min(finite[0], 0)
    top = max(min(finite[-1], low + 6 * (finite[len(finite) // 2] - low)), 0)
    room = 0.08 * (top - low) or 0.001
    places = [axis.values.index(point[axis.key]) if axis.kind == "choice" else point[axis.key] for point in points]
    shown = [(x, y, number) for number, (x, y) in enumerate(zip(places, differences, strict=True)) if y <= top]
    xs, ys, order = zip(*shown, strict=True)
    axes.scatter(
        xs, ys, c=order, cmap="Blues", vmin=-len(points) / 3, vmax=len(points), edgecolors="navy", linewidths=0.4
    )
    above = [x for x, y in zip(places, differences, strict=True) if y > top]
    axes.plot(above, [top + room] * len(above), "x", color="tab:red")
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(xlabel=axis.key.replace("*", ", as a factor"), ylim=(low - room, top + 2 * room))
    if axis.kind == "choice":
        axes.set_xticks(range(len(axis.values)), [textwrap.fill(value, 14) for value in axis.values])
    elif axis.kind == "log":
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if axis.values[1] <= 100 * axis.values[0] else (1,)))
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    axes.grid(alpha=0.25)


def draw_search(
    space: Sequence[Axis], points: Sequence[Point], differences: Sequence[float], rows: Sequence[Any], out: Path
) -> None:
    columns, lines = min(len(space), PANELS_IN_A_ROW), math.ceil(len(space) / PANELS_IN_A_ROW)
    heights = [0.5 + 2.8 * lines, 0.4 + ranking_height(rows)]
    with rc_context(STYLE):
        figure = Figure(figsize=(12, sum(heights)), layout="constrained")
        trials, confirmed = figure.subfigures(2, squeeze=False, height_ratios=heights).flat
        panels = trials.subplots(lines, columns, sharey=True, squeeze=False)
        for axis, axes in zip(space, panels.flat, strict=False):
            draw_trials(axes, axis, points, differences)
        for unused in panels.flat[len(space) :]:
            unused.remove()
        trials.suptitle("The trials, on one seed. Later ones are darker, and a cross is far worse or has failed")
        trials.supylabel("score less the baseline's", fontsize="medium")
        confirmed.suptitle("The result, on fresh seeds")
        draw_ranking(confirmed.subplots(), rows)
        save_figure(figure, out)
