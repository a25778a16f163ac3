"""What a given script needs around it: its modules, its data, its device and a number of ranks that it accepts."""

import ast
import math
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from speedrun.data.shards import FINEWEB_FOLDER, FINEWEB_TRAIN_SHARDS, SHARD_TOKENS, batches_in, fineweb_names
from speedrun.data.sources import FineWeb
from speedrun.errors import Refusal
from speedrun.logs.reading import read_text
from speedrun.logs.script import Script, called, imported_names, keywords, parse
from speedrun.logs.script_values import Input, Launch
from speedrun.presets import BENCHMARK, PRESETS

MOST_RANKS = 64
PATH_PARTS = (ast.JoinedStr, ast.BinOp, ast.Call)


def module_files(name: str, folders: list[Path]) -> dict[str, Path]:
    """By their paths from the first of the folders that has this module or package."""
    for folder in folders:
        is_package = (folder / name / "__init__.py").is_file() or not is_installed(name)
        files = [folder / f"{name}.py"] if (folder / f"{name}.py").is_file() else []
        if files := files or (sorted((folder / name).rglob("*.py")) if is_package else []):
            return {str(path.relative_to(folder)): path.absolute() for path in files}
    return {}


def is_installed(name: str) -> bool:
    return name in sys.modules or find_spec(name) is not None


def find_modules(script: Script, folders: list[Path]) -> dict[str, Path]:
    """The files in these folders that the script imports, at first hand or not. Other imports must be installed."""
    found: dict[str, Path] = {}
    waiting, seen = [name for node in script.nodes for name in imported_names(node)], set(sys.stdlib_module_names)
    needed = {
        name
        for node in script.nodes
        if imported_names(node) and script.always_runs(node)
        for name in imported_names(node)
    }
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        found |= (files := module_files(name, folders))
        if path := files.get(f"{name}.py"):
            waiting += [one for node in ast.walk(parse(read_text(path), path)) for one in imported_names(node)]
        if not files and name in needed and not is_installed(name):
            copy = next((path.parents[1] for path in sorted(folders[-1].glob(f"*/{name}/__init__.py"))), None)
            hint = f"There is a copy nearby: --modules {copy}" if copy else "Install it, or give --modules DIR."
            raise Refusal(f"{script.name} imports {name}, which is neither installed nor beside it.\n{hint}")
    return found


def with_helpers(text: str, name: object, modules: dict[str, Path]) -> Script:
    """Single files are read with the script, since one may set its seed. A package is taken for a library."""
    return Script(text, name, [read_text(path) for place, path in modules.items() if "/" not in place])


def needed_device(launch: Launch) -> str | None:
    """None if the script runs on both, or does not show it."""
    script = launch.script
    if script.own_settings and "device" in script.own_settings:
        return launch.known(script.own_settings["device"])
    for call in script.calls(r"(.*\.)?init_process_group"):
        backend = launch.known(call.args[0] if call.args else keywords(call).get("backend"))
        if backend in ("nccl", "gloo") and not script.calls(r".*cuda\.is_available"):
            return "cuda" if backend == "nccl" else "cpu"
    return "cuda" if any(map(script.always_runs, script.calls(r".*\.cuda|.*cuda\.set_device"))) else None


def is_compiled(launch: Launch, device: str) -> bool:
    if (own := launch.script.own_settings) and "compiled" in own:
        return bool(launch.known(own["compiled"]))
    return device == "cuda" and bool(launch.script.calls(r"(?!re\.).*\.compile"))


def unmet_by_ranks(launch: Launch) -> str | None:
    script = launch.script
    if sequences := launch.known((script.own_settings or {}).get("batch_sequences")):
        return f"its batch has {sequences} sequences" if sequences % launch.ranks else None
    for node in [node for node in script.nodes if isinstance(node, ast.Assert) and script.always_runs(node)]:
        if Input("ranks") in launch.inputs(node.test) and launch.known(node.test) is False:
            return script.quote(node)
    return None


def check_script_ranks(launch: Launch) -> None:
    if why := unmet_by_ranks(launch):
        fits = [str(ranks) for ranks in range(1, MOST_RANKS + 1) if not unmet_by_ranks(replace(launch, ranks=ranks))]
        raise Refusal(
            f"{launch.script.name} does not run on {launch.ranks} ranks ({why}).\n"
            f"Give --nproc-per-node, with one of {', '.join(fits)}."
        )


