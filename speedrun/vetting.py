"""What is found out about a run's script before it starts: its model, its randomness, and the files that it reads."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from optimizers import RecipeError
from optimizers.seeding import seeded
from speedrun.bundling.loading import SCRIPT_MODULE, LoadedScript, patches_undone
from speedrun.bundling.modules import is_installed
from speedrun.bundling.script import write_script
from speedrun.plan import Plan
from speedrun.reference import is_benchmark_model
from speedrun.rehearsal import rehearse

SMALL_VOCABULARY = 256
READERS_OF_CODE = ("importlib._bootstrap", "linecache")  # for an import, and for a warning or a traceback
SYSTEM_FOLDERS = (sysconfig.get_path("stdlib"), "/proc", "/sys", "/dev")
listeners: list[dict[str, bool]] = []  # for each path that was opened, whether it was only read
checked_models: dict[object, tuple[bool, list[str]]] = {}  # for the variants of a sweep


def note_opening(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not listeners or isinstance(arguments[0], int):
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (module := frame.f_globals.get("__name__")) in READERS_OF_CODE:
            return
        if module == SCRIPT_MODULE:
            path, is_read = os.fsdecode(arguments[0]), arguments[2] & os.O_ACCMODE == os.O_RDONLY
            listeners[-1][path] = listeners[-1].get(path, True) and is_read
            return


@cache  # an audit hook cannot be removed
def listen_for_openings() -> None:
    sys.addaudithook(note_opening)


@contextmanager
def noting_inputs() -> Iterator[list[str]]:
    """After the block, the list holds the files that a loaded script has read, as it named them."""
    listen_for_openings()
    listeners.append({})
    inputs: list[str] = []
    try:
        yield inputs
    finally:
        read = [Path(path) for path, is_read in listeners.pop().items() if is_read and not is_installed(path)]
        inputs += [str(path) for path in read if path.is_file() and not any(map(path.is_relative_to, SYSTEM_FOLDERS))]


def check_model(text: str, plan: Plan) -> tuple[bool, list[str]]:
    """Whether the script's model is the benchmark's, and the files that were read to make it."""
    sizes = plan.vocab_size, plan.num_layers, plan.model_dim, plan.head_dim
    if getattr(plan.recipe.init, "__module__", "") == "optimizers.inits":  # a user's may count on the real sizes
        sizes = SMALL_VOCABULARY, plan.num_layers, min(plan.model_dim, plan.head_dim), plan.head_dim
    with noting_inputs() as inputs, seeded(0):
        script = LoadedScript(text)
        model = script.model_class(script.PLAN.recipe)(*sizes)
        try:
            script.PLAN.recipe.init(model)
        except Exception as error:
            raise RecipeError(f"the recipe's init fails: {type(error).__name__}: {error}") from error
        try:
            verdict = is_benchmark_model(model, lambda *batch: script.backpropagate(model, [batch], script.PLAN), sizes)
        except Exception:  # the benchmark's model does not fail on this problem
            verdict = False
    return verdict, inputs


@dataclass(frozen=True)
class Vetted:
    plan: Plan  # with `benchmark_model` filled in
    inputs: list[str]  # the files that its script reads, besides the data
    is_resumable: bool  # no stage keeps state outside `step.state`


@patches_undone()
def vet(plan: Plan, trainer_file: Path | None = None, rehearsed: bool = True) -> Vetted:
    """On the CPU, and before there is a process group. Every rank comes to the same result."""
    text = write_script(replace(plan, device="cpu", compiled=False, bf16=False), trainer_file)
    source = plan.recipe_file and (plan.recipe_file.resolve(), plan.recipe_file.read_bytes())
    sizes = plan.vocab_size, plan.num_layers, plan.model_dim, plan.head_dim
    key = repr(plan.recipe.init), plan.recipe.older_model, source, sizes
    if key not in checked_models:
        checked_models[key] = check_model(text, plan)
    verdict, inputs = checked_models[key]
    with noting_inputs() as more:
        is_resumable = rehearse(text, plan) if plan.recipe_file and rehearsed else True
    return Vetted(replace(plan, benchmark_model=verdict), sorted({*inputs, *more}), is_resumable)
