"""Run a script's definitions, or the recipe itself, on a small model, and say what came of it."""

import io
import os
import pickle
import re
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from optimizers import Recipe, RecipeError, Schedule, ShardedOptimizer, Stage, load_recipe
from optimizers.checks import check_fit, check_start, trial_device
from optimizers.engine.instance_state import save_instance
from optimizers.engine.saving import instances_of, load_instances
from optimizers.inits import generator_states, seeded
from optimizers.recipes import empty_module
from optimizers.settings import differences, list_entries, with_changes
from speedrun.bundle.modules import is_installed
from speedrun.bundle.recipe_file import noting_variables
from speedrun.bundle.reference import is_benchmark_model
from speedrun.presets import architecture_of

SCRIPT_MODULE = "run_script"
TOY_VOCABULARY, TOY_WIDTH, TOY_HEAD, SMALL_VOCABULARY = 64, 32, 16, 256
READERS_OF_CODE = ("importlib._bootstrap", "linecache")  # for an import, and for a warning or a traceback
SYSTEM_FOLDERS = (sysconfig.get_path("stdlib"), "/proc", "/sys", "/dev")
listeners: list[dict[str, bool]] = []  # for each path that was opened, whether it was only read


@dataclass(frozen=True, kw_only=True)
class Job:
    text: str  # of the script, for a CPU
    is_hosted: bool  # it has upstream's form
    trainer_file: Path
    recipe_name: str
    recipe_path: Path | None
    changes: bytes  # pickled; they can be read only once the recipe is loaded
    variables: set[str]  # of the environment, which the script sets itself
    sizes: tuple[int, int, int, int]
    steps: int
    visits: list[int]  # the steps to take
    has_library_init: bool
    is_unchecked: bool
    secrets: set[str]  # variables that the script must do without
    checkpoint: bytes | None = None


@dataclass
class Outcome:
    marks: dict[str, int] = field(default_factory=dict)  # a checksum of each thing that is compared
    checkpoint: bytes | None = None
    has_drawn: bool = False
    is_benchmark: bool = False
    keeps_model: bool = False
    inputs: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    load_error: str = ""
    step_error: str = ""
    misfit: str = ""


class LoadedScript:
    """A script's definitions, by the names that they have in the project."""

    def __init__(self, text: str, file_name: str = "the run's script", name: str = SCRIPT_MODULE) -> None:
        # Dataclasses and torch.compile look up a definition's module by its name.
        sys.modules[name] = module = empty_module(name, file_name)
        self.definitions = vars(module)
        exec(compile(text, file_name, "exec", dont_inherit=True), self.definitions)

    def __getattr__(self, name: str) -> Any:
        """The linker adds an underscore to a name of ours that the recipe file uses too."""
        return self.definitions.get(f"{name}_") or self.definitions[name]


def load_trainer(path: Path) -> Any:
    """The module of that train_gpt.py. Whoever trains has it loaded already."""
    if Path(getattr(sys.modules.get("train_gpt"), "__file__", "")) == path:
        return sys.modules["train_gpt"]
    return LoadedScript(path.read_text("utf-8-sig"), str(path), "trainer")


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
def loaded_script(job: Job, outcome: Outcome) -> Iterator[LoadedScript | None]:
    """After the block, the outcome has the files and the variables that the script has read."""
    listen_for_openings()
    listeners.append({})
    for name in job.secrets:
        os.environ.pop(name, None)
    arguments, script = sys.argv, None
    with noting_variables(lambda names: names.get("__name__") == SCRIPT_MODULE) as variables, seeded(1):
        sys.argv = [os.devnull]  # upstream's script reads itself
        try:
            script = LoadedScript(job.text)
        except (Exception, SystemExit) as error:
            outcome.load_error = repr(error)
        finally:
            sys.argv = arguments
        yield script
    read = [Path(path) for path, is_read in listeners.pop().items() if is_read and not is_installed(path)]
    read = [path for path in read if path.is_file() and not any(map(path.is_relative_to, SYSTEM_FOLDERS))]
    # A run may have a folder of its own, in which a relative name is made to lead to the same file.
    outcome.inputs = {str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path) for path in read}
    outcome.variables = variables.keys() - job.secrets


