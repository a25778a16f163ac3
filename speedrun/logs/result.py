"""Gather the runs of one configuration, each once and none left out, and score them at one step."""

import math
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from speedrun.errors import Refusal
from speedrun.logs import rules
from speedrun.logs.figures import FIGURES_SUFFIX
from speedrun.logs.reading import NOT_THE_BENCHMARK, Run, read_runs

MANIFEST, WORK_FOLDER = "attempt.json", "work"  # in the folder of an attempt
# In a folder these are taken for what their names say. A README often quotes lines of a log.
NOT_LOGS = (
    ".py",
    ".diff",
    ".sh",
    ".md",
    ".json",
    ".ipynb",
    ".png",
    ".jpg",
    ".svg",
    ".pdf",
    ".pt",
    ".bin",
    ".safetensors",
)
# Runs that differ agree on a loss about once in 500, and never on this many.
TELLING_LOSSES = 3


class SetAside(NamedTuple):
    file: str
    why: str
    of: str | None = None

    def __str__(self) -> str:
        return f"{self.file}: {self.why}" + (f" of {self.of}" if self.of else "")


@dataclass
class Evidence:
    runs: list[Run] = field(default_factory=list)
    set_aside: list[SetAside] = field(default_factory=list)
    attempt_folders: list[Path] = field(default_factory=list)


def some_of(names: Iterable[object]) -> str:
    listed = [str(name) for name in names]
    return ", ".join(listed[:4]) + (f" and {len(listed) - 4} more" if len(listed) > 4 else "")


def files_in(folder: Path, evidence: Evidence) -> Iterator[Path]:
    if is_attempt := (folder / MANIFEST).exists():
        evidence.attempt_folders.append(folder)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = folder / entry.name
        if entry.name.endswith(FIGURES_SUFFIX):
            continue
        if entry.name.startswith("."):
            evidence.set_aside.append(SetAside(str(path), "hidden"))
        elif is_attempt and entry.name == WORK_FOLDER:
            evidence.set_aside.append(SetAside(str(path), "the attempt's console output and interrupted tries"))
        elif entry.is_dir() and not (entry.is_symlink() and folder.resolve().is_relative_to(path.resolve())):
            yield from files_in(path, evidence)
        elif path.suffix.lower() in NOT_LOGS or not entry.is_file():
            evidence.set_aside.append(SetAside(str(path), "not a log"))
        else:
            yield path


def is_copy(part: Run, whole: Run) -> bool:
    """Whether `whole` holds all that `part` does. With few losses to go by, the times must agree too."""
    twins = [(one, whole.validations.get(step)) for step, one in part.validations.items() if step]
    if not all(other and one.losses.items() <= other.losses.items() for one, other in twins):
        return False
    if sum(math.inf not in one.losses.values() for one, _ in twins) >= TELLING_LOSSES:
        return True
    seeds_differ = part.path != whole.path and len({part.seed, whole.seed} - {None}) > 1
    return all(other and one.seconds == other.seconds for one, other in twins) and not seeds_differ


def drop_copies(runs: list[Run], evidence: Evidence) -> None:
    """Of copies, the fullest is counted. Runs are looked up by their rarest loss, which keeps this linear."""
    holders: dict[tuple[object, ...], list[Run]] = defaultdict(list)
    originals = {}
    for run in sorted(runs, key=lambda run: (-len(run.validations), not run.fingerprint, run.path.suffix != ".txt")):
        marks = [(run.planned, step, *min(one.losses.items())) for step, one in run.validations.items() if step]
        rarest = min((holders[mark] for mark in marks), key=len, default=[])
        if original := next((other for other in rarest if is_copy(run, other)), None):
            originals[run] = original
        else:
            for mark in marks:
                holders[mark].append(run)
    evidence.runs = [run for run in runs if run not in originals]
    by_file = defaultdict(list)
    for run in evidence.runs:
        by_file[run.path].append(run)
    for trials in by_file.values():
        for number, run in enumerate(trials, start=1):
            run.trial = number if len(trials) > 1 else None
    copies = {run.path: original for run, original in originals.items() if run.path != original.path}
    for path, original in sorted(copies.items()):
        evidence.set_aside.append(
            SetAside(f"part of {path}" if path in by_file else str(path), "duplicate", str(original.path))
        )


