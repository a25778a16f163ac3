"""One start of one seed: its folder, its processes under torchrun, and what came of it."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Self

from speedrun import ROOT
from speedrun.disk import write_whole
from speedrun.errors import Refusal
from speedrun.experiments.attempt import SCRIPT, Attempt, Outcome, check_distinct, read_run, results_checksum
from speedrun.experiments.freezing import check_inputs, missing_inputs
from speedrun.experiments.published import check_like_published, check_scored
from speedrun.experiments.script_options import SEED_FIELD
from speedrun.logs.figures import figures_file
from speedrun.logs.reading import LOG_SEPARATOR, Run, first_run_text, read_runs, read_text, with_seed
from speedrun.logs.result import usual_step
from speedrun.presets import PROXY

# In the folder of a try, the log of a run that does not count.
INTERRUPTED, CRASHED, OTHER_INPUTS = "interrupted.log", "crashed.log", "other-inputs.log"


class Try:
    """All of its processes hold a lock on its console file, so a later call can tell whether they live."""

    def __init__(self, attempt: Attempt, seed: int) -> None:
        self.attempt, self.seed = attempt, seed
        self.process: subprocess.Popen[bytes] | None = None  # None if an earlier call started it
        self.folder = attempt.try_folder(seed)
        self.console = self.folder / "console.out"

    @classmethod
    def prepare(cls, attempt: Attempt, seed: int) -> Self:
        """Count the start, and fill its folder."""
        script = with_seed(attempt.read_script(), seed)
        attempt.starts[seed] = attempt.starts.get(seed, 0) + 1
        attempt.save()
        this = cls(attempt, seed)
        this.folder.mkdir(parents=True)
        (this.folder / SCRIPT).write_text(script, "utf-8")
        for link, target in this.links().items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
        return this

    @property
    def needs_torchrun(self) -> bool:
        """A run of the proxy is so short that starting torchrun would add much to it."""
        return self.attempt.preset != PROXY or self.attempt.ranks > 1

    def command(self) -> list[str]:
        if not self.needs_torchrun:
            return [sys.executable, *("-m" if word == "--module" else word for word in self.program())]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        return [*torchrun, f"--nproc-per-node={self.attempt.ranks}", *self.program()]

    def start(self, slot: dict[str, str]) -> Self:
        with self.console.open("wb") as console:
            fcntl.flock(console, fcntl.LOCK_EX)
            # In a session of its own, a run hears of Ctrl-C only from us, and is never taken to have crashed of it.
            self.process = subprocess.Popen(
                self.command(),
                cwd=self.folder,
                env=self.environment(slot),
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        return self

    def program(self) -> list[str]:
        if not self.attempt.is_resumable:
            return [SCRIPT]
        return ["--module", "speedrun.experiments.worker", str(self.attempt.folder.absolute())]

    def environment(self, slot: dict[str, str]) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT)]))
        return os.environ | slot | {"PYTHONSAFEPATH": "1", "PYTHONPATH": path}

    def links(self) -> dict[Path, str]:
        """What the script looks for in its working directory, and where that really is."""
        named = self.attempt.inputs | (
            {self.attempt.data_link: self.attempt.linked_data} if self.attempt.linked_data else {}
        )
        return {self.folder / name: target for name, target in named.items() if not Path(name).is_absolute()}

    def is_running(self) -> bool:
        if self.process is not None and self.process.poll() is None:
            return True
        try:
            with self.console.open("rb") as console:
                fcntl.flock(console, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def interrupt(self) -> None:
        if self.process is not None:
            self.process.send_signal(signal.SIGTERM)

    def own_log(self) -> Path | None:
        return next(self.folder.glob("logs/*.txt"), None)

    def step(self) -> int:
        run = read_run(self.own_log())
        return 0 if run is None else run.last_step

    def watch(self) -> None:
        """Called again and again while it runs."""

    def log_to_keep(self) -> Path | None:
        return self.own_log()

    def has_ended(self, run: Run) -> bool:
        return run.last_step == self.attempt.last_step

    def note_end(self, run: Run) -> None:
        """Called with a run that has finished, before the attempt is saved."""

    def check_result(self) -> None:
        """Refuse if this run shows that further seeds would be wasted."""

    def has_crashed(self) -> bool:
        """Neither torchrun nor its ranks ended on a signal to stop."""
        if self.process is None:
            return False
        # With no torchrun, a fault or a lack of memory ends this process itself with a signal.
        status = self.process.returncode
        was_stopped = status < 0 if self.needs_torchrun else -status in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        return not (was_stopped or re.search(rb"SignalException|The run has stopped after", self.console.read_bytes()))

    def settle(self, interrupted: bool = False) -> Outcome | None:
        """File the log and the outcome. None means that the seed has still to run."""
        try:
            if not missing_inputs(self.attempt):
                check_inputs(self.attempt)
        except Refusal:  # this run may have read them as they are now, so it does not count
            if own := self.log_to_keep():
                own.replace(self.folder / OTHER_INPUTS)
                shutil.rmtree(self.attempt.checkpoint_folder(self.seed), ignore_errors=True)
            raise
        kept, own = self.attempt.log(self.seed), self.log_to_keep()
        run = read_run(own or kept)
        outcome: Outcome | None = None
        if run is not None and (run.diverged or self.has_ended(run)):
            outcome = "diverged" if run.diverged else "finished"
        elif kept.exists() or (not interrupted and self.has_crashed()):
            outcome = "crashed"
        if own is not None:
            with own.open("rb") as file:
                os.fsync(file.fileno())
            if outcome and figures_file(own).exists():
                figures_file(own).replace(figures_file(kept))
            own.replace(kept if outcome else self.folder / INTERRUPTED)
        for spare in (self.folder / SCRIPT, *self.links()):
            spare.unlink(missing_ok=True)
        if run is not None and outcome == "finished":
            self.note_end(run)
        if outcome:
            self.attempt.outcomes[self.seed] = outcome
            self.attempt.results[self.seed] = results_checksum(read_runs(kept) if kept.exists() else [])
            self.attempt.save()
            shutil.rmtree(self.attempt.checkpoint_folder(self.seed), ignore_errors=True)
        return outcome


class ScriptTry(Try):
    """A launch of a given script counts as one run. If the script goes on to a second trial, it is stopped."""

    def __init__(self, attempt: Attempt, seed: int) -> None:
        super().__init__(attempt, seed)
        assert attempt.reproduction
        self.given = attempt.reproduction
        self.watched_bytes, self.is_stopped = 0, False

    def program(self) -> list[str]:
        return [SCRIPT, *(one.replace(SEED_FIELD, str(self.seed)) for one in self.given.arguments)]

    def environment(self, slot: dict[str, str]) -> dict[str, str]:
        given = {name: one and one.replace(SEED_FIELD, str(self.seed)) for name, one in self.given.variables.items()}
        kept = {name: value for name, value in (os.environ | slot | given).items() if value is not None}
        path = os.pathsep.join(filter(None, [str(self.folder.absolute()), kept.get("PYTHONPATH")]))
        return kept | {"PYTHONSAFEPATH": "1", "PYTHONPATH": path}

    def own_log(self) -> Path | None:
        """Scripts name their own folders for logs. Of several files, the log is the largest that holds a run."""
        files = [path for path in self.folder.rglob("*") if path.suffix in (".txt", ".log") and not path.is_symlink()]
        files.sort(key=lambda path: -path.stat().st_size)
        return next((path for path in files if path.is_file() and read_runs(path)), None)

    def runs(self) -> list[Run]:
        """A script that writes its log elsewhere, or none, is read from its console."""
        log = self.own_log() or self.console
        return read_runs(log) if log.exists() else []

    def step(self) -> int:
        return next((run.last_step for run in self.runs()), 0)

    def watch(self) -> None:
        size = self.console.stat().st_size + sum(path.stat().st_size for path in self.folder.rglob("*.txt"))
        if size == self.watched_bytes or self.is_stopped or not (runs := self.runs()):
            return
        self.watched_bytes = size
        check_like_published(self.attempt, runs[0])
        if len(runs) > 1 or runs[0].diverged:  # upstream's scripts train on after a NaN
            self.is_stopped = True
            self.interrupt()

    def log_to_keep(self) -> Path | None:
        """The script's own file stays as it is. What counts is the source and the first trial."""
        is_settled = any((self.folder / name).exists() for name in (INTERRUPTED, CRASHED, OTHER_INPUTS))
        if is_settled or not (runs := self.runs()):
            return None
        text = first_run_text(read_text(runs[0].path))
        if not runs[0].fingerprint:
            text = f"{with_seed(self.attempt.read_script(), self.seed)}{LOG_SEPARATOR}\n{text}"
        write_whole(log := self.folder / "first-trial", text)
        return log

    def has_ended(self, run: Run) -> bool:
        """Some scripts stop before the step that they plan for."""
        if run.last_step == run.planned or len(self.runs()) > 1:
            return True
        if self.process is None:  # so its status is lost
            return 0 < self.attempt.steps == run.last_step
        return self.process.returncode == 0 and run.last_step > 0

    def note_end(self, run: Run) -> None:
        self.attempt.steps = run.last_step
        self.attempt.scored_step = self.attempt.scored_step or usual_step([run], self.attempt.scored_field)

    def check_result(self) -> None:
        check_distinct(self.attempt)
        check_scored(self.attempt)


def try_kind(attempt: Attempt) -> type[Try]:
    return ScriptTry if attempt.reproduction else Try
