"""The script of a run: the trainer and the recipe, with the settings written in and nothing that goes unused."""

import ast
import zlib
from dataclasses import replace
from importlib.util import decode_source
from pathlib import Path

import torch

from optimizers import Recipe, RecipeError
from optimizers.engine.fit import check_fit, trial_device
from optimizers.keys import list_entries, words
from optimizers.recipes import LISTINGS, recipe_module_name
from speedrun.bundling.folding import Facts
from speedrun.bundling.linker import Linker
from speedrun.bundling.literals import Writer, bracketed
from speedrun.bundling.loading import LoadedScript, patches_undone
from speedrun.bundling.modules import Library, Module, read_module
from speedrun.catalogue import FINEWEB_FOLDER, ROOT
from speedrun.logs.format import seed_line
from speedrun.plan import Plan
from speedrun.refusal import Refusal
from speedrun.sources import FineWeb

DOCSTRING = '''"""One run of modded-nanogpt's optimization benchmark (Keller Jordan and contributors; MIT licence).
The settings are at the end. Launch: torchrun --standalone --nproc_per_node={ranks} THIS_FILE
"""
'''

ENDING = """
from pathlib import Path
from speedrun.cluster import process_group
from speedrun.monitor import Monitor
from train_gpt import train
{imports}
# ---- The settings ----
{credit}{recipe}
PLAN = {plan}

if __name__ == "__main__":
    with process_group(PLAN.device) as device:
        train(PLAN, device, Monitor(PLAN, device, Path(__file__).read_text("utf-8")))
"""


def trainer_path() -> Path:
    return ROOT / "train_gpt.py"


def facts_of(plan: Plan) -> Facts:
    on_gpu = plan.device == "cuda"
    jobs = ("measures", "prepares", "refreshes", "branches", "evaluates_other_weights", "older_model")
    facts = {f"recipe.{job}": getattr(plan.recipe, job) for job in jobs}
    facts |= {f"stage.{hook}": False for hook in ("origin", "map_back", "unshifted") if not plan.recipe.overrides(hook)}
    facts["recipe.validated_finely_from"] = bool(plan.recipe.validated_finely_from)
    facts |= {"z.is_cuda": on_gpu, "device.type == 'cuda'": on_gpu, "device_type == 'cuda'": on_gpu}
    cpu_only = (
        "eager_cpu",
        "z.is_cpu",
        "x.is_cpu",
        "update.is_cpu",
        "pays_to_band(square)",
        "pays_to_band(x)",
        "backend is None",
        "backend == 'eigen'",
        "step.backend == 'eigen'",
    )
    return facts | dict.fromkeys(cpu_only if on_gpu else (), False)


def portable(plan: Plan) -> Plan:
    """On the benchmark the shards are where upstream keeps them; otherwise they are found from any folder."""
    if isinstance(plan.data, FineWeb) and plan.data.folder != FINEWEB_FOLDER:
        folder = plan.data.folder.resolve() if plan.departures() else FINEWEB_FOLDER
        return replace(plan, data=replace(plan.data, folder=folder))
    return plan


def write_ending(plan: Plan, recipe_module: str | None) -> Module:
    writer = Writer(recipe_module)
    recipe = writer.write_recipe(plan.recipe)
    arguments = [
        "recipe=RECIPE",
        *writer.arguments(portable(plan), left_out=("recipe", "recipe_file", "seed", "log_dir")),
    ]
    opening, _, rest = bracketed(f"{writer.write(Plan)}(", arguments, ")").partition("\n")
    listing = LISTINGS.get(plan.recipe_name.split()[0])
    credit = f"# {listing.idea}: {listing.source}.\n" if listing else ""
    plan_text = "\n".join([opening, seed_line(plan.seed), rest])
    return Module(
        "speedrun.settings", ENDING.format(imports=writer.imports(), credit=credit, recipe=recipe, plan=plan_text)
    )


def plain_settings(recipe: Recipe) -> list[tuple[list[str], str]]:
    entries = list_entries(recipe)
    return [
        (words(entry.key), str(entry.value) if isinstance(entry.value, int | float | str) else "") for entry in entries
    ]


@patches_undone()
def check_script(text: str, plan: Plan) -> None:
    """Run its definitions: they must give the same settings, and a model that the recipe fits."""
    try:
        script = LoadedScript(text)
        same = plain_settings(script.PLAN.recipe) == plain_settings(plan.recipe)
    except Exception as error:
        raise Refusal(f"the recipe does not run as one script ({error!r}). Define each name before its use.") from error
    if not same:
        raise RecipeError(
            "the recipe's settings come out differently each time that it is run, so no log can repeat it"
        )
    with torch.device(trial_device(4 * plan.model_dim)):
        model = script.model_class(plan.recipe)(plan.vocab_size, plan.num_layers, plan.model_dim, plan.head_dim)
    check_fit(plan.recipe, model)


def link_plan(plan: Plan, trainer_file: Path | None, facts: Facts) -> tuple[Linker, list[Module]]:
    """All that the run leads to, and the modules that end its script."""
    library = Library()
    trainer = read_module("train_gpt", decode_source((trainer_file or trainer_path()).read_bytes()))
    library.modules["train_gpt"] = trainer
    recipe_module = recipe_module_name(plan.recipe_file) if plan.recipe_file else None
    linker, ending = Linker(library, facts), write_ending(plan, recipe_module)
    linker.keep_effects(library.open(recipe_module) if recipe_module else None)
    linker.keep_all(ending)
    return linker, [trainer, ending]


def write_script(plan: Plan, trainer_file: Path | None = None) -> str:
    """The same text for the same plan and source, wherever it is made. A recipe that cannot run is refused."""
    linker, last = link_plan(plan, trainer_file, facts_of(plan))
    script = DOCSTRING.format(ranks="$(nvidia-smi -L | wc -l)" if plan.device == "cuda" else 2) + linker.text(last)
    check_script(script, plan)
    return script


def code_checksums(plan: Plan, trainer_file: Path | None = None) -> tuple[dict[str, str], dict[str, str]]:
    """Of each module that the recipe file imports, whole; and of what the run takes from each of the project's.

    Neither the device nor comments and spacing change them.
    """

    def checksum(module: Module) -> str:
        used = [one for one in module.statements if not module.is_project or one in linker.parsed]
        code = [ast.unparse(ast.parse(statement.source)) for statement in used]
        return f"{zlib.crc32(repr([code, None if module.is_project else (module.imports, module.stars)]).encode()):08x}"

    linker, (_, ending) = link_plan(plan, trainer_file, facts={})
    recipe_module = recipe_module_name(plan.recipe_file) if plan.recipe_file else None
    modules = sorted({parsed.module for parsed in linker.parsed.values()} | linker.users_modules, key=lambda m: m.name)
    found = {module: checksum(module) for module in modules if module is not ending and module.name != recipe_module}
    helpers = {module.name: value for module, value in found.items() if not module.is_project}
    return helpers, {module.name: value for module, value in found.items() if module.is_project}
