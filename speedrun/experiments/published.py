"""The published result of a script: its logs, its scored step, its settings, and whether new runs agree with it."""

import ast
import math
import re
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

from speedrun.errors import Refusal
from speedrun.experiments.attempt import Attempt, ended_run
from speedrun.experiments.record import Leaderboard, Row
from speedrun.experiments.script_options import as_options, is_number, is_secret, settings_of
from speedrun.logs import rules
from speedrun.logs.reading import LOG_SEPARATOR, RUNNING, SETTING, Run, fingerprint, read_runs, read_text
from speedrun.logs.reports import summary_line
from speedrun.logs.result import Evidence, Result, gather, loss_fields, score, some_of, usual_step
from speedrun.logs.script import read_script
from speedrun.logs.script_values import Launch

PUBLISHED_FOLDER = "published"  # in the attempt's work folder, so that `verify` does not count these logs
# Such a setting says where or when a run was made, and not what it computed.
INCIDENTAL = re.compile(
    r"(^|_)(seed|dir|path|file|logfile|prefix|checkpoint|timestamp|progress|trials?|device|gpu|host|pid)(_|$)"
    r"|world_size",
    re.IGNORECASE,
)
ALLOW = "To run it all the same, add --allow-differences."
Z_95 = 1.96


def printed_settings(run: Run) -> dict[str, str]:
    """Each `key=value` of the header. Later lines count only if they look like settings, not results."""
    lines = run.header if run.validations else run.header[:-1]  # the last may be half written
    end = max((at for at, line in enumerate(lines) if line.startswith(LOG_SEPARATOR)), default=0)
    found = defaultdict(list)
    for at, line in enumerate(lines):
        if (at < end or line.startswith(("Using ", "Settings: "))) and not RUNNING.search(line):
            for key, value in SETTING.findall(line):
                found[key].append(value.rstrip(",."))
    return {key: " ".join(values) for key, values in found.items() if not INCIDENTAL.search(key)}


def siblings(source: Path) -> tuple[list[Path], list[Path]]:
    """The logs in this file's folder that have its script and one set of settings; and the other logs there."""
    firsts: dict[Path, Run] = {}
    suffixes = {".txt", ".log", source.suffix} - {".py"}
    for path in [source, *(one for one in sorted(source.parent.glob("[!.]*")) if one.suffix in suffixes)]:
        with suppress(Refusal, OSError):  # such as a file that is too large for a log
            if (runs := read_runs(path)) and runs[0].validations:
                firsts[path] = runs[0]
    kinds = {path: (run.fingerprint, run.planned, printed_settings(run)) for path, run in firsts.items()}
    script = fingerprint(read_script(source))
    wanted = kinds.get(source) or next((kind for kind in kinds.values() if kind[0] == script), None)
    like = [path for path, kind in kinds.items() if kind == wanted]
    return like, [path for path in kinds if path not in like]


def table_row(source: Path) -> Row | None:
    """Of upstream's table, if the file is in a clone."""
    for clone in source.resolve().parents:
        with suppress(Refusal):
            return Leaderboard(clone).row_of(source)
    return None


def scoring(runs: list[Run], row: Row | None, is_benchmark: bool) -> tuple[int, str]:
    """The step and the loss that a record claims: as its table or logs say, or the earliest that passes the rule."""
    fields = sorted(loss_fields(runs), key=lambda name: name != "val_loss")
    if "scored_step" in runs[0].settings:
        return usual_step(runs, "val_loss"), "val_loss"
    passing = {
        name: Result(Evidence(runs), name, 0, rules.TARGET, 3, []).earliest_step if is_benchmark else None
        for name in fields
    }
    field = min(fields, key=lambda name: passing[name] or math.inf)
    return row.step if row else passing[field] or max(run.last_step for run in runs), field


def printed_values(launch: Launch, run: Run) -> list[tuple[ast.expr, str]]:
    """Each expression that the script prints before it trains, with the text that this run's log has for it."""
    found = [(launch.script.length, str(run.planned))] if launch.script.length and run.planned else []
    for node in launch.script.nodes:
        if isinstance(node, ast.JoinedStr) and isinstance(launch.script.parents[node], ast.Call):
            fixed = [str(part.value) if isinstance(part, ast.Constant) else None for part in node.values]
            if "=" not in "".join(filter(None, fixed)):
                continue
            parts = (r"(\[.*?\]|\S*)" if text is None else re.escape(text) for text in fixed)
            pattern = re.compile("".join(parts) + r"\s*")
            if said := next(filter(None, map(pattern.fullmatch, run.header)), None):
                fields = [part for part in node.values if isinstance(part, ast.FormattedValue)]
                found += zip(fields, said.groups(), strict=True)
    return found


