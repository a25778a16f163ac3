"""The files of a checkpoint folder, and the final weights. They are only ever read as data."""

import ast
import json
import pickle
import re
import zipfile
import zlib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from optimizers.keys import list_entries
from speedrun.disk import replacing, write_whole
from speedrun.plan import Plan
from speedrun.presets import Preset
from speedrun.refusal import Refusal

CHECKPOINT_FORMAT = 1  # of run.json, of each checkpoint and of the final weights
RUN_FILE, WEIGHTS_FILE = "run.json", "weights.pt"
KEPT = 2
MOST_DIFFERENCES = 4


def save_tensors(path: Path, kind: str, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save({"format": CHECKPOINT_FORMAT, "kind": kind, **content}, file)


def check_format(path: Path, content: Any, kind: str) -> None:
    if not isinstance(content, dict) or content.get("kind") != kind:
        raise Refusal(f"{path} is not the {kind} of a run.")
    if content.get("format") != CHECKPOINT_FORMAT:
        raise Refusal(f"{path} has format {content.get('format')}; this release reads format {CHECKPOINT_FORMAT}.")


def load_tensors(path: Path, kind: str, way_out: str = "", verify: bool = True) -> dict[str, Any]:
    """Mapped, so that the ranks of a node share one copy. torch does not check the checksums that it writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            if verify and archive.testzip() is not None:
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError):
        raise Refusal(f"{path} is damaged, or holds more than tensors and plain values. {way_out}".strip()) from None
    check_format(path, content, kind)
    return content


def identity_of(plan: Plan) -> dict[str, Any]:
    """What a resumed run may not change. The ranks, the micro-batch, the device and all paths may."""
    found: dict[str, Any] = {"recipe": plan.recipe_name.split()[0], "preset": plan.preset, "seed": plan.seed}
    sizes = [field.name for field in fields(Preset) if field.name != "micro_batch"]
    found |= {name: getattr(plan, name) for name in (*sizes, "vocab_size", "bf16")}
    checksum = 0
    for shard in plan.data.open_shards():
        checksum = zlib.crc32(shard.data, checksum)
    found["the data's checksum"] = f"{checksum:08x}"
    if plan.recipe_file is not None:
        code = ast.unparse(ast.parse(plan.recipe_file.read_bytes()))
        found["the recipe file's checksum"] = f"{zlib.crc32(code.encode()):08x}"
    for entry in list_entries(plan.recipe):
        is_plain = isinstance(entry.value, int | float | str | tuple | None)
        kind = getattr(entry.value, "__name__", type(entry.value).__name__)
        found[f"the recipe's {entry.key}"] = repr(entry.value) if is_plain else kind
    return found


@dataclass(frozen=True)
class Start:
    """Where a run with checkpoints begins."""

    seed: int
    log_name: str
    checkpoint: Path | None


@dataclass(frozen=True)
class CheckpointFolder:
    path: Path

    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        named = [path for path in self.path.glob("step-*.pt") if re.fullmatch(r"step-\d+", path.stem)]
        return sorted(named, key=lambda path: int(path.stem[5:]))

    def read_run(self) -> dict[str, Any] | None:
        """`run.json` is there from the start, so a run that is killed before its first checkpoint keeps its log."""
        if checkpoints := self.checkpoints():
            way_out = "Delete it to go on from the one before."
            return load_tensors(checkpoints[-1], "checkpoint", way_out)["run"]
        if not (path := self.path / RUN_FILE).exists():
            return None
        try:
            check_format(path, run := json.loads(path.read_bytes()), "description")
        except ValueError:
            raise Refusal(f"{path} is damaged. Delete it to start afresh.") from None
        return run

    def begin(self, plan: Plan, resume: bool, has_seed: bool, log_name: str) -> tuple[Start, dict[str, Any]]:
        """Check that this run may use the folder, and describe it there."""
        checkpoints, identity = self.checkpoints(), identity_of(plan)
        if checkpoints and not resume:
            raise Refusal(f"{self.path} holds checkpoints. Add --resume to go on, or give another --checkpoint-dir.")
        if resume and (run := self.read_run()) is not None:
            identity |= {} if has_seed else {"seed": run["identity"]["seed"]}
            # A later release may describe more settings, so only those that were saved are compared.
            odd = [
                f"{key} was {was} and is {identity.get(key, 'absent')}"
                for key, was in run["identity"].items()
                if identity.get(key) != was
            ]
            if odd:
                more = f", and {len(odd) - MOST_DIFFERENCES} more" if len(odd) > MOST_DIFFERENCES else ""
                raise Refusal(
                    f"{self.path} is of another run: {'; '.join(odd[:MOST_DIFFERENCES])}{more}.\n"
                    "Repeat that run's options, or give another --checkpoint-dir."
                )
            log_name = Path(run["log"]).name
        for leftover in self.path.glob(".step-*.partial"):
            leftover.unlink()
        run = {"format": CHECKPOINT_FORMAT, "kind": "description", "log": log_name, "identity": identity}
        write_whole(self.path / RUN_FILE, json.dumps(run, indent=1) + "\n")
        return Start(identity["seed"], log_name, checkpoints[-1] if checkpoints else None), run

    def save(self, step: int, content: dict[str, Any]) -> None:
        save_tensors(self.path / f"step-{step:06d}.pt", "checkpoint", {"step": step, **content})
        for old in self.checkpoints()[:-KEPT]:
            old.unlink()
