"""The parts that take real steps: to see that they train, that they do not wait, and how long they take."""

import contextlib
import io
import runpy
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.contenders import Ours, batches_of
from benchmarks.null_gpu.device import count_graphs
from benchmarks.report.setting import Bench
from benchmarks.tables import timing_lines
from benchmarks.timing import time_one, whole_steps
from optimizers import Newton
from optimizers.checks import kinds_of_step
from optimizers.engine.extensions import REFRESH_THREAD
from optimizers.settings import apply_changes
from speedrun.bundle.script import write_script
from speedrun.logs.reading import read_runs
from speedrun.run.machine import BACKEND_NAMES, CUDNN, attention_on_offer, use_attention

TRAINED_STEPS = 24


def check_attention(bench: Bench) -> Iterator[str]:
    """The trainer's trial of cuDNN, and the passes of two layers with each back end. Nothing is compiled."""
    ours = Ours(config := replace(bench.short_config(attention=CUDNN), compiled=False), bench.device)
    if bench.device.type != "cuda":
        yield "a CPU has no cuDNN"
        return
    by_default, fallback = attention_on_offer(replace(config, attention=""), bench.device)
    yield f"cuDNN {torch.backends.cudnn.version()} is {'' if by_default else 'not '}tried by default"
    yield f"--cudnn-attention gives {ours.attention}"
    batch = next(batches_of(config, bench.device))
    for backend in dict.fromkeys([str(ours.model.get_submodule("blocks.0.attn").backend), fallback]):
        use_attention(ours.model, backend)
        seconds = []
        for _ in range(5):
            ours.optimizer.zero_grad()
            start = time.perf_counter()
            ours.backpropagate(batch).item()
            seconds.append(time.perf_counter() - start)
        bench.figures[f"{BACKEND_NAMES[backend]}_ms"] = milliseconds = 1000 * min(seconds)
        yield f"with {BACKEND_NAMES[backend]}, the uncompiled passes of two layers take {milliseconds:.1f} ms"


@contextlib.contextmanager
def noting_waits(device: torch.device) -> Iterator[list[str]]:
    """The places at which the host waits for the device. The refresh thread may, and torch warns of all threads."""
    places: list[str] = []

    def note(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        if "called a synchronizing" in str(message) and not threading.current_thread().name.startswith(REFRESH_THREAD):
            places.append(f"{filename}:{lineno}")

    with warnings.catch_warnings(action="always"), contextlib.ExitStack() as undo:
        warnings.showwarning = note  # type: ignore[assignment]
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
            undo.callback(torch.cuda.set_sync_debug_mode, "default")
        yield places


def check_waits(bench: Bench) -> Iterator[str]:
    """In no phase does an ordinary step make the host wait. Nothing is compiled."""
    for recipe in ("muon", "newton", "contra-soft", "soap-muon", "frontier"):
        ours = Ours(config := replace(bench.short_config(recipe), compiled=False), bench.device)
        batches = batches_of(config, bench.device)
        whole_steps(ours, batches, bench.device, 1)
        for t in (kind.steps[-1] for kind in kinds_of_step(config.recipe, config.steps) if not kind.may_wait):
            ours.skip_to(t)
            with noting_waits(bench.device) as places:
                ours.backpropagate(next(batches))
                ours.update()
                ours.finish()
            assert not places, f"step {t + 1} of {recipe} waits at {', '.join(dict.fromkeys(places))}"
        yield f"{recipe}: " + ("no waits" if bench.device.type == "cuda" else "ran; a CPU has no waits to count")


class Console(io.StringIO):
    """A script's output. It notes how many graphs there are when the clock starts."""

    def write(self, text: str) -> int:
        if text.startswith("step:0/"):
            self.graphs = count_graphs()
        return super().write(text)


def check_training(bench: Bench, recipe: str, may_compile: bool = True) -> Iterator[str]:
    """The script that an attempt would run, stretched so that each phase and a refresh of Newton-Muon come up."""
    config = replace(bench.short_config(recipe, steps=TRAINED_STEPS), compiled=bench.compiled and may_compile)
    if any(type(stage) is Newton for group in config.recipe.groups.values() for stage in group.stages):
        config = replace(config, recipe=apply_changes(config.recipe, ["Newton.period=8"]))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("script.py").write_text(write_script(config), "utf-8")
        with contextlib.redirect_stdout(Console()) as console:
            runpy.run_path("script.py", run_name="__main__")
        [run] = read_runs(next(Path("logs").iterdir()))
    first, last = (run.validations[step].losses["val_loss"] for step in (0, TRAINED_STEPS))
    seconds, late = run.validations[TRAINED_STEPS].seconds, count_graphs() - console.graphs
    bench.figures |= {"first_loss": first, "last_loss": last, "seconds": seconds}
    yield f"the loss went from {first:.3f} to {last:.3f} in {seconds:.1f} s"
    bench.require(last < first - 0.1, "the loss did not fall")
    assert not late, f"{late} graphs were compiled after the clock had started"


def time_recipe(bench: Bench, name: str) -> Iterator[str]:
    bench.figures |= time_one(
        name, bench.config, bench.device, 3 if bench.device.type == "cuda" and bench.has_numbers else 1
    )
    yield from timing_lines(name, bench.figures)


def profile(bench: Bench) -> Iterator[str]:
    ours = Ours(config := bench.config(), bench.device)
    whole_steps(ours, batches := batches_of(config, bench.device), bench.device, 2)
    bench.figures["step_ms"] = whole_steps(ours, batches, bench.device, 3)
    yield f"a step of muon takes {bench.figures['step_ms']:.1f} ms; attention: {ours.attention}"
    activities = None if bench.has_numbers else [torch.profiler.ProfilerActivity.CPU]  # CUPTI needs a real driver
    with torch.profiler.profile(activities=activities) as profiler:
        whole_steps(ours, batches, bench.device, 1)
    order = "self_device_time_total" if bench.device.type == "cuda" else "self_cpu_time_total"
    rows = sorted(profiler.key_averages(), key=lambda row: -getattr(row, order))[:25]
    yield from (f"{getattr(row, order) / 1000:9.2f} ms {row.count:6} × {row.key[:110]}" for row in rows)
