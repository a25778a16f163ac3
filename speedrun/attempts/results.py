"""Read an attempt's logs, and check that they are those that its runs wrote: none is missing, and none is edited."""

import zlib
from pathlib import Path

from speedrun.attempts.folder import Attempt
from speedrun.logs.reading import Run, read_runs
from speedrun.refusal import Refusal


def read_run(log: Path | None) -> Run | None:
    return next(iter(read_runs(log)), None) if log is not None and log.exists() else None


def ended_run(attempt: Attempt, seed: int) -> Run | None:
    """None if the seed crashed or has yet to run."""
    return read_run(attempt.log(seed)) if attempt.outcomes.get(seed) in ("finished", "diverged") else None


def results_checksum(runs: list[Run]) -> str:
    """Of what a log says, so that other line ends or another encoding do not change it."""
    said = [(run.seed, run.settings, [(step, *one) for step, one in run.validations.items()]) for run in runs]
    return f"{zlib.crc32(repr(said).encode()):08x}"


def is_edited(attempt: Attempt, seed: int) -> bool:
    runs = read_runs(attempt.log(seed))
    if seed in attempt.results:
        return results_checksum(runs) != attempt.results[seed]
    # Format 1 has no checksums, but the console output of the run has its losses too.
    console = attempt.try_folder(seed) / "console.out"
    shown = read_runs(console) if console.exists() else []
    return bool(shown) and [run.validations for run in runs] != [run.validations for run in shown]


def lost_seeds(attempt: Attempt) -> list[int]:
    return [
        seed for seed, outcome in attempt.outcomes.items() if outcome == "finished" and not attempt.log(seed).exists()
    ]


def check_logs(attempt: Attempt) -> None:
    if lost := lost_seeds(attempt):
        raise Refusal(
            f"{attempt.folder} has no log of seed {lost[0]}: {attempt.log(lost[0])} is missing.\n"
            f"No run may be left out. Put it back, or run that seed again with: {attempt.command()} --retry-crashed"
        )
    for seed, outcome in attempt.outcomes.items():
        if outcome != "crashed" and attempt.log(seed).exists() and is_edited(attempt, seed):
            raise Refusal(
                f"{attempt.log(seed)} has been edited since its run ended.\n"
                f"Put it back, or delete it and run that seed again with: {attempt.command()} --retry-crashed"
            )
