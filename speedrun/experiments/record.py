"""Check an attempt against the rules, write it as a folder in upstream's layout, and add its row to the table."""

import re
import shutil
import tempfile
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import NamedTuple

from speedrun.disk import write_whole
from speedrun.errors import Refusal
from speedrun.experiments.attempt import DIFFERENCE, RECIPE_FOLDER, SCRIPT, Attempt, gather_whole, slug
from speedrun.logs import rules
from speedrun.logs.reading import NOT_THE_BENCHMARK, SEED_MARK
from speedrun.logs.reports import summary_line
from speedrun.logs.result import Result, score, some_of
from speedrun.logs.rules import TRACK_FOLDER

ROW = re.compile(r"\| *(\d+) *\| *(\d+)[^|]*\| *(\d\.\d+) *\(n *= *(\d+)\)([^|]*)\|")


class Row(NamedTuple):
    """A result, as far as the pairwise test needs it."""

    name: str
    step: int
    mean: float
    runs: int
    is_significant: bool = True


class Leaderboard:
    def __init__(self, clone: Path) -> None:
        self.path = clone / TRACK_FOLDER / "README.md"
        if not self.path.is_file():
            raise Refusal(
                f"{clone} is not a clone of modded-nanogpt: it has no {TRACK_FOLDER}/README.md. Give --upstream."
            )
        self.lines = self.path.read_bytes().decode().split("\n")
        first = next((at for at, line in enumerate(self.lines) if re.match(r"\| *# *\| *Steps", line)), None)
        if first is None:
            raise Refusal(f"{self.path} has no table of results that starts with `| # | Steps`.")
        self.end = next((at for at, line in enumerate(self.lines) if at > first and line[:1] != "|"), len(self.lines))
        table = self.lines[first : self.end]
        self.numbers = [int(found[1]) for line in table if (found := re.match(r"\| *(\d+) *\|", line))]
        self.rows = {
            int(found[1]): Row(f"#{found[1]}", int(found[2]), float(found[3]), int(found[4]), "✓" in found[5])
            for found in filter(None, map(ROW.match, table))
        }

    def number_for(self, wanted: int | None) -> int:
        if wanted in self.numbers:
            raise Refusal(f"{self.path} has a row {wanted} already. Leave out --number to take the next.")
        return wanted or max(self.numbers, default=0) + 1

    def row(self, number: int) -> Row:
        if number not in self.rows:
            raise Refusal(f"{self.path} has no row {number} with a mean and a number of runs.")
        return self.rows[number]

    def row_of(self, log: Path) -> Row | None:
        """The row that links to this log, or to a file in its record's own folder."""
        linked = {}
        for line in self.lines[: self.end]:
            if (found := ROW.match(line)) and (link := re.search(r"\[log\]\(([^)]+)\)", line)):
                path = (self.path.parent / link[1]).resolve()
                linked[path if path.parent.name == "results" else path.parent] = self.rows.get(int(found[1]))
        return next((linked[place] for place in (log.resolve(), *log.resolve().parents) if place in linked), None)

    def is_best(self, step: int) -> bool:
        return all(step < row.step for row in self.rows.values() if row.is_significant)

    def add(self, row: str) -> None:
        line_end = "\r" * self.lines[self.end - 1].endswith("\r")
        write_whole(self.path, "\n".join([*self.lines[: self.end], row + line_end, *self.lines[self.end :]]))


BENCHMARK_RESULTS = Path("track_3_optimization/results")
OTHER_RESULTS = Path("not_the_benchmark")
TABLE_HEAD = "| # | Steps | Evidence | Description | Date | Log | Contributors |\n| - | - | - | - | - | - | - |"

MODEL_CHECKED = "Before the first run, the script's model gave the benchmark's loss and gradients on a fixed problem."

RUN_SH = """#!/usr/bin/env bash
# Repeat every seed. Start it at the top of the checkout; the logs go to ./logs. RANKS sets the number of ranks.
set -euo pipefail
here=$(dirname "${{BASH_SOURCE[0]}}")
PATH=$PWD/.venv/bin:$PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
for seed in {seeds}; do
  sed -E "s/=[0-9]+(,  {mark})/=$seed\\1/" "$here/{script}" >"$work/{script}"
  torchrun --standalone --nproc_per_node="${{RANKS:-{ranks}}}" "$work/{script}"
done
"""