def variables_behind(launch: Launch, node: ast.expr) -> list[str]:
    """The nearest first."""
    settings = settings_of(launch.script)
    names = [way.name for way in launch.inputs(node) if way.kind == "variable" and way.name in settings]
    return [] if any(map(INCIDENTAL.search, names)) else names


def variable_behind(launch: Launch, node: ast.expr) -> str | None:
    return next(iter(variables_behind(launch, node)), None)


def unprinted_variables(launch: Launch, run: Run) -> list[str]:
    """The unset variables of which this run's log says nothing."""
    printed = {variable_behind(launch, node) for node, _ in printed_values(launch, run)}
    unset = [name for name in settings_of(launch.script) if name not in launch.variables]
    return [name for name in unset if name not in printed and not INCIDENTAL.search(name)]


def is_shown_as(launch: Launch, node: ast.expr, text: str) -> bool | None:
    """None if only a run could tell."""
    return None if (value := launch.known(node)) is None else str(value) == text


def published_variables(launch: Launch, run: Run) -> dict[str, str]:
    """Values for unset variables that make the script print what this run's log has."""
    found: dict[str, str] = {}
    order, unprinted = list(launch.script.variables), unprinted_variables(launch, run)
    shown = [(name, *pair) for pair in printed_values(launch, run) if (name := variable_behind(launch, pair[0]))]
    # One variable's default may be another's value, so they are settled in the order that the script reads them.
    for name, node, text in sorted(shown, key=lambda one: order.index(one[0])):
        known = {**launch.variables, **found}
        if name in known or is_shown_as(replace(launch, variables=known), node, text) is not False:
            continue
        # If the default is a variable that is not printed, then setting that one explains both.
        names = [*(one for one in variables_behind(launch, node) if one in unprinted and one not in found), name]
        for one, value in product(names, ({"True": "1", "False": "0"}.get(text, text), text)):
            if not is_secret(one, value) and is_shown_as(replace(launch, variables=known | {one: value}), node, text):
                found[one] = value
                break
    return found


def check_printed(launch: Launch, run: Run) -> None:
    """Before any run: refuse what the script would print differently."""
    wrong = {}
    for node, text in printed_values(launch, run):
        name = "the number of steps" if node is launch.script.length else variable_behind(launch, node)
        if name and is_shown_as(launch, node, text) is False:
            wrong[name] = f"{name} would be {launch.known(node)}, and is {text} there"
    if wrong:
        raise Refusal(f"these are not the settings of {run.path}: {'; '.join(wrong.values())}.\n{ALLOW}")


def check_readme(launch: Launch, run: Run) -> None:
    """A log need not print its settings. Then the record's README may be the only place that has them."""
    if not (readme := run.path.with_name("README.md")).is_file():
        return
    unprinted, wanted = unprinted_variables(launch, run), {}
    for name, text in dict(re.findall(r"(?<![\w-])([A-Z]\w*)=([\w.+-]*\w)", read_text(readme))).items():
        if name in unprinted:
            default = str(launch.known(launch.script.variables[name].default))
            if not (float(default) == float(text) if is_number(default) and is_number(text) else default == text):
                wanted[name] = text
    if wanted:
        raise Refusal(
            f"{readme} sets variables that are unset here, and that the log does not print. Read it, and then add:\n"
            f"  {as_options(wanted)}\n{ALLOW}"
        )


def keep_published(attempt: Attempt, runs: list[Run]) -> None:
    """Copies, so that the attempt can go on where the originals are not."""
    folder = attempt.work_folder / PUBLISHED_FOLDER
    shutil.rmtree(draft := folder.with_name(f".{PUBLISHED_FOLDER}"), ignore_errors=True)
    draft.mkdir(parents=True)
    for number, path in enumerate(dict.fromkeys(run.path for run in runs)):
        shutil.copyfile(path, draft / f"{number:03}-{path.stem[:100]}.txt")
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)


