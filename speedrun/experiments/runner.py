"""Run the seeds that attempts still lack: each under torchrun in a folder of its own, side by side if there is room."""

import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from speedrun.errors import Refusal
from speedrun.experiments.attempt import Attempt, check_logs, ended_run, lost_seeds
from speedrun.experiments.cluster import JOB_FILE, Cluster, SlurmTry
from speedrun.experiments.forking import check_trunks, ready
from speedrun.experiments.freezing import check_inputs
from speedrun.experiments.tries import CRASHED, Try, try_kind
from speedrun.logs import rules
from speedrun.presets import BENCHMARK, PRESETS, PROXY, check_ranks
from speedrun.run.machine import check_compiler, choose_device, count_processors, rank_environment, usual_ranks


def scored_loss(attempt: Attempt, seed: int) -> float | None:
    run = ended_run(attempt, seed)
    return None if run is None else run.loss_at(attempt.scored_step, attempt.scored_field)


def reopen_crashed(attempt: Attempt) -> None:
    """Let the seeds that crashed, or whose logs are lost, run again. A crashed run's log stays with its try."""
    for seed in [seed for seed, outcome in attempt.outcomes.items() if outcome == "crashed"] + lost_seeds(attempt):
        attempt.try_folder(seed).mkdir(parents=True, exist_ok=True)
        if attempt.log(seed).exists():
            attempt.log(seed).replace(attempt.try_folder(seed) / CRASHED)
        elif attempt.reproduction:  # the script's own file is still there, and must not be taken for a leftover's
            (attempt.try_folder(seed) / CRASHED).touch()
        del attempt.outcomes[seed]
        attempt.results.pop(seed, None)
    attempt.save()


POLL_S = 0.25
MOST_CRASHES = 3
PROGRESS_FORMAT = "{percentage:3.0f}% |{bar}| {remaining} left{postfix}"


def ranks_of_a_run(device: str, preset: str) -> int:
    """The smaller presets fit one GPU, or the proxy one core, and separate runs waste no time in talking."""
    return 1 if preset == PROXY or (device == "cuda" and preset != BENCHMARK) else usual_ranks(device)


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


class Machine:
    """Where runs go if there is no cluster."""

    def __init__(self, attempt: Attempt, runs: int) -> None:
        self.slots = make_slots(choose_device(attempt.device), attempt.ranks, runs)
        self.room = self.at_once = len(self.slots)
        self.users: dict[int, Try] = {}  # the latest of each slot

    def start(self, jobs: Sequence[tuple[Attempt, int]], running: Sequence[Try]) -> Iterator[Try]:
        free = [slot for slot in range(self.room) if self.users.get(slot) not in running]
        for (attempt, seed), slot in zip(jobs, free, strict=False):
            self.users[slot] = try_kind(attempt).prepare(attempt, seed).start(self.slots[slot])
            yield self.users[slot]

    def takes_again(self, ended: Try) -> bool:
        return False


def check_ready(attempt: Attempt, is_here: bool) -> None:
    """What would crash every seed is refused before the first."""
    attempt.read_script()
    if not attempt.reproduction:
        check_ranks(attempt.batch_sequences or PRESETS[attempt.preset].batch_sequences, attempt.ranks)
    if attempt.compiled and is_here:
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
            kind = SlurmTry if (attempt.try_folder(seed) / JOB_FILE).exists() else try_kind(attempt)
            if (leftover := kind(attempt, seed)).is_running():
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


def first_step(attempt: Attempt) -> int:
    return attempt.branch.step if attempt.branch else 0


def steps_to_take(attempt: Attempt) -> int:
    """At least 1: a given script's may not be known yet, and a fork may only validate."""
    return max(1, attempt.last_step - first_step(attempt))