def markdown(text: str) -> str:
    """The text as one line that Markdown shows as it is, in a table too."""
    return re.sub(r"([\\`*_\[\]<>|$~&#!])", r"\\\1", " ".join(text.split()))


def checked_result(attempt: Attempt, step: int | None) -> Result:
    """One source, every planned seed to its end, and no other run."""
    if attempt.reproduction:
        raise Refusal(
            f"{attempt.folder} is a reproduction of {attempt.recipe}, and `submit` takes only a recipe's runs.\n"
            f"To report these runs, send {attempt.folder / 'seed-*.txt'} and what `{attempt.command()}` prints."
        )
    if attempt.branch:
        raise Refusal(
            f"the runs in {attempt.folder} are forks, and cannot be submitted. Run whole ones with `attempt`."
        )
    if failed := [f"seed {seed} {outcome}" for seed, outcome in attempt.outcomes.items() if outcome != "finished"]:
        raise Refusal(f"{some_of(failed)}, and no run may be left out of a result.")
    attempt.read_script()
    result = score(gather_whole([attempt.folder]), step, track=3)
    planned = {attempt.log(seed): seed for seed in attempt.seeds}
    for run in result.runs:
        if run.trial or planned.pop(run.path, -1) != run.seed:
            raise Refusal(f"{run.name} is not the log of a planned seed.")
        if run.fingerprint != attempt.fingerprint:
            raise Refusal(f"{run.name} does not start with the frozen script, {attempt.folder / SCRIPT}.")
        if run.last_step != attempt.steps or run.diverged:
            raise Refusal(f"{run.name} does not end well at step {attempt.steps}.")
    if planned:
        raise Refusal(f"{some_of(planned)} only repeats the losses of another seed.")
    return result


