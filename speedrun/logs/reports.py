"""What `verify` and `compare` say, as figures and as text."""

import json
import math
from typing import Any, TypeAlias

from speedrun.errors import Refusal
from speedrun.logs import rules
from speedrun.logs.reading import Run
from speedrun.logs.result import Result, mean_seconds

Report: TypeAlias = dict[str, Any]

# Losses mean the same only if these do.
TASK_SETTINGS = ("preset", "vocab_size", "val_tokens", "seq_len")


def as_json(report: object) -> str:
    """JSON has no infinity, so the figures of a run that diverged are null."""
    return json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2)


def printable(text: str) -> str:
    """Text from a stranger's log or file name must not steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


def verdict(result: Result) -> Report:
    best_step = min(result.curve, key=lambda step: rules.mean(result.curve[step]), default=result.step)
    best = result.curve.get(best_step, result.losses)
    more = None if result.earliest_step is not None else rules.more_runs(best, result.target, result.track)
    machines = sorted({hardware for run in result.runs if (hardware := run.hardware)})
    can_drop_steps = result.significant and result.track == 3 and not result.departure
    world_sizes = sorted({ranks for _, ranks in machines})
    return {
        "step": result.step,
        "field": result.field,
        "n": len(result.losses),
        "mean": result.mean,
        "std": rules.spread(result.losses),
        "target": result.target,
        "track": result.track,
        "margin": rules.margin(result.losses, result.target),
        "p": rules.p_value(result.losses, result.target),
        "significant": result.significant,
        "earliest_step": result.earliest_step,
        "spare_steps": rules.spare_steps(result.losses, result.target) if can_drop_steps else None,
        "more_runs": more,
        "more_runs_step": best_step if more else None,
        "not_the_benchmark": result.departure,
        "seconds": mean_seconds(result.runs, result.step),
        "ms_per_step": result.ms_per_step,
        "gpu": " + ".join(dict.fromkeys(name for name, _ in machines)) or None,
        "world_size": world_sizes[0] if len(world_sizes) == 1 else world_sizes or None,
        "losses": result.losses,
        "counted": list(dict.fromkeys(str(run.path) for run in result.runs)),
        "set_aside": [aside._asdict() for aside in result.evidence.set_aside],
        "warnings": result.warnings,
    }


def summary_line(result: Result) -> str:
    deviation = rules.spread(result.losses)
    spread = "" if deviation is None else f", sd {deviation:.5f}"
    return f"{result.field} at step {result.step}: mean {result.mean:.6f}{spread}, n = {len(result.losses)}"


def notes(result: Result) -> list[str]:
    return [
        *(f"set aside {aside}" for aside in result.evidence.set_aside),
        *(f"note: {text}" for text in result.warnings),
    ]


def verdict_text(result: Result) -> str:
    report, target = verdict(result), f"{result.target:g}"
    if result.track == 3:
        test = f"({target} − mean)·√n = {report['margin']:.5f}, and the rule asks for {rules.LEAST_MARGIN}"
    elif report["p"] is None:
        test = "Track 1's t-test needs at least two finite losses that differ"
    else:
        test = f"Track 1's t-test against {target} gives p = {report['p']:.3g}, and asks for less than {rules.MOST_P}"
    if result.earliest_step is not None:
        outlook = f"The earliest step that passes is {result.earliest_step}."
        if spare := report["spare_steps"]:
            outlook += f" About {spare} step{'s' * (spare > 1)} could be dropped from {result.step}."
    elif more := report["more_runs"]:
        runs = f"{more} more run{'s' * (more > 1)}"
        outlook = f"No step passes. If the mean holds, about {runs} would do at step {report['more_runs_step']}."
    else:
        outlook = "No step passes" + (f", and the mean is not below {target}." if result.mean >= result.target else ".")
    lines = [*notes(result), summary_line(result)]
    if result.ms_per_step:
        machine = f" on {report['world_size']} × {report['gpu']}" if report["gpu"] else ""
        lines.append(f"{report['seconds']:.1f} s of training, {result.ms_per_step:.2f} ms a step{machine}")
    word = ("PASSES" if result.significant else "DOES NOT PASS") + " (off the benchmark)" * bool(result.departure)
    return printable("\n".join([*lines, f"{word}: {test}.", outlook]))


def check_one_task(new: Run, old: Run, keys: tuple[str, ...] = TASK_SETTINGS) -> None:
    one, other = new.settings, old.settings
    for key in keys:
        if key in one and key in other and one[key] != other[key]:
            found = f"{key} is {one[key]} in {new.name} and {other[key]} in {old.name}"
            raise Refusal(f"the losses cannot be compared: {found}.")


def check_comparable(new: Result, old: Result) -> None:
    if new.track != old.track:
        raise Refusal(f"the new result is of Track {new.track} and the old of Track {old.track}.")
    if bool(new.departure) != bool(old.departure):
        raise Refusal(f"only one of the two is on the benchmark: in the other, {new.departure or old.departure}")
    check_one_task(new.runs[0], old.runs[0])
    one, other = new.runs[0].settings, old.runs[0].settings
    if new.departure and one.get("data") != other.get("data"):
        new.warnings.append(f"the data is {one.get('data')} here and {other.get('data')} in the old result.")


def side(result: Result, other: Result) -> Report:
    reached = result.first_step_at(other.mean)
    return {key: value for key, value in verdict(result).items() if not key.startswith("more_runs")} | {
        "steps_to_other_loss": reached,
        "seconds_to_other_loss": None if reached is None else mean_seconds(result.runs, reached),
    }


def difference(new: Result, old: Result) -> Report:
    """In loss, by the runs' own spread. Results of the same seeds are paired."""
    ours, theirs = (dict(zip((run.seed for run in one.runs), one.losses, strict=True)) for one in (new, old))
    paired = ours.keys() == theirs.keys() and None not in ours and len(ours) == len(new.runs) == len(old.runs)
    if paired:
        gap, interval = rules.paired_difference(new.losses, [theirs[seed] for seed in ours])
    else:
        gap, interval = rules.unpaired_difference(new.losses, old.losses)
    return {"difference": gap, "interval": interval, "paired": paired}


