"""`attempt` and `sweep`."""

import shlex
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from optimizers.keys import list_entries
from speedrun.attempts.folder import MANIFEST, Attempt
from speedrun.attempts.freezing import describe, freeze, plan_seeds
from speedrun.attempts.ranking import rank_variants, ranking_text
from speedrun.attempts.runner import ranks_of_a_run, run_attempts, standing
from speedrun.attempts.sweep import ablations, grid_points, read_variant, variant_folder
from speedrun.attempts.tries import reopen_crashed
from speedrun.disk import locked
from speedrun.logs.reports import as_json
from speedrun.machine import choose_device
from speedrun.options import Parser, add_run_options
from speedrun.plan import Plan
from speedrun.planning import plan_run, usual_preset
from speedrun.refusal import Refusal

RUNNING = "running the attempt in"


def plan_variant(options: Namespace, recipe: str, changes: tuple[str, ...] = ()) -> tuple[Plan, int]:
    device = choose_device(options.device)
    ranks = options.nproc_per_node or ranks_of_a_run(device, options.preset or usual_preset(device))
    own = {"recipe": recipe, "set": [*options.set, *changes], "seed": 0, "log_dir": Path("logs")}
    return plan_run(Namespace(**vars(options) | own), ranks, fetch=True), ranks


def reopen(options: Namespace) -> Attempt:
    add_run_options(parser := Parser())
    if given := [key for key, default in vars(parser.parse_args([])).items() if getattr(options, key) != default]:
        raise Refusal(f"--{given[0].replace('_', '-')} needs a RECIPE: with none, the frozen script goes on as it is.")
    this = Attempt.open(options.out)
    this.ranks = options.nproc_per_node or this.ranks
    plan_seeds(this, options.seeds, options.first_seed)
    return this


def run_to_the_end(attempts: list[Attempt], retry_crashed: bool) -> int:
    for one in attempts if retry_crashed else ():
        reopen_crashed(one)
    run_attempts(attempts)
    return int(any(outcome != "finished" for one in attempts for outcome in one.outcomes.values()))


def attempt(options: Namespace) -> int:
    if options.recipe is None:
        Attempt.open(options.out)
    elif options.seeds is None and not (options.out / MANIFEST).exists():
        raise Refusal("give the number of runs with --seeds N.")
    else:
        plan, ranks = plan_variant(options, options.recipe)
        described = describe(plan, options.out, ranks)
    with locked(options.out, RUNNING):
        this = reopen(options) if options.recipe is None else freeze(*described, options.seeds, options.first_seed)
        this.save()
        print(
            f"{options.out}: {this.recipe} on {this.preset}, seeds {this.seeds[0]} to {this.seeds[-1]}.",
            file=sys.stderr,
        )
        status = run_to_the_end([this], options.retry_crashed)
    for seed, outcome in this.outcomes.items():
        if outcome != "finished":
            print(
                f"Seed {seed} {outcome}: see {this.try_folder(seed)}."
                + " --retry-crashed runs it again." * (outcome == "crashed")
            )
    print(f"{this.recipe} at step {this.scored_step}: {standing(this)}.")
    print(f"Next: speedrun verify {shlex.quote(str(options.out))}")
    return status


def sweep(options: Namespace) -> int:
    points = grid_points(options.grid)
    variants: dict[object, tuple[Plan, int]] = {}
    for position, (recipe, own) in enumerate(map(read_variant, options.recipes)):
        left_out = []
        if options.ablate is not None:
            left_out = ablations(plan_variant(options, recipe, own)[0].recipe, options.ablate)
        for changes in [()] * (position == 0 or not options.grid) + points + left_out:
            plan, ranks = plan_variant(options, recipe, (*own, *changes))
            # A point of the grid that is the recipe itself needs no runs of its own.
            settings = repr([(entry.key, entry.value) for entry in list_entries(plan.recipe)])
            variants.setdefault((recipe, settings, plan.steps), (plan, ranks))
    if len(variants) < 2:
        raise Refusal("there is nothing to compare. Give --grid, --ablate or a second recipe.")
    described = [describe(plan, options.out / variant_folder(plan.recipe_name), n) for plan, n in variants.values()]
    if len({one.folder for one, _ in described}) < len(described):
        raise Refusal("two of the recipe files have one name. Rename one of them.")
    with ExitStack() as locks:
        for one, _ in described:
            locks.enter_context(locked(one.folder, RUNNING))
        attempts = [freeze(one, script, options.seeds, options.first_seed) for one, script in described]
        run_to_the_end(attempts, options.retry_crashed)
    rows = rank_variants(attempts)
    print(as_json(rows) if options.json else ranking_text(rows))
    return int(any(outcome == "crashed" for one in attempts for outcome in one.outcomes.values()))
