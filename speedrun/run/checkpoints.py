"""The files of a checkpoint folder, which are only ever read as data, and what a resumed run may not change."""

import ast
import json
import pickle
import re
import zipfile
import zlib
from argparse import Namespace
from collections import defaultdict, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from itertools import accumulate
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from optimizers import Recipe
from optimizers.checks import stage_entries
from optimizers.settings import list_entries
from speedrun import RELEASE
from speedrun.bundle.checks import Checked
from speedrun.bundle.modules import Module
from speedrun.bundle.optimizer import Writer, public_variables
from speedrun.bundle.script import project_checksums
from speedrun.disk import checksum_of, replacing, text_checksum, write_whole
from speedrun.errors import Refusal
from speedrun.logs.reading import read_runs
from speedrun.presets import Preset
from speedrun.run.config import Config

STORED_IMPORT = namedtuple("Import", "module attribute submodule")  # type: ignore[name-match]
# Keys of a run's identity.
PATTERNS, STAGES_OF, DATA_CHECKSUM = "the order of the patterns", "the list of stages of ", "the data's checksum"
FORK = "the checkpoint that it is forked from"
ARROW = " → "
NOT_OF_THE_RUN = re.compile(r"sys\.path\b|if __name__ == '__main__':")


def stage_lists(recipe: Recipe) -> dict[str, str]:
    found = {PATTERNS: " ".join(recipe.groups)}
    for pattern, group in recipe.groups.items():
        found[STAGES_OF + pattern] = ARROW.join(type(stage).__name__ for stage in group.stages)
    return found


def stages_of(parameter: str, identity: Mapping[str, Any]) -> list[str]:
    """The names of this parameter's stages in a stored run."""
    pattern = next(pattern for pattern in identity[PATTERNS].split() if fnmatchcase(parameter, pattern))
    return identity[STAGES_OF + pattern].split(ARROW)


def running_checksums(config: Config) -> list[str]:
    """Of the validation shard, then of that and the first training shard, and so on."""
    sums = accumulate(config.data.open_shards(), lambda so_far, shard: zlib.crc32(shard.data, so_far), initial=0)
    return [f"{checksum:08x}" for checksum in sums][1:]


def recipe_identity(config: Config) -> dict[str, str]:
    found = stage_lists(config.recipe)
    writer = Writer(config.recipe_file.module.name if config.recipe_file else None)
    for entry in list_entries(config.recipe):
        is_plain = isinstance(entry.value, int | float | str | tuple | None)
        kind = getattr(entry.value, "__name__", type(entry.value).__name__)
        found[f"the recipe's {entry.key}"] = repr(entry.value) if is_plain else kind
        if isinstance(entry.value, list | Mapping | Path):
            found[f"the value of {entry.key}"] = " ".join(writer.write(entry.value).split())
    return found


def module_checksum(module: Module) -> str:
    """Of a helper's code. Checkpoints hold this text's checksum, so it must not change."""
    code, imports, stars = [], defaultdict(list), []
    for node in module.tree.body:
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            stars.append(next((one.module for one in module.import_nodes[node]), node.module))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for one in module.import_nodes[node]:
                imports[one.name].append(STORED_IMPORT(*one[1:]))
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            code += [] if NOT_OF_THE_RUN.match(text := ast.unparse(node)) else [text]
    return text_checksum(repr([code, (dict(imports), stars)]))


def describe_run(checked: Checked, trainer_file: Path | None = None) -> dict[str, Any]:
    """The run's `identity`, this `release`, and a checksum of the `code` that it takes from each module."""
    config = checked.config
    found: dict[str, Any] = {"recipe": config.recipe_name.split()[0], "preset": config.preset, "seed": config.seed}
    sizes = [field.name for field in fields(Preset) if field.name != "micro_batch"]
    found |= {name: getattr(config, name) for name in (*sizes, "vocab_size", "bf16")}
    found[DATA_CHECKSUM] = running_checksums(config)[-1]
    if (file := config.recipe_file) is not None:
        found["the recipe file's checksum"] = text_checksum(ast.unparse(file.module.tree))
        for name, module in list(file.modules.items())[1:]:
            found[f"the checksum of the module {name}"] = module_checksum(module)
        found |= {f"the variable {name}": value or "unset" for name, value in public_variables(file).items()}
    for path in map(Path, checked.inputs):
        key = f"the checksum of {path.name}"
        found[key] = " ".join(sorted([*found.get(key, "").split(), checksum_of(path)]))
    return {
        "identity": found | recipe_identity(config),
        "release": RELEASE,
        "code": project_checksums(config, trainer_file),
    }


def changes_since(stored: Mapping[str, Any], run: Mapping[str, Any], config: Config) -> list[str]:
    """Another release has other code and may describe more settings, but a stage that it adds is a difference."""
    was, now, is_same_release = stored["identity"], run["identity"], stored.get("release") == RELEASE
    added = now if is_same_release else [f"the recipe's {entry.key}" for entry in stage_entries(config.recipe)]
    added = [*added, FORK]
    found = [
        f"{key} was {was.get(key, 'absent')} and is {now.get(key, 'absent')}"
        for key in dict.fromkeys([*was, *added])
        if was.get(key) != now.get(key)
    ]
    if is_same_release and not found:
        edited = [name for name in stored["code"] | run["code"] if stored["code"].get(name) != run["code"].get(name)]
        return [f"the module {name} has been edited" for name in edited]
    return found


CHECKPOINT_FORMAT = 1  # of run.json, of each checkpoint and of the final weights
RUN_FILE, WEIGHTS_FILE = "run.json", "weights.pt"
MOST_DIFFERENCES = 4


