"""Make an attempt's folder, or open it again, before any run starts."""

import sys
from pathlib import Path

from speedrun.attempts.folder import MANIFEST, SCRIPT, Attempt
from speedrun.attempts.inputs import check_inputs
from speedrun.bundling.script import portable, write_script
from speedrun.catalogue import FINEWEB_FOLDER
from speedrun.disk import write_whole
from speedrun.logs.format import fingerprint, with_seed
from speedrun.plan import Plan
from speedrun.presets import BENCHMARK
from speedrun.refusal import Refusal
from speedrun.runlog import departure_line
from speedrun.shards import fineweb_names
from speedrun.sources import FineWeb, ShardFiles
from speedrun.vetting import vet


def describe(plan: Plan, folder: Path, ranks: int) -> tuple[Attempt, str]:
    """The attempt that this plan would be, and its script. Nothing is written yet."""
    vetted = vet(plan)
    script, data, shards, linked = write_script(plan := vetted.plan), plan.data, [], None
    for name in vetted.inputs:
        if ".." in Path(name).parts and not Path(name).is_absolute():
            raise Refusal(f"the recipe reads {name}, but each run has a folder of its own. Give that file's full path.")
    if plan.preset == BENCHMARK and plan.departures():
        print(departure_line(plan), file=sys.stderr)
    if isinstance(data, FineWeb | ShardFiles):
        names = fineweb_names(data.train_shards) if isinstance(data, FineWeb) else data.tokens
        shards = [str(data.folder.absolute() / name) for name in names]
        linked = str(data.folder.absolute()) if getattr(portable(plan).data, "folder", None) == FINEWEB_FOLDER else None
    attempt = Attempt(
        folder=folder,
        recipe=plan.recipe_name,
        fingerprint=fingerprint(script),
        steps=plan.steps,
        scored_step=plan.scored_step,
        preset=plan.preset,
        device=plan.device,
        compiled=plan.compiled,
        ranks=ranks,
        shards=shards,
        linked_data=linked,
        inputs={name: str(Path(name).absolute()) for name in vetted.inputs},
        is_resumable=vetted.is_resumable,
    )
    return attempt, script


def plan_seeds(attempt: Attempt, count: int | None, first: int | None) -> None:
    """Seeds can be added, and never taken away."""
    planned = attempt.seeds
    first = (planned[0] if planned else 0) if first is None else first
    wanted = list(range(first, first + (count or len(planned))))
    if wanted[-1] >= 2**32:
        raise Refusal(f"the last seed would be {wanted[-1]}, and seeds are below {2**32}.")
    if wanted[: len(planned)] != planned:
        raise Refusal(f"{attempt.folder} has planned the seeds {planned[0]} to {planned[-1]}, and none may be dropped.")
    if added := wanted[len(planned) :]:
        attempt.rounds.append(added)


def freeze(attempt: Attempt, script: str, count: int | None, first: int | None) -> Attempt:
    """Write the script and the seeds, or take over what the same script has done in that folder."""
    folder = attempt.folder
    if (folder / MANIFEST).exists():
        earlier = Attempt.open(folder)
        if earlier.fingerprint != attempt.fingerprint:
            raise Refusal(
                f"{folder} holds an attempt with other settings or code ({earlier.recipe}, {earlier.steps} steps).\n"
                f"Give a new --out, or go on with the frozen script: {earlier.command()}"
            )
        attempt.rounds, attempt.starts, attempt.outcomes = earlier.rounds, earlier.starts, earlier.outcomes
        attempt.results, attempt.checksums = earlier.results, earlier.checksums
        check_inputs(attempt)
    else:
        for path in folder.glob("[!.]*"):
            if not (path.name == SCRIPT and fingerprint(path.read_text("utf-8", "replace")) == attempt.fingerprint):
                raise Refusal(f"{folder} holds {path.name} and is not an attempt. Give a new or empty --out.")
    plan_seeds(attempt, count, first)
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / SCRIPT, with_seed(script, attempt.seeds[0]))
    attempt.save()
    return attempt
