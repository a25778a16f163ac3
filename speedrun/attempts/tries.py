"""One start of one seed under torchrun, in a folder of its own."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from speedrun.attempts.folder import SCRIPT, Attempt, Outcome
from speedrun.attempts.inputs import check_inputs, missing_inputs
from speedrun.attempts.results import ended_run, lost_seeds, read_run, results_checksum
from speedrun.catalogue import FINEWEB_FOLDER, ROOT
from speedrun.logs.format import with_seed
from speedrun.logs.reading import read_runs
from speedrun.refusal import Refusal


def scored_loss(attempt: Attempt, seed: int) -> float | None:
    run = ended_run(attempt, seed)
    return None if run is None else run.loss_at(attempt.scored_step, "val_loss")


class Try:
    """All of its processes hold a lock on its console file, so a later call can tell whether they live."""

    def __init__(self, attempt: Attempt, seed: int) -> None:
        self.attempt, self.seed = attempt, seed
        self.process: subprocess.Popen[bytes] | None = None  # None if an earlier call started it
        self.folder = attempt.try_folder(seed)
        self.console = self.folder / "console.out"

    @staticmethod
    def start(attempt: Attempt, seed: int, environment: dict[str, str]) -> "Try":
        script = with_seed(attempt.read_script(), seed)
        attempt.starts[seed] = attempt.starts.get(seed, 0) + 1
        attempt.save()
        this = Try(attempt, seed)
        this.folder.mkdir(parents=True)
        (this.folder / SCRIPT).write_text(script, "utf-8")
        for link, target in this.links().items():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
        with_checkpoints = ["--module", "speedrun.attempts.worker", str(attempt.checkpoint_folder(seed).absolute())]
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            f"--nproc-per-node={attempt.ranks}",
            *(with_checkpoints if attempt.is_resumable else [SCRIPT]),
        ]
        path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT)]))
        with this.console.open("wb") as console:
            fcntl.flock(console, fcntl.LOCK_EX)
            # In a session of its own, a run hears of Ctrl-C only from us, and is never taken to have crashed of it.
            this.process = subprocess.Popen(
                command,
                cwd=this.folder,
                env=os.environ | environment | {"PYTHONSAFEPATH": "1", "PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        return this

    def links(self) -> dict[Path, str]:
        """What the script looks for in its working directory, and where that really is."""
        named = self.attempt.inputs | (
            {str(FINEWEB_FOLDER): self.attempt.linked_data} if self.attempt.linked_data else {}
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

    def has_crashed(self) -> bool:
        """Neither torchrun nor its ranks ended on a signal to stop."""
        return (
            self.process is not None
            and self.process.returncode >= 0
            and not re.search(rb"SignalException|The run has stopped after", self.console.read_bytes())
        )

    def settle(self, interrupted: bool = False) -> Outcome | None:
        """File the log and the outcome. None means that the seed has still to run."""
        try:
            if not missing_inputs(self.attempt):
                check_inputs(self.attempt)
        except Refusal:  # this run may have read them as they are now, so it does not count
            if own := self.own_log():
                own.replace(self.folder / "other-inputs.log")
                shutil.rmtree(self.attempt.checkpoint_folder(self.seed), ignore_errors=True)
            raise
        kept, own = self.attempt.log(self.seed), self.own_log()
        run = read_run(own or kept)
        outcome: Outcome | None = None
        if run is not None and (run.diverged or run.last_step == self.attempt.steps):
            outcome = "diverged" if run.diverged else "finished"
        elif kept.exists() or (not interrupted and self.has_crashed()):
            outcome = "crashed"
        if own is not None:
            with own.open("rb") as file:
                os.fsync(file.fileno())
            own.replace(kept if outcome else self.folder / "interrupted.log")
        for spare in (self.folder / SCRIPT, *self.links()):
            spare.unlink(missing_ok=True)
        if outcome:
            self.attempt.outcomes[self.seed] = outcome
            self.attempt.results[self.seed] = results_checksum(read_runs(kept) if kept.exists() else [])
            self.attempt.save()
            shutil.rmtree(self.attempt.checkpoint_folder(self.seed), ignore_errors=True)
        return outcome


def reopen_crashed(attempt: Attempt) -> None:
    """Let the seeds that crashed, or whose logs are lost, run again. A crashed run's log stays with its try."""
    for seed in [seed for seed, outcome in attempt.outcomes.items() if outcome == "crashed"] + lost_seeds(attempt):
        if attempt.log(seed).exists():
            attempt.try_folder(seed).mkdir(parents=True, exist_ok=True)
            attempt.log(seed).replace(attempt.try_folder(seed) / "crashed.log")
        del attempt.outcomes[seed]
        attempt.results.pop(seed, None)
    attempt.save()
