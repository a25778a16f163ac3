"""Run tries as Slurm's job arrays, through submitit. A task only trains; the command that sent it keeps the books."""

import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

from speedrun import ROOT
from speedrun.disk import write_whole
from speedrun.errors import Refusal
from speedrun.experiments.attempt import Attempt, Outcome, read_run
from speedrun.experiments.tries import Try
from speedrun.run.machine import rank_environment

JOB_FILE, CRASH_FILE = "slurm-job", "slurm-crash"  # in the folder of a try
ASKING_S, MOST_TASKS, MOST_TIMEOUTS = 3, 1000, 3
USUAL_PARALLEL, USUAL_MINUTES, CPUS_PER_GPU = 8, 120, 4
TAKEN_AWAY = {"PREEMPTED", "NODE_FAIL", "BOOT_FAIL"}
ENDED = {*TAKEN_AWAY, "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY", "FORGOTTEN"}
OUR_OWN = {"array", "nodes", "ntasks", "ntasks_per_node", "output", "error", "signal", "wrap"}


def run_task(folder: Path, seed: int, start: int) -> None:
    """On a node. After a preemption, Slurm may call it again."""
    if (attempt := Attempt.open(folder)).starts[seed] != start or seed in attempt.outcomes:
        return
    this = Try(attempt, seed)
    if log := this.own_log():
        if (run := read_run(log)) and (run.diverged or this.has_ended(run)):
            return
        log.rename(this.folder / f"preempted-{uuid4().hex[:8]}.log")
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's early warning would kill the ranks, which inherit this
    signal.signal(signal.SIGTERM, lambda *_: this.interrupt())
    this.start(rank_environment(attempt.device, attempt.ranks))
    while this.is_running():
        time.sleep(0.25)
    if this.has_crashed():
        (this.folder / CRASH_FILE).touch()


@lru_cache(maxsize=1)
def listed_states(period: int) -> dict[str, str] | None:
    """One question for all jobs in each period. None if the controller does not answer."""
    command = ["squeue", "--me", "--noheader", "--array", "--states=all", "--format=%i %T"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if done.returncode else dict(re.findall(r"(?m)^(\S+) (\S+)", done.stdout))


class SlurmTry(Try):
    state = "PENDING"

    @property
    def job(self) -> str:
        return (self.folder / JOB_FILE).read_text().strip()

    def is_running(self) -> bool:
        if shutil.which("squeue") is None:
            raise Refusal(
                f"{self.folder} was sent to Slurm, and there is no squeue here to ask. Go on from the cluster."
            )
        if (states := listed_states(int(time.monotonic() / ASKING_S))) is not None:
            self.state = states.get(self.job, "FORGOTTEN")
        return self.state not in ENDED

    def interrupt(self) -> None:
        subprocess.run(["scancel", self.job], check=False)

    def settle(self, interrupted: bool = False) -> Outcome | None:
        outcome = super().settle(interrupted)
        (self.folder / JOB_FILE).unlink(missing_ok=True)  # so that the attempt can go on away from the cluster
        return outcome

    def has_crashed(self) -> bool:
        was_stopped = self.state in (*TAKEN_AWAY, "TIMEOUT", "CANCELLED")
        return not was_stopped and ((self.folder / CRASH_FILE).exists() or self.state in ("FAILED", "OUT_OF_MEMORY"))


def read_settings(texts: Sequence[str]) -> dict[str, str]:
    settings = {}
    for text in texts:
        if (found := re.fullmatch(r"([a-z][\w-]*)=(.+)", text)) is None:
            raise Refusal(f"--slurm takes sbatch's options as NAME=VALUE, such as partition=gpu, and not {text!r}.")
        settings[found[1].replace("-", "_")] = found[2]
    if taken := OUR_OWN & settings.keys():
        raise Refusal(f"each run is one task of an array, on one node. Leave out {min(taken)} from --slurm.")
    return settings


class Cluster:
    room = MOST_TASKS

    def __init__(self, settings: Sequence[str]) -> None:
        self.settings, self.timeouts = read_settings(settings), Counter[tuple[Attempt, int]]()
        if not (parallel := self.settings.pop("parallel", str(USUAL_PARALLEL))).isdecimal() or not int(parallel):
            raise Refusal(f"parallel={parallel} is not a whole number of at least 1.")
        self.at_once = int(parallel)
        if not (shutil.which("sbatch") and shutil.which("srun")):
            raise Refusal("--slurm needs sbatch and srun. Give this command on a login node of the cluster.")
        if find_spec("submitit") is None:
            raise Refusal(f"--slurm needs submitit: {shlex.quote(sys.executable)} -m pip install submitit")

    def asked_for(self, attempt: Attempt) -> dict[str, object]:
        wanted: dict[str, object] = {"time": USUAL_MINUTES, "cpus_per_task": attempt.ranks, "requeue": True}
        if attempt.device == "cuda":
            wanted["cpus_per_task"] = CPUS_PER_GPU * attempt.ranks
            wanted |= {} if {"gres", "gpus"} & self.settings.keys() else {"gpus_per_node": attempt.ranks}
        return wanted | self.settings

    def start(self, jobs: Sequence[tuple[Attempt, int]], running: Sequence[Try]) -> Sequence[Try]:
        import submitit
        from submitit.core.utils import FailedJobError

        first, tries = jobs[0][0], [SlurmTry.prepare(*job) for job in jobs]
        executor = submitit.SlurmExecutor(first.work_folder / "slurm", python=shlex.quote(sys.executable))
        executor.update_parameters(
            job_name="speedrun",
            array_parallelism=self.at_once,
            setup=[f"export PYTHONPATH={shlex.quote(str(ROOT))}${{PYTHONPATH:+:$PYTHONPATH}}"],
            additional_parameters=self.asked_for(first),
        )
        tasks = [(attempt.folder.absolute(), seed, attempt.starts[seed]) for attempt, seed in jobs]
        try:
            sent = executor.map_array(run_task, *zip(*tasks, strict=True))
        except FailedJobError as error:
            raise Refusal(f"Slurm has refused the jobs: {str(error).strip()}") from None
        for one, job in zip(tries, sent, strict=True):
            write_whole(one.folder / JOB_FILE, f"{job.job_id}\n")
        listed_states.cache_clear()
        print(f"Slurm has {len(sent)} in the job {sent[0].job_id.partition('_')[0]}.", file=sys.stderr)
        return tries

    def takes_again(self, ended: Try) -> bool:
        """Of a try that has stopped before its end."""
        assert isinstance(ended, SlurmTry)
        self.timeouts[ended.attempt, ended.seed] += ended.state == "TIMEOUT"
        if self.timeouts[ended.attempt, ended.seed] > MOST_TIMEOUTS:
            raise Refusal(f"{ended.folder} has run out of time again. Give more minutes, as in --slurm time=240.")
        return ended.state in (*TAKEN_AWAY, "TIMEOUT")
