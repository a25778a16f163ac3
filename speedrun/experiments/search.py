"""The command `search`: trials of one seed that Optuna chooses, and then the best few on fresh seeds."""

import json
import math
import shlex
import sys
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from optimizers import RecipeError
from speedrun.bundle.checks import one_examiner
from speedrun.disk import locked, write_whole
from speedrun.errors import Refusal
from speedrun.experiments.attempt import Attempt, ended_run
from speedrun.experiments.commands import cluster_of, given_run_options, ranks_of, run_to_the_end, variant_config, watch
from speedrun.experiments.forking import plan_branch, plan_trunk
from speedrun.experiments.freezing import describe, freeze
from speedrun.experiments.pictures import draw_search
from speedrun.experiments.runner import MOST_CRASHES, Machine, scored_loss
from speedrun.experiments.space import Point, changes_at, next_points, read_space
from speedrun.experiments.sweep import rank_variants, ranking_text, variant_folder, with_interval
from speedrun.logs import rules
from speedrun.logs.reports import as_json, printable
from speedrun.logs.result import MANIFEST
from speedrun.run.config import Config

SEARCH_FORMAT, SEARCH_FILE, PICTURE = 1, "search.json", "search.png"
HOPELESS_LAG = 4  # a trial ends if it is behind where the baseline was after a quarter as many steps
RECORD_SEEDS = 8


class Search:
    """All that can be refused is refused here, before any run."""

    def __init__(self, options: Namespace) -> None:
        self.options, self.axes, self.seed = options, read_space(options.space), options.first_seed or 0
        if self.seed + options.seeds + RECORD_SEEDS >= 2**32:
            raise Refusal(f"seeds are below {2**32}. Lower --first-seed.")
        self.cluster, self.base = cluster_of(options), self.config_at({})
        ends = [self.config_at({axis.key: value}) for axis in self.axes for value in axis.values]
        self.loss_per_step = options.loss_per_step or (0 if self.base.departure() else rules.LOSS_PER_STEP)
        if not self.loss_per_step and any(end.scored_step != self.base.scored_step for end in ends):
            raise Refusal(
                "the space changes the number of steps, and more steps always give a lower loss.\n"
                f"Say what a step is worth with --loss-per-step X. On the benchmark it is {rules.LOSS_PER_STEP:g}."
            )
        self.draft = describe(self.base, options.out / "baseline", ranks_of(options))
        if options.fork_at:
            plan_trunk(self.draft.attempt, self.base, ends, options.fork_at, seeds=1)
        given = {"recipe": self.base.recipe_name, "script": self.draft.attempt.fingerprint, "first seed": self.seed}
        self.given = given | {"space": [vars(axis) for axis in self.axes], "step of the fork": options.fork_at}
        self.points: list[Point] = []

    def config_at(self, point: Point) -> Config:
        return variant_config(self.options, self.options.recipe, changes_at(point))

    def read(self) -> None:
        if not (path := self.options.out / SEARCH_FILE).exists():
            if held := next(self.options.out.glob("[!.]*"), None):
                raise Refusal(f"{self.options.out} holds {held.name} and is not a search. Give a new or empty --out.")
            return
        try:
            if (saved := json.loads(path.read_bytes()))["format"] != SEARCH_FORMAT:
                raise Refusal(f"{path} has format {saved['format']}; this release reads format {SEARCH_FORMAT}.")
            odd = [key for key, value in json.loads(json.dumps(self.given)).items() if saved["given"][key] != value]
            self.points = [{axis.key: point[axis.key] for axis in self.axes} for point in saved["trials"] if not odd]
        except (ValueError, KeyError, TypeError) as error:
            raise Refusal(f"{path} is not as `speedrun search` wrote it ({error!r}).") from None
        if odd:
            raise Refusal(f"{path} is of a search with another {odd[0]}. Repeat its options, or give a new --out.")

    def save(self) -> None:
        saved = {"format": SEARCH_FORMAT, "given": self.given, "trials": self.points}
        write_whole(self.options.out / SEARCH_FILE, json.dumps(saved, indent=1) + "\n")

    def trial(self, number: int, baseline: Attempt) -> Attempt | None:
        """None if the recipe refuses this point, although it takes each end of each axis."""
        if (folder := self.options.out / f"trial-{number:03d}").joinpath(MANIFEST).exists():
            (found := Attempt.open(folder)).ranks = baseline.ranks
            return found
        try:
            draft = describe(config := self.config_at(self.points[number]), folder, baseline.ranks)
            if self.options.fork_at:
                plan_branch(draft.attempt, config, baseline, self.base, self.options.fork_at)
        except (RecipeError, Refusal) as refusal:
            print(f"Trial {number} is refused, and counts as failed: {refusal}", file=sys.stderr)
            return None
        if run := ended_run(baseline, self.seed):
            curve = [(step, one.losses["val_loss"]) for step, one in run.validations.items() if step]
            draft.attempt.ceilings = {HOPELESS_LAG * step: loss for step, loss in curve}
        return freeze(draft, 1, self.seed)

    def score(self, attempt: Attempt | None, seed: int) -> float:
        """The loss, plus what the steps beyond the baseline's are worth."""
        if attempt is None or (loss := scored_loss(attempt, seed)) is None:
            return math.inf
        return loss + self.loss_per_step * (attempt.scored_step - self.base.scored_step)

    def run(self, attempts: list[Attempt], retry_crashed: bool) -> None:
        watch(attempts, self.options)
        run_to_the_end(attempts, retry_crashed, self.cluster)

    def run_trials(self) -> tuple[float, list[float]]:
        """In rounds of as many as can run side by side. It gives the baseline's score and each trial's."""
        self.save()
        baseline = freeze(self.draft, 1, self.seed)
        trials = [self.trial(number, baseline) for number in range(len(self.points))]
        room, retries = (self.cluster or Machine(baseline, sys.maxsize)).at_once, self.options.retry_crashed
        scores: list[float] = []
        while True:
            if unscored := trials[len(scores) :]:
                self.run([baseline, *filter(None, unscored)], retries)
                check_going_well(baseline, [one for one in trials if one])
            scores += [self.score(one, self.seed) for one in unscored]
            retries = False
            count = min(max(1, room - (not baseline.outcomes)), self.options.trials - len(trials))
            if count < 1 or not (new := next_points(self.axes, self.points, scores, count)):
                return self.score(baseline, self.seed), scores
            self.points += new
            self.save()
            print(f"{len(trials)} of {self.options.trials} trials have run.", file=sys.stderr)
            trials += [self.trial(number, baseline) for number in range(len(trials), len(self.points))]

    def confirm(self, scores: list[float]) -> dict[Attempt, Point]:
        """Whole runs of the baseline and of the best trials, on seeds that no trial has used."""
        ranked = sorted((score, number) for number, score in enumerate(scores) if math.isfinite(score))
        if not ranked:
            raise Refusal(f"every trial has failed. Their logs are in {self.options.out}. Narrow the space.")
        attempts = {}
        for point in [{}, *(self.points[number] for _, number in ranked[: self.options.confirm])]:
            config = self.config_at(point)
            folder = self.options.out / "confirmed" / variant_folder(config.recipe_name)
            attempts[freeze(describe(config, folder, ranks_of(self.options)), self.options.seeds, self.seed + 1)] = (
                point
            )
        print(f"Confirming the best {len(attempts) - 1} on fresh seeds.", file=sys.stderr)
        self.run(list(attempts), self.options.retry_crashed)
        return attempts

    def result(self, confirmed: dict[Attempt, Point]) -> dict[str, Any]:
        baseline, *others = confirmed
        scores = {one: [self.score(one, seed) for seed in one.seeds] for one in confirmed}
        best = min(others, key=lambda one: rules.mean(scores[one]))
        difference, interval = rules.paired_difference(scores[best], scores[baseline])
        changes = [word for change in changes_at(confirmed[best]) for word in ("--set", change)]
        seeds = ["--seeds", str(RECORD_SEEDS), "--first-seed", str(best.seeds[-1] + 1)]
        out = Path(self.options.out, "attempts", best.folder.name)
        words = ["speedrun", "attempt", self.options.recipe, *given_run_options(self.options), *changes, *seeds]
        return {
            "best": best.recipe,
            "difference": difference,
            "interval": interval,
            "verdict": "failed" if interval is None else rules.judge(difference, interval),
            "at_an_end": [
                one.key for one in self.axes if one.kind != "choice" and confirmed[best][one.key] in one.values
            ],
            "command": shlex.join([*words, "--out", str(out)]),
            "confirmed": rank_variants(list(confirmed)),
        }


