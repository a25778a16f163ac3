"""One rank of an attempt's run: the frozen script's `train`, with checkpoints that the script itself does not keep.

torchrun … -m speedrun.experiments.worker ATTEMPT_DIR, in the folder of the try
"""

import math
import sys
import time
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from optimizers.engine.collectives import Shard, broadcast, rank, world_size
from optimizers.engine.saving import STATE_FORMAT, outline_by_name
from speedrun.bundle.toy_runs import LoadedScript
from speedrun.disk import text_checksum
from speedrun.errors import Refusal, brief_errors
from speedrun.experiments.attempt import SCRIPT, Attempt
from speedrun.run.checkpoints import CheckpointFolder, Start, load_tensors, stage_lists
from speedrun.run.config import Config
from speedrun.run.forks import SHARED_SETTINGS, Fork
from speedrun.run.options import trainer_parser
from speedrun.run.supervisor import Supervisor
from speedrun.run.tracking import Tracker
from speedrun.run.worker import from_first_rank

DISK_BYTES_PER_S, MOST_SHARE_OF_TIME = 5e8, 0.02


class AttemptSupervisor(Supervisor):
    attempt: Attempt

    def make_tracker(self) -> Tracker:
        """A seed is one run there, however often it is started."""
        attempt, seed = self.attempt, self.config.seed
        run_id = text_checksum(f"{attempt.folder.resolve()} {attempt.fingerprint} {seed}")
        return Tracker(
            self.config, run_id, world_size(), name=f"{attempt.recipe}, seed {seed}", group=attempt.recipe[:128]
        )

    def validated(self, step: int, losses: dict[str, float]) -> None:
        super().validated(step, losses)
        ceiling = min((loss for first, loss in self.attempt.ceilings.items() if first <= step), default=math.inf)
        if losses["val_loss"] > ceiling and step < self.config.scored_step:
            self.diverged(f"the trial is hopeless, since its loss at step {step} is above {ceiling:.5f}")

    def resume(self) -> int:
        self.last_save = time.monotonic()
        # The frozen script may be of an older release, so its own model and optimizer give the size.
        saved = [self.model.state_dict(), *outline_by_name(self.optimizer).values()]
        self.save_seconds = sum(tensor.nbytes for part in saved for tensor in part.values()) / DISK_BYTES_PER_S
        return super().resume()

    def is_checkpoint_due(self, step: int) -> bool:
        """On a signal; and at each tenth of the run, if that costs a small share of the time. Rank 0 decides."""
        if step == self.config.steps or not super().is_checkpoint_due(step):
            return False
        is_cheap = self.save_seconds < MOST_SHARE_OF_TIME * (time.monotonic() - self.last_save)
        is_due = self.request.agreed or bool(broadcast(torch.tensor(int(is_cheap), device=self.device), 0))
        self.last_save = time.monotonic() if is_due else self.last_save
        return is_due


class EngineOfFormat2:
    """The optimizer in a script of attempt format 2, under the names that a supervisor uses."""

    def __init__(self, old: Any) -> None:
        self.old, self.steps, self.device, self.zero_grad = old, old.steps, old.device, old.zero_grad
        self.recipe = SimpleNamespace(group_of=lambda name: old.recipe.groups[old.recipe.pattern_of(name)])
        self.shards = {
            stack: [Shard(piece.name, piece.parameter, piece.rows or ..., stack.owner) for piece in stack.pieces]
            for stack in old.stacks
        }
        self.layout = list(self.shards.values())
        self.stacks = [SimpleNamespace(shards=self.shards[key], state=own.state) for key, own in old.buckets.items()]

    t = property(lambda self: self.old.t, lambda self, t: setattr(self.old, "t", t))
    finite = property(lambda self: self.old.finite)

    def finish_step(self) -> None:
        self.old.finish_step()
        if hasattr(self.old, "background"):
            self.old.finish_refresh()


class SupervisorOfFormat2(AttemptSupervisor):
    """Such a script writes its own header, tries the attention itself, and hands over its optimizer later."""

    script_header = ""

    def header(self) -> str:
        return self.script_header

    def start(self, *_: Any) -> None:
        self.open_log(None, None)

    def resume(self, *model_and_optimizer: Any) -> int:
        engine: Any = EngineOfFormat2(model_and_optimizer[1])
        self.model, self.optimizer, self.old = model_and_optimizer[0], engine, engine.old
        if self.saved is not None:
            self.saved["optimizer"] |= {"format": STATE_FORMAT, "steps": self.config.steps}
        return super().resume()

    def stepped(self, *_: Any) -> None:
        self.note_step()


def if_whole(checkpoint: Path) -> Path | None:
    try:
        load_tensors(checkpoint, "checkpoint")
    except Refusal as refusal:
        print(f"{refusal} The run starts again.", file=sys.stderr)
        return None
    return checkpoint


def described(config: Config) -> dict[str, Any]:
    """As much of the run as a fork must know."""
    settings = {key: getattr(config, key) for key in ("seed", *SHARED_SETTINGS)}
    return {"identity": {"recipe": config.recipe_name} | settings | stage_lists(config.recipe)}


def main() -> None:
    text = Path(SCRIPT).read_text("utf-8")
    script, is_format_2 = LoadedScript(text, SCRIPT), "The settings are at the end." in text.split("\n", 2)[1]
    own = script.PLAN if is_format_2 else script.CONFIG
    config = Config(**{one.name: getattr(own, one.name) for one in fields(Config) if hasattr(own, one.name)})
    with script.process_group(config.device) as device, brief_errors():
        kind = SupervisorOfFormat2 if is_format_2 else AttemptSupervisor
        attempt, seed = Attempt.open(Path(sys.argv[1])), config.seed
        supervisor = kind(config, device, text, trainer_parser("").parse_args(attempt.watching))
        if isinstance(supervisor, SupervisorOfFormat2):
            supervisor.script_header = script.log_header(own, device)
        folder = CheckpointFolder(attempt.checkpoint_folder(seed), kept=1)
        folder.path.mkdir(exist_ok=True)
        saved = folder.checkpoints()
        checkpoint = from_first_rank(lambda: if_whole(saved[-1])) if saved else None
        supervisor.use_folder(folder, Start(config.seed, supervisor.path.name, checkpoint), described(config))
        supervisor.kept = {step: attempt.kept_checkpoint(seed, step) for step in attempt.kept_steps}
        supervisor.last_step, supervisor.attempt = attempt.last_step, attempt
        if attempt.branch:
            supervisor.use_fork(Fork(attempt.forked_checkpoint(seed), config, verify=rank() == 0))
        script.train(own, device, supervisor)


if __name__ == "__main__":
    main()
