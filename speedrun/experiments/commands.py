"""The commands `attempt` and `sweep`."""

import shlex
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from optimizers import Recipe, Stage
from optimizers.settings import list_entries
from speedrun.bundle.checks import one_examiner
from speedrun.bundle.host import Host
from speedrun.bundle.recipe_file import refuse_training_script
from speedrun.disk import locked
from speedrun.errors import Refusal
from speedrun.experiments.attempt import Attempt
from speedrun.experiments.cluster import Cluster
from speedrun.experiments.forking import plan_branch, plan_trunk
from speedrun.experiments.freezing import Draft, describe, freeze, plan_seeds
from speedrun.experiments.runner import ranks_of_a_run, reopen_crashed, run_attempts, standing
from speedrun.experiments.sweep import (
    SWEEP_PICTURE,
    grid_points,
    rank_variants,
    ranking_text,
    read_variant,
    variant_folder,
)
from speedrun.logs.reports import as_json
from speedrun.logs.result import MANIFEST
from speedrun.presets import BENCHMARK, NODE_GPUS, check_ranks
from speedrun.run.config import Config
from speedrun.run.machine import choose_device
from speedrun.run.options import Parser, add_run_options, watching
from speedrun.run.preflight import (
    check_machine,
    check_wandb,
    config_here,
    config_in_host,
    fetch_and_find_fineweb,
    find_fineweb,
    make_config,
    preset_of,
    usual_preset,
    wanted_device,
)

RUNNING = "running the attempt in"


def variant_config(options: Namespace, recipe: str, changes: tuple[str, ...] = (), host: Host | None = None) -> Config:
    own = {"recipe": recipe, "set": [*options.set, *changes], "seed": 0, "log_dir": Path("logs")}
    options = Namespace(**vars(options) | own)
    device, is_here = device_of(options), options.slurm is None
    find = fetch_and_find_fineweb if device == "cuda" else find_fineweb
    if host is None and is_here:
        return config_here(options, ranks_of(options), fetch=True)
    if host is None:
        check_ranks(preset_of(options, device).batch_sequences, ranks_of(options))
        return make_config(options, device, find)
    if is_here:
        check_machine(options, device)
    check_ranks(host.sizes()["batch_sequences"], ranks_of(options))
    return config_in_host(options, host, device, find)


def device_of(options: Namespace) -> str:
    """A cluster's login node does not show what its other nodes have."""
    if options.slurm is None:
        return choose_device(wanted_device(options))
    return wanted_device(options) or ("cpu" if options.preset == "tiny" else "cuda")


def ranks_of(options: Namespace) -> int:
    device = device_of(options)
    preset = options.preset or usual_preset(device)
    if options.slurm is not None:
        return options.nproc_per_node or (NODE_GPUS if preset == BENCHMARK else 1)
    return options.nproc_per_node or ranks_of_a_run(device, preset)


def cluster_of(options: Namespace) -> Cluster | None:
    """It also refuses the options of this command that cannot work, before anything is written."""
    check_wandb(options)
    return None if options.slurm is None else Cluster(options.slurm)


def given_run_options(options: Namespace) -> list[str]:
    """As words for a command line."""
    add_run_options(parser := Parser())
    words = []
    for key, default in vars(parser.parse_args([])).items():
        name, value = key.replace("_", "-"), getattr(options, key)
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif value != default:
            words += [word for one in (value if key == "set" else [value]) for word in (f"--{name}", str(one))]
    return words


def reopen(options: Namespace) -> Attempt:
    if given := given_run_options(options) + ["--upstream"] * bool(options.upstream):
        raise Refusal(f"{given[0]} needs a RECIPE: with none, the frozen script goes on as it is.")
    if (this := Attempt.open(options.out)).reproduction:
        raise Refusal(f"{options.out} is a reproduction. Go on with: {this.command()}")
    this.ranks = options.nproc_per_node or this.ranks
    plan_seeds(this, options.seeds, options.first_seed)
    return this


def watch(attempts: list[Attempt], options: Namespace) -> None:
    for one in attempts:
        one.watching = watching(options)
        if one.watching and not one.is_resumable:
            raise Refusal(f"{one.watching[0]} needs a script in our own form, whose stages keep all in step.state.")


