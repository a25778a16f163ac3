"""The variants of a sweep, and their ranking over shared seeds."""

import math
import re
import zlib
from itertools import product
from typing import Any

from optimizers import Recipe, Stage
from optimizers.keys import list_entries
from speedrun.attempts.folder import Attempt, slug
from speedrun.attempts.tries import scored_loss
from speedrun.logs import rules
from speedrun.refusal import Refusal

MOST_VARIANTS = 256


def split_values(text: str) -> list[str]:
    """At the commas that are outside brackets."""
    values, depth = [""], 0
    for letter in text:
        depth += (letter in "([{") - (letter in ")]}")
        if letter == "," and not depth:
            values.append("")
        else:
            values[-1] += letter
    return [value.strip() for value in values if value.strip()]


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


def ablations(recipe: Recipe, named: list[str]) -> list[tuple[str, ...]]:
    """Each named stage left out in turn or, with none named, each stage of the hidden matrices."""
    stages = [entry for entry in list_entries(recipe) if isinstance(entry.value, Stage)]
    hidden = [f"hidden.{entry.name}" for entry in stages if entry.group.partition(".")[0] == "hidden"]
    return [(f"{key}=off",) for key in dict.fromkeys(named or hidden or [entry.name for entry in stages])]


def variant_folder(name: str) -> str:
    readable = slug(name.replace("*=", "=x"))
    return readable if re.fullmatch(r"[\w.= -]{1,60}", name) else f"{readable}-{zlib.crc32(name.encode()):08x}"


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
        })  # fmt: skip
    return sorted(rows, key=lambda row: (len(row["failed"]), row["mean"]))


def ranking_text(rows: list[dict[str, Any]]) -> str:
    lines = [f"{'':>3} {'step':>5} {'mean loss':>9}  {'less the baseline':<30}  variant"]
    for place, row in enumerate(rows, start=1):
        difference, interval = row["difference"], row["interval"]
        if row["failed"]:
            against = f"{len(row['failed'])} of {row['n']} runs failed"
        elif row["baseline"] or math.isnan(difference):
            against = "baseline" if row["baseline"] else "the baseline failed"
        elif interval is None:
            against = f"{difference:+.5f} (one seed)"
        else:
            word = "unclear" if abs(difference) <= interval else "better" if difference < 0 else "worse"
            against = f"{difference:+.5f} ± {interval:.5f} {word}"
        lines.append(f"{place:>3} {row['step']:>5} {row['mean']:>9.5f}  {against:<30}  {row['variant']}")
    note = f"± is a 95% t-interval, paired over {rows[0]['n']} seeds and not widened for the number of variants."
    return "\n".join([*lines, note] if rows[0]["n"] > 1 else lines)
