"""One start of one seed under torchrun, in a folder of its own."""

import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

from speedrun.attempts.folder import SCRIPT, Attempt, Outcome
from speedrun.catalogue import FINEWEB_FOLDER
from speedrun.logs.format import with_seed
from speedrun.logs.reading import Run, read_runs


def read_run(log: Path | None) -> Run | None:
    return next(iter(read_runs(log)), None) if log is not None and log.exists() else None


def ended_run(attempt: Attempt, seed: int) -> Run | None:
    """None if the seed crashed or has yet to run."""
    return read_run(attempt.log(seed)) if attempt.outcomes.get(seed) in ("finished", "diverged") else None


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
        if attempt.linked_data:
            (this.folder / FINEWEB_FOLDER).parent.mkdir()
            (this.folder / FINEWEB_FOLDER).symlink_to(attempt.linked_data)
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            f"--nproc-per-node={attempt.ranks}",
            SCRIPT,
        ]
        with this.console.open("wb") as console:
            fcntl.flock(console, fcntl.LOCK_EX)
            # In a session of its own, a run hears of Ctrl-C only from us, and is never taken to have crashed of it.
            this.process = subprocess.Popen(
                command,
                cwd=this.folder,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        return this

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
        """torchrun ended of itself, and not on a signal."""
        return (
            self.process is not None
            and self.process.returncode >= 0
            and b"SignalException" not in self.console.read_bytes()
        )

    def settle(self, interrupted: bool = False) -> Outcome | None:
        """File the log and the outcome. None means that the seed has still to run."""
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
        for spare in (self.folder / SCRIPT, self.folder / FINEWEB_FOLDER):
            spare.unlink(missing_ok=True)
        if outcome:
            self.attempt.outcomes[self.seed] = outcome
            self.attempt.save()
        return outcome


def reopen_crashed(attempt: Attempt) -> None:
    """Let the seeds that crashed run again. Their logs stay with their tries."""
    for seed in [seed for seed, outcome in attempt.outcomes.items() if outcome == "crashed"]:
        if attempt.log(seed).exists():
            attempt.try_folder(seed).mkdir(parents=True, exist_ok=True)
            attempt.log(seed).replace(attempt.try_folder(seed) / "crashed.log")
        del attempt.outcomes[seed]
    attempt.save()
