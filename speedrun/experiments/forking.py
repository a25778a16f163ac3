"""Fork a sweep's variants from its baseline, and make each forked run wait for its checkpoint."""

from collections.abc import Iterator, Sequence

from optimizers import Recipe
from speedrun.disk import check_room
from speedrun.errors import Refusal
from speedrun.experiments.attempt import Attempt, Branch
from speedrun.presets import architecture_of
from speedrun.run.config import Config
from speedrun.run.forks import check_fork_step
from speedrun.run.machine import checkpoint_bytes


def what_trains(recipe: Recipe) -> str:
    """All of a recipe but the settings that only validation sees."""
    groups = [
        (pattern, group.lr, type(stage), [one for one in vars(stage).items() if one[0] not in stage.for_validation])
        for pattern, group in recipe.groups.items()
        for stage in group.stages
    ]
    return repr(vars(recipe) | {"groups": groups})


def differs_only_in_validation(variant: Config, baseline: Config) -> bool:
    one, other = ((config.steps, config.recipe_name.split()[0]) for config in (variant, baseline))
    return one == other and what_trains(variant.recipe) == what_trains(baseline.recipe)


def branch_for(variant: Config, trunk: Attempt, baseline: Config, step: int) -> Branch:
    check_fork_step(step, variant)
    if architecture_of(variant.recipe) is not architecture_of(baseline.recipe):
        raise Refusal(
            f"{variant.recipe_name} trains another model than {trunk.recipe}, so it cannot be forked from it."
        )
    only_validates = differs_only_in_validation(variant, baseline)
    at = variant.scored_step if only_validates else step
    return Branch(trunk=trunk.folder.name, fingerprint=trunk.fingerprint, step=at, only_validates=only_validates)


def check_resumable(attempt: Attempt) -> None:
    if not attempt.is_resumable:
        raise Refusal(f"{attempt.recipe} keeps something outside step.state, so no checkpoint holds all its state.")


def plan_trunk(trunk: Attempt, baseline: Config, variants: Sequence[Config], step: int, seeds: int) -> None:
    """The baseline runs whole, and keeps the checkpoints from which such variants start."""
    check_fork_step(step, baseline)
    check_resumable(trunk)
    trunk.kept_steps = sorted({branch_for(variant, trunk, baseline, step).step for variant in variants})
    lacking = len(trunk.kept_steps) * seeds - len(list(trunk.work_folder.glob("seed-*-kept-step-*.pt")))
    check_room(trunk.folder, max(lacking, 0) * checkpoint_bytes(baseline), "the checkpoints to fork from")


def plan_branch(attempt: Attempt, variant: Config, trunk: Attempt, baseline: Config, step: int) -> None:
    check_resumable(attempt)
    attempt.branch = branch_for(variant, trunk, baseline, step)


def ready(
    jobs: Sequence[tuple[Attempt, int]], running: Sequence[tuple[Attempt, int]] = ()
) -> Iterator[tuple[Attempt, int]]:
    """The jobs that are not forked from one of these runs, which have not ended."""
    folders = {attempt: attempt.folder.resolve() for attempt in dict([*jobs, *running])}
    trunks = {attempt: attempt.trunk_folder for attempt in folders}
    unended = {(folders[attempt], seed) for attempt, seed in (*jobs, *running)}
    return ((attempt, seed) for attempt, seed in jobs if (trunks[attempt], seed) not in unended)


def check_trunks(jobs: Sequence[tuple[Attempt, int]]) -> None:
    could_start = set(ready(jobs))
    for attempt, seed in jobs:
        if attempt.branch is None or attempt.trunk_folder is None:
            continue
        trunk = Attempt.open(attempt.trunk_folder)
        if trunk.fingerprint != attempt.branch.fingerprint:
            raise Refusal(f"{trunk.folder} is not the attempt from which {attempt.folder} was forked.")
        has_failed = trunk.outcomes.get(seed) in ("crashed", "diverged")
        if not (attempt.forked_checkpoint(seed).exists() or has_failed or (attempt, seed) not in could_start):
            hint = "Give a new --out." if seed in trunk.outcomes else "Repeat the sweep, which runs its baseline first."
            raise Refusal(f"{trunk.folder} has no checkpoint of seed {seed} at step {attempt.branch.step}. {hint}")
