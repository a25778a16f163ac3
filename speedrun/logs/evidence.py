"""Gather the runs of one result from files and folders: each run once, and none left out."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from speedrun.errors import Refusal
from speedrun.logs.reading import Run, read_runs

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
