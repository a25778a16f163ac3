"""What is found out about a run's script before it starts. Above all, it must take the steps that its recipe takes."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from optimizers import RecipeError
from optimizers.checks import steps_of_every_phase
from optimizers.settings import differences
from speedrun import ROOT
from speedrun.bundle.host import SETUP, Host
from speedrun.bundle.optimizer import public_variables, written_recipe
from speedrun.bundle.recipe_file import last_loaded
from speedrun.bundle.script import write_script
from speedrun.bundle.toy_runs import Job, Outcome, check_model, run_recipe, run_script
from speedrun.bundle.upstream import write_upstream_script
from speedrun.errors import Refusal

if TYPE_CHECKING:
    from speedrun.run.config import Config

WHERE_TO_DRAW = "Draw them in the recipe's `init`, or with torch.rand and the like inside a stage."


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
            "Give `load_recipe` the name of a built-in recipe, and read no secret and no argument of the command."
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


def examine(job: Job, start: Any) -> tuple[Outcome, bool]:
    """The outcome of the check of the model, and whether the run can be resumed. `start` runs a job as a future."""
    script, recipe, model = (start(work, job) for work in (run_script, run_recipe, check_model))
    script, recipe, model = script.result(), recipe.result(), model.result()
    for outcome in (script, model):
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

    def __init__(self, work: Any, job: Job) -> None:
        self.outcome = work(job)

    def result(self) -> Outcome:
        return self.outcome


def examine_apart(job: Job, secrets: set[str]) -> tuple[Outcome, bool]:
    """A user's code can change anything in its process, so each job gets a new one, forked from one that has torch."""
    variables = {name: value for name, value in os.environ.items() if name != "RANK"}
    variables |= {"PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, sys.path)]), "OMP_NUM_THREADS": "1"}
    with TemporaryDirectory() as folder:
        (path := Path(folder, "job")).write_bytes(pickle.dumps(replace(job, secrets=secrets)))
        command = [sys.executable, "-P", "-m", __name__, str(path)]
        done = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise Refusal(f"the recipe ended its process while it was tried on a toy model: {cause}")
        if isinstance(result := pickle.loads(path.read_bytes()), Exception):
            raise result
        return result


def check_script(
    config: "Config", trainer_file: Path | None = None, host: Host | None = None, is_unchecked: bool = False
) -> Checked:
    """On the CPU, and before there is a process group. Every rank comes to the same result."""
    on_cpu, file = replace(config, device="cpu", compiled=False, bf16=False, attention=""), config.recipe_file
    if host is None:
        text = write_script(on_cpu, trainer_file)
    else:  # its definitions, with no Setup to run them
        text = write_upstream_script(config, host, for_cpu=True).rpartition(host.lines[host.sections[SETUP].start - 2])[
            0
        ]
    job = Job(
        text=text,
        is_hosted=host is not None,
        trainer_file=trainer_file or ROOT / "train_gpt.py",
        recipe_name=config.recipe_name.split()[0],
        recipe_path=file.path if file else None,
        changes=pickle.dumps(differences(written_recipe(config), config.recipe)),
        variables=set(public_variables(file)) if file else set(),
        sizes=config.model_sizes,
        steps=config.steps,
        visits=steps_of_every_phase(config.recipe, config.steps),
        has_library_init=getattr(config.recipe.init, "__module__", "") == "optimizers.inits",
        is_unchecked=is_unchecked,
    )
    secrets = file.variables.keys() - job.variables if file else set()
    model, is_resumable = examine_apart(job, secrets) if last_loaded else examine(job, Done)
    if host is not None and not model.keeps_model:
        raise Refusal(
            "the recipe's init changes more than the values of the weights, or the recipe replaces part of torch.\n"
            "Upstream's model must stay as it is. Leave out --upstream to run such a recipe."
        )
    return Checked(replace(config, benchmark_model=model.is_benchmark), sorted(model.inputs), is_resumable)


def main() -> None:
    pools = []

    def start(work: Any, job: Job) -> Any:
        pools.append(pool := ProcessPoolExecutor(1, get_context("fork")))
        return pool.submit(work, job)

    path = Path(sys.argv.pop())
    try:
        result: object = examine(pickle.loads(path.read_bytes()), start)
    except (Refusal, RecipeError) as error:
        result = error
    path.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main()
