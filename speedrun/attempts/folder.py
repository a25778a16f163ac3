"""An attempt on disk: the frozen script, the seeds that were planned, and what became of each."""

import json
import re
import shlex
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from speedrun.disk import write_whole
from speedrun.logs.format import fingerprint
from speedrun.refusal import Refusal

MANIFEST, ATTEMPT_FORMAT = "attempt.json", 2
SCRIPT = "train_gpt.py"

Outcome: TypeAlias = Literal["finished", "diverged", "crashed"]


def slug(text: str) -> str:
    """A file name that needs no quotes."""
    return re.sub(r"[^\w.=-]+", "_", text).strip("._-")[:60]


def seal_of(saved: dict[str, Any]) -> str:
    """It shows an edit by hand. It is no defence against a forger."""
    return f"{zlib.crc32(json.dumps(json.loads(json.dumps(saved)), sort_keys=True).encode()):08x}"


@dataclass(kw_only=True, eq=False)
class Attempt:
    folder: Path
    recipe: str
    fingerprint: str  # of the script
    steps: int
    scored_step: int
    preset: str
    device: str
    compiled: bool
    ranks: int
    shards: list[str]  # the files that a run reads
    linked_data: str | None  # where the shards are, if the script looks for them in data/fineweb10B
    rounds: list[list[int]] = field(default_factory=list)  # the seeds, as they were planned and then added
    starts: dict[int, int] = field(default_factory=dict)  # how often each seed was started
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    # Format 1 lacks the rest.
    inputs: dict[str, str] = field(default_factory=dict)  # other files that it reads: as it names them, and in full
    checksums: list[str] = field(default_factory=list)  # of the data and of those files
    results: dict[int, str] = field(default_factory=dict)  # a checksum of what each seed's log says
    is_resumable: bool = False  # its checkpoints hold all its state

    @staticmethod
    def open(folder: Path) -> "Attempt":
        if not (path := folder / MANIFEST).is_file():
            raise Refusal(f"{folder} has no {MANIFEST}, so no seeds were planned there. `speedrun attempt` makes one.")
        try:
            saved = json.loads(path.read_bytes())
            if (found := saved.pop("format")) not in (1, ATTEMPT_FORMAT):
                raise Refusal(f"{path} has format {found}; this release reads formats 1 and {ATTEMPT_FORMAT}.")
            is_sealed = found == 1 or saved.pop("seal") == seal_of(saved)
            saved["rounds"] = [[int(seed) for seed in seeds] for seeds in saved["rounds"]]
            for key in saved.keys() & {"starts", "outcomes", "results"}:
                saved[key] = {int(seed): value for seed, value in saved[key].items()}
            this = Attempt(folder=folder, **saved | {"ranks": int(saved["ranks"])})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Refusal(f"{path} is not as `speedrun attempt` wrote it ({error!r}).") from None
        if unplanned := this.seeds_seen() - set(this.seeds):
            raise Refusal(f"seed {min(unplanned)} was started in {folder}, but is not among the seeds of {MANIFEST}.")
        if not is_sealed or not this.seeds or this.seeds != list(range(this.seeds[0], this.seeds[-1] + 1)):
            raise Refusal(f"{path} has been edited since `speedrun attempt` wrote it. Put it back as it was.")
        return this

    def seeds_seen(self) -> set[int]:
        """Those of which the manifest or the work folder shows a start."""
        tries = (re.fullmatch(r"seed-(\d+)-try-\d+", path.name) for path in self.work_folder.glob("*"))
        return {*self.starts, *self.outcomes, *(int(found[1]) for found in tries if found)}

    def save(self) -> None:
        saved = {key: value for key, value in asdict(self).items() if key != "folder"}
        saved = {"format": ATTEMPT_FORMAT, **saved, "seal": seal_of(saved)}
        write_whole(self.folder / MANIFEST, json.dumps(saved, indent=1) + "\n")

    @property
    def seeds(self) -> list[int]:
        return [seed for seeds in self.rounds for seed in seeds]

    @property
    def work_folder(self) -> Path:
        return self.folder / "work"

    def log(self, seed: int) -> Path:
        return self.folder / f"seed-{seed}.txt"

    def try_folder(self, seed: int) -> Path:
        """Where the seed's latest start runs, or ran."""
        return self.work_folder / f"seed-{seed}-try-{self.starts[seed]}"

    def checkpoint_folder(self, seed: int) -> Path:
        return self.work_folder / f"seed-{seed}-checkpoint"

    def read_script(self) -> str:
        script = (self.folder / SCRIPT).read_text("utf-8-sig")
        if fingerprint(script) != self.fingerprint:
            raise Refusal(
                f"{self.folder / SCRIPT} has changed since it was frozen. `speedrun extract` a log to restore it."
            )
        return script

    def command(self) -> str:
        return f"speedrun attempt --out {shlex.quote(str(self.folder))}"