def checksum(tensors: Any) -> int:
    return zlib.crc32(
        b"".join(t.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes() for t in tensors)
    )


def take_steps(job: Job, model: nn.Module, optimizer: Any, outcome: Outcome) -> None:
    """The gradients are the model's own, so that measurements are taken. A job with a checkpoint goes on from there."""
    states, visits = [stack.state for stack in optimizer.stacks], list(enumerate(job.visits))
    if job.checkpoint is None:
        outcome.marks["the initial weights"] = checksum(model.parameters())
    else:
        weights, saved, wrapped, generator = pickle.loads(job.checkpoint)
        model.load_state_dict(weights)
        for state, values in zip(states, saved, strict=True):
            state.update(values)
        load_instances(optimizer, wrapped)
        torch.set_rng_state(generator)
    for place, t in visits[2:] if job.checkpoint else visits:
        if place == 2:
            wrapped = {name: save_instance(instance) for name, instance in instances_of(optimizer).items()}
            outcome.checkpoint = pickle.dumps((model.state_dict(), states, wrapped, torch.get_rng_state()))
        optimizer.t = t
        optimizer.zero_grad()
        tokens = torch.randint(TOY_VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(t)).to(optimizer.device)
        model(tokens[:, :-1], tokens[:, 1:]).backward()
        optimizer.step()
        with optimizer.evaluation():
            validated = checksum(model.parameters())
        after = f"after step {t + 1}" + " again" * job.visits[:place].count(t)
        outcome.marks |= {
            f"the weights {after}": checksum(model.parameters()),
            f"the weights for validation {after}": validated,
        }


def run_toy(job: Job, recipe: Any, architecture: Any, build: Callable[..., Any], outcome: Outcome) -> Outcome:
    """On a toy model. If that fails, with the real depth; and then at the real size, on a GPU if there is one."""
    entries = list_entries(recipe)
    settings = [(entry.route, entry.value) for entry in entries if isinstance(entry.value, int | float | str | None)]
    named_layers = re.findall(r"blocks\D*(\d+)", " ".join(recipe.groups))
    vocab_size, num_layers, width, head_dim = job.sizes
    layers = min(num_layers or 2, max([2, *(int(layer) + 1 for layer in named_layers)]))
    toy, real = (
        (TOY_VOCABULARY, layers, TOY_WIDTH, TOY_HEAD),
        (max(vocab_size, TOY_VOCABULARY), num_layers, width, head_dim),
    )
    for sizes in dict.fromkeys([toy, (TOY_VOCABULARY, num_layers, TOY_WIDTH, TOY_HEAD), real] if all(real) else [toy]):
        outcome.marks, outcome.step_error = {"the settings": zlib.crc32(repr(settings).encode())}, ""
        with seeded(0):
            try:
                recipe.init(model := architecture(*sizes))
                if sizes[2] != TOY_WIDTH and torch.cuda.is_available():
                    model.to(f"cuda:{os.getenv('LOCAL_RANK', 0)}")
                optimizer, before = build(recipe, model, job.steps, None, False), generator_states()
                take_steps(job, model, optimizer, outcome)
                outcome.has_drawn = generator_states()[1:] != before[1:]
                break
            except Exception as error:
                outcome.step_error = f"{type(error).__name__}: {error}".partition("\n")[0]
    return outcome


def pickle_changes(written: Recipe, changed: Recipe) -> bytes:
    """What the written recipe holds already is named by its key, since a lambda in it could not be pickled."""
    own = (
        entry for entry in list_entries(written) if isinstance(entry.value, Stage | Schedule) or callable(entry.value)
    )
    keys = {id(entry.value): entry.key for entry in own}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            return keys.get(id(value))

    Pickler(file := io.BytesIO()).dump(differences(written, changed))
    return file.getvalue()


