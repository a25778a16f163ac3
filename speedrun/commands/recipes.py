"""The commands that show a recipe: as its settings, or as a script."""

import sys
from argparse import Namespace
from dataclasses import is_dataclass

from optimizers import Recipe, Schedule, Stage, load_recipe
from optimizers.changes import apply_changes, with_dependants
from optimizers.keys import group_names, list_entries
from optimizers.recipes import LISTINGS
from optimizers.validity import check_run
from speedrun.bundling.script import write_script
from speedrun.planning import plan_elsewhere
from speedrun.refusal import Refusal
from speedrun.vetting import vet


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
    ]
    return "\n".join(lines)


def recipes(options: Namespace) -> None:
    if options.name is None and options.set:
        raise Refusal("--set needs the NAME of a recipe.")
    if options.name is None:
        print(published_table())
        return
    recipe = apply_changes(written := load_recipe(options.name), with_dependants(written, options.set))
    check_run(recipe, recipe.steps)
    print(settings_text(recipe))


def bundle(options: Namespace) -> None:
    options.recipe = options.name or options.recipe
    script = write_script(vet(plan_elsewhere(options)).plan)
    if options.out is None:
        sys.stdout.buffer.write(script.encode())
        return
    if options.out.exists() and not options.out.read_bytes().startswith(script.partition("\n")[0].encode()):
        raise Refusal(f"{options.out} exists and is not a script of `speedrun bundle`. Give another --out.")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(script, "utf-8")
    print(f"Wrote {options.out} ({len(script.splitlines())} lines).")
