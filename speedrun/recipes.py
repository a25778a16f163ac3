"""The commands that show a recipe: as its settings, or as a script."""

import sys
from argparse import Namespace
from dataclasses import is_dataclass
from pathlib import Path

from optimizers import Recipe, Schedule, Stage, load_recipe
from optimizers.checks import check_run, with_dependants
from optimizers.recipes import LISTINGS
from optimizers.settings import apply_changes, group_names, list_entries
from speedrun.bundle.checks import check_script
from speedrun.bundle.host import Host
from speedrun.bundle.recipe_file import refuse_training_script
from speedrun.bundle.script import FIRST_LINE, write_script
from speedrun.bundle.upstream import MARK, write_upstream_script
from speedrun.data.sources import assume_fineweb
from speedrun.errors import Refusal
from speedrun.run.preflight import config_elsewhere, config_in_host


def published_table() -> str:
    lines = [f"{'recipe':<19}{'steps':>5}  {'mean loss (n)':<14}idea"]
    for name, row in LISTINGS.items():
        evidence = f"{row.loss:.4f}" + (f" ({row.runs})" if row.runs else "") if row.loss else "-"
        lines.append(f"{name:<19}{row.steps or '-':>5}  {evidence:<14}{row.idea}: {row.source}")
    return "\n".join(
        [*lines, "", "The results are their authors'. `speedrun recipes NAME` lists a recipe's stages and keys."]
    )


def shown(value: object) -> str:
    if isinstance(value, Stage):
        return f"# {(type(value).__doc__ or '').strip().partition(chr(10))[0]}"
    if isinstance(value, Schedule) or is_dataclass(value):
        return f"= {type(value).__name__}(…)"
    return f"= {getattr(value, '__name__', None) or repr(value)}"


def settings_text(recipe: Recipe) -> str:
    entries, patterns = list_entries(recipe), {name: pattern for pattern, name in group_names(recipe).items()}
    width, lines = max(len(entry.key) for entry in entries), []
    for entry in entries:
        if entry.name == "lr":
            stages = " → ".join(type(stage).__name__ for stage in recipe.groups[patterns[entry.group]].stages)
            lines += ["", f"{patterns[entry.group]}: {stages}"]
        lines.append(f"  {entry.key:<{width}} {shown(entry.value)}")
    lines += [
        "",
        "Change them with --set KEY=VALUE, KEY*=FACTOR or STAGE=off. A key may leave out words before its last.",
        "Add a stage with --set 'STAGE.after=NEW(…)' or 'STAGE.before=NEW(…)'.",
    ]
    return "\n".join(lines)


def recipes(options: Namespace) -> None:
    if options.name is None and options.set:
        raise Refusal("--set needs the NAME of a recipe.")
    if options.name is None:
        print(published_table())
        return
    refuse_training_script(options.name)
    recipe = apply_changes(written := load_recipe(options.name), with_dependants(written, options.set))
    check_run(recipe, recipe.steps)
    print(settings_text(recipe))


def bundled(options: Namespace) -> str:
    if options.upstream is None:
        return write_script(check_script(config_elsewhere(options)).config)
    host = Host(options.upstream)
    checked = check_script(config_in_host(options, host, "cuda", assume_fineweb), host=host)
    return write_upstream_script(checked.config, host, has_trials=checked.is_resumable)


def is_bundled(path: Path) -> bool:
    text = path.read_text("utf-8", "replace")
    return text.startswith(FIRST_LINE) or f"\n{MARK}" in text


def bundle(options: Namespace) -> None:
    options.recipe = options.name or options.recipe
    script = bundled(options)
    if options.out is None:
        sys.stdout.buffer.write(script.encode())
        return
    if options.out.exists() and not is_bundled(options.out):
        raise Refusal(f"{options.out} exists and is not a script of `speedrun bundle`. Give another --out.")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(script, "utf-8")
    print(f"Wrote {options.out} ({len(script.splitlines())} lines).")
