"""An attempt on disk: the frozen script, the planned seeds, what became of each, and checks that none was edited."""

import json
import re
import shlex
from dataclasses import asdict, dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any, Literal, TypeAlias

from speedrun.data.shards import FINEWEB_FOLDER
from speedrun.disk import text_checksum, write_whole
from speedrun.errors import Refusal
from speedrun.logs.reading import SEED, Run, fingerprint, read_runs, with_seed
from speedrun.logs.result import MANIFEST, WORK_FOLDER, Evidence, gather, some_of

ATTEMPT_FORMAT = 4
SCRIPT, DIFFERENCE, RECIPE_FOLDER = "train_gpt.py", "baseline.diff", "recipe"

Outcome: TypeAlias = Literal["finished", "diverged", "crashed"]


def slug(text: str) -> str:
    """A file name that needs no quotes."""
    return re.sub(r"[^\w.=-]+", "_", text).strip("._-")[:60]


def seal_of(saved: dict[str, Any]) -> str:
    """It shows an edit by hand. It is no defence against a forger."""
    return text_checksum(json.dumps(json.loads(json.dumps(saved)), sort_keys=True))


@dataclass(kw_only=True)
class Reproduction:
    """How a given script is launched. `{seed}` in a variable or an argument stands for each run's seed."""

    source: str  # the log or script that was given
    checksum: str  # of the script: a fingerprint leaves out the lines that mention a seed
    variables: dict[str, str | None]  # None keeps one unset, whatever the shell holds
    arguments: list[str]
    is_benchmark: bool  # it trains on FineWeb with GPUs
    table_row: str = ""  # what upstream's table says of the record
    allows_differences: bool = False  # from the published settings


@dataclass(kw_only=True)
class Branch:
    """Each seed starts from the checkpoint that another attempt keeps of that seed."""

    trunk: str  # the name of that attempt's folder, which is beside this one's
    fingerprint: str  # of its script
    step: int
    only_validates: bool = False  # at that step, and ends there


@dataclass(kw_only=True, eq=False)
class Attempt:
    folder: Path
    recipe: str
    fingerprint: str  # of the script
    steps: int
    scored_step: int
    preset: str
    device: str
    compiled: bool
    ranks: int
    shards: list[str]  # the files that a run reads
    linked_data: str | None  # where the shards are, if the script looks for them in `data_link`
    rounds: list[list[int]] = field(default_factory=list)  # the seeds, as they were planned and then added
    starts: dict[int, int] = field(default_factory=dict)  # how often each seed was started
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    # Format 1 lacks the rest.
    inputs: dict[str, str] = field(default_factory=dict)  # other files that it reads: as it names them, and in full
    checksums: list[str] = field(default_factory=list)  # of the data and of those files
    results: dict[int, str] = field(default_factory=dict)  # a checksum of what each seed's log says
    is_resumable: bool = False  # it can be run with checkpoints, which hold all its state
    # Format 2 lacks the rest.
    upstream: str | None = None  # the clone, if the script has upstream's form
    data_link: str = str(FINEWEB_FOLDER)
    # Format 3 lacks the rest.
    scored_field: str = "val_loss"
    reproduction: Reproduction | None = None  # its steps and scored step may be 0 until a run has shown them
    batch_sequences: int = 0  # 0 for the preset's
    kept_steps: list[int] = field(default_factory=list)  # at which each seed keeps a checkpoint
    branch: Branch | None = None
    watching: list[str] = field(default_factory=list)  # the latest command's options for wandb and the matrices
    ceilings: dict[int, float] = field(default_factory=dict)  # from each step on, a higher loss ends a run as hopeless

    @staticmethod
    def open(folder: Path) -> "Attempt":
        if not (path := folder / MANIFEST).is_file():
            raise Refusal(f"{folder} has no {MANIFEST}, so no seeds were planned there. `speedrun attempt` makes one.")
        try:
            saved = json.loads(path.read_bytes())
            if (found := saved.pop("format")) not in range(1, ATTEMPT_FORMAT + 1):
                raise Refusal(f"{path} has format {found}; this release reads formats 1 to {ATTEMPT_FORMAT}.")
            is_sealed = found == 1 or saved.pop("seal") == seal_of(saved)
            saved["rounds"] = [[int(seed) for seed in seeds] for seeds in saved["rounds"]]
            for key in saved.keys() & {"starts", "outcomes", "results", "ceilings"}:
                saved[key] = {int(seed): value for seed, value in saved[key].items()}
            if saved.get("reproduction"):
                saved["reproduction"] = Reproduction(**saved["reproduction"])
            if saved.get("branch"):
                saved["branch"] = Branch(**saved["branch"])
            this = Attempt(folder=folder, **saved | {"ranks": int(saved["ranks"])})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Refusal(f"{path} is not as `speedrun attempt` wrote it ({error!r}).") from None
        if unplanned := this.seeds_seen() - set(this.seeds):
            raise Refusal(f"seed {min(unplanned)} was started in {folder}, but is not among the seeds of {MANIFEST}.")
        if not is_sealed or not this.seeds or this.seeds != list(range(this.seeds[0], this.seeds[-1] + 1)):
            raise Refusal(f"{path} has been edited since `speedrun attempt` wrote it. Put it back as it was.")
        return this

    def seeds_seen(self) -> set[int]:
        """Those of which the manifest or the work folder shows a start."""
        tries = (re.fullmatch(r"seed-(\d+)-try-\d+", path.name) for path in self.work_folder.glob("*"))
        return {*self.starts, *self.outcomes, *(int(found[1]) for found in tries if found)}

    def save(self) -> None:
        saved = {key: value for key, value in asdict(self).items() if key != "folder"}
        saved = {"format": ATTEMPT_FORMAT, **saved, "seal": seal_of(saved)}
        write_whole(self.folder / MANIFEST, json.dumps(saved, indent=1) + "\n")

    @property
    def seeds(self) -> list[int]:
        return [seed for seeds in self.rounds for seed in seeds]

    @property
    def work_folder(self) -> Path:
        return self.folder / WORK_FOLDER

    def log(self, seed: int) -> Path:
        return self.folder / f"seed-{seed}.txt"

    def try_folder(self, seed: int) -> Path:
        """Where the seed's latest start runs, or ran."""
        return self.work_folder / f"seed-{seed}-try-{self.starts[seed]}"

    def checkpoint_folder(self, seed: int) -> Path:
        return self.work_folder / f"seed-{seed}-checkpoint"

    def kept_checkpoint(self, seed: int, step: int) -> Path:
        return self.work_folder / f"seed-{seed}-kept-step-{step:06d}.pt"

    @property
    def trunk_folder(self) -> Path | None:
        return self.folder.resolve().with_name(self.branch.trunk) if self.branch else None

    @property
    def last_step(self) -> int:
        return self.branch.step if self.branch and self.branch.only_validates else self.steps

    def forked_checkpoint(self, seed: int) -> Path:
        assert self.branch and self.trunk_folder
        return self.trunk_folder / WORK_FOLDER / self.kept_checkpoint(seed, self.branch.step).name

    def read_script(self) -> str:
        script = (self.folder / SCRIPT).read_text("utf-8-sig")
        is_changed = self.reproduction and self.reproduction.checksum != script_checksum(script)
        if is_changed or fingerprint(script) != self.fingerprint:
            raise Refusal(
                f"{self.folder / SCRIPT} has changed since it was frozen. `speedrun extract` a log to restore it."
            )
        return script

    def command(self) -> str:
        return f"speedrun {'reproduce' if self.reproduction else 'attempt'} --out {shlex.quote(str(self.folder))}"


