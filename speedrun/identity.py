"""What a resumed run may not change. The ranks, the micro-batch, the device and all paths may."""

import ast
import zlib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from optimizers.keys import list_entries
from optimizers.recipes import recipe_module_name
from optimizers.validity import stage_entries
from speedrun import RELEASE
from speedrun.bundling.literals import Writer
from speedrun.bundling.script import code_checksums
from speedrun.disk import checksum_of
from speedrun.plan import Plan
from speedrun.presets import Preset
from speedrun.vetting import Vetted


def recipe_identity(plan: Plan) -> dict[str, str]:
    groups = plan.recipe.groups
    found = {"the order of the patterns": " ".join(groups)}
    for pattern, group in groups.items():
        found[f"the list of stages of {pattern}"] = " → ".join(type(stage).__name__ for stage in group.stages)
    writer = Writer(recipe_module_name(plan.recipe_file) if plan.recipe_file else None)
    for entry in list_entries(plan.recipe):
        is_plain = isinstance(entry.value, int | float | str | tuple | None)
        kind = getattr(entry.value, "__name__", type(entry.value).__name__)
        found[f"the recipe's {entry.key}"] = repr(entry.value) if is_plain else kind
        if isinstance(entry.value, list | Mapping | Path):
            found[f"the value of {entry.key}"] = " ".join(writer.write(entry.value).split())
    return found


def describe_run(vetted: Vetted, trainer_file: Path | None = None) -> dict[str, Any]:
    """The run's `identity`, this `release`, and a checksum of the `code` that it takes from each module."""
    plan = vetted.plan
    found: dict[str, Any] = {"recipe": plan.recipe_name.split()[0], "preset": plan.preset, "seed": plan.seed}
    sizes = [field.name for field in fields(Preset) if field.name != "micro_batch"]
    found |= {name: getattr(plan, name) for name in (*sizes, "vocab_size", "bf16")}
    checksum = 0
    for shard in plan.data.open_shards():
        checksum = zlib.crc32(shard.data, checksum)
    found["the data's checksum"] = f"{checksum:08x}"
    if plan.recipe_file is not None:
        code = ast.unparse(ast.parse(plan.recipe_file.read_bytes()))
        found["the recipe file's checksum"] = f"{zlib.crc32(code.encode()):08x}"
    helpers, project = code_checksums(plan, trainer_file)
    found |= {f"the checksum of the module {name}": value for name, value in helpers.items()}
    for path in map(Path, vetted.inputs):
        key = f"the checksum of {path.name}"
        found[key] = " ".join(sorted([*found.get(key, "").split(), checksum_of(path)]))
    return {"identity": found | recipe_identity(plan), "release": RELEASE, "code": project}


def differences(stored: Mapping[str, Any], run: Mapping[str, Any], plan: Plan) -> list[str]:
    """Another release has other code and may describe more settings, but a stage that it adds is a difference."""
    was, now, is_same_release = stored["identity"], run["identity"], stored.get("release") == RELEASE
    added = now if is_same_release else [f"the recipe's {entry.key}" for entry in stage_entries(plan.recipe)]
    found = [
        f"{key} was {was.get(key, 'absent')} and is {now.get(key, 'absent')}"
        for key in dict.fromkeys([*was, *added])
        if was.get(key) != now.get(key)
    ]
    if is_same_release and not found:
        edited = [name for name in stored["code"] | run["code"] if stored["code"].get(name) != run["code"].get(name)]
        return [f"the module {name} has been edited" for name in edited]
    return found
