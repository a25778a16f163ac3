"""One rank of an attempt's run: the frozen script's `train`, with checkpoints that the script itself does not keep.

torchrun … -m speedrun.attempts.worker CHECKPOINT_DIR, in the folder of the try
"""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from optimizers.engine.saving import gather_state, scatter_state
from optimizers.ranks import Ranks
from speedrun.attempts.folder import SCRIPT
from speedrun.bundling.loading import LoadedScript
from speedrun.checkpoints import CheckpointFolder, Start, load_tensors
from speedrun.memory import checkpoint_bytes
from speedrun.options import trainer_parser
from speedrun.refusal import Refusal, brief_errors
from speedrun.supervising import from_first_rank
from speedrun.supervisor import Supervisor

DISK_BYTES_PER_S, MOST_SHARE_OF_TIME = 5e8, 0.02


class ScriptOptimizer:
    """A script's optimizer, with the methods for saving that the bundler has left out."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.finish_step = optimizer, optimizer.finish_step

    def finish_refresh(self) -> None:
        if hasattr(self.optimizer, "background"):
            self.optimizer.finish_refresh()

    def state_dict(self) -> dict[str, Any]:
        inner = self.optimizer
        return {"t": inner.t, "state": gather_state(inner.stacks, inner.buckets, Ranks.current(), inner.device)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.finish_refresh()
        scatter_state(saved["state"], self.optimizer.stacks, self.optimizer.buckets.values())
        self.optimizer.t = saved["t"]
        self.optimizer.zero_grad()  # which arms the measurements of that step


class AttemptSupervisor(Supervisor):
    def resume(self, model: Any, optimizer: Any) -> int:
        saving: Any = ScriptOptimizer(optimizer)
        self.last_save = time.monotonic()
        self.save_seconds = checkpoint_bytes(self.plan, hasattr(optimizer, "background")) / DISK_BYTES_PER_S
        return super().resume(model, saving)

    def is_checkpoint_due(self, step: int) -> bool:
        """On a signal; and at each tenth of the run, if that costs a small share of the time. Rank 0 decides."""
        if step == self.plan.steps or not super().is_checkpoint_due(step):
            return False
        is_cheap = self.save_seconds < MOST_SHARE_OF_TIME * (time.monotonic() - self.last_save)
        is_due = self.request.agreed or bool(self.ranks.broadcast_(torch.tensor(int(is_cheap), device=self.device), 0))
        self.last_save = time.monotonic() if is_due else self.last_save
        return is_due


def if_whole(checkpoint: Path) -> Path | None:
    try:
        load_tensors(checkpoint, "checkpoint")
    except Refusal as refusal:
        print(f"{refusal} The run starts again.", file=sys.stderr)
        return None
    return checkpoint


def main() -> None:
    text = Path(SCRIPT).read_text("utf-8")
    script = LoadedScript(text, SCRIPT)
    with script.process_group(script.PLAN.device) as device, brief_errors():
        supervisor = AttemptSupervisor(script.PLAN, device, text, trainer_parser("").parse_args([]))
        folder = CheckpointFolder(Path(sys.argv[1]), kept=1)
        folder.path.mkdir(exist_ok=True)
        saved = folder.checkpoints()
        checkpoint = from_first_rank(lambda: if_whole(saved[-1])) if saved else None
        supervisor.use_folder(folder, Start(script.PLAN.seed, supervisor.path.name, checkpoint), {})
        script.train(script.PLAN, device, supervisor)


if __name__ == "__main__":
    main()
