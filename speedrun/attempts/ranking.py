"""The ranking of a sweep's variants over shared seeds."""

import math
from itertools import pairwise
from typing import Any

from speedrun.attempts.folder import Attempt
from speedrun.attempts.tries import read_run, scored_loss
from speedrun.logs import rules


def crossing(attempt: Attempt, seed: int, loss: float) -> tuple[float, float] | None:
    """The step and the seconds at which a run first gets down to a loss, on a line between two validations."""
    run = read_run(attempt.log(seed)) if attempt.outcomes.get(seed) == "finished" else None
    if run is None or not math.isfinite(loss):
        return None
    points = [(step, one.seconds or 0.0, one.losses["val_loss"]) for step, one in run.validations.items()]
    for (step, seconds, above), (next_step, next_seconds, below) in pairwise(points):
        if below <= loss < above:
            share = (above - loss) / (above - below)
            return step + share * (next_step - step), seconds + share * (next_seconds - seconds)
    return None


def time_to_reach(attempt: Attempt, losses: list[float]) -> dict[str, Any]:
    """A mean over only the seeds that get there would flatter a variant, so it is given only if all do."""
    crossings = [found for pair in zip(attempt.seeds, losses, strict=True) if (found := crossing(attempt, *pair))]
    figures: dict[str, Any] = {"seeds_reaching": len(crossings)}
    for index, name in enumerate(("steps", "seconds")):
        values = [found[index] for found in crossings]
        figure = rules.mean_and_interval(values) if len(values) == len(losses) else (None, None)
        figures[f"{name}_to_reach"], figures[f"{name}_interval"] = figure
    return figures


def rank_variants(attempts: list[Attempt]) -> list[dict[str, Any]]:
    """Best first. The first attempt is the baseline; a variant with a run that failed comes last."""
    losses = {
        attempt: [math.inf if (loss := scored_loss(attempt, seed)) is None else loss for seed in attempt.seeds]
        for attempt in attempts
    }
    rows = []
    for attempt in attempts:
        difference, interval = rules.paired_difference(losses[attempt], losses[attempts[0]])
        rows.append({
            "variant": attempt.recipe, "folder": str(attempt.folder), "baseline": attempt is attempts[0],
            "step": attempt.scored_step, "n": len(attempt.seeds), "mean": rules.mean(losses[attempt]),
            "difference": difference, "interval": interval, "seeds": attempt.seeds, "losses": losses[attempt],
            "failed": [seed for seed in attempt.seeds if attempt.outcomes.get(seed) != "finished"],
            **time_to_reach(attempt, losses[attempts[0]]),
        })  # fmt: skip
    return sorted(rows, key=lambda row: (len(row["failed"]), row["mean"]))


def difference_text(row: dict[str, Any]) -> str:
    difference, interval = row["difference"], row["interval"]
    if row["failed"]:
        return f"{len(row['failed'])} of {row['n']} runs failed"
    if row["baseline"] or math.isnan(difference):
        return "baseline" if row["baseline"] else "the baseline failed"
    if interval is None:
        return f"{difference:+.5f} (one seed)"
    word = "unclear" if abs(difference) <= interval else "better" if difference < 0 else "worse"
    return f"{difference:+.5f} ± {interval:.5f} {word}"


def reach_text(row: dict[str, Any]) -> str:
    def figure(name: str) -> str:
        interval = row[f"{name}_interval"]
        return f"{row[f'{name}_to_reach']:.1f}" + ("" if interval is None else f" ± {interval:.1f}")

    if row["steps_to_reach"] is None:
        return f"in {row['seeds_reaching']} of {row['n']} runs" if row["seeds_reaching"] else "never"
    return f"step {figure('steps')}, {figure('seconds')} s"


def ranking_text(rows: list[dict[str, Any]]) -> str:
    line = "{:>3} {:>5} {:>9}  {:<27}  {:<32}  {}".format
    lines = [line("", "step", "mean loss", "less the baseline", "reaches the baseline's loss", "variant")]
    for place, row in enumerate(rows, start=1):
        lines.append(
            line(place, row["step"], f"{row['mean']:.5f}", difference_text(row), reach_text(row), row["variant"])
        )
    note = f"± is a 95% t-interval, paired over {rows[0]['n']} seeds and not widened for the number of variants."
    return "\n".join([*lines, note] if rows[0]["n"] > 1 else lines)