def check_going_well(baseline: Attempt, trials: list[Attempt]) -> None:
    [(seed, outcome)] = baseline.outcomes.items()
    if outcome != "finished":
        raise Refusal(f"the baseline has {outcome}, so the search has stopped. See {baseline.try_folder(seed)}.")
    if [one.outcomes.get(seed) for one in trials[-MOST_CRASHES:]] == ["crashed"] * MOST_CRASHES:
        raise Refusal(
            f"the last {MOST_CRASHES} trials have crashed, so the search has stopped. "
            f"See {trials[-1].try_folder(seed)}. --retry-crashed runs them again."
        )


def result_text(result: dict[str, Any], trials: int, counts_steps: bool) -> str:
    rows = result["confirmed"]
    lines = [f"The best {len(rows) - 1} of {trials} trials, on {rows[0]['n']} fresh seeds:", ranking_text(rows)]
    if result["verdict"] == "failed":
        return "\n".join([*lines, "A run of each of them, or of the baseline, has failed. So there is no result."])
    what = "The loss, with its steps counted," if counts_steps else "The loss"
    difference = with_interval(result["difference"], result["interval"], 5)
    lines += [f"Result: {result['best']}", f"{what} less the baseline's is {difference}: {result['verdict']}."]
    if ends := result["at_an_end"]:
        lines.append(f"At an end of its range: {', '.join(ends)}. A wider range may do better.")
    return printable("\n".join([*lines, f"Next: {result['command']}"]))


@one_examiner()
def search(options: Namespace) -> int:
    if find_spec("optuna") is None:
        raise Refusal(f"a search needs Optuna: {shlex.quote(sys.executable)} -m pip install optuna")
    if options.seeds < 2:
        raise Refusal("an interval needs at least two seeds. Raise --seeds.")
    this = Search(options)
    with locked(options.out, "searching in"):
        this.read()
        baseline, scores = this.run_trials()
        result = this.result(confirmed := this.confirm(scores))
        draw_search(
            this.axes, this.points, [score - baseline for score in scores], result["confirmed"], options.out / PICTURE
        )
    counts_steps = len({one.scored_step for one in confirmed}) > 1
    print(as_json(result) if options.json else result_text(result, len(scores), counts_steps))
    print(f"Picture: {options.out / PICTURE}", file=sys.stderr)
    return int(result["verdict"] == "failed")
