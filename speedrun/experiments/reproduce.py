"""The command `reproduce`: a given script as an attempt, and its comparison with the published result."""

import ast
import os
import shlex
import sys
import textwrap
from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path

from speedrun.data.shards import FINEWEB_FOLDER
from speedrun.disk import locked
from speedrun.errors import Refusal
from speedrun.experiments import published, script_needs, script_options
from speedrun.experiments.attempt import SCRIPT, Attempt, Reproduction, gather_whole, script_checksum
from speedrun.experiments.commands import RUNNING, check_seeds_given, run_to_the_end, tell_failures
from speedrun.experiments.freezing import Draft, check_inputs, check_unused, freeze, plan_seeds
from speedrun.experiments.runner import standing, wait_for_leftovers
from speedrun.experiments.script_options import SEED_FIELD, settings_of
from speedrun.logs.reading import Run, fingerprint, read_runs
from speedrun.logs.reports import printable, summary_line
from speedrun.logs.result import MANIFEST, Evidence, gather, score, some_of
from speedrun.logs.script import Script, is_training_script, read_script
from speedrun.logs.script_values import Launch
from speedrun.run.machine import choose_device, usual_ranks

WIDTH = 120


def tell(text: str) -> None:
    lines = textwrap.wrap(
        printable(text), WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    print("\n".join(lines), file=sys.stderr, flush=True)


def find_published(options: Namespace) -> list[Run]:
    """The runs of --published, or else those of the same script in its folder. The attempt's own never count."""
    runs = []
    if options.published:
        runs = gather(options.published).runs
    elif options.source:
        like, others = published.siblings(options.source)
        runs = gather(like).runs if like else []
        if others:
            tell(
                f"Logs beside it with another script or other settings are not counted: {len(others)}. "
                "--published PATH names the logs to count."
            )
    runs = [run for run in runs if not run.path.resolve().is_relative_to(options.out.resolve())]
    if options.published and not any(run.validations for run in runs):
        raise Refusal(f"--published names no log with a validation, apart from those in {options.out}.")
    return runs


def choose_scoring(attempt: Attempt, runs: list[Run], options: Namespace) -> list[Run]:
    """Set the scored step and loss from the published runs. The result is those of them that count."""
    assert attempt.reproduction
    given = attempt.reproduction
    row = published.table_row(Path(given.source)) or published.table_row(runs[0].path)
    step, loss = published.scoring(runs, row, given.is_benchmark)
    attempt.scored_step, attempt.scored_field = options.step or step, options.field or loss
    if row:
        given.table_row = (
            f"Upstream's table, row {row.name[1:]}: mean {row.mean:.4f} at step {row.step}, n = {row.runs}."
        )
    short = {run.path for run in runs if run.last_step < attempt.scored_step and not run.diverged} - {options.source}
    if short and not options.published and len(short) < len({run.path for run in runs}):
        tell(f"Logs beside it that end before step {attempt.scored_step} are not counted: {some_of(sorted(short))}.")
        runs = [run for run in runs if run.path not in short]
    result = score(Evidence(runs), attempt.scored_step, attempt.scored_field, track=3)
    tell(f"Published: {summary_line(result)}.")
    if row:
        tell(given.table_row)
    return runs


def tell_variables(launch: Launch, origins: dict[str, dict[str, str]]) -> None:
    for origin, variables in origins.items():
        if variables:
            tell(f"Variables from {origin}: {' '.join(map('='.join, variables.items()))}")
    unset = [name for name in settings_of(launch.script) if name not in launch.variables and name not in os.environ]
    if unset:
        tell(f"Variables that it reads and that are unset, so its defaults hold ({len(unset)}): {' '.join(unset)}")
    if None in launch.script.variable_reads.values():
        tell("It also reads variables whose names it computes. Only those that --env gives are kept for later runs.")


def plan_launch(script: Script, options: Namespace, reference: Run | None) -> Launch:
    """--env comes before the shell, and the shell before the published log."""
    given, seed_names = script_options.read_variables(options.env), script_options.seed_variables(script)
    shell = script_options.shell_variables(script)
    shell = {name: value for name, value in shell.items() if name not in given and name not in seed_names}
    launch = Launch(script, shell | given, options.script_arguments)
    launch = script_options.with_seed_passed(launch)
    logged = published.published_variables(launch, reference) if reference else {}
    launch = replace(launch, variables={**logged, **launch.variables})
    script_options.check_arguments(launch)
    script_options.check_variables(launch)
    seeding = script_options.check_seeding(launch, options.seeds or 1)
    if reference and not options.allow_differences:
        published.check_printed(launch, reference)
        published.check_readme(launch, reference)
    tell(seeding)
    tell_variables(launch, {"--env": given, "your shell": shell, "the published log": logged})
    if reference and (unprinted := published.unprinted_variables(launch, reference)):
        tell(f"The published log does not show {len(unprinted)} of them, which stay unchecked: {some_of(unprinted)}.")
    return launch


def device_for(launch: Launch, asked: str | None) -> str:
    needed = script_needs.needed_device(launch)
    if needed and asked not in (None, needed):
        raise Refusal(f"{launch.script.name} is written for the device {needed}. Leave out --device {asked}.")
    if needed == "cuda" and choose_device(None) == "cpu":
        raise Refusal(
            f"{launch.script.name} needs GPUs, and this machine has none.\n"
            "To try it on a null GPU, add --dry-run and start it with ./run.sh."
        )
    return choose_device(needed or asked)


@dataclass
class Plan:
    """A reproduction that is not written yet."""

    attempt: Attempt
    launch: Launch
    data: script_needs.Wanted | None
    published: list[Run] = field(default_factory=list)

    def find_data(self, given: Path | None) -> None:
        attempt, source = self.attempt, Path(str(self.launch.script.name))
        if self.data is None and given and not self.launch.script.own_settings:
            tell(f"The script does not show where it reads shards, so --data is linked as {FINEWEB_FOLDER}.")
            self.data = script_needs.Wanted(FINEWEB_FOLDER, ["*.bin"])
        if self.data is None:
            if given:
                raise Refusal(f"{source} reads no shards. Leave out --data.")
            return
        folder, shards = script_needs.find_data(self.data, given, source, attempt.device == "cuda")
        attempt.shards = [str(shard) for shard in shards]
        if self.data.folder == Path():
            attempt.inputs |= {shard.name: str(shard) for shard in shards}
        else:
            attempt.data_link, attempt.linked_data = str(self.data.folder), str(folder)

    def write(self, options: Namespace) -> Attempt:
        attempt = freeze(Draft(self.attempt, self.launch.script.text, {}), options.seeds, options.first_seed)
        published.keep_published(attempt, self.published)
        return attempt


def plan_reproduction(options: Namespace, device: str | None = None) -> Plan:
    """All that can be checked before the data is fetched. `device` takes the place of this machine's."""
    source, text = options.source, read_script(options.source)
    if options.modules and not options.modules.is_dir():
        raise Refusal(f"--modules {options.modules} is not a folder.")
    bare = Script(text, source)
    if (bare.tree, "RECIPE") in bare.assignments and not is_training_script(source):
        raise Refusal(f"{source} is a recipe, not a training script. `speedrun attempt` runs it.")
    modules = script_needs.find_modules(bare, [*filter(None, [options.modules]), source.parent])
    if SCRIPT in modules:
        raise Refusal(f"{source} imports {modules[SCRIPT]}, and each run's own script has that name. Rename it.")
    script = script_needs.with_helpers(text, source, modules)
    if not any(isinstance(node, ast.Constant) and "step:" in str(node.value) for node in script.nodes):
        raise Refusal(f"{source} prints no line like `step:125/3250 val_loss:4.58616`, so its runs cannot be scored.")
    runs = find_published(options)
    reference = next((run for run in (*read_runs(source), *runs) if run.validations), None)
    if reference and reference.is_forked:
        raise Refusal(f"{reference.name} is of a forked run. Its script alone would start at step 0, and give another.")
    launch = plan_launch(script, options, reference)
    device = device or device_for(launch, options.device)
    launch = replace(launch, ranks=options.nproc_per_node or usual_ranks(device))
    script_needs.check_script_ranks(launch)
    steps = launch.known(script.length)
    steps = steps if isinstance(steps, int) else (reference and reference.planned) or 0
    data = script_needs.wanted_data(launch, steps)
    is_benchmark = device == "cuda" and bool(data and data.is_fineweb) and not any(run.departure for run in runs)
    attempt = Attempt(
        folder=options.out,
        recipe=source.name,
        fingerprint=fingerprint(text),
        steps=max(run.last_step for run in runs) if runs and runs[0].planned == steps else steps,
        scored_step=options.step or 0,
        scored_field=options.field or "val_loss",
        preset="",
        device=device,
        compiled=script_needs.is_compiled(launch, device),
        ranks=launch.ranks,
        shards=[],
        linked_data=None,
        inputs={name: str(path) for name, path in modules.items()},
        reproduction=Reproduction(
            source=str(source.absolute()),
            checksum=script_checksum(text),
            variables=script_options.frozen_variables(launch),
            arguments=list(launch.arguments),
            is_benchmark=is_benchmark,
            allows_differences=options.allow_differences,
        ),
    )
    if runs:
        runs = choose_scoring(attempt, runs, options)
    else:
        tell("There is no published log, so nothing will be compared. --published PATH names some.")
    if steps and attempt.scored_step > steps:
        raise Refusal(f"{source} takes {steps} steps, so it has no loss at step {attempt.scored_step}. Give --step.")
    return Plan(attempt, launch, data, runs)


def check_repeated(attempt: Attempt, given: Reproduction, options: Namespace) -> None:
    """The first command may be repeated, but it may not change the runs."""
    variables = script_options.read_variables(options.env)
    arguments, seed_words = options.script_arguments, given.arguments[len(options.script_arguments) :]
    changes = {
        "another script": options.source and script_checksum(read_script(options.source)) != given.checksum,
        "other variables": any(given.variables.get(name) != value for name, value in variables.items()),
        "other arguments": arguments
        and (arguments != given.arguments[: len(arguments)] or seed_words[1:] not in ([], [SEED_FIELD])),
        "another device": options.device not in (None, attempt.device),
    }
    if changed := [what for what, holds in changes.items() if holds]:
        raise Refusal(
            f"{attempt.folder} began with {changed[0]}, and all its runs must be alike.\n"
            f"Give a new --out, or go on as it began: {attempt.command()}"
        )


def reopen(options: Namespace) -> Attempt:
    attempt = Attempt.open(options.out)
    if (given := attempt.reproduction) is None:
        raise Refusal(
            f"{options.out} holds an attempt of a recipe. Give a new --out, or go on with: {attempt.command()}"
        )
    check_repeated(attempt, given, options)
    if options.data and attempt.linked_data:  # the shards may have moved, and their checksums must hold
        attempt.linked_data = str(options.data.absolute())
        attempt.shards = [str(options.data.absolute() / Path(shard).name) for shard in attempt.shards]
        check_inputs(attempt)
    given.allows_differences |= options.allow_differences
    attempt.ranks = options.nproc_per_node or attempt.ranks
    plan_seeds(attempt, options.seeds, options.first_seed)
    modules = {
        name: Path(path) for name, path in attempt.inputs.items() if name.endswith(".py") and Path(path).exists()
    }
    script = script_needs.with_helpers(attempt.read_script(), attempt.folder / SCRIPT, modules)
    variables = {name: value for name, value in given.variables.items() if value is not None}
    launch = Launch(script, variables, given.arguments, attempt.ranks)
    script_options.check_seeding(launch, len(attempt.seeds))
    script_needs.check_script_ranks(launch)
    if variables or given.arguments:
        words = [script_options.as_options(variables), *["--"] * bool(given.arguments), *given.arguments]
        tell(f"{options.out} began with: {' '.join(words).strip()}")
    shell = script_options.shell_variables(script)
    if ignored := {name: value for name, value in shell.items() if given.variables.get(name) != value}:
        tell(f"The runs keep the variables that they began with. Your shell's {', '.join(ignored)} has no effect.")
    if (options.published or not published.published_runs(attempt)) and (runs := find_published(options)):
        published.keep_published(attempt, choose_scoring(attempt, runs, options))
    attempt.scored_step = options.step or attempt.scored_step
    attempt.scored_field = options.field or attempt.scored_field
    if runs := published.published_runs(attempt):
        score(Evidence(runs), attempt.scored_step, attempt.scored_field, track=3)
    published.check_scored(attempt)
    attempt.save()
    return attempt


def reproduce(options: Namespace) -> int:
    if options.dry_run:
        raise Refusal("the null GPU is part of a clone. Start this command there, as `./run.sh reproduce …`.")
    plan = None
    if options.source is None:
        Attempt.open(options.out)
    elif not (options.out / MANIFEST).exists():
        check_seeds_given(options)
        plan = plan_reproduction(options)
        check_unused(plan.attempt)  # before minutes go to fetching
        plan.find_data(options.data)
    with locked(options.out, RUNNING):
        attempt = plan.write(options) if plan and not (options.out / MANIFEST).exists() else reopen(options)
        assert attempt.reproduction
        if set(attempt.seeds) - set(attempt.outcomes) or options.retry_crashed:
            tell(
                f"{options.out}: seeds {attempt.seeds[0]} to {attempt.seeds[-1]}. This runs the code of "
                f"{attempt.recipe} as you, with no sandbox. Its copy is {options.out / SCRIPT}."
            )
        wait_for_leftovers([attempt])
        published.check_scored(attempt)
        has_failed = run_to_the_end([attempt], options.retry_crashed)
    tell_failures(attempt)
    if "crashed" in attempt.outcomes.values():
        print(f"{standing(attempt)}. No run may be left out, so nothing is compared.")
        return 1
    lines, disagrees = published.comparison(attempt, gather_whole([attempt.folder]))
    print(printable("\n".join(lines)))
    print(f"Next: speedrun verify {shlex.quote(str(options.out))}")
    return int(has_failed or disagrees)
