"""Fix an attempt's script, seeds and inputs before any run starts."""

import inspect
import sys
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from speedrun.bundle.checks import check_script
from speedrun.bundle.host import Host
from speedrun.bundle.optimizer import module_of
from speedrun.bundle.script import portable, write_script
from speedrun.bundle.upstream import diff_from_baseline, write_upstream_script
from speedrun.data.shards import FINEWEB_FOLDER, fineweb_names
from speedrun.data.sources import FineWeb, PythonText, ShardFiles
from speedrun.data.windows import text_of
from speedrun.disk import checksum_of, write_whole
from speedrun.errors import Refusal
from speedrun.experiments.attempt import DIFFERENCE, RECIPE_FOLDER, SCRIPT, Attempt
from speedrun.logs.reading import fingerprint, with_seed
from speedrun.logs.result import MANIFEST
from speedrun.presets import BENCHMARK
from speedrun.run.config import Config


@cache
def python_text_checksum() -> str:
    return f"{zlib.crc32(PythonText(0).open_shards()[1].data):08x}"


def missing_inputs(attempt: Attempt) -> list[str]:
    return [path for path in (*attempt.shards, *attempt.inputs.values()) if not Path(path).exists()]


def current_checksums(attempt: Attempt) -> list[str]:
    """Of each shard, or else of Python's own text; and then of each file that the recipe reads."""
    data = [checksum_of(Path(shard)) for shard in attempt.shards] or [python_text_checksum()]
    return data + [checksum_of(Path(path)) for path in attempt.inputs.values()]


def check_inputs(attempt: Attempt) -> None:
    """The first call notes the checksums. The caller saves them."""
    if missing := missing_inputs(attempt):
        raise Refusal(f"{missing[0]} is missing. Put it back, or repeat the command that began the attempt.")
    found = current_checksums(attempt)
    attempt.checksums = attempt.checksums or found
    names = [*(attempt.shards or [str(PythonText(0))]), *attempt.inputs.values()]
    if found != attempt.checksums:
        changed = [name for name, now, was in zip(names, found, attempt.checksums, strict=False) if now != was]
        raise Refusal(
            f"{changed[0] if changed else 'the list of files that the recipe reads'} is not as it was when "
            f"{attempt.folder} began, and all its seeds must read the same.\n"
            "Put it back as it was, or give a new --out."
        )


class Draft(NamedTuple):
    """An attempt that is not written yet."""

    attempt: Attempt
    script: str
    files: dict[str, str]  # the text of its other files, by their names


def recipe_files(config: Config) -> dict[str, str]:
    """The recipe as it is written, for whoever builds on the result."""
    if config.recipe_file is None:
        name = module_of(config.recipe_name.split()[0])
        return {f"{name.rpartition('.')[2]}.py": inspect.getsource(sys.modules[name])}
    main, *helpers = (module for module in config.recipe_file.modules.values() if module.path)
    paths = {
        one: one.name.replace(".", "/") + ("/__init__.py" if one.label == "__init__.py" else ".py") for one in helpers
    }
    return {path: module.source for module, path in {**paths, main: main.label}.items()}


def describe(config: Config, folder: Path, ranks: int, host: Host | None = None) -> Draft:
    checked = check_script(config, host=host)
    config, data, shards, linked = checked.config, text_of(config.data), [], None
    script = write_upstream_script(config, host, checked.is_resumable) if host else write_script(config)
    link = host and host.data_folder()
    for name in checked.inputs:
        if ".." in Path(name).parts and not Path(name).is_absolute():
            raise Refusal(f"the recipe reads {name}, but each run has a folder of its own. Give that file's full path.")
    if config.preset == BENCHMARK and config.departure():
        print(config.departure(), file=sys.stderr)
    if isinstance(data, FineWeb | ShardFiles):
        names = fineweb_names(data.train_shards) if isinstance(data, FineWeb) else data.tokens
        shards = [str(data.folder.absolute() / name) for name in names]
        linked = (
            str(data.folder.absolute())
            if link or getattr(portable(config).data, "folder", None) == FINEWEB_FOLDER
            else None
        )
    elif host and link:
        linked = str((host.clone / link).absolute())
    attempt = Attempt(
        folder=folder,
        recipe=config.recipe_name,
        fingerprint=fingerprint(script),
        steps=config.steps,
        scored_step=config.scored_step,
        preset=config.preset,
        device=config.device,
        compiled=config.compiled,
        ranks=ranks,
        batch_sequences=config.batch_sequences,
        shards=shards,
        linked_data=linked,
        inputs={name: str(Path(name).absolute()) for name in checked.inputs},
        is_resumable=checked.is_resumable and host is None,
        upstream=str(host.clone.absolute()) if host else None,
        data_link=str(link or FINEWEB_FOLDER),
    )
    files = {f"{RECIPE_FOLDER}/{name}": text for name, text in recipe_files(config).items()}
    return Draft(attempt, script, files | ({DIFFERENCE: diff_from_baseline(host, script)} if host else {}))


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


def check_unused(attempt: Attempt) -> None:
    for path in attempt.folder.glob("[!.]*"):
        if not (path.name == SCRIPT and fingerprint(path.read_text("utf-8", "replace")) == attempt.fingerprint):
            raise Refusal(f"{attempt.folder} holds {path.name} and is not an attempt. Give a new or empty --out.")


def freeze(draft: Draft, count: int | None, first: int | None) -> Attempt:
    """Write the script and the seeds, or take over what the same script has done in that folder."""
    attempt, script, folder = draft.attempt, draft.script, draft.attempt.folder
    if (folder / MANIFEST).exists():
        earlier = Attempt.open(folder)
        if earlier.reproduction or earlier.fingerprint != attempt.fingerprint:
            raise Refusal(
                f"{folder} holds an attempt with other settings or code ({earlier.recipe}, {earlier.steps} steps).\n"
                f"Give a new --out, or go on with the frozen script: {earlier.command()}"
            )
        if earlier.branch != attempt.branch:
            how = f"forked after step {earlier.branch.step} from {earlier.branch.trunk}" if earlier.branch else "whole"
            raise Refusal(f"the runs in {folder} are {how}, unlike those asked for now. Give a new --out.")
        attempt.kept_steps = sorted({*attempt.kept_steps, *earlier.kept_steps})
        attempt.rounds, attempt.starts, attempt.outcomes = earlier.rounds, earlier.starts, earlier.outcomes
        attempt.results, attempt.checksums = earlier.results, earlier.checksums
        check_inputs(attempt)
    else:
        check_unused(attempt)
    plan_seeds(attempt, count, first)
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / SCRIPT, with_seed(script, attempt.seeds[0]))
    attempt.save()
    for name, text in draft.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, with_seed(text, attempt.seeds[0]))
    return attempt