def save_tensors(path: Path, kind: str, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save({"format": CHECKPOINT_FORMAT, "kind": kind, **content}, file)


def check_format(path: Path, content: Any, kind: str) -> None:
    if not isinstance(content, dict) or content.get("kind") != kind:
        raise Refusal(f"{path} is not the {kind} of a run.")
    if content.get("format") != CHECKPOINT_FORMAT:
        raise Refusal(f"{path} has format {content.get('format')}; this release reads format {CHECKPOINT_FORMAT}.")


def load_tensors(path: Path, kind: str, hint: str = "", verify: bool = True) -> dict[str, Any]:
    """Mapped, so that the ranks of a node share one copy. torch does not check the checksums that it writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            if verify and archive.testzip() is not None:
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError):
        raise Refusal(f"{path} is damaged, or holds more than tensors and plain values. {hint}".strip()) from None
    check_format(path, content, kind)
    return content


@dataclass(frozen=True)
class Start:
    """Where a run with checkpoints begins."""

    seed: int
    log_name: str
    checkpoint: Path | None
    keeps_log: bool = False  # the log has its last step, and only the weights may be lacking
    has_nothing_to_do: bool = False


@dataclass(frozen=True)
class CheckpointFolder:
    path: Path
    kept: int = 2

    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        named = [path for path in self.path.glob("step-*.pt") if re.fullmatch(r"step-\d+", path.stem)]
        return sorted(named, key=lambda path: int(path.stem[5:]))

    def kept_at(self, step: int) -> Path:
        return self.path / f"kept-step-{step:06d}.pt"

    def read_run(self, verify: bool = True) -> dict[str, Any] | None:
        """`run.json` is there from the start, so a run that is killed before its first checkpoint keeps its log."""
        if checkpoints := self.checkpoints():
            hint = "Delete it to go on from the one before."
            return load_tensors(checkpoints[-1], "checkpoint", hint, verify)["run"]
        if not (path := self.path / RUN_FILE).exists():
            return None
        try:
            check_format(path, run := json.loads(path.read_bytes()), "description")
        except ValueError:
            raise Refusal(f"{path} is damaged. Delete it to start afresh.") from None
        return run

    def check_same_run(self, stored: dict[str, Any], run: dict[str, Any], config: Config) -> None:
        if odd := changes_since(stored, run, config):
            more = f", and {len(odd) - MOST_DIFFERENCES} more" if len(odd) > MOST_DIFFERENCES else ""
            raise Refusal(
                f"{self.path} is of another run: {'; '.join(odd[:MOST_DIFFERENCES])}{more}.\n"
                "Repeat that run's options and code, or give another --checkpoint-dir."
            )

    def begin(self, config: Config, options: Namespace, described: dict[str, Any]) -> tuple[Start, dict[str, Any]]:
        """Check that this run may use the folder and would replace nothing, and describe it there."""
        last = next(reversed(self.checkpoints()), None)
        if (last or any(self.path.glob("kept-step-*.pt"))) and not options.resume:
            raise Refusal(f"{self.path} holds checkpoints. Add --resume to go on, or give another --checkpoint-dir.")
        run = {
            "format": CHECKPOINT_FORMAT,
            "kind": "description",
            "log": f"{uuid4()}.txt",
            "checked": True,
            "begun_by": RELEASE,
            **described,
        }
        if options.resume and (stored := self.read_run()) is not None:
            run["identity"] |= {} if options.seed is not None else {"seed": stored["identity"]["seed"]}
            self.check_same_run(stored, run, config)
            run |= {"log": Path(stored["log"]).name, "checked": stored.get("checked", False)}
            run["begun_by"] = stored.get("begun_by")  # releases before 0.8 did not note it
        log, weights = config.log_dir / run["log"], options.save_weights or self.path / WEIGHTS_FILE
        has_ended = log.exists() and any(one.last_step == config.steps and not one.diverged for one in read_runs(log))
        start = Start(run["identity"]["seed"], run["log"], last, keeps_log=has_ended)
        if last is None or int(last.stem[5:]) < config.steps:
            if has_ended and weights.exists() and options.save_weights is None:
                return replace(start, has_nothing_to_do=True), run
            if weights.exists():
                raise Refusal(f"{weights} exists, and this run would replace it. Move it, or give another place.")
            if has_ended and last is None:
                raise Refusal(
                    f"this run has finished, and no checkpoint is left to make {weights} from. Its log is {log}.\n"
                    "To train it again, give another --checkpoint-dir."
                )
        for leftover in self.path.glob(".*step-*.partial"):
            leftover.unlink()
        write_whole(self.path / RUN_FILE, json.dumps(run, indent=1) + "\n")
        return start, run

    def save(self, step: int, content: dict[str, Any], kept_as: Path | None = None) -> None:
        save_tensors(path := kept_as or self.path / f"step-{step:06d}.pt", "checkpoint", {"step": step, **content})
        if kept_as is None:
            others = [other for other in self.checkpoints() if other != path]
            for old in others[::-1][self.kept - 1 :]:
                old.unlink()


def resumed_run(options: Namespace) -> dict[str, Any] | None:
    if not getattr(options, "resume", False) or getattr(options, "checkpoint_dir", None) is None:
        return None
    return CheckpointFolder(options.checkpoint_dir).read_run(verify=False)


def unchecked_run(options: Namespace) -> dict[str, Any] | None:
    """The identity of the run that these options resume, if it began before recipes were checked as they are now."""
    stored = resumed_run(options)
    return None if stored is None or stored.get("checked") else stored["identity"]
