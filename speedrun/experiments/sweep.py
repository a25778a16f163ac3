"""The variants of a sweep, and their ranking over shared seeds."""

import math
import re
from itertools import pairwise, product
from typing import Any

from speedrun.disk import text_checksum
from speedrun.errors import Refusal
from speedrun.experiments.attempt import Attempt, check_logs, ended_run, slug
from speedrun.logs import rules
from speedrun.logs.reading import Run
from speedrun.logs.reports import TASK_SETTINGS, check_one_task, printable
from speedrun.presets import PROXY

MOST_VARIANTS, SWEEP_PICTURE = 256, "sweep.png"


def split_values(text: str, separator: str = ",") -> list[str]:
    """At the separators that are outside brackets."""
    values, depth = [""], 0
    for letter in text:
        depth += (letter in "([{") - (letter in ")]}")
        if letter == separator and not depth:
            values.append("")
        else:
            values[-1] += letter
    return [value.strip() for value in values if value.strip()]


def read_variant(text: str) -> tuple[str, tuple[str, ...]]:
    """A recipe with changes of its own after it, as the ranking names a variant. A file's path may hold spaces."""
    found = re.fullmatch(r"(.*\.py|\S+)\s+(\S.*=.*)", text.strip()) if not text.endswith(".py") else None
    return (found[1], tuple(split_values(found[2], " "))) if found else (text.strip(), ())


def grid_points(axes: list[str]) -> list[tuple[str, ...]]:
    choices = []
    for axis in axes:
        key, _, values = axis.partition("=")
        if not split_values(values):
            raise Refusal(f"--grid {axis!r} is not of the form KEY=VALUE,VALUE,…")
        choices.append([f"{key.strip()}={value}" for value in split_values(values)])
    if (size := math.prod(map(len, choices))) > MOST_VARIANTS:
        raise Refusal(f"the grid has {size} points, and a sweep takes at most {MOST_VARIANTS}.")
    return list(product(*choices))


def variant_folder(name: str) -> str:
    readable = slug(name.replace("*=", "=x"))
    return readable if re.fullmatch(r"[\w.= -]{1,60}", name) else f"{readable}-{text_checksum(name)}"


def crossing(run: Run | None, loss: float, field: str = "val_loss") -> tuple[float, float] | None:
    """The step and the seconds at which a run first gets down to a loss, on a line between two validations."""
    if run is None or run.diverged or not math.isfinite(loss):
        return None
    points = [(at, one.seconds or 0.0, one.losses[field]) for at, one in run.validations.items() if field in one.losses]
    if points and points[0][2] <= loss:
        return points[0][:2]
    for (step, seconds, above), (next_step, next_seconds, below) in pairwise(points):
        if below <= loss:
            share = (above - loss) / (above - below)
            return step + share * (next_step - step), seconds + share * (next_seconds - seconds)
    return None


def time_to_reach(runs: list[Run | None], losses: list[float], field: str = "val_loss") -> dict[str, Any]:
    """A mean over only the seeds that get there would flatter a variant, so it is given only if all do."""
    crossings = [found for pair in zip(runs, losses, strict=True) if (found := crossing(*pair, field))]
    figures: dict[str, Any] = {"seeds_reaching": len(crossings)}
    for index, name in enumerate(("steps", "seconds")):
        values = [found[index] for found in crossings]
        figure = rules.mean_and_interval(values) if len(values) == len(losses) else (None, None)
        figures[f"{name}_to_reach"], figures[f"{name}_interval"] = figure
    return figures


def check_rankable(attempts: list[Attempt]) -> None:
    """As the variants of one sweep are: whole, of the same seeds, and of one task."""
    first_runs = []
    for attempt in attempts:
        if attempt.seeds != attempts[0].seeds:
            raise Refusal(
                f"{attempt.folder} and {attempts[0].folder} have different seeds. `speedrun compare` takes any."
            )
        if attempt.outcomes.keys() != set(attempt.seeds):
            raise Refusal(f"{attempt.folder} has seeds yet to run. Go on with: {attempt.command()}")
        finished = [seed for seed in attempt.seeds if attempt.outcomes[seed] == "finished"]
        check_logs(attempt)
        first_runs += [run for seed in finished[:1] if (run := ended_run(attempt, seed))]
    for run in first_runs:
        check_one_task(run, first_runs[0], (*TASK_SETTINGS, *rules.BENCHMARK_SIZES, "data"))
    for attempt in attempts:
        # A longer run reads more shards, so those that both read are compared.
        data = (one.checksums[: len(one.shards) or 1] for one in (attempt, attempts[0]))
        if any(one != other for one, other in zip(*data, strict=False)):
            raise Refusal(f"{attempt.folder} and {attempts[0].folder} were run on different data.")