def gather(paths: Iterable[Path]) -> Evidence:
    evidence, runs, paths = Evidence(), [], list(paths)
    for given in paths:
        if not given.exists():
            raise Refusal(f"{given} does not exist.")
    files = [file for given in paths for file in (files_in(given, evidence) if given.is_dir() else [given])]
    for path in {os.path.realpath(file): file for file in files}.values():
        if found := read_runs(path):
            runs += found
        else:
            evidence.set_aside.append(SetAside(str(path), "not a log"))
    drop_copies(runs, evidence)
    if not evidence.runs and not evidence.attempt_folders:
        raise Refusal(f"there is no log in {some_of(paths)}: no line is like `step:125/3250 val_loss:4.58616`.")
    return evidence


def without_seed(run: Run) -> tuple[str, str]:
    """What the runs of one configuration have in common."""
    settings = {key: value for key, value in run.settings.items() if "seed" not in key.lower()}
    return run.fingerprint, repr(sorted(settings.items()))


def check_one_configuration(runs: list[Run]) -> list[str]:
    """Refuse runs that are surely not of one configuration, and return warnings about those that may not be."""
    lengths = {run.planned: run for run in runs if run.planned}
    if len(lengths) > 1:
        examples = some_of(f"{planned} in {run.name}" for planned, run in lengths.items())
        raise Refusal(f"the planned steps differ, so these are not runs of one configuration: {examples}.")
    warnings, identities = [], [(run, *without_seed(run)) for run in runs]
    sources = {source: run for run, source, _ in identities if run.fingerprint}
    settings = {said: run for run, _, said in identities if run.settings}
    for kinds, what in ((settings, "settings"), (sources, "source")):
        if len(kinds) > 1:
            one, other, *_ = kinds.values()
            keys = [key for key in one.settings | other.settings if one.settings.get(key) != other.settings.get(key)]
            detail = f" ({some_of(key for key in keys if 'seed' not in key.lower())})" if kinds is settings else ""
            difference = f"{one.name} and {other.name} differ in their {what}{detail}"
            # Upstream's own table pools such runs, but ours differ in nothing but the seed unless someone meant it.
            if any("log_format" in run.settings for run in kinds.values()):
                raise Refusal(f"{difference}, so they are not runs of one configuration.")
            warnings.append(f"{difference}, and are pooled all the same.")
    return warnings


def loss_fields(runs: Iterable[Run]) -> list[str]:
    return sorted({name for run in runs for one in run.validations.values() for name in one.losses})


def loss_curve(runs: list[Run], field: str) -> dict[int, list[float]]:
    """Every run's loss, at each step that all of them have."""
    curve = {}
    for step in sorted(max(runs, key=lambda run: (not run.diverged, run.last_step)).validations):
        losses = [loss for run in runs if (loss := run.loss_at(step, field)) is not None]
        if len(losses) == len(runs):
            curve[step] = losses
    return curve


def mean_seconds(runs: list[Run], step: int) -> float | None:
    times = [one.seconds for run in runs if (one := run.validations.get(step)) and one.seconds is not None]
    return rules.mean(times) if times else None


