"""The runs of one configuration, scored at one step."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from speedrun.errors import Refusal
from speedrun.logs import rules
from speedrun.logs.evidence import Evidence, check_one_configuration, some_of
from speedrun.logs.reading import NOT_THE_BENCHMARK, Run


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
