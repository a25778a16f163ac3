"""The parts of `gpu-report`. Each yields lines as it goes, and ends with an AssertionError if a check fails."""

import copy
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters

import train_gpt
from benchmarks.baseline import plain_loss
from benchmarks.contenders import BASELINE_RECIPES, Contender, Ours, baseline_for, batches_of, made_up_plan
from benchmarks.plain import PUBLISHED_SOFT, plain_iterates
from benchmarks.tables import timing_lines
from benchmarks.timing import beside_baseline, newton_over_muon, whole_steps
from optimizers import RECIPE_NAMES, ContraMuon, Mixture, NewtonMuon, Spectral
from optimizers.changes import apply_changes
from optimizers.classes.batch import direct
from optimizers.covariance import input_sums
from optimizers.engine.bucket import compiled_by_shape
from speedrun.monitor import Monitor
from speedrun.plan import Plan

TRAINED_STEPS = 24


@dataclass
class Bench:
    """Where a part runs. On a CPU the bf16 path is taken too, at a toy size."""

    device: torch.device
    size: str
    compiled: bool
    micro_batch: int | None
    figures: dict[str, Any] = field(default_factory=dict)

    def plan(self, recipe: str = "muon", **changes: Any) -> Plan:
        changes |= {"micro_batch": self.micro_batch} if self.micro_batch else {}
        return made_up_plan(recipe, self.size, self.device.type, self.compiled, bf16=True, **changes)

    def short_plan(self, recipe: str = "muon", **changes: Any) -> Plan:
        """The real shapes, but two layers and one micro-batch."""
        tokens = self.plan().micro_batch * self.plan().seq_len
        return self.plan(recipe, num_layers=2, batch_sequences=self.plan().micro_batch, val_tokens=tokens, **changes)


def error(found: Tensor, wanted: Tensor) -> float:
    return float((found.detach().double() - wanted.detach().double()).norm() / wanted.detach().double().norm())


def as_close(what: str, ours: float, plain: float, slack: float = 0) -> str:
    line = f"{what}: ours is off by {ours:.1e}, and plain bf16 by {plain:.1e}"
    assert ours <= 1.5 * plain + slack, line
    return line


