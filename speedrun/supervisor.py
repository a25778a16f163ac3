"""The monitor of a run that the project starts: it adds checkpoints, an orderly stop, final weights and wandb."""

import signal
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimizers import ShardedOptimizer
from speedrun import RELEASE
from speedrun.checkpoints import WEIGHTS_FILE, CheckpointFolder, Start, load_tensors, save_tensors
from speedrun.disk import write_whole
from speedrun.logs.format import LOG_SEPARATOR, RESUMED, SCRIPT_DIFFERS
from speedrun.logs.reading import read_runs
from speedrun.plan import Plan
from speedrun.progress import ProgressMonitor
from speedrun.refusal import Refusal, Stopped
from speedrun.runlog import machine_text
from speedrun.stopping import StopRequest
from speedrun.tracking import Tracker, matrices_of

MODEL_SIZES = ("vocab_size", "num_layers", "model_dim", "head_dim")


def weights_on_cpu(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.cpu() for name, weight in model.state_dict().items()}


def cause_of(error: Exception) -> BaseException:
    """torch.save hides a full disk behind an error of its own."""
    return error.__context__ if isinstance(error.__context__, OSError) else error


def holds_weights(path: Path, weights: dict[str, Tensor]) -> bool:
    try:
        torch.testing.assert_close(load_tensors(path, "final weights")["model"], weights)
    except (Refusal, AssertionError):
        return False
    return True


class Supervisor(ProgressMonitor):
    def __init__(self, plan: Plan, device: torch.device, script: str, options: Namespace) -> None:
        super().__init__(plan, device, script)
        self.options, self.request = options, StopRequest()
        self.folder: CheckpointFolder | None = None
        self.saved: dict[str, Any] | None = None
        self.tracker: Tracker | None = None
        self.before_step: dict[str, Tensor] = {}
        self.done, self.keeps_log = 0, False

    def use_folder(self, folder: CheckpointFolder, start: Start, run: dict[str, Any]) -> None:
        self.folder, self.run, self.path = folder, run, self.plan.log_dir / start.log_name
        self.keeps_log = start.keeps_log
        if start.checkpoint is not None:
            if not start.checkpoint.exists():
                raise Refusal(
                    f"rank {self.ranks.rank} cannot see {start.checkpoint}. All nodes must share that folder."
                )
            self.saved = load_tensors(start.checkpoint, "checkpoint", verify=False)  # rank 0 has

    def start(self) -> None:
        if self.ranks.rank == 0 and (self.options.wandb or self.options.wandb_matrices):
            self.tracker = Tracker(self.plan, self.path.stem, self.ranks.count)
        if self.ranks.rank == 0 and not self.keeps_log:
            self.set_log_aside()
        if self.saved is None:
            if self.ranks.rank == 0 and self.options.resume:
                print(f"{self.options.checkpoint_dir} holds no checkpoint yet, so the run starts at step 0.")
            super().start()
        elif self.ranks.rank == 0 and not self.keeps_log:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, self.saved["log"])  # the steps after the checkpoint are taken, and logged, again

    def set_log_aside(self) -> None:
        """This run's earlier log. It is kept, under a hidden name, if it has diverged or no checkpoint holds it."""
        runs = read_runs(self.path) if self.path.exists() else []
        if any(run.diverged or (run.last_step and self.saved is None) for run in runs):
            aside = self.path.with_name(f".{self.path.stem}-{uuid4().hex[:8]}.txt")
            print(f"The earlier log of this run is kept as {self.path.rename(aside)}.")
        elif self.saved is None:
            self.path.unlink(missing_ok=True)

    def log(self, text: str, shown: str = "") -> None:
        if not self.keeps_log:
            super().log(text, shown)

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
                if "host_random" in saved:  # a stage on a GPU may draw on the host too
                    torch.set_rng_state(saved["host_random"][self.ranks.rank].clone())
            self.done, self.seconds, self.losses = saved["step"], saved["seconds"], saved["losses"]
            self.last_validation = tuple(saved["last_validation"])
            if self.done < self.plan.steps:
                is_same = saved["log"].startswith(f"{self.script.rstrip()}\n{LOG_SEPARATOR}")
                release = f" (release {RELEASE})" if saved["run"].get("release") != self.run.get("release") else ""
                remark = "" if is_same else f"; {SCRIPT_DIFFERS}{release}"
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

    def is_checkpoint_due(self, step: int) -> bool:
        every = self.options.checkpoint_every or max(1, self.plan.steps // 10)
        # A log that is kept goes past this step, so only the last checkpoint can hold it.
        return step == self.plan.steps or ((step % every == 0 or self.request.agreed) and not self.keeps_log)

    def between_steps(self, step: int) -> None:
        self.done, is_last = step, step == self.plan.steps
        self.request.progressed()
        is_saved = self.folder is not None and self.is_checkpoint_due(step) and self.save(step)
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
            random = [(self.generator().get_state(), torch.get_rng_state())] * self.ranks.count
            if self.ranks.connected:
                dist.all_gather_object(random, random[0])
            content: dict[str, Any] = {"optimizer": self.optimizer.state_dict(), "device": self.device.type}
            content |= {"random": [own for own, _ in random], "host_random": [host for _, host in random]}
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
            print(
                f"warning: no checkpoint of step {step} could be written: {cause_of(error)}",
                file=sys.stderr,
                flush=True,
            )
            return False
        return True

    def finish(self) -> None:
        path = self.options.save_weights or (self.folder and self.folder.path / WEIGHTS_FILE)
        self.sum_up()
        if path:
            with self.optimizer.evaluation():
                if self.ranks.rank == 0:
                    self.write_weights(path, weights_on_cpu(self.model))

    def write_weights(self, wanted: Path, weights: dict[str, Tensor]) -> None:
        """Never in place of another file."""
        path = wanted
        if wanted.exists() and not holds_weights(wanted, weights):
            path = wanted.with_stem(f"{wanted.stem}-{self.path.stem[:8]}")
        about: dict[str, Any] = {"sizes": {name: getattr(self.plan, name) for name in (*MODEL_SIZES, "seq_len")}}
        about |= {"older_model": self.plan.recipe.older_model}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                save_tensors(path, "final weights", {"model": weights, **about})
        except (OSError, RuntimeError) as error:
            can_resume = self.folder is not None and self.folder.checkpoints()
            way_out = "\nMake room, and repeat the command with --resume." if can_resume else ""
            raise Refusal(
                f"the run has finished, but {path} could not be written: {cause_of(error)}.{way_out}"
            ) from None
        if path != wanted:
            raise Refusal(f"{wanted} holds something else, and is left as it is. This run's weights are in {path}.")
        print(f"Weights: {path}", flush=True)