class Wanted(NamedTuple):
    """The shards that a script reads."""

    folder: Path  # as the script names it
    patterns: list[str]
    fineweb_shards: int = 0  # for training; 0 if the data is not FineWeb, or the run's length is not known

    @property
    def is_fineweb(self) -> bool:
        return all(pattern.startswith("fineweb_") for pattern in self.patterns)

    def files_in(self, folder: Path) -> list[Path]:
        """Empty unless all are there."""
        found = [sorted(folder.glob(pattern)) for pattern in self.patterns]
        return [path.absolute() for paths in found for path in paths] if all(found) else []


def shard_patterns(launch: Launch) -> list[Path]:
    """Each path that ends in `.bin`, with as much of its folder as the text shows."""
    found = []
    for node in launch.script.nodes:
        if isinstance(node, ast.Constant) and str(node.value).endswith(".bin") and " " not in str(node.value):
            text, above = str(node.value), launch.script.ancestors(node)
            while isinstance(whole := next(above), PATH_PARTS) and str(launch.known(whole)).endswith(".bin"):
                text = str(launch.known(whole))
            if isinstance(whole, ast.Call) and called(whole).endswith(".glob"):
                text = str(Path(launch.known(whole.func.value) or ".", text))  # type: ignore[attr-defined]
            if not isinstance(whole, ast.JoinedStr) and any(word in Path(text).name for word in ("train", "val", "*")):
                found.append(Path(text))
    return found


def wanted_data(launch: Launch, steps: int) -> Wanted | None:
    """None if the script names no shards."""
    source = (launch.script.own_settings or {}).get("data")
    if isinstance(source, ast.Call):
        given = keywords(source)
        if (folder := launch.known(given.get("folder"))) is None:
            return None
        if count := launch.known(given.get("train_shards")):
            return Wanted(Path(folder), fineweb_names(count), count)
        return Wanted(Path(folder), list(ast.literal_eval(given["tokens"])))
    if not (paths := shard_patterns(launch)):
        return None
    if len(folders := sorted({str(path.parent) for path in paths})) > 1:
        raise Refusal(
            f"{launch.script.name} reads shards from {' and '.join(folders)}, and a run gets only one folder."
        )
    wanted = Wanted(paths[0].parent, list(dict.fromkeys(path.name for path in paths)))
    if not (wanted.is_fineweb and steps):
        return wanted
    batch_tokens = launch.constant("batch_size")
    if not isinstance(batch_tokens, int) or not 0 < batch_tokens < SHARD_TOKENS // 2:
        batch_tokens = PRESETS[BENCHMARK].batch_tokens
    count = min(math.ceil(steps / batches_in(SHARD_TOKENS, batch_tokens)), FINEWEB_TRAIN_SHARDS)
    return Wanted(wanted.folder, fineweb_names(count), count)


def find_data(wanted: Wanted, given: Path | None, source: Path, is_on_gpus: bool) -> tuple[Path, list[Path]]:
    """The folder and its shards: those of --data, or here, or in the clone that holds the script, or else fetched."""
    if ".." in wanted.folder.parts and not wanted.folder.is_absolute():
        raise Refusal(f"{source} reads {wanted.folder}, but each run has a folder of its own. It needs a full path.")
    if given and wanted.folder.is_absolute() and given.resolve() != wanted.folder.resolve():
        raise Refusal(
            f"{source} reads its shards from {wanted.folder}, so --data has no effect. Put or link them there."
        )
    places = [given] if given else [wanted.folder, *(above / wanted.folder for above in source.absolute().parents)]
    folder = next((place for place in places if wanted.files_in(place)), None)
    if wanted.fineweb_shards and not given and not wanted.folder.is_absolute():
        from speedrun.data.fetching import fetch_fineweb

        fetch_fineweb(wanted.fineweb_shards, folder := folder or FINEWEB_FOLDER)  # it also replaces damaged shards
    if folder is None:
        lacking = next(pattern for pattern in wanted.patterns if not any(places[0].glob(pattern)))
        hint = "Put the shards there" + ("" if wanted.folder.is_absolute() else ", or give --data DIR")
        if wanted.is_fineweb:
            hint = f"Fetch it with `./run.sh data fetch {wanted.fineweb_shards or 'N'} --out {places[0]}`"
        raise Refusal(f"{source} reads {places[0] / lacking}, which is not there.\n{hint}.")
    if wanted.fineweb_shards and is_on_gpus:
        FineWeb(folder, wanted.fineweb_shards).open_shards()
    return folder.absolute(), wanted.files_in(folder)
