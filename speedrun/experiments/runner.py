"""Run the seeds that attempts still lack: each under torchrun in a folder of its own, side by side if there is room."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from speedrun import ROOT
from speedrun.errors import Refusal
from speedrun.experiments.attempt import (
    SCRIPT,
    Attempt,
    Outcome,
    check_logs,
    ended_run,
    lost_seeds,
    read_run,
    results_checksum,
)
from speedrun.experiments.freezing import check_inputs, missing_inputs
from speedrun.logs import rules
from speedrun.logs.reading import read_runs, with_seed
from speedrun.presets import BENCHMARK, PRESETS, check_ranks
from speedrun.run.machine import check_compiler, choose_device, count_processors, rank_environment, usual_ranks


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
        with_checkpoints = ["--module", "speedrun.experiments.worker", str(attempt.checkpoint_folder(seed).absolute())]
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


POLL_S = 0.25
MOST_CRASHES = 3
PROGRESS_FORMAT = "{percentage:3.0f}% |{bar}| {remaining} left{postfix}"


def ranks_of_a_run(device: str, preset: str) -> int:
    """The smaller presets fit one GPU, and separate runs waste no time in talking."""
    return 1 if device == "cuda" and preset != BENCHMARK else usual_ranks(device)


def make_slots(device: str, ranks: int, runs: int) -> list[dict[str, str]]:
    """The environment of each run that can go on at once."""
    processors = count_processors(device)
    if device == "cuda" and ranks > processors:
        raise Refusal(f"a run has {ranks} ranks and there are {processors} GPUs. Give --nproc-per-node.")
    count = max(1, min(processors // ranks, runs))
    shared = rank_environment(device, count * ranks)
    if device == "cpu":
        return [shared] * count
    gpus = os.getenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(processors)))).split(",")
    return [shared | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[at * ranks : (at + 1) * ranks])} for at in range(count)]


def check_ready(attempt: Attempt) -> None:
    """What would crash every seed is refused before the first."""
    attempt.read_script()
    check_ranks(PRESETS[attempt.preset].batch_sequences, attempt.ranks)
    if attempt.compiled:
        check_compiler(attempt.device)
    check_inputs(attempt)


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    heard: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
    before = {number: signal.signal(number, lambda number, _: heard.append(number)) for number in numbers}
    try:
        yield heard
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def wait_for_leftovers(attempts: list[Attempt]) -> None:
    """Runs outlive a launcher that was killed outright. What they finish is kept."""
    for attempt in attempts:
        for seed in [seed for seed in attempt.starts if seed not in attempt.outcomes]:
            if (leftover := Try(attempt, seed)).is_running():
                print(f"Seed {seed} is still running in {leftover.folder}; waiting for it.", file=sys.stderr)
            while leftover.is_running():
                time.sleep(POLL_S)
            leftover.settle()


def standing(attempt: Attempt) -> str:
    losses = [loss for seed in attempt.outcomes if (loss := scored_loss(attempt, seed)) is not None]
    failed = sum(outcome != "finished" for outcome in attempt.outcomes.values())
    parts = [f"mean {rules.mean(losses):.5f}"] if losses else []
    return ", ".join(
        [*parts, f"{len(attempt.outcomes)} of {len(attempt.seeds)} seeds run", *[f"{failed} failed"] * bool(failed)]
    )


def is_hopeless(attempt: Attempt) -> bool:
    return len(attempt.outcomes) >= MOST_CRASHES and set(attempt.outcomes.values()) == {"crashed"}


class Progress:
    """A line for each run that ends and, on a terminal, a bar over the steps of all the runs."""

    def __init__(self, steps: int) -> None:
        self.steps, self.done, self.began = steps, 0, time.monotonic()
        self.bar = tqdm(total=steps, bar_format=PROGRESS_FORMAT, smoothing=0, leave=False, disable=None)

    def show(self, running: Iterable[Try]) -> None:
        if not self.bar.disable:
            self.bar.update(self.done + sum(one.step() for one in running) - self.bar.n)

    def tell(self, ended: Try) -> None:
        attempt, seed = ended.attempt, ended.seed
        self.done += attempt.steps
        left = tqdm.format_interval((self.steps - self.done) * (time.monotonic() - self.began) / self.done)
        news = f"{attempt.outcomes[seed]}, as {ended.console} tells"
        if attempt.outcomes[seed] == "finished":
            news = f"{scored_loss(attempt, seed):.5f} at step {attempt.scored_step}"
        so_far = standing(attempt)
        self.bar.write(f"{attempt.recipe}, seed {seed}: {news}; {so_far}; about {left} left", sys.stderr)
        self.bar.set_postfix_str(so_far)


def work_through(jobs: list[tuple[Attempt, int]], slots: list[dict[str, str]], heard: list[int]) -> None:
    running: dict[int, Try] = {}
    progress = Progress(sum(attempt.steps for attempt, _ in jobs))
    try:
        while (jobs or running) and not heard:
            for slot, environment in enumerate(slots):
                if jobs and slot not in running:
                    check_inputs(jobs[0][0])
                    running[slot] = Try.start(*jobs.pop(0), environment)
            time.sleep(POLL_S)
            for slot in [slot for slot, one in running.items() if not one.is_running() and not heard]:
                if not (ended := running.pop(slot)).settle():
                    heard.append(signal.SIGTERM)  # someone stopped torchrun itself
                    break
                progress.tell(ended)
                if is_hopeless(ended.attempt):
                    progress.bar.write("Every run of it has crashed, so no more are started.", sys.stderr)
                    jobs = [job for job in jobs if job[0] is not ended.attempt]
            progress.show(running.values())
    finally:
        progress.bar.close()
        for one in running.values():
            one.interrupt()
        for one in running.values():
            while one.is_running():
                time.sleep(POLL_S)
            with suppress(Refusal):  # the others must still be settled
                one.settle(interrupted=True)


def run_attempts(attempts: list[Attempt]) -> None:
    """Seed by seed over all the attempts, so that whatever has been run at an interruption is paired."""
    wait_for_leftovers(attempts)
    for attempt in attempts:
        check_logs(attempt)
    jobs = [(attempt, seed) for attempt in attempts for seed in attempt.seeds if seed not in attempt.outcomes]
    if not jobs:
        return
    for attempt in attempts:
        check_ready(attempt)
    ranks = attempts[0].ranks
    slots = make_slots(choose_device(attempts[0].device), ranks, len(jobs))
    print(f"{len(jobs)} to run, {len(slots)} at a time, with --nproc-per-node={ranks}.", file=sys.stderr)
    with noting_signals() as heard:
        work_through(sorted(jobs, key=lambda job: job[1]), slots, heard)
    if heard:
        print("Interrupted. The finished runs are kept; repeat the command to go on.", file=sys.stderr)
        sys.exit(128 + heard[0])