def script_checksum(script: str) -> str:
    return text_checksum(with_seed(script, 0).strip())


def read_run(log: Path | None) -> Run | None:
    return next(iter(read_runs(log)), None) if log is not None and log.exists() else None


def ended_run(attempt: Attempt, seed: int) -> Run | None:
    """None if the seed crashed or has yet to run."""
    return read_run(attempt.log(seed)) if attempt.outcomes.get(seed) in ("finished", "diverged") else None


def results_checksum(runs: list[Run]) -> str:
    """Of what a log says, so that other line ends or another encoding do not change it."""
    said = [(run.seed, run.settings, [(step, *one) for step, one in run.validations.items()]) for run in runs]
    return text_checksum(repr(said))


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


def check_distinct(attempt: Attempt) -> None:
    """A given script may ignore its seed. On GPUs, runs of one seed differ a little, so the printed seed counts."""
    runs = {seed: run for seed in attempt.outcomes if (run := ended_run(attempt, seed)) and not run.diverged}
    printed = {seed: SEED.findall("\n".join(run.header)) for seed, run in runs.items()}
    untimed = {seed: {step: one.losses for step, one in run.validations.items() if step} for seed, run in runs.items()}
    for one, other in combinations(runs, 2):
        if printed[one] and printed[one] == printed[other]:
            how = f"both print the seed {printed[one][-1]}"
        elif untimed[one] == untimed[other] and (len(untimed[one]) > 1 or attempt.device == "cpu"):
            how = "have the same losses"
        else:
            continue
        raise Refusal(
            f"{attempt.log(one)} and {attempt.log(other)} {how}, so they are one run made twice.\n"
            "Pass the script's seed with `--env NAME={seed}` or `-- --OPTION {seed}`, and give a new --out."
        )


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
    if attempt.reproduction:
        check_distinct(attempt)


def gather_whole(paths: list[Path]) -> Evidence:
    """The runs under these paths. An attempt among them must have all its planned seeds, with their logs unedited."""
    evidence = gather(paths)
    for attempt in map(Attempt.open, evidence.attempt_folders):
        check_logs(attempt)
        logged = {run.path for run in evidence.runs}
        copies = {aside.file for aside in evidence.set_aside if aside.of}
        absent = [seed for seed in attempt.seeds if (log := attempt.log(seed)) not in logged and str(log) not in copies]
        if failed := [seed for seed in absent if seed in attempt.outcomes]:
            raise Refusal(f"{attempt.folder} has no log of seed {some_of(failed)}, which ran: none may be left out.")
        if absent:
            raise Refusal(f"{attempt.folder} has yet to run seed {some_of(absent)}. Go on with: {attempt.command()}")
    return evidence
