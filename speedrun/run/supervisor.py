"""The monitor of a run that the project starts. It adds a progress bar, checkpoints, an orderly stop and wandb."""

import math
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from optimizers.engine.collectives import rank, sum_over_ranks, world_size
from optimizers.engine.optimizer import Engine
from optimizers.engine.saving import gather_state, scatter_state
from optimizers.late_read import LateRead
from speedrun import RELEASE
from speedrun.disk import write_whole
from speedrun.errors import Diverged, Refusal, Stopped
from speedrun.logs.figures import figures_file, figures_line
from speedrun.logs.reading import LOG_SEPARATOR, RESUMED, SCRIPT_DIFFERS, read_runs
from speedrun.presets import OLDER_GPT, architecture_of
from speedrun.run.checkpoints import WEIGHTS_FILE, CheckpointFolder, Start, load_tensors, save_tensors
from speedrun.run.config import Config, validates_at
from speedrun.run.figures import matrices_of, matrix_figures, stage_reports
from speedrun.run.forks import Fork
from speedrun.run.launcher import StopRequest
from speedrun.run.machine import choose_attention
from speedrun.run.monitor import Monitor, machine_text
from speedrun.run.tracking import Tracker

PROGRESS_FORMAT = "{n}/{total} |{bar}| {remaining} left{postfix}"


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