class Progress:
    """A line for each run that ends and, on a terminal, a bar over the steps of all the runs."""

    def __init__(self, jobs: list[tuple[Attempt, int]]) -> None:
        self.lengths = {attempt: steps_to_take(attempt) for attempt, _ in jobs}
        self.steps, self.done, self.began = sum(self.lengths[attempt] for attempt, _ in jobs), 0, time.monotonic()
        self.bar = tqdm(total=self.steps, bar_format=PROGRESS_FORMAT, smoothing=0, leave=False, disable=None)

    def show(self, running: Iterable[Try]) -> None:
        if not self.bar.disable:
            taken = (min(max(one.step() - first_step(one.attempt), 0), self.lengths[one.attempt]) for one in running)
            self.bar.update(self.done + sum(taken) - self.bar.n)

    def tell(self, ended: Try) -> None:
        attempt, seed = ended.attempt, ended.seed
        self.done += self.lengths[attempt]
        left = tqdm.format_interval((self.steps - self.done) * (time.monotonic() - self.began) / self.done)
        news = f"{attempt.outcomes[seed]}, as {ended.console} tells"
        if attempt.outcomes[seed] == "finished":
            news = f"{scored_loss(attempt, seed):.5f} at step {attempt.scored_step}"
        so_far = standing(attempt)
        self.bar.write(f"{attempt.recipe}, seed {seed}: {news}; {so_far}; about {left} left", sys.stderr)
        self.bar.set_postfix_str(so_far)


def depends_on(attempt: Attempt) -> list[Path | None]:
    return [attempt.folder.resolve(), attempt.trunk_folder]


def work_through(jobs: list[tuple[Attempt, int]], place: Machine | Cluster, heard: list[int]) -> None:
    running: list[Try] = []
    progress = Progress(jobs)
    try:
        while (jobs or running) and not heard:
            under_way = [(one.attempt, one.seed) for one in running]
            if starting := list(islice(ready(jobs, under_way), place.room - len(running))):
                for attempt in dict.fromkeys(attempt for attempt, _ in starting):
                    check_inputs(attempt)
                jobs = [job for job in jobs if job not in starting]
                running += place.start(starting, running)
            time.sleep(POLL_S)
            for ended in [one for one in running if not one.is_running() and not heard]:
                running.remove(ended)
                if not ended.settle():
                    if place.takes_again(ended):
                        jobs.append((ended.attempt, ended.seed))
                        continue
                    heard.append(signal.SIGTERM)  # someone stopped torchrun itself
                    break
                ended.check_result()
                progress.tell(ended)
                if is_hopeless(ended.attempt):
                    progress.bar.write("Every run of it has crashed, so no more are started.", sys.stderr)
                    jobs = [job for job in jobs if ended.attempt.folder.resolve() not in depends_on(job[0])]
            for one in running:
                one.watch()
            progress.show(running)
    finally:
        progress.bar.close()
        for one in running:
            one.interrupt()
        for one in running:
            while one.is_running():
                time.sleep(POLL_S)
            with suppress(Refusal):  # the others must still be settled
                one.settle(interrupted=True)


def run_attempts(attempts: list[Attempt], cluster: Cluster | None = None) -> None:
    """Seed by seed over all the attempts, so that whatever has been run at an interruption is paired."""
    wait_for_leftovers(attempts)
    for attempt in attempts:
        check_logs(attempt)
    jobs = [(attempt, seed) for attempt in attempts for seed in attempt.seeds if seed not in attempt.outcomes]
    if not jobs:
        return
    for attempt in attempts:
        check_ready(attempt, is_here=cluster is None)
    check_trunks(jobs)
    ranks, place = attempts[0].ranks, cluster or Machine(attempts[0], len(jobs))
    print(
        f"{len(jobs)} to run, {min(place.at_once, len(jobs))} at a time, with --nproc-per-node={ranks}.",
        file=sys.stderr,
    )
    with noting_signals() as heard:
        work_through(sorted(jobs, key=lambda job: job[1]), place, heard)
    if heard:
        print("Interrupted. The finished runs are kept; repeat the command to go on.", file=sys.stderr)
        sys.exit(128 + heard[0])