def length_of(attempt: Attempt) -> int:
    """The proxy stretches every recipe so that it is scored at the same step."""
    return attempt.scored_step if attempt.preset == PROXY else attempt.steps


def rank_variants(attempts: list[Attempt]) -> list[dict[str, Any]]:
    """Best first. The first attempt is the baseline; a variant with a run that failed comes last."""
    rows: list[dict[str, Any]] = []
    for attempt in attempts:
        runs = [ended_run(attempt, seed) for seed in attempt.seeds]
        scores = [None if run is None else run.loss_at(attempt.scored_step, attempt.scored_field) for run in runs]
        losses = [math.inf if loss is None else loss for loss in scores]
        baseline = rows[0]["losses"] if rows else losses
        mean, mean_interval = rules.mean_and_interval(losses)
        difference, interval = rules.paired_difference(losses, baseline)
        rows.append({
            "variant": attempt.recipe, "folder": str(attempt.folder), "baseline": not rows,
            "steps": attempt.steps, "same_length": length_of(attempt) == length_of(attempts[0]),
            "step": attempt.scored_step, "n": len(attempt.seeds), "mean": mean, "mean_interval": mean_interval,
            "difference": difference, "interval": interval, "seeds": attempt.seeds, "losses": losses,
            "failed": [seed for seed in attempt.seeds if attempt.outcomes.get(seed) != "finished"],
            "forked_after": attempt.branch and attempt.branch.step,
            **time_to_reach(runs, baseline, attempt.scored_field),
        })  # fmt: skip
    return sorted(rows, key=lambda row: (len(row["failed"]), row["mean"]))


def with_interval(value: float, interval: float | None, digits: int) -> str:
    return f"{value:.{digits}f}" + ("" if interval is None else f" ± {interval:.{digits}f}")


def difference_text(row: dict[str, Any]) -> str:
    difference, interval = row["difference"], row["interval"]
    if row["failed"]:
        return f"{len(row['failed'])} of {row['n']} runs failed"
    if row["baseline"] or math.isnan(difference):
        return "baseline" if row["baseline"] else "the baseline failed"
    if interval is None:
        return f"{difference:+.5f} (one seed)" + ("" if row["same_length"] else " *")
    return f"{difference:+.5f} ± {interval:.5f} {rules.judge(difference, interval) if row['same_length'] else '*'}"


def reach_text(row: dict[str, Any]) -> str:
    if row["steps_to_reach"] is None:
        return f"in {row['seeds_reaching']} of {row['n']} runs" if row["seeds_reaching"] else "never"
    steps, seconds = (
        with_interval(row[f"{name}_to_reach"], row[f"{name}_interval"], 1) for name in ("steps", "seconds")
    )
    return f"step {steps}, {seconds} s"


def ranking_text(rows: list[dict[str, Any]]) -> str:
    line = "{:>3} {:>5}  {:<17}  {:<27}  {:<32}  {}".format
    lines = [line("", "step", "mean loss", "less the baseline", "reaches the baseline's loss", "variant")]
    for place, row in enumerate(rows, start=1):
        mean = with_interval(row["mean"], row["mean_interval"], 5)
        lines.append(line(place, row["step"], mean, difference_text(row), reach_text(row), row["variant"]))
    note = (
        f"± is a 95% t-interval over {rows[0]['n']} seeds, paired for differences, and not widened for many variants."
    )
    [baseline] = [row for row in rows if row["baseline"]]
    if others := sorted({row["steps"] for row in rows if not row["same_length"]}):
        lines.append(
            f"* Its runs differ in length from the baseline's ({', '.join(map(str, others))} steps against "
            f"{baseline['steps']}), so its loss does not say which is better."
        )
    elif len({row["step"] for row in rows}) > 1:
        lines.append("The variants are scored at different steps. --set scored_at=None scores each at its last.")
    if forks := sorted({row["forked_after"] for row in rows if row["forked_after"]}):
        lines.append(
            f"Forked variants share the steps up to {' or '.join(map(str, forks))} with their baseline, "
            "so they show only what a change does from there on."
        )
    return printable("\n".join([*lines, note] if rows[0]["n"] > 1 else lines))