def run_to_the_end(attempts: list[Attempt], retry_crashed: bool, cluster: Cluster | None = None) -> int:
    if retry_crashed:
        for one in attempts:
            reopen_crashed(one)
    run_attempts(attempts, cluster)
    return int(any(outcome != "finished" for one in attempts for outcome in one.outcomes.values()))


def check_seeds_given(options: Namespace) -> None:
    if options.seeds is None and not (options.out / MANIFEST).exists():
        raise Refusal("give the number of runs with --seeds N.")


def tell_failures(attempt: Attempt) -> None:
    for seed, outcome in attempt.outcomes.items():
        if outcome != "finished":
            hint = " --retry-crashed runs it again." if outcome == "crashed" else ""
            print(f"Seed {seed} {outcome}: see {attempt.try_folder(seed)}.{hint}")


def attempt(options: Namespace) -> int:
    cluster = cluster_of(options)
    if options.recipe is None:
        Attempt.open(options.out)
    else:
        refuse_training_script(options.recipe)
        check_seeds_given(options)
        host = options.upstream and Host(options.upstream)
        draft = describe(variant_config(options, options.recipe, host=host), options.out, ranks_of(options), host)
    with locked(options.out, RUNNING):
        this = reopen(options) if options.recipe is None else freeze(draft, options.seeds, options.first_seed)
        watch([this], options)
        this.save()
        print(
            f"{options.out}: {this.recipe} on {this.preset}, seeds {this.seeds[0]} to {this.seeds[-1]}.",
            file=sys.stderr,
        )
        status = run_to_the_end([this], options.retry_crashed, cluster)
    tell_failures(this)
    print(f"{this.recipe} at step {this.scored_step}: {standing(this)}.")
    print(f"Next: speedrun verify {shlex.quote(str(options.out))}")
    return status


def ablations(recipe: Recipe, named: list[str]) -> list[tuple[str, ...]]:
    """Each named stage left out in turn or, with none named, each stage of the hidden matrices."""
    stages = [entry for entry in list_entries(recipe) if isinstance(entry.value, Stage)]
    hidden = [f"hidden.{entry.name}" for entry in stages if entry.group.partition(".")[0] == "hidden"]
    return [(f"{key}=off",) for key in dict.fromkeys(named or hidden or [entry.name for entry in stages])]


@one_examiner()
def sweep(options: Namespace) -> int:
    from speedrun.experiments.pictures import draw_sweep  # `attempt` need not wait for matplotlib

    points, drafts = grid_points(options.grid), dict[object, Draft]()
    configs, cluster = [], cluster_of(options)
    for position, (recipe, own) in enumerate(map(read_variant, options.recipes)):
        left_out = []
        if options.ablate is not None:
            left_out = ablations(variant_config(options, recipe, own).recipe, options.ablate)
        variants = [()] * (position == 0 or not options.grid) + points + left_out
        for config in [variant_config(options, recipe, (*own, *changes)) for changes in variants]:
            # A point of the grid that is the recipe itself needs no runs of its own.
            key = recipe, repr([(entry.key, entry.value) for entry in list_entries(config.recipe)]), config.steps
            if key not in drafts:
                configs.append(config)
                drafts[key] = describe(config, options.out / variant_folder(config.recipe_name), ranks_of(options))
    if len(drafts) < 2:
        raise Refusal("there is nothing to compare. Give --grid, --ablate or a second recipe.")
    if len(folders := {draft.attempt.folder for draft in drafts.values()}) < len(drafts):
        raise Refusal("two of the recipe files have one name. Rename one of them.")
    if options.fork_at:
        trunk, *others = (draft.attempt for draft in drafts.values())
        plan_trunk(trunk, configs[0], configs[1:], options.fork_at, options.seeds)
        for other, config in zip(others, configs[1:], strict=True):
            plan_branch(other, config, trunk, configs[0], options.fork_at)
    with ExitStack() as locks:
        for folder in sorted(folders):
            locks.enter_context(locked(folder, RUNNING))
        attempts = [freeze(draft, options.seeds, options.first_seed) for draft in drafts.values()]
        watch(attempts, options)
        run_to_the_end(attempts, options.retry_crashed, cluster)
    rows = rank_variants(attempts)
    print(as_json(rows) if options.json else ranking_text(rows))
    draw_sweep(rows, options.out / SWEEP_PICTURE)
    print(f"Picture: {options.out / SWEEP_PICTURE}", file=sys.stderr)
    return int(any(outcome == "crashed" for one in attempts for outcome in one.outcomes.values()))
