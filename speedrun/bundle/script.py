"""The script of a run in our own form: its stages and recipe, then the engine and the trainer, then its settings."""

import ast
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from optimizers.engine.cpu import OnCpu
from speedrun.bundle.linker import Linker
from speedrun.bundle.modules import Module
from speedrun.bundle.optimizer import OptimizerText, Writer, bracketed, numbered
from speedrun.data.shards import FINEWEB_FOLDER
from speedrun.data.sources import FineWeb
from speedrun.disk import text_checksum
from speedrun.logs.reading import seed_line
from speedrun.presets import OLDER_GPT, architecture_of

if TYPE_CHECKING:
    from speedrun.run.config import Config

FIRST_LINE = '"""One run of modded-nanogpt\'s optimization benchmark (Keller Jordan and contributors; MIT licence).'
TITLES = (
    "What stages are written with",
    "This run's stages and recipe",
    "The engine, the same for every recipe",
    "The data, the log, the model and the loop, the same for every recipe",
    "This run's settings",
)
ENDING = """
import sys
import types
from pathlib import Path
from speedrun.run.monitor import Monitor, process_group
from train_gpt import train
from {model_module} import {model}
{imports}
def build_model(recipe, *sizes):
    recipe.init(model := {model}(*sizes))
    return model

CONFIG = {config}

if __name__ == "__main__":
    with process_group(CONFIG.device) as device:
        train(CONFIG, device, Monitor(CONFIG, Path(sys.argv[0]).read_text("utf-8"){departure}))
"""


def portable(config: "Config") -> "Config":
    """On the benchmark the shards are where upstream keeps them; otherwise they are found from any folder."""
    if isinstance(config.data, FineWeb) and config.data.folder != FINEWEB_FOLDER:
        folder = config.data.folder.resolve() if config.departure() else FINEWEB_FOLDER
        return replace(config, data=replace(config.data, folder=folder))
    return config


def write_ending(config: "Config", optimizer: OptimizerText) -> Module:
    writer, config = Writer(), replace(portable(config), log_dir=Path("logs"))
    named = [field.name for field in fields(config) if field.name not in ("seed", "recipe", "recipe_file")]
    arguments = [f"recipe={optimizer.recipe}", *(f"{name}={writer.write(getattr(config, name))}" for name in named)]
    opening, _, rest = bracketed("types.SimpleNamespace(", arguments, ")").partition("\n")
    model_module, model = architecture_of(config.recipe)[:2]
    source = ENDING.format(
        imports=optimizer.import_line + writer.imports(),
        model_module=model_module,
        model=model,
        config="\n".join([opening, seed_line(config.seed), rest]),
        departure=f",\n                                      {config.departure()!r}" if config.departure() else "",
    )
    return Module("speedrun.settings", source)


def link_run(config: "Config", trainer_file: Path | None, for_cpu: bool) -> tuple[OptimizerText, Linker, Module]:
    optimizer = OptimizerText(config, trainer_file, more_extensions=[OnCpu] if for_cpu else [])
    ending = optimizer.library.stand_ins["train_gpt", "build_model"] = write_ending(config, optimizer)
    optimizer.link(linker := Linker(optimizer.library, for_cpu), ending)
    return optimizer, linker, ending


def write_script(config: "Config", trainer_file: Path | None = None) -> str:
    """The same text for the same settings and source, wherever it is made."""
    optimizer, linker, ending = link_run(config, trainer_file, for_cpu=config.device == "cpu")
    parts = optimizer.parts(linker)
    trainer = sorted(
        (one for one in parts.others if one.name not in (OLDER_GPT.module, ending.name)), key=lambda m: m.name
    )
    own = [*(module for module in parts.others if module.name == OLDER_GPT.module), ending]
    texts = [*parts[:3], linker.our_text(trainer), f"{parts.extensions}\n{linker.our_text(own)}"]
    sections = numbered(TITLES, texts)
    imports = "\n".join([*linker.future_imports(), *linker.import_lines()])
    ranks = "$(nvidia-smi -L | wc -l)" if config.device == "cuda" else 2
    head = [FIRST_LINE, f"Launch: torchrun --standalone --nproc_per_node={ranks} THIS_FILE"]
    line = len(head) + len(TITLES) + imports.count("\n") + 3
    for number, (title, section) in enumerate(zip(TITLES, sections, strict=True), start=1):
        head.append(f"  {number}. {title}: line {line}")
        line += section.count("\n") + 2
    return "\n\n".join(["\n".join(head) + f'"""\n{imports}', *sections]) + "\n"


def project_checksums(config: "Config", trainer_file: Path | None = None) -> dict[str, str]:
    """Of what the run takes from each of our modules. Neither the device nor comments and spacing change them."""
    linker, found = link_run(config, trainer_file, for_cpu=True)[1], {}
    for module in linker.our_modules():
        if module.path or module.name == "train_gpt":
            code = [ast.unparse(ast.parse(one.source)) for one in module.statements if one in linker.ours]
            found[module.name] = text_checksum(repr(code))
    return found
