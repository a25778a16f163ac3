"""The monitor of a run that the project starts: it adds checkpoints, an orderly stop, final weights and wandb."""

import signal
import sys
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimizers import ShardedOptimizer
from speedrun.checkpoints import WEIGHTS_FILE, CheckpointFolder, Start, load_tensors, save_tensors
from speedrun.disk import write_whole
from speedrun.logs.format import LOG_SEPARATOR, RESUMED
from speedrun.plan import Plan
from speedrun.progress import ProgressMonitor
from speedrun.refusal import Refusal, Stopped
from speedrun.runlog import machine_text
from speedrun.stopping import StopRequest
from speedrun.tracking import Tracker, matrices_of

MODEL_SIZES = ("vocab_size", "num_layers", "model_dim", "head_dim")


def weights_on_cpu(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.cpu() for name, weight in model.state_dict().items()}


class Supervisor(ProgressMonitor):
    def __init__(self, plan: Plan, device: torch.device, script: str, options: Namespace) -> None:
        super().__init__(plan, device, script)
        self.options, self.request = options, StopRequest()
        self.folder: CheckpointFolder | None = None
        self.saved: dict[str, Any] | None = None
        self.tracker: Tracker | None = None
        self.before_step: dict[str, Tensor] = {}
        self.done = 0

    def use_folder(self, folder: CheckpointFolder, start: Start, run: dict[str, Any]) -> None:
        self.folder, self.run, self.path = folder, run, self.plan.log_dir / start.log_name
        if start.checkpoint is not None:
            if not start.checkpoint.exists():
                raise Refusal(
                    f"rank {self.ranks.rank} cannot see {start.checkpoint}. All nodes must share that folder."
                )
            self.saved = load_tensors(start.checkpoint, "checkpoint", verify=False)  # rank 0 has

    def start(self) -> None:
        if self.ranks.rank == 0 and (self.options.wandb or self.options.wandb_matrices):
            self.tracker = Tracker(self.plan, self.path.stem, self.ranks.count)
        if self.saved is None:
            if self.ranks.rank == 0 and self.options.resume:
                print(f"{self.options.checkpoint_dir} holds no checkpoint yet, so the run starts at step 0.")
            if self.ranks.rank == 0:
                self.path.unlink(missing_ok=True)  # of this run, killed before its first checkpoint
            super().start()
        elif self.ranks.rank == 0:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, self.saved["log"])  # the steps after the checkpoint are taken, and logged, again

    def note_attention(self, backend: str) -> None:
        if self.saved is None or self.saved["step"] < self.plan.steps:  # a finished run's log stays as it is
            super().note_attention(backend)

    def resume(self, model: nn.Module, optimizer: ShardedOptimizer) -> int:
        self.model, self.optimizer = model, optimizer
        saved, self.saved = self.saved, None
        if saved is not None:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            if len(saved["random"]) == self.ranks.count and saved["device"] == self.device.type:
                self.generator().set_state(saved["random"][self.ranks.rank].clone())
            self.done, self.seconds, self.losses = saved["step"], saved["seconds"], saved["losses"]
            self.last_validation = tuple(saved["last_validation"])
            if self.done < self.plan.steps:
                is_same = saved["log"].startswith(f"{self.script.rstrip()}\n{LOG_SEPARATOR}")
                remark = "" if is_same else "; its script differs from the one above"
                self.log(f"{RESUMED} {self.done} with {machine_text(self.device)}{remark}")
                self.open_bar(self.done)
            with self.clock_stopped():
                self.ranks.sum_(torch.zeros(1, device=self.device))  # the clock starts when all have loaded
        self.request.listen()
        return self.done

    def generator(self) -> torch.Generator:
        return (
            torch.cuda.default_generators[self.device.index] if self.device.type == "cuda" else torch.default_generator
        )

    def backpropagated(self, summed_loss: Tensor) -> None:
        super().backpropagated(torch.stack([summed_loss, summed_loss.new_full((), self.request.heard)]))
        if self.tracker and self.options.wandb_matrices and self.plan.validates_at(self.done + 1):
            self.before_step = {name: weight.clone() for name, weight in matrices_of(self.model).items()}

    def check_step(self, step: int, figures: list[float]) -> None:
        self.request.agreed |= figures[1] > 0
        if self.tracker:
            self.tracker.log_step(step, figures[0] / self.plan.batch_tokens)
        super().check_step(step, figures)

    def validated(self, step: int, losses: dict[str, float]) -> None:
        if self.tracker:
            steps, seconds = step - self.last_validation[0], self.seconds - self.last_validation[1]
            speed = {"tokens_per_second": steps * self.plan.batch_tokens / seconds} if step else {}
            self.tracker.log(step, {**losses, "train_time": self.seconds, **speed})
            if self.before_step:
                self.tracker.log_matrices(step, self.before_step, self.model)
                self.before_step = {}
        super().validated(step, losses)
        self.request.progressed()

    def between_steps(self, step: int) -> None:
        self.done, is_last = step, step == self.plan.steps
        self.request.progressed()
        every = self.options.checkpoint_every or max(1, self.plan.steps // 10)
        is_due = step % every == 0 or is_last or self.request.agreed
        is_saved = self.folder is not None and is_due and self.save(step)
        if self.request.agreed and not is_last:
            self.optimizer.finish_step()
            self.read_last_step()
            self.bar.close()
            self.log(f"Stopped after step {step}", shown="Stopping.")
            way_on = "Repeat the command with --resume to go on." if is_saved else "No checkpoint was written."
            raise Stopped(f"stopped after step {step}. {way_on} Log: {self.path}", self.request.heard or signal.SIGTERM)

    def save(self, step: int) -> bool:
        """With the clock stopped. If it fails, the run goes on: the checkpoint before it is still there."""
        assert self.folder is not None
        self.optimizer.finish_step()
        self.optimizer.finish_refresh()
        with self.clock_stopped():
            self.request.is_saving = True
            random = [self.generator().get_state()] * self.ranks.count
            if self.ranks.connected:
                dist.all_gather_object(random, random[0])
            content = {"optimizer": self.optimizer.state_dict(), "random": random, "device": self.device.type}
            failed = torch.zeros(1, device=self.device)
            if self.ranks.rank == 0:
                failed += not self.write(step, content)
            is_saved = not self.ranks.sum_(failed).item()
            self.request.progressed()
            self.request.is_saving = False
        return is_saved

    def write(self, step: int, content: dict[str, Any]) -> bool:
        assert self.folder is not None
        weights = weights_on_cpu(self.model)
        if not all(weight.isfinite().all() for weight in weights.values()):
            return False  # the next step reports it
        clock = {"seconds": self.seconds, "last_validation": self.last_validation, "losses": self.losses}
        try:
            self.folder.save(
                step, content | clock | {"model": weights, "run": self.run, "log": self.path.read_text("utf-8")}
            )
        except (OSError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            print(f"warning: no checkpoint of step {step} could be written: {cause}", file=sys.stderr, flush=True)
            return False
        return True

    def finish(self) -> None:
        path = self.options.save_weights or (self.folder and self.folder.path / WEIGHTS_FILE)
        self.sum_up()
        if path:
            with self.optimizer.evaluation():
                if self.ranks.rank == 0:
                    sizes = {name: getattr(self.plan, name) for name in (*MODEL_SIZES, "seq_len")}
                    path.parent.mkdir(parents=True, exist_ok=True)
                    about = {"sizes": sizes, "older_model": self.plan.recipe.older_model}
                    save_tensors(path, "final weights", {"model": weights_on_cpu(self.model), **about})
                    print(f"Weights: {path}", flush=True)
