"""python study.py OUT [OPTIONS]: run the published recipes on the proxy, and compare them with the leaderboard.

The options are those of `sweep`, such as `--first-seed 3`. It writes calibration.json and plot.png into OUT.
"""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from scipy.stats import spearmanr

from optimizers.recipes import LISTINGS
from speedrun.experiments.calibration import BAND_EDGES, Measured, pairs_of, track_record
from speedrun.logs.plot import STYLE, save_figure

DESIGN = ["muon", "soap-toner", "contra-soft", "muown", "ema-nesterov", "dynmuon", "contra", "normuon", "adamw"]
HELD_OUT = ["frontier", "soap-muon", "kl-soap", "sinksoap", "aurora", "muloco", "pmuon", "muonh", "shampoo"]
LEAST_STEPS_APART, RESAMPLES = 100, 4000
LABELS_AT = dict.fromkeys(["contra-soft", "aurora", "kl-soap", "dynmuon", "shampoo"], (-6, 0))  # in points
LABELS_AT |= {"contra": (-1, 14), "ema-nesterov": (-1, -9), "pmuon": (-6, -3)}


def measure(out, options):
    command = ["sweep", *DESIGN, *HELD_OUT, "--preset=proxy", "--seeds=3", "--json", "--out", out / "leaderboard"]
    said = subprocess.run([sys.executable, "-m", "speedrun", *command, *options], stdout=subprocess.PIPE, check=True)
    return from_ranking(json.loads(said.stdout))


def from_ranking(rows):
    return [Measured(name := row["variant"], LISTINGS[name].steps, name in HELD_OUT, row["losses"]) for row in rows]


def correlation(recipes):
    """Spearman's, and its 95% interval over draws of the recipes and of each one's seeds."""
    steps, losses = np.array([one.published_steps for one in recipes]), np.array([one.losses for one in recipes])
    generator, drawn = np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        rows, seeds = (
            generator.integers(len(steps), size=len(steps)),
            generator.integers(losses.shape[1], size=losses.shape),
        )
        means = np.take_along_axis(losses, seeds, 1).mean(1)
        drawn.append(spearmanr(steps[rows], means[rows]).statistic)
    return spearmanr(steps, losses.mean(1)).statistic, *np.nanpercentile(drawn, [2.5, 97.5])


def report(recipes):
    held_out = [one for one in recipes if one.held_out]
    for name, part in {
        "held out": held_out,
        "design": [one for one in recipes if not one.held_out],
        "all": recipes,
    }.items():
        far = [pair for pair in pairs_of(part) if pair.steps_apart >= LEAST_STEPS_APART]
        by_seed = [
            f"{spearmanr([one.published_steps for one in part], losses).statistic:.2f}"
            for losses in zip(*(one.losses for one in part), strict=True)
        ]
        print(name, "{:.2f} ({:.2f} to {:.2f});".format(*correlation(part)), "single seeds:", *by_seed)
        print(f"  {sum(pair.gap > 0 for pair in far)} of {len(far)} pairs are in the right order")
        for pair in sorted((pair for pair in far if pair.gap <= 0), key=lambda pair: pair.gap):
            print(f"  {pair.faster.recipe} is {pair.steps_apart} steps ahead of {pair.slower.recipe}: {pair.gap:.4f}")
    for edge in BAND_EDGES[:-1]:
        print(track_record(recipes, edge))
    for one in recipes:
        print(f"{one.recipe}: {one.published_steps}, {np.mean(one.losses):.4f}, sd {np.std(one.losses, ddof=1):.4f}")


def draw(recipes, out):
    [adamw] = [one for one in recipes if one.recipe == "adamw"]
    with rc_context(STYLE):
        axes = (figure := Figure(figsize=(9, 5.5), layout="constrained")).subplots()
        for held_out, label, colour in ((True, "held out", "tab:blue"), (False, "used in the design", "tab:gray")):
            part = [one for one in recipes if one.held_out == held_out and one is not adamw]
            steps, losses = [one.published_steps for one in part], np.array([one.losses for one in part])
            errors = losses.std(1, ddof=1) / losses.shape[1] ** 0.5
            axes.errorbar(steps, losses.mean(1), errors, fmt="o", color=colour, elinewidth=0.7, label=label)
            for one, x, y in zip(part, steps, losses.mean(1), strict=True):
                offset = LABELS_AT.get(one.recipe, (6, 0))
                side = {"xytext": offset, "ha": "right" if offset[0] < 0 else "left"}
                axes.annotate(one.recipe, (x, y), textcoords="offset points", va="center", fontsize=9, **side)
        axes.set(xlabel="published steps on the benchmark", ylabel="loss on the proxy: mean and standard error")
        axes.margins(x=0.09)
        axes.grid(alpha=0.25)
        axes.legend(title=f"adamw is off the plot: {adamw.published_steps} steps, loss {np.mean(adamw.losses):.2f}")
        save_figure(figure, out)


if __name__ == "__main__":
    found = measure(out := Path(sys.argv[1]), sys.argv[2:])
    (out / "calibration.json").write_text("[\n" + ",\n".join(json.dumps(asdict(one)) for one in found) + "\n]\n")
    draw(found, out / "plot.png")
    report(found)