@dataclass(frozen=True)
class Record:
    attempt: Attempt
    result: Result
    name: str
    description: str
    authors: list[str]
    number: int | None
    day: date
    against: Row | None = None
    is_best: bool = False  # in the clone's table

    @property
    def departure(self) -> str | None:
        if "log_format" not in self.result.runs[0].settings:
            return self.result.departure or "its logs do not give their settings."
        return self.result.departure

    @property
    def place(self) -> Path:
        return (OTHER_RESULTS if self.departure else BENCHMARK_RESULTS) / f"{self.day:%Y%m%d}_{slug(self.name)}"

    def check(self, labelled: bool) -> None:
        if not slug(self.name):
            raise Refusal(f"--name {self.name!r} has no letter or digit to name the folder by.")
        if self.departure and not labelled:
            raise Refusal(
                f"this is not the benchmark: {self.departure}\nTo save it labelled as such, pass --not-benchmark."
            )
        if labelled and not self.departure:
            raise Refusal("these runs are on the benchmark. Leave out --not-benchmark.")
        if not self.departure and not self.result.significant:
            margin, earliest = rules.margin(self.result.losses, rules.TARGET), self.result.earliest_step
            hint = (
                f"It passes with --step {earliest}."
                if earliest
                else "`speedrun verify` says how many runs it may take."
            )
            raise Refusal(
                f"{summary_line(self.result)}: the margin is {margin:.5f}, below {rules.LEAST_MARGIN}.\n{hint}"
            )

    def row(self) -> str:
        """For upstream's table, in which links start from the track's folder."""
        evidence = f"{self.result.mean:.4f} (n={len(self.result.runs)})" + ("" if self.departure else "✓")
        label = f"**{NOT_THE_BENCHMARK}.** " if self.departure else ""
        log = Path(*self.place.parts[1:]) / self.attempt.log(self.attempt.seeds[0]).name
        steps = f"{self.result.step}{'(!)' * self.is_best}"
        cells = [self.number or "", steps, evidence, label + markdown(self.description or self.name)]
        cells += [f"{self.day:%Y/%m/%d}", f"[log]({log})", markdown(", ".join(self.authors))]
        return f"| {' | '.join(map(str, cells))} |"

    def comparison(self) -> str:
        """By upstream's pairwise test."""
        if (old := self.against) is None:
            return ""
        new = self.result
        statistic = rules.lead(new.losses, new.step, [old.mean] * old.runs, old.step)
        verdict = "significantly better" if statistic >= rules.LEAST_MARGIN else "not significantly better"
        return (
            f"Against {markdown(old.name)}, with {old.mean:.5f} (n={old.runs}) at step {old.step}: "
            f"(Δloss + 0.0045·Δsteps/100) / sqrt(1/n₁ + 1/n₂) = {statistic:.5f}, and the rule asks for "
            f"{rules.LEAST_MARGIN}. So this result is {verdict}."
        )

    def readme(self) -> str:
        attempt, result = self.attempt, self.result
        parts = [f"# {markdown(self.name)}"]
        if self.departure:
            parts.append(f"**{NOT_THE_BENCHMARK}:** {markdown(self.departure)}")
        parts += [markdown(self.description)] * bool(self.description)
        parts.append(f"Recipe: {markdown(attempt.recipe)}. {markdown(summary_line(result))}.")
        if not self.departure:
            margin = rules.margin(result.losses, rules.TARGET)
            parts.append(f"({rules.TARGET} − mean)·√n = {margin:.5f}, and the rule asks for {rules.LEAST_MARGIN}.")
        parts += [self.comparison()] * bool(self.against)
        parts.append("![Validation loss by step](plot.png)")
        rows = [f"| seed | loss at step {result.step} | hardware | starts |", "| - | - | - | - |"]
        runs = {run.seed: (run, loss) for run, loss in zip(result.runs, result.losses, strict=True)}
        for seed in attempt.seeds:
            run, loss = runs[seed]
            hardware = f"{run.hardware[1]} × {markdown(run.hardware[0])}" if run.hardware else ""
            rows.append(f"| [{seed}]({run.path.name}) | {loss:.5f} | {hardware} | {int(attempt.starts.get(seed, 1))} |")
        parts.append("\n".join(rows))
        first, *later = (len(seeds) for seeds in attempt.rounds)
        added = f", and {' and then '.join(map(str, later))} added afterwards" if later else ""
        parts.append(
            f"Seeds: {first} planned before the first run{added}. None is left out. A seed with more than one start "
            "was interrupted, crashed or lost its log. It began again, or its log says where it resumed. Apart from "
            f"its seed, each log starts with [{SCRIPT}]({SCRIPT}). `run.sh` repeats them all."
        )
        if (attempt.folder / RECIPE_FOLDER).is_dir():
            parts.append(
                f"[{RECIPE_FOLDER}/]({RECIPE_FOLDER}) holds the recipe as it was written. The script has it too."
            )
        if (attempt.folder / DIFFERENCE).is_file():
            parts.append(
                f"The script is `{rules.BASELINE.name}` with another optimizer. [{DIFFERENCE}]({DIFFERENCE}) shows all "
                "that differs. Outside the two open sections, each changed line has a comment that says why."
            )
        if (checked := result.runs[0].settings.get("benchmark_model")) != "False":
            parts.append(MODEL_CHECKED if checked == "True" else "The script's model was not checked.")
        if attempt.inputs:
            read = zip(attempt.inputs, attempt.checksums[-len(attempt.inputs) :], strict=True)
            files = ", ".join(f"{Path(name).name} (CRC-32 {checksum})" for name, checksum in read)
            parts.append(f"The script also reads files that are not in this folder: {markdown(files)}.")
        return "\n\n".join(parts) + "\n"

    def write(self, records: Path) -> Path:
        """The folder appears whole or not at all."""
        from speedrun.logs.plot import draw

        if (folder := records / self.place).exists():
            raise Refusal(f"{folder} exists already. Remove it or give another --name.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            (draft := Path(scratch, "record")).mkdir()
            for path in (self.attempt.folder / SCRIPT, *(run.path for run in self.result.runs)):
                shutil.copyfile(path, draft / path.name)
            if (self.attempt.folder / RECIPE_FOLDER).is_dir():
                no_caches = shutil.ignore_patterns("__pycache__", ".*")
                shutil.copytree(self.attempt.folder / RECIPE_FOLDER, draft / RECIPE_FOLDER, ignore=no_caches)
            if (self.attempt.folder / DIFFERENCE).is_file():
                shutil.copyfile(self.attempt.folder / DIFFERENCE, draft / DIFFERENCE)
            seeds = " ".join(map(str, self.attempt.seeds))
            (draft / "run.sh").write_text(
                RUN_SH.format(seeds=seeds, mark=SEED_MARK, script=SCRIPT, ranks=self.attempt.ranks)
            )
            (draft / "run.sh").chmod(0o755)
            (draft / "README.md").write_text(self.readme(), "utf-8")
            (draft / "row.md").write_text(f"{TABLE_HEAD}\n{self.row()}\n", "utf-8")
            draw([(self.name, self.result.runs)], draft / "plot.png", self.result.field, False, rules.TARGET)
            draft.rename(folder)
        return folder
