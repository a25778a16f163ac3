"""The built-in recipes, one file each, and the way to find a recipe by name."""

import difflib
import importlib
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from traceback import walk_tb
from types import ModuleType
from optimizers.stage import RecipeError
from optimizers.recipe import Recipe
from optimizers.inits import seeded
from optimizers.inits import generator_states


@dataclass(frozen=True)
class Listing:
    """What a built-in recipe is, and the result that has been published for it, if any."""

    idea: str
    source: str
    steps: int | None = None
    loss: float | None = None
    runs: int | None = None


UNTUNED = "unpublished, and untuned on the benchmark"
CLAIM = "a public claim, not known to be accepted"
PAPER = "Du and Su's paper, on Track 1's record 4"
LISTINGS = {
    "adamw": Listing("AdamW everywhere", "record 2, @kellerjordan0", 5625, 3.2790, 1),
    "muon": Listing("Muon, the baseline", "record 36, @konstmish", 3250, 3.2787, 10),
    "contra": Listing("Muon with its top directions damped", "record 11, @nilin", 3225, 3.2785, 16),
    "contra-soft": Listing("Contra-Muon fading into Soft-Muon", "record 20, Yash Pande and @nilin", 3030, 3.2790, 30),
    "newton": Listing("Muon after the inputs' inverse covariance", "record 15, @zhehangdu", 3275, 3.2785, 15),
    "soap-muon": Listing("SOAP before Muon, lookahead and an average", "record 46, @ypwang61", 2690, 3.2783, 8),
    "frontier": Listing("SOAP, Shampoo, row gains and an anchor", CLAIM, 2430, 3.27895, 16),
    "toner": Listing(
        "Muon between two whitenings of the inputs", "its authors' comparison; not a record", 3250, 3.2686
    ),
    "soap-toner": Listing("Toner in soap-muon", CLAIM, 2650, 3.27714, 6),
    "normuon": Listing("Muon with even neurons", "record 10, @lliu606 and @zhenghaoxu-gatech", 3250, 3.2789, 20),
    "muonh": Listing("Muon on a hyperball", "record 37, @kaiyue-wen", 3250, 3.2786, 10),
    "muloco": Listing("NorMuon on a hyperball, with an outer step", "record 13, @bentherien", 3210, 3.2785, 10),
    "aurora": Listing("Contra-Muon after evening out the rows", "record 17, @liyang2019", 3175, 3.2789, 20),
    "ema-nesterov": Listing("Muon with lookahead", "record 39, @OscarYau525", 3125, 3.2786, 20),
    "kl-soap": Listing("Adam in KL-Shampoo's bases, on a hyperball", "record 25, @chenchenygu", 3040, 3.2781, 5),
    "muown": Listing(
        "Muon on rows' directions, Adam on their gains", "record 23, @fhueb and @kcc-lion", 3075, 3.2790, 30
    ),
    "dynmuon": Listing("Muon with a falling power of σ", "record 28, @fangzhou_wu", 3175, 3.2790, 25),
    "pmuon": Listing("Muon after whitening both sides", "record 18, @zzp1012", 3225, 3.2776, 9),
    "sinksoap": Listing("Sinkhorn in SOAP's bases", "record 26, @lliu606 and @zhenghaoxu-gatech", 3090, 3.2785, 10),
    "shampoo": Listing("Shampoo with Adam's length", "record 35, @rohan-anil", 3375, 3.2767, 2),
    "gpt2-adamw": Listing("AdamW on the older model", PAPER, 6200, 3.3801),
    "gpt2-muon": Listing("Muon on the older model", PAPER, 6200, 3.2793),
    "gpt2-newton": Listing("Newton-Muon on the older model", PAPER, 6200, 3.2611),
    "newton-contra-soft": Listing("Toner's form of Newton-Muon in contra-soft", UNTUNED),
    "newton-frontier": Listing("Toner's form of Newton-Muon in frontier", UNTUNED),
    "lean": Listing("Toner and SOAP before Muon, in seven stages", "ours, and untried on the benchmark"),
    "htmuon": Listing("The baseline with HTMuon's power map", UNTUNED),
}
RECIPE_NAMES = tuple(LISTINGS)


def recipe_module_name(path: Path) -> str:
    return f"recipe_{zlib.crc32(bytes(path.resolve())):08x}"


@contextmanager
def neighbours_of(path: Path) -> Iterator[None]:
    """Let a file import the modules beside it, and those in the working directory, but in place of no others."""
    folders = [str(path.resolve().parent), str(Path.cwd())]
    sys.path += folders
    try:
        yield
    finally:
        for folder in folders:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]


def empty_module(name: str, file_name: str) -> ModuleType:
    """With a loader, which Python asks for the lines of a traceback."""
    return module_from_spec(ModuleSpec(name, SourceFileLoader(name, file_name)))


def load_recipe_file(path: Path) -> Recipe:
    if not path.is_file():
        raise RecipeError(f"the recipe file {path} does not exist")
    # torch.compile looks up a stage's globals by importing its module, so the file has to become one.
    name, source = recipe_module_name(path), path.read_bytes()
    if getattr(sys.modules.get(name), "__source__", None) == source:
        return sys.modules[name].RECIPE
    sys.modules[name] = module = empty_module(name, str(path))
    module.__file__ = str(path)
    try:
        with neighbours_of(path), seeded(0):  # so that all ranks load the same settings, even drawn ones
            before = generator_states()
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
            vars(module)["__has_drawn__"] = generator_states() != before
    except Exception as error:
        lines = [line for frame, line in walk_tb(error.__traceback__) if frame.f_globals is vars(module)]
        where = f", line {lines[-1]}" if lines else ""
        raise RecipeError(f"{path}{where}: {type(error).__name__}: {error}") from error
    if not isinstance(getattr(module, "RECIPE", None), Recipe):
        raise RecipeError(f"{path} must set RECIPE = Recipe(...)")
    vars(module)["__source__"] = source  # for the run's script, even if the file is edited meanwhile
    return module.RECIPE


def load_recipe(recipe: str | Recipe) -> Recipe:
    """A built-in recipe by its name, or the `RECIPE` of a Python file."""
    if isinstance(recipe, Recipe):
        return recipe
    if recipe in RECIPE_NAMES:
        return importlib.import_module(f"{__name__}.{recipe.replace('-', '_')}").RECIPE
    if not recipe.endswith(".py"):
        nearest = difflib.get_close_matches(recipe.lower(), RECIPE_NAMES, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise RecipeError(f"unknown recipe {recipe!r}.{hint} Give one of {', '.join(RECIPE_NAMES)}, or a .py file.")
    return load_recipe_file(Path(recipe))