def published_runs(attempt: Attempt) -> list[Run]:
    folder = attempt.work_folder / PUBLISHED_FOLDER
    return read_published(folder.absolute(), folder.stat().st_ctime_ns) if any(folder.glob("*")) else []


@cache
def read_published(folder: Path, version: int) -> list[Run]:
    return gather([folder]).runs


def differences(run: Run, published: list[Run]) -> list[str]:
    """In length, and in the settings on which all the published runs agree."""
    found = []
    if run.planned and published and run.planned != published[0].planned:
        found.append(f"the number of steps is {run.planned}, not {published[0].planned}")
    theirs = [printed_settings(one) for one in published]
    for key, value in printed_settings(run).items():
        if len(values := {one[key] for one in theirs if key in one}) == 1 and value not in values:
            found.append(f"{key} is {value}, not {values.pop()}")
    return found


def check_like_published(attempt: Attempt, run: Run) -> None:
    assert attempt.reproduction
    if not attempt.reproduction.allows_differences and (found := differences(run, published_runs(attempt))):
        raise Refusal(
            f"{run.path} does not have the published settings, so the runs have stopped: {'; '.join(found)}.\n"
            f"Give other options and a new --out, or go on with: {attempt.command()} --allow-differences"
        )


def check_scored(attempt: Attempt) -> None:
    """Each finished run has the published settings, and the loss that is to be compared."""
    for seed, outcome in attempt.outcomes.items():
        if outcome == "finished" and (run := ended_run(attempt, seed)):
            check_like_published(attempt, run)
            if run.loss_at(attempt.scored_step, attempt.scored_field) is None:
                raise Refusal(
                    f"{run.path} has no {attempt.scored_field} at step {attempt.scored_step}. It has "
                    f"{some_of(loss_fields([run]))}, and ends at step {run.last_step}.\n"
                    f"Go on with: {attempt.command()} --step S --field F"
                )


def agreement(new: Result, old: Result, is_benchmark: bool) -> tuple[list[str], bool]:
    """The lines that compare the two means, and whether the means disagree."""
    gap, interval = rules.pooled_difference(new.losses, old.losses)
    how = "95%, by the runs' own spread"
    if not math.isfinite(gap):
        return ["DOES NOT AGREE: a run diverged."], True
    if interval is None and is_benchmark:
        interval, how = Z_95 * rules.SIGMA * math.sqrt(2), f"95%, by the benchmark's σ = {rules.SIGMA}"
    if sorted(new.losses) == sorted(old.losses):
        return ["AGREES: the losses are the published ones, digit for digit."], False
    if interval is None:
        return [f"UNCLEAR: the new loss less the published is {gap:+.5f}. An interval takes a second run."], False
    measured = f"the new mean less the published is {gap:+.5f} ± {interval:.5f} ({how})."
    if abs(gap) > interval:
        word = "higher" if gap > 0 else "lower"
        return [f"DOES NOT AGREE: {measured}", f"The new loss is {word} by more than the seeds explain."], True
    hidden = abs(gap) + interval
    steps = f", which is worth about {hidden / rules.LOSS_PER_STEP:.0f} steps" if is_benchmark else ""
    return [f"AGREES: {measured}", f"These runs cannot rule out a difference of up to {hidden:.5f}{steps}."], False


def comparison(attempt: Attempt, evidence: Evidence) -> tuple[list[str], bool]:
    """What `reproduce` ends with, and whether the results disagree."""
    assert attempt.reproduction
    is_benchmark, published = attempt.reproduction.is_benchmark, published_runs(attempt)
    new = score(evidence, attempt.scored_step or None, attempt.scored_field, track=3)
    lines = [f"new:       {summary_line(new)}"]
    if not published:
        return [*lines, "There is no published log to compare with. --published PATH names some."], False
    old = score(Evidence(published), new.step, new.field, track=3)
    lines += [f"published: {summary_line(old)}", *filter(None, [attempt.reproduction.table_row])]
    if found := dict.fromkeys(one for run in new.runs for one in differences(run, published)):
        lines.append(f"NOT THE PUBLISHED SETTINGS: {'; '.join(found)}.")
    verdict, disagrees = agreement(new, old, is_benchmark)
    return lines + verdict, disagrees