class Supervisor(Monitor):
    def __init__(self, config: Config, device: torch.device, script: str, options: Namespace) -> None:
        super().__init__(config, script, config.departure())
        self.device, self.options, self.request = device, options, StopRequest()
        self.bar, self.losses = tqdm(disable=True), dict[int, float]()
        self.sums: Tensor | None = None  # over the ranks: of this step's loss, and of the signals heard
        self.unread: tuple[int, LateRead] | None = None
        self.folder: CheckpointFolder | None = None
        self.saved: dict[str, Any] | None = None
        self.tracker: Tracker | None = None
        self.before_step: dict[str, Tensor] = {}
        self.done, self.keeps_log = 0, False
        self.fork: Fork | None = None
        self.kept: dict[int, Path] = {}  # the checkpoints that are never removed, by their steps
        self.last_step = config.steps
        self.train_losses: list[float] = []  # since the last validation

    def use_fork(self, fork: Fork) -> None:
        self.fork = fork
        if rank() == 0:  # only its header is written, and this reads all the shards
            self.departure = fork.departure()

    def use_folder(self, folder: CheckpointFolder, start: Start, run: dict[str, Any]) -> None:
        self.folder, self.run, self.path = folder, run, self.config.log_dir / start.log_name
        self.keeps_log = start.keeps_log
        if start.checkpoint is not None:
            if not start.checkpoint.exists():
                raise Refusal(f"rank {rank()} cannot see {start.checkpoint}. All nodes must share that folder.")
            self.saved = load_tensors(start.checkpoint, "checkpoint", verify=False)  # rank 0 has

    def start(self, model: nn.Module, optimizer: Engine) -> None:
        self.model = model
        self.open_log(model, optimizer)
        if self.device.type == "cuda":
            self.note_attention(choose_attention(model, optimizer, self.config, self.device))

    def open_log(self, model: Any, optimizer: Any) -> None:
        self.optimizer = optimizer
        if rank() == 0 and (self.options.wandb or self.options.wandb_matrices):
            self.tracker = self.make_tracker()
        if rank() == 0 and not self.keeps_log:
            self.set_log_aside()
        if self.saved is None:
            if rank() == 0 and self.options.resume:
                print(f"{self.options.checkpoint_dir} holds no checkpoint yet, so the run starts at step 0.")
            super().start(model, optimizer)
        elif rank() == 0 and not self.keeps_log:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, self.saved["log"])  # the steps after the checkpoint are taken, and logged, again
        if rank() == 0 and not self.keeps_log:
            figures_file(self.path).unlink(missing_ok=True)
            if self.saved and self.saved.get("figures"):
                write_whole(figures_file(self.path), self.saved["figures"])
        if self.config.compiled and rank() == 0:
            print("Compiling; the clock starts afterwards.", flush=True)

    def make_tracker(self) -> Tracker:
        return Tracker(self.config, self.path.stem, world_size())

    def set_log_aside(self) -> None:
        """This run's earlier log. It is kept, under a hidden name, if it has diverged or no checkpoint holds it."""
        runs = read_runs(self.path) if self.path.exists() else []
        if any(run.diverged or (run.last_step and self.saved is None) for run in runs):
            aside = self.path.with_name(f".{self.path.stem}-{uuid4().hex[:8]}.txt")
            print(f"The earlier log of this run is kept as {self.path.rename(aside)}.")
            if figures_file(self.path).exists():
                figures_file(self.path).rename(figures_file(aside))
        elif self.saved is None:
            self.path.unlink(missing_ok=True)

    def log(self, text: str, shown: str = "") -> None:
        if text.startswith("step:") and self.train_losses:  # at the end, where it shifts no other field
            text += f" train_loss:{math.fsum(self.train_losses) / len(self.train_losses):.5f}"
        if not self.keeps_log:
            with tqdm.external_write_mode():
                super().log(text, shown)

    def open_bar(self) -> None:
        if rank() == 0:
            every = 0.5 if sys.stderr.isatty() else 10  # a file keeps each redraw
            total = self.config.steps
            self.bar = tqdm(total=total, initial=self.done, bar_format=PROGRESS_FORMAT, mininterval=every, leave=False)

    def diverged(self, what: str) -> NoReturn:
        self.bar.close()
        self.log(f"Diverged: {what}")
        self.request.stop_listening()
        raise Diverged(f"{what}, so the run has stopped. Log: {self.path}")

    def note_attention(self, backend: str) -> None:
        if self.saved is None or self.saved["step"] < self.config.steps:  # a finished run's log stays as it is
            self.log(f"Attention: {backend}")

    def steps(self) -> Iterator[int]:
        is_new = self.saved is None
        done = self.resume()
        if is_new and validates_at(self.config, done):
            yield 0  # which only validates, also where a fork begins
        for step in range(done + 1, self.last_step + 1):
            yield step
            self.between_steps(step)

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        self.note_step()
        self.check_last_step()
        with super().clock_stopped():
            yield

    def resume(self) -> int:
        saved, self.saved = self.saved, None
        if saved is not None:
            self.model.load_state_dict(saved["model"])
            scatter_state(self.optimizer, saved["optimizer"])
            is_same = saved["log"].startswith(f"{self.script.rstrip()}\n{LOG_SEPARATOR}")
            release = f" (release {RELEASE})" if saved["run"].get("release") != self.run.get("release") else ""
            remark = "" if is_same else f"; {SCRIPT_DIFFERS}{release}"
            if saved["step"] < self.config.steps:
                self.log(f"{RESUMED} {saved['step']} with {machine_text(self.config)}{remark}")
            self.go_on_from(saved)
        elif self.fork is not None:
            if fresh := self.fork.load(self.model, self.optimizer):
                self.log(f"New state starts afresh: {', '.join(fresh)}")
            self.go_on_from(self.fork.saved)
        self.request.listen()
        return self.done

    def go_on_from(self, saved: dict[str, Any]) -> None:
        """Take all but the weights and the optimizer's state from a checkpoint."""
        self.optimizer.zero_grad()  # which arms the measurements of that step
        if len(saved["random"]) == world_size() and saved["device"] == self.device.type:
            self.generator().set_state(saved["random"][rank()].clone())
            if "host_random" in saved:  # a stage on a GPU may draw on the host too
                torch.set_rng_state(saved["host_random"][rank()].clone())
        self.done, self.seconds, self.losses = saved["step"], saved["seconds"], saved["losses"]
        self.last_validation, self.train_losses = tuple(saved["last_validation"]), saved.get("train_losses", [])
        if self.done < self.last_step:
            self.open_bar()
        with self.clock_stopped():
            sum_over_ranks(torch.zeros(1, device=self.device))  # the clock starts when all have loaded

    def generator(self) -> torch.Generator:
        return (
            torch.cuda.default_generators[self.device.index] if self.device.type == "cuda" else torch.default_generator
        )

    def backpropagated(self, summed_loss: Tensor) -> None:
        """After the step, this sum would wait behind all the weights."""
        own = torch.stack([summed_loss, summed_loss.new_full((), self.request.heard)])
        self.sums = sum_over_ranks(own)
        watches_matrices = rank() == 0 and (self.options.matrices or self.options.wandb_matrices)
        if watches_matrices and validates_at(self.config, self.done + 1):
            self.before_step = {name: weight.clone() for name, weight in matrices_of(self.model).items()}

    def note_step(self) -> None:
        """Send for this step's figures and check the last step's, so that the host never holds up the device."""
        sums, self.sums = self.sums, None
        if sums is not None:
            figures = LateRead(torch.cat([sums, self.optimizer.finite.float().view(1)]))
            self.check_last_step()
            self.unread = self.done + 1, figures

    def check_last_step(self) -> None:
        if self.unread is None:
            return
        (step, figures), self.unread = self.unread, None
        summed_loss, signals, is_finite = figures.tolist()
        self.request.agreed |= signals > 0
        self.train_losses.append(loss := summed_loss / self.config.batch_tokens)
        if self.tracker:
            self.tracker.log_step(step, loss)
        if not math.isfinite(loss):
            self.diverged(f"the training loss is {loss} at step {step}")
        if not is_finite:
            self.diverged(f"a gradient is not finite at step {step}")
        speed = step * self.config.batch_tokens / (self.seconds + time.perf_counter() - self.since)
        self.bar.set_postfix_str(f"loss {loss:.4f}, {speed:,.0f} tokens/s", refresh=False)
        self.bar.update()

    def note_figures(self, step: int) -> dict[str, float]:
        figures, before, self.before_step = stage_reports(self.optimizer), self.before_step, {}
        figures |= matrix_figures(before, self.model) if before else {}
        if figures and rank() == 0 and not self.keeps_log:
            with figures_file(self.path).open("a", encoding="utf-8") as file:
                file.write(figures_line(step, figures))
        return figures

    def validated(self, step: int, losses: dict[str, float]) -> None:
        figures = self.note_figures(step) if step else {}
        step = step or self.done  # a fork's first validation
        if self.tracker:
            steps, seconds = step - self.last_validation[0], self.seconds - self.last_validation[1]
            speed = {"tokens_per_second": steps * self.config.batch_tokens / seconds} if steps else {}
            self.tracker.log(step, {**losses, "train_time": self.seconds, **speed, **figures})
        super().validated(step, losses)
        self.losses[step], self.train_losses = losses["val_loss"], []
        if step == 0:
            self.open_bar()
        self.request.progressed()

    def is_checkpoint_due(self, step: int) -> bool:
        every = self.options.checkpoint_every or max(1, self.config.steps // 10)
        # A log that is kept goes past this step, so only the last checkpoint can hold it.
        return step == self.config.steps or ((step % every == 0 or self.request.agreed) and not self.keeps_log)

    def between_steps(self, step: int) -> None:
        self.note_step()
        self.done, is_last = step, step == self.config.steps
        self.request.progressed()
        if step in self.kept:
            self.save(step, self.kept[step])
        is_saved = self.folder is not None and self.is_checkpoint_due(step) and self.save(step)
        if self.request.agreed and not is_last:
            self.optimizer.finish_step()
            self.check_last_step()
            self.bar.close()
            self.log(f"Stopped after step {step}", shown="Stopping.")
            way_on = "Repeat the command with --resume to go on." if is_saved else "No checkpoint was written."
            raise Stopped(f"stopped after step {step}. {way_on} Log: {self.path}", self.request.heard or signal.SIGTERM)

    def save(self, step: int, kept_as: Path | None = None) -> bool:
        """With the clock stopped. If it fails, the run goes on: the checkpoint before it is still there."""
        assert self.folder is not None
        with self.clock_stopped():
            self.request.is_saving = True
            random = [(self.generator().get_state(), torch.get_rng_state())] * world_size()
            if dist.is_initialized():
                dist.all_gather_object(random, random[0])
            content: dict[str, Any] = {"optimizer": gather_state(self.optimizer), "device": self.device.type}
            content |= {"random": [own for own, _ in random], "host_random": [host for _, host in random]}
            failed = torch.zeros(1, device=self.device)
            if rank() == 0:
                failed += not self.write(step, content, kept_as)
            is_saved = not sum_over_ranks(failed).item()
            self.request.progressed()
            self.request.is_saving = False
        return is_saved

    def write(self, step: int, content: dict[str, Any], kept_as: Path | None) -> bool:
        assert self.folder is not None
        weights = weights_on_cpu(self.model)
        if not all(weight.isfinite().all() for weight in weights.values()):
            return False  # the next step reports it
        clock = {"seconds": self.seconds, "last_validation": self.last_validation, "losses": self.losses}
        figures = figures_file(self.path)
        try:
            content |= {"train_losses": self.train_losses, "figures": figures.read_text() if figures.exists() else ""}
            content |= clock | {"model": weights, "run": self.run, "log": self.path.read_text("utf-8")}
            self.folder.save(step, content, kept_as)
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
        self.bar.close()
        if rank() == 0:
            scored, last = self.config.scored_step, self.config.steps
            aside = f" ({self.losses[scored]:.5f} at the scored step, {scored})" if scored != last else ""
            print(f"Final validation loss: {self.losses[last]:.5f}{aside}\nLog: {self.path}", flush=True)
        if path:
            with self.optimizer.evaluation():
                if rank() == 0:
                    self.write_weights(path, weights_on_cpu(self.model))

    def write_weights(self, wanted: Path, weights: dict[str, Tensor]) -> None:
        """Never in place of another file."""
        path = wanted
        if wanted.exists() and not holds_weights(wanted, weights):
            path = wanted.with_stem(f"{wanted.stem}-{self.path.stem[:8]}")
        about: dict[str, Any] = {"sizes": {name: getattr(self.config, name) for name in (*MODEL_SIZES, "seq_len")}}
        about |= {"older_model": architecture_of(self.config.recipe) is OLDER_GPT}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                save_tensors(path, "final weights", {"model": weights, **about})
        except (OSError, RuntimeError) as error:
            can_resume = self.folder is not None and self.folder.checkpoints()
            hint = "\nMake room, and repeat the command with --resume." if can_resume else ""
            raise Refusal(f"the run has finished, but {path} could not be written: {cause_of(error)}.{hint}") from None
        if path != wanted:
            raise Refusal(f"{wanted} holds something else, and is left as it is. This run's weights are in {path}.")
        print(f"Weights: {path}", flush=True)