def stir(model: torch.nn.Module) -> None:
    """No weight is zero afterwards, so every parameter has a gradient."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.5 * parameter.size(-1) ** -0.5)


def check_model(bench: Bench, cudnn: bool = False) -> Iterator[str]:
    """The fused, chunked and compiled passes, against the plain model in float32."""
    ours = Ours(plan := bench.short_plan(cudnn_attention=cudnn), bench.device)
    stir(ours.model)
    loss = ours.backpropagate(batch := next(batches_of(plan, bench.device)))
    found = {"loss": loss} | {name: p.grad for name, p in ours.model.named_parameters() if p.grad is not None}
    references = []
    for dtype in (torch.float32, torch.bfloat16):
        weights = {name: p.detach().clone() for name, p in ours.model.named_parameters()}
        weights["embed.weight"] = weights["embed.weight"].to(dtype)
        total = torch.zeros_like(loss)
        for inputs, targets in zip(*(part.split(4) for part in batch[0]), strict=True):
            summed = plain_loss({n: w.requires_grad_() for n, w in weights.items()}, inputs, targets, plan.head_dim)
            summed.backward()
            total += summed.detach()
        references.append({"loss": total} | {name: w.grad for name, w in weights.items() if w.grad is not None})
    exact, plain = references
    errors = {name: (error(found[name], exact[name]), error(plain[name], exact[name])) for name in exact}
    yield as_close("loss", *errors.pop("loss"), slack=2e-4)
    worst = max(errors, key=lambda name: errors[name][0] - 1.5 * errors[name][1])
    yield as_close(f"the worst gradient, {worst}", *errors[worst], slack=5e-3)


def check_iteration(bench: Bench) -> Iterator[str]:
    """The bf16 iteration and its Gram form, on badly conditioned matrices, against float64."""
    width, run = bench.plan().model_dim, compiled_by_shape(direct) if bench.compiled else direct
    torch.manual_seed(0)
    for rows, columns in ((4 * width, width), (width, 4 * width), (width, width)):
        left, _, right = torch.linalg.svd(torch.randn(rows, columns, device=bench.device).double(), full_matrices=False)
        for decades in (1, 3, 6):
            matrix = left * torch.logspace(0, -decades, width, device=bench.device) @ right
            exact, plain = (
                plain_iterates((matrix / matrix.norm()).to(dtype))[-1] for dtype in (torch.double, torch.bfloat16)
            )
            ours = run([Spectral()], matrix.new_ones(()), "bfloat16", matrix.float()[None], {}, None)[0]
            yield as_close(f"{rows}×{columns}, σ over {decades} decades", error(ours, exact), error(plain, exact))
        sums = (
            zip(PUBLISHED_SOFT, plain_iterates(matrix.to(dtype)), strict=False)
            for dtype in (torch.double, torch.bfloat16)
        )
        exact, plain = (torch.stack([weight * x.double() for weight, x in terms]).sum(0) for terms in sums)
        soft = Mixture(weights=tuple(PUBLISHED_SOFT))
        ours = run([soft], matrix.new_ones(()), "bfloat16", matrix.float()[None], {}, None)[0]
        yield as_close(f"{rows}×{columns}, Soft-Muon", error(ours, exact), error(plain, exact))
    z = torch.randn(8 * width, 4 * width, device=bench.device).bfloat16()
    sums_of = compiled_by_shape(input_sums) if bench.compiled else input_sums
    off = error(sums_of(z, z.new_zeros(4, width, width).float())[0][3], (last := z[:, -width:].double()).T @ last)
    assert off < 1e-4, f"Newton-Muon's sums are off by {off:.1e}"
    yield f"Newton-Muon's sums are off by {off:.1e}"


def check_update(bench: Bench, recipe: str) -> Iterator[str]:
    """The compiled, sharded update against the plain optimizer in float32, on the same gradients."""
    plan = bench.short_plan(recipe)
    plain = replace(plan, compiled=False)
    sides: list[Contender] = [
        Ours(plan, bench.device),
        baseline_for(plain, bench.device),
        baseline_for(replace(plain, bf16=False), bench.device),
    ]
    stir(sides[0].model)
    start = copy.deepcopy(sides[0].model.state_dict())
    for side in sides:
        side.model.load_state_dict(start)
        torch.manual_seed(2)
        for _ in range(1 if plan.recipe.refreshes else 3):  # after that, SOAP's bases of a null space are arbitrary
            getattr(side.optimizer, "before_gradient", lambda: None)()
            for parameter in side.model.parameters():
                grad = torch.randn(parameter.shape, device=bench.device)
                if grad.ndim == 2:  # a random square matrix is nearly singular, which makes any bf16 error a lottery
                    grad.diagonal().add_(3 * min(grad.shape) ** 0.5)
                parameter.grad = grad.bfloat16().to(parameter.dtype)
            side.update()
        side.finish()
    moves = [{name: p.float() - start[name].float() for name, p in side.model.named_parameters()} for side in sides]
    errors = {name: (error(moves[0][name], move), error(moves[1][name], move)) for name, move in moves[2].items()}
    worst = max(errors, key=lambda name: errors[name][0] - 1.5 * errors[name][1])
    yield as_close(f"the worst update, {worst}", *errors[worst], slack=5e-3)


class Watcher(Monitor):
    """It notes graphs that are compiled once the clock runs, and the steps that make the host wait."""

    def log(self, text: str, shown: str = "") -> None:
        pass

    def validated(self, step: int, losses: dict[str, float]) -> None:
        super().validated(step, losses)
        if step == 0:
            self.first_loss, self.graphs = losses["val_loss"], counters["stats"]["unique_graphs"]
        self.last_loss, self.recompiled = losses["val_loss"], counters["stats"]["unique_graphs"] - self.graphs


def check_training(bench: Bench, recipe: str) -> Iterator[str]:
    """The real training loop, stretched so that each phase and a refresh of Newton-Muon come up."""
    with tempfile.TemporaryDirectory() as folder:
        plan = bench.short_plan(recipe, steps=TRAINED_STEPS, log_dir=Path(folder))
        if plan.recipe.measures:
            plan = replace(plan, recipe=apply_changes(plan.recipe, ["Newton.period=8"]))
        train_gpt.train(plan, bench.device, watcher := Watcher(plan, bench.device, ""))
    bench.figures |= {"first_loss": watcher.first_loss, "last_loss": watcher.last_loss, "seconds": watcher.seconds}
    yield f"the loss went from {watcher.first_loss:.3f} to {watcher.last_loss:.3f} in {watcher.seconds:.1f} s"
    assert watcher.last_loss < watcher.first_loss - 0.1, "the loss did not fall"
    assert not watcher.recompiled, f"{watcher.recompiled} graphs were compiled after the clock had started"


def check_waits(bench: Bench) -> Iterator[str]:
    """An ordinary step never waits for the host."""
    for recipe in ("muon", "newton", "contra-soft"):
        ours = Ours(plan := bench.short_plan(recipe), bench.device)
        whole_steps(ours, batches := batches_of(plan, bench.device), bench.device, 2)
        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always")
            if bench.device.type == "cuda":
                torch.cuda.set_sync_debug_mode("warn")
            ours.backpropagate(next(batches))
            ours.update()
            if bench.device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")
        waits = [f"{one.filename}:{one.lineno}" for one in complaints if "called a synchronizing" in str(one.message)]
        assert not waits, f"{recipe} waits at {', '.join(dict.fromkeys(waits))}"
        yield f"{recipe}: " + ("no waits" if bench.device.type == "cuda" else "ran; a CPU has no waits to count")


def check_classes(bench: Bench) -> Iterator[str]:
    """The torch-style classes in bf16 and compiled, against their eager float32 form."""
    width = bench.plan().model_dim
    kinds: list[Any] = [ContraMuon, partial(NewtonMuon, period=2)]
    for kind in kinds:
        moves = []
        for options in ({"backend": "bfloat16", "compiled": bench.compiled}, {"backend": "float32", "compiled": False}):
            torch.manual_seed(0)
            layer = torch.nn.Linear(width, 4 * width, device=bench.device)
            optimizer, start = kind(layer, lr=0.02, **options), layer.weight.detach().clone()
            for _ in range(3):
                optimizer.zero_grad()
                outputs = layer(torch.randn(8 * width, width, device=bench.device))
                outputs.backward(torch.randn_like(outputs))
                optimizer.step()
            moves.append(layer.weight - start)
        yield f"{type(optimizer).__name__} is off by {(off := error(*moves)):.1e}"
        assert off < 0.03, "that is more than bf16 explains"


def time_recipe(bench: Bench, recipe: str) -> Iterator[str]:
    measure = newton_over_muon if recipe == "newton" else beside_baseline
    bench.figures |= measure(bench.plan(recipe), bench.device, 3 if bench.device.type == "cuda" else 1)
    yield from timing_lines(recipe, bench.figures)


def profile(bench: Bench, cudnn: bool = False) -> Iterator[str]:
    ours = Ours(plan := bench.plan(cudnn_attention=cudnn), bench.device)
    whole_steps(ours, batches := batches_of(plan, bench.device), bench.device, 2)
    bench.figures["step_ms"] = whole_steps(ours, batches, bench.device, 3)
    yield f"a step of muon takes {bench.figures['step_ms']:.1f} ms"
    with torch.profiler.profile() as profiler:
        whole_steps(ours, batches, bench.device, 1)
    order = "self_device_time_total" if bench.device.type == "cuda" else "self_cpu_time_total"
    rows = sorted(profiler.key_averages(), key=lambda row: -getattr(row, order))[:25]
    yield from (f"{getattr(row, order) / 1000:9.2f} ms {row.count:6} × {row.key[:110]}" for row in rows)


def try_cudnn(bench: Bench) -> Iterator[str]:
    yield from check_model(bench, cudnn=True)
    yield from profile(bench, cudnn=True)


def list_parts() -> dict[str, Callable[[Bench], Iterator[str]]]:
    """The most important first."""
    parts: dict[str, Callable[[Bench], Iterator[str]]] = {"model": check_model, "iteration": check_iteration}
    for recipe in BASELINE_RECIPES:
        parts[f"update-{recipe}"] = partial(check_update, recipe=recipe)
        parts[f"train-{recipe}"] = partial(check_training, recipe=recipe)
        if recipe == "contra-soft":
            parts |= {
                "train-newton": partial(check_training, recipe="newton"),
                "waits": check_waits,
                "profile": profile,
            }
            parts |= {f"time-{name}": partial(time_recipe, recipe=name) for name in ("muon", "contra-soft", "newton")}
    parts |= {f"time-{name}": partial(time_recipe, recipe=name) for name in BASELINE_RECIPES}
    parts |= {"classes": check_classes, "cudnn": try_cudnn}
    return parts | {f"train-{name}": partial(check_training, recipe=name) for name in RECIPE_NAMES}
