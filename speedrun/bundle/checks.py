"""What is found out about a run's script before it starts. Above all, it must take the steps that its recipe takes."""

import os
import pickle
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from optimizers import RecipeError
from optimizers.checks import steps_of_every_phase
from speedrun import ROOT
from speedrun.bundle.host import SETUP, Host
from speedrun.bundle.optimizer import public_variables, written_recipe
from speedrun.bundle.script import write_script
from speedrun.bundle.toy_runs import Job, Outcome, check_model, pickle_changes, run_recipe, run_script
from speedrun.bundle.upstream import write_upstream_script
from speedrun.errors import Refusal

if TYPE_CHECKING:
    from speedrun.run.config import Config

WHERE_TO_DRAW = "Draw them in the recipe's `init`, or with `step.rand_like` inside a stage."


@dataclass(frozen=True)
class Checked:
    config: "Config"  # with `benchmark_model` filled in
    inputs: list[str]  # the files that its script reads, besides the data
    is_resumable: bool  # no stage keeps state outside `step.state`


def check_loads(outcome: Outcome, job: Job) -> None:
    if outcome.misfit:
        raise RecipeError(outcome.misfit)
    if outcome.load_error:
        raise Refusal(
            f"the recipe does not run as one script ({outcome.load_error}).\n"
            "Give `load_recipe` only the name of a built-in recipe, and import other files. Read no secret or argument."
        )
    if unknown := outcome.variables - job.variables:
        raise Refusal(
            f"the recipe reads the variable {min(unknown)} while it trains, so its log would not hold that value.\n"
            "Read it at the top of the file, or make it a field of a stage and change it with --set."
        )


def check_agreement(recipe: Outcome, script: Outcome, again: Outcome | None) -> None:
    if script.has_drawn:
        raise Refusal(
            "a stage or a schedule draws from `random` or `numpy.random`. "
            f"Those numbers would change with the ranks, and after a checkpoint.\n{WHERE_TO_DRAW}"
        )
    if again is not None and again.marks != script.marks:
        raise Refusal(
            "two runs of the recipe with one seed differ. It reads the clock, or numbers from a generator "
            f"with no seed.\n{WHERE_TO_DRAW}"
        )
    for what in recipe.marks | script.marks:
        if recipe.marks.get(what) != script.marks.get(what):
            raise Refusal(
                f"the run's script would not do what the recipe does: on a toy model, they differ in {what}"
                f"{f' ({script.step_error})' if script.step_error else ''}.\n"
                "A script has one namespace. Do not replace the project's functions, or look up names as strings."
            )


def examine(job: Job, start: "type[Done | Forked]") -> tuple[Outcome, bool]:
    """The outcome of the check of the model, and whether the run can be resumed."""
    started = [start(work, job) for work in (run_script, run_recipe, check_model)]
    script, recipe, model = [one.result() for one in started]
    for outcome in (script, model, recipe):
        check_loads(outcome, job)
    if job.is_unchecked:
        return model, True
    check_agreement(recipe, script, None if script.marks == recipe.marks else start(run_script, job).result())
    if script.step_error:
        print(f"note: no toy model could try the recipe's steps here ({script.step_error}).", file=sys.stderr)
    model.inputs |= script.inputs
    if job.recipe_path is None or script.checkpoint is None:
        return model, True
    resumed = start(run_script, replace(job, checkpoint=script.checkpoint)).result()
    return model, resumed.marks.items() <= script.marks.items()


class Done:
    """A job that has run in this process."""

    def __init__(self, work: Callable[[Job], Outcome], job: Job) -> None:
        self.outcome = work(job)

    def result(self) -> Outcome:
        return self.outcome


class Forked:
    """A job in a process of its own, since a user's code can change anything in one."""

    def __init__(self, work: Callable[[Job], Outcome], job: Job) -> None:
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            try:
                with os.fdopen(writing, "wb") as pipe:
                    pickle.dump(work(job), pipe)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.close(writing)
        self.pid, self.pipe = pid, os.fdopen(reading, "rb")

    def result(self) -> Outcome:
        with self.pipe:
            answer = self.pipe.read()
        os.waitpid(self.pid, 0)
        return pickle.loads(answer) if answer else Outcome(load_error="it ended its process")


class Examiner:
    """A process that has imported torch and no recipe, and forks the jobs. It is started when it is first needed."""

    shared: ClassVar["Examiner | None"] = None

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None

    def examine(self, job: Job) -> tuple[Outcome, bool]:
        if self.process is None:
            variables = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
            command = [sys.executable, "-P", "-m", __name__]
            self.process = subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.process.stdin is not None and self.process.stdout is not None
        pickle.dump((job, Path.cwd(), dict(os.environ), sys.path), self.process.stdin)
        self.process.stdin.flush()
        if isinstance(answer := pickle.load(self.process.stdout), Exception):
            raise answer
        return answer


@contextmanager
def one_examiner() -> Iterator[Examiner]:
    """All the checks within this block share one, which saves importing torch for each."""
    if Examiner.shared is not None:
        yield Examiner.shared
        return
    Examiner.shared = examiner = Examiner()
    try:
        yield examiner
    finally:
        Examiner.shared = None
        if examiner.process is not None:
            with examiner.process:
                examiner.process.kill()


def check_script(
    config: "Config", trainer_file: Path | None = None, host: Host | None = None, is_unchecked: bool = False
) -> Checked:
    """On the CPU, and before there is a process group. Every rank comes to the same result."""
    file = config.recipe_file
    public = set(public_variables(file)) if file else set()
    if host is None:
        text = write_script(replace(config, device="cpu", compiled=False, bf16=False, attention=""), trainer_file)
    else:  # its definitions, with no Setup to run them
        text = write_upstream_script(config, host, for_cpu=True).rpartition(host.lines[host.sections[SETUP][0] - 2])[0]
    job = Job(
        text=text,
        is_hosted=host is not None,
        trainer_file=trainer_file or ROOT / "train_gpt.py",
        recipe_name=config.recipe_name.split()[0],
        recipe_path=file.path if file else None,
        changes=pickle_changes(written_recipe(config), config.recipe),
        variables=public,
        secrets=file.variables.keys() - public if file else set(),
        sizes=config.model_sizes,
        steps=config.steps,
        visits=steps_of_every_phase(config.recipe, config.steps),
        has_library_init=getattr(config.recipe.init, "__module__", "") == "optimizers.inits",
        is_unchecked=is_unchecked,
    )
    with one_examiner() as examiner:
        # Once a recipe file has run in this process, even a built-in recipe may not be what it was.
        model, is_resumable = examiner.examine(job) if file or examiner.process else examine(job, Done)
    if host is not None and not model.keeps_model:
        raise Refusal(
            "the recipe's init changes more than the values of the weights, or the recipe replaces part of torch.\n"
            "Upstream's model must stay as it is. Leave out --upstream to run such a recipe."
        )
    return Checked(replace(config, benchmark_model=model.is_benchmark), sorted(model.inputs), is_resumable)


def main() -> None:
    """The examiner's process. What the user's code prints goes nowhere, since it has been printed once already."""
    jobs, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    warnings.simplefilter("ignore")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    while jobs.peek():
        job, folder, variables, sys.path[:] = pickle.load(jobs)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(variables, TORCHDYNAMO_DISABLE="1")  # compiling a toy would take most of the time
        try:
            answer: object = examine(job, Forked)
        except (Refusal, RecipeError) as error:
            answer = error
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main()