def with_pickled_changes(written: Recipe, changes: bytes) -> Recipe:
    values = {entry.key: entry.value for entry in list_entries(written)}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: str) -> object:
            return values[key]

    return with_changes(written, Unpickler(io.BytesIO(changes)).load())


def run_recipe(job: Job) -> Outcome:
    recipe = with_pickled_changes(load_recipe(str(job.recipe_path or job.recipe_name)), job.changes)
    outcome = Outcome()

    def build(recipe: Any, model: nn.Module, *arguments: Any) -> ShardedOptimizer:
        try:
            check_start(recipe, model)
        except RecipeError as error:
            outcome.misfit = str(error)
        return ShardedOptimizer(recipe, model, *arguments)

    return run_toy(job, recipe, load_trainer(job.trainer_file).model_class(recipe), build, outcome)


def model_class_of(job: Job, script: LoadedScript) -> Any:
    """Upstream's model has fixed heads and a bf16 embedding, so ours stands in for it."""
    if job.is_hosted:
        return load_trainer(job.trainer_file).GPT
    return getattr(script, architecture_of(script.CONFIG.recipe).name)


def run_script(job: Job) -> Outcome:
    with loaded_script(job, outcome := Outcome()) as script:
        if script is not None:
            run_toy(job, script.CONFIG.recipe, model_class_of(job, script), script.build_optimizer, outcome)
    return outcome


def passes_reference(model: nn.Module, backward: Callable[..., Tensor], sizes: tuple[int, int, int, int]) -> bool:
    try:
        return is_benchmark_model(model, backward, sizes)
    except Exception:  # the benchmark's model does not fail on this problem
        return False


def plain_backward(model: nn.Module) -> Callable[..., Tensor]:
    def backward(inputs: Tensor, targets: Tensor) -> Tensor:
        (loss := model(inputs, targets)).backward()
        return loss.detach()

    return backward


def is_benchmark_host(script: LoadedScript, sizes: tuple[int, int, int, int]) -> bool:
    try:
        model = script.definitions["GPT"](vocab_size=SMALL_VOCABULARY, num_layers=sizes[1], model_dim=sizes[3])
    except Exception:
        return False
    is_bf16 = model.embed.weight.dtype == torch.bfloat16
    return is_bf16 and passes_reference(
        model.float(), plain_backward(model), (SMALL_VOCABULARY, sizes[1], sizes[3], sizes[3])
    )


def check_model(job: Job) -> Outcome:
    """Whether the recipe fits the model, and whether the model, after the recipe's `init`, is the benchmark's."""
    with loaded_script(job, outcome := Outcome()) as script:
        if script is None:
            return outcome
        recipe, architecture, sizes = script.CONFIG.recipe, model_class_of(job, script), job.sizes
        sizes = sizes if all(sizes) else (SMALL_VOCABULARY, 2, TOY_WIDTH, TOY_HEAD)
        try:
            with torch.device(trial_device(4 * sizes[2])):
                check_fit(recipe, architecture(*sizes))
        except (RecipeError, script.RecipeError) as error:
            outcome.misfit = str(error)
            return outcome
        if job.has_library_init:  # a user's may count on the real sizes
            sizes = SMALL_VOCABULARY, sizes[1], min(sizes[2:]), sizes[3]
        try:
            recipe.init(model := architecture(*sizes))
        except Exception as error:
            outcome.misfit = f"the recipe's init fails: {type(error).__name__}: {error}"
            return outcome
        if job.is_hosted:
            is_trained = all(parameter.requires_grad for parameter in model.parameters())
            outcome.keeps_model = is_trained and passes_reference(model, plain_backward(model), sizes)
            outcome.is_benchmark = is_benchmark_host(script, job.sizes)
        else:
            outcome.is_benchmark = passes_reference(
                model, lambda *batch: script.backpropagate(model, [batch], script.CONFIG), sizes
            )
    return outcome