@dataclass
class Result:
    evidence: Evidence
    field: str
    step: int
    target: float
    track: int
    warnings: list[str]

    @property
    def runs(self) -> list[Run]:
        return self.evidence.runs

    @cached_property
    def curve(self) -> dict[int, list[float]]:
        return loss_curve(self.runs, self.field)

    @cached_property
    def losses(self) -> list[float]:
        return [loss for run in self.runs if (loss := run.loss_at(self.step, self.field)) is not None]

    def check_step(self) -> None:
        if lacking := [run for run in self.runs if run.loss_at(self.step, self.field) is None]:
            ends = some_of(
                f"{run.name} (ends at {run.last_step})" if run.last_step < self.step else run.name for run in lacking
            )
            nearest = sorted(sorted(self.curve, key=lambda step: abs(step - self.step))[:2])
            hint = f" The nearest steps that all runs have: {some_of(nearest)}." if any(nearest) else ""
            raise Refusal(
                f"{len(lacking)} of {len(self.runs)} runs have no {self.field} at step {self.step}: {ends}.\n"
                f"No run may be left out, and losses are not interpolated.{hint}"
            )

    @property
    def mean(self) -> float:
        return rules.mean(self.losses)

    @property
    def significant(self) -> bool:
        return rules.passes(self.losses, self.target, self.track)

    @cached_property
    def earliest_step(self) -> int | None:
        return next(
            (step for step, losses in self.curve.items() if rules.passes(losses, self.target, self.track)), None
        )

    @property
    def departure(self) -> str | None:
        return next((run.departure for run in self.runs if run.departure), None)

    @property
    def ms_per_step(self) -> float | None:
        times = [one.seconds for run in self.runs if (one := run.validations.get(self.step)) and one.seconds]
        return 1000 * statistics.median(times) / self.step if times and self.step else None

    def first_step_at(self, loss: float) -> int | None:
        """The first validation at which the mean has come down to `loss`."""
        reached = (step for step, losses in self.curve.items() if rules.mean(losses) <= loss + 1e-12)
        return next(reached, None) if math.isfinite(loss) else None


def usual_step(runs: list[Run], field: str) -> int:
    """The scored step that our logs name; otherwise the last that all runs have."""
    if isinstance(scored := runs[0].settings.get("scored_step"), int):
        return scored
    if all(run.diverged for run in runs):
        return runs[0].planned or 0
    return max(loss_curve(runs, field), default=0) or max(run.last_step for run in runs) or runs[0].planned or 1


def cautions(result: Result) -> list[str]:
    runs, latest = result.runs, max(run.last_step for run in result.runs)
    others = [name for name in loss_fields(runs[:1]) if name != result.field]
    found: dict[str, Sequence[object]] = {
        "diverged": [run.name for run in runs if run.diverged],
        f"ended before step {latest}": [run.name for run in runs if run.last_step < latest and not run.diverged],
        "validated twice at this step, so the later counts": [
            run.name for run in runs if result.step in run.revalidated
        ],
        "seeds that were run more than once": [
            seed for seed, count in Counter(run.seed for run in runs).items() if count > 1 and seed is not None
        ],
        "resumed, so that not all steps are from the script in the log": [
            f"{run.name} {how}" for run in runs for how in run.other_code
        ],
        "other losses in the logs": others,
    }
    warnings = [f"{what}: {some_of(names)}." for what, names in found.items() if names]
    return [f"{NOT_THE_BENCHMARK}: {result.departure}", *warnings] if result.departure else warnings


def score(
    evidence: Evidence,
    step: int | None = None,
    field: str = "val_loss",
    target: float = rules.TARGET,
    track: int | None = None,
) -> Result:
    runs = evidence.runs
    warnings = check_one_configuration(runs)
    if not any(field in one.losses for run in runs for one in run.validations.values()) and (
        known := loss_fields(runs)
    ):
        raise Refusal(f"the logs have no {field}. They have {', '.join(known)}.")
    track = track or (1 if any(run.in_milliseconds for run in runs) else 3)
    result = Result(evidence, field, usual_step(runs, field) if step is None else step, target, track, warnings)
    latest = max(run.last_step for run in runs)
    stopped_short = any(run.last_step < latest and not run.diverged for run in runs)
    if step is None and stopped_short and result.earliest_step is None and "scored_step" not in runs[0].settings:
        result.step = latest  # with no step that passes, the news is that a run is missing from here on
    result.check_step()
    warnings += cautions(result)
    return result
