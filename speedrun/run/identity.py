"""What a resumed run may not change. The ranks, the micro-batch, the device and all paths may."""

import ast
import re
import zlib
from collections import defaultdict, namedtuple
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from optimizers.checks import stage_entries
from optimizers.settings import list_entries
from speedrun import RELEASE
from speedrun.bundle.checks import Checked
from speedrun.bundle.literals import Writer
from speedrun.bundle.modules import Module
from speedrun.bundle.optimizer import public_variables
from speedrun.bundle.script import project_checksums
from speedrun.disk import checksum_of, text_checksum
from speedrun.presets import Preset
from speedrun.run.config import Config

STORED_IMPORT = namedtuple("Import", "module attribute submodule")  # type: ignore[name-match]
NOT_OF_THE_RUN = re.compile(r"sys\.path\b|if __name__ == '__main__':")


def recipe_identity(config: Config) -> dict[str, str]:
    groups = config.recipe.groups
    found = {"the order of the patterns": " ".join(groups)}
    for pattern, group in groups.items():
        found[f"the list of stages of {pattern}"] = " → ".join(type(stage).__name__ for stage in group.stages)
    writer = Writer(config.recipe_file.module.name if config.recipe_file else None)
    for entry in list_entries(config.recipe):
        is_plain = isinstance(entry.value, int | float | str | tuple | None)
        kind = getattr(entry.value, "__name__", type(entry.value).__name__)
        found[f"the recipe's {entry.key}"] = repr(entry.value) if is_plain else kind
        if isinstance(entry.value, list | Mapping | Path):
            found[f"the value of {entry.key}"] = " ".join(writer.write(entry.value).split())
    return found


def module_checksum(module: Module) -> str:
    """Of a helper's code. Checkpoints hold this text's checksum, so it must not change."""
    code, imports, stars = [], defaultdict(list), []
    for node in module.tree.body:
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            stars.append(next((one.module for one in module.import_nodes[node]), node.module))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for one in module.import_nodes[node]:
                imports[one.name].append(STORED_IMPORT(*one[1:]))
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            code += [] if NOT_OF_THE_RUN.match(text := ast.unparse(node)) else [text]
    return text_checksum(repr([code, (dict(imports), stars)]))


def describe_run(checked: Checked, trainer_file: Path | None = None) -> dict[str, Any]:
    """The run's `identity`, this `release`, and a checksum of the `code` that it takes from each module."""
    config = checked.config
    found: dict[str, Any] = {"recipe": config.recipe_name.split()[0], "preset": config.preset, "seed": config.seed}
    sizes = [field.name for field in fields(Preset) if field.name != "micro_batch"]
    found |= {name: getattr(config, name) for name in (*sizes, "vocab_size", "bf16")}
    checksum = 0
    for shard in config.data.open_shards():
        checksum = zlib.crc32(shard.data, checksum)
    found["the data's checksum"] = f"{checksum:08x}"
    if (file := config.recipe_file) is not None:
        found["the recipe file's checksum"] = text_checksum(ast.unparse(file.module.tree))
        for name, module in list(file.modules.items())[1:]:
            found[f"the checksum of the module {name}"] = module_checksum(module)
        found |= {f"the variable {name}": value or "unset" for name, value in public_variables(file).items()}
    for path in map(Path, checked.inputs):
        key = f"the checksum of {path.name}"
        found[key] = " ".join(sorted([*found.get(key, "").split(), checksum_of(path)]))
    return {
        "identity": found | recipe_identity(config),
        "release": RELEASE,
        "code": project_checksums(config, trainer_file),
    }


def changes_since(stored: Mapping[str, Any], run: Mapping[str, Any], config: Config) -> list[str]:
    """Another release has other code and may describe more settings, but a stage that it adds is a difference."""
    was, now, is_same_release = stored["identity"], run["identity"], stored.get("release") == RELEASE
    added = now if is_same_release else [f"the recipe's {entry.key}" for entry in stage_entries(config.recipe)]
    found = [
        f"{key} was {was.get(key, 'absent')} and is {now.get(key, 'absent')}"
        for key in dict.fromkeys([*was, *added])
        if was.get(key) != now.get(key)
    ]
    if is_same_release and not found:
        edited = [name for name in stored["code"] | run["code"] if stored["code"].get(name) != run["code"].get(name)]
        return [f"the module {name} has been edited" for name in edited]
    return found