def comparison(new: Result, old: Result) -> Report:
    check_comparable(new, old)
    statistic = rules.lead(new.losses, new.step, old.losses, old.step)
    significant = math.isfinite(new.mean) and statistic >= rules.LEAST_MARGIN
    sides = {"new": side(new, old), "old": side(old, new)}
    return {"statistic": statistic, "significant": significant, **difference(new, old), **sides}


def conclusion(report: Report, rule_holds: bool) -> list[str]:
    """The rule takes the spread of the benchmark's losses. Any other task is judged by its runs' own."""
    gap, interval = report["difference"], report["interval"]
    rule = f"the statistic is {report['statistic']:.6f}, and the rule asks for {rules.LEAST_MARGIN}"
    if interval is None:
        word, measured = "unclear", "an interval takes two finite runs on each side, with losses that differ"
    else:
        method = "paired by seed" if report["paired"] else "unpaired"
        word = rules.judge(gap, interval)
        measured = f"the new loss less the old is {gap:+.5f} ± {interval:.5f} (95%, {method})"
    if not rule_holds:
        return [f"By Track 3's constants, which do not hold here, {rule}.", f"{word.upper()}: {measured}."]
    verdict = "SIGNIFICANTLY BETTER" if report["significant"] else "NOT SIGNIFICANTLY BETTER"
    return [f"By the runs' own spread, {measured}."] * (interval is not None) + [f"{verdict}: {rule}."]


def comparison_text(new: Result, old: Result) -> str:
    report = comparison(new, old)
    lines = [*dict.fromkeys(notes(new) + notes(old)), f"new: {summary_line(new)}", f"old: {summary_line(old)}"]
    for name, other, loss in (("new", "old", old.mean), ("old", "new", new.mean)):
        step, seconds = report[name]["steps_to_other_loss"], report[name]["seconds_to_other_loss"]
        when = f" by step {step}" + (f", after {seconds:.1f} s" if seconds is not None else "")
        reaches, when = ("never reaches", "") if step is None else ("reaches", when)
        lines.append(f"The {name} {reaches} the {other}'s {loss:.5f}{when}.")
    return printable("\n".join([*lines, *conclusion(report, rule_holds=new.track == 3 and not new.departure)]))
