"""The training loop at a toy size, in one process and in several."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import logged_losses, on_ranks, toy_plan

import train_gpt
from optimizers import RECIPE_NAMES
from speedrun.monitor import Monitor
from speedrun.planning import plan_elsewhere
from speedrun.refusal import Diverged

CPU = torch.device("cpu")


def train(folder, *options, script="# source", **changes):
    """The log of one run; None on the ranks that do not write it."""
    logs = Path(tempfile.mkdtemp(dir=folder))
    plan = replace(toy_plan("--log-dir", logs, *options), **changes)
    train_gpt.train(plan, CPU, Monitor(plan, CPU, script))
    return next(logs.iterdir(), None)


def losses_by_recipe(folder, *options):
    logs = {recipe: train(folder, "--recipe", recipe, "--steps=70", *options) for recipe in RECIPE_NAMES}
    return {recipe: log and logged_losses(log) for recipe, log in logs.items()}


def in_gpu_dtypes(folder):
    return losses_by_recipe(folder, "--bf16")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return losses_by_recipe(tmp_path_factory.mktemp("alone"))


def assert_agree(found, wanted, tolerance=2e-3):
    for recipe in RECIPE_NAMES:
        allowed = max(tolerance, 0.05) if recipe == "contra-soft" else tolerance  # SOAP amplifies rounding
        assert found[recipe] == pytest.approx(wanted[recipe], abs=allowed), recipe


def test_every_recipe_learns_and_a_seed_repeats_exactly(tmp_path, alone):
    assert all(losses[70] < losses[0] - 1.5 for losses in alone.values())
    assert losses_by_recipe(tmp_path) == alone
    assert logged_losses(train(tmp_path, "--recipe=muon", "--steps=70", "--seed=1")) != alone["muon"]


def test_another_micro_batch_agrees(tmp_path, alone):
    assert_agree(losses_by_recipe(tmp_path, "--micro-batch=3"), alone)


@pytest.mark.parametrize("ranks", [2, 4])
def test_more_ranks_agree(tmp_path, alone, ranks):
    first, *others = on_ranks(ranks, losses_by_recipe, tmp_path)
    assert_agree(first, alone)
    assert not any(any(losses.values()) for losses in others)


def test_two_ranks_train_in_the_gpus_dtypes(tmp_path, alone):
    found = on_ranks(2, in_gpu_dtypes, tmp_path)[0]
    assert_agree(found, alone, tolerance=0.06)
    assert all(found[recipe] != alone[recipe] for recipe in RECIPE_NAMES)


def test_a_compiled_run_compiles_nothing_once_the_clock_has_started(tmp_path, alone, graphs, monkeypatch):
    counts, validated = [], train_gpt.Monitor.validated
    monkeypatch.setattr(train_gpt.Monitor, "validated", lambda *args: (validated(*args), counts.append(len(graphs))))
    log = train(tmp_path, "--recipe=newton", "--steps=70", "--micro-batch=4", compiled=True)
    assert counts[0] == counts[-1] > 3
    assert logged_losses(log) == pytest.approx(alone["newton"], abs=2e-3)


def test_the_log_is_the_benchmarks(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a_secret")
    text = train(tmp_path, "--recipe=newton", "--steps=132", script="import torch\n").read_text()
    source, header, results = text.split("\n" + "=" * 100 + "\n")
    assert source == "import torch"
    assert re.match(r"Running PyTorch \S+ compiled for CUDA \S+ on CPU with world_size 1\n", header)
    assert "recipe='newton'" in header and " seed=0 " in header and "NOT THE BENCHMARK: the preset is tiny" in header
    pattern = r"step:(\d+)/132 val_loss:\d\.\d{5} train_time:(\d+\.\d{3})s step_avg:\d+\.\d\dms"
    steps, times = zip(*(re.fullmatch(pattern, line).groups() for line in results.splitlines()), strict=True)
    assert steps == ("0", "50", "100", "125", "131", "132")
    assert times[0] == "0.000" and sorted(times, key=float) == list(times)
    assert "hf_a_secret" not in text


def test_track3_validates_on_the_benchmarks_grid_and_at_the_scored_step():
    plan = plan_elsewhere(train_gpt.trainer_parser("test").parse_args([]))
    wanted = [*range(0, 2736, 125), *range(2750, 3040, 25), 3030, 3040]
    assert [step for step in range(3041) if plan.validates_at(step)] == wanted


def test_a_bad_gradient_under_a_finite_loss_stops_the_run(tmp_path, monkeypatch):
    calls, backpropagate = [], train_gpt.backpropagate

    def spoil_the_fourth(model, batch):
        calls.append(backpropagate(model, batch))
        model.proj.bias.grad[0] /= len(calls) != 4
        return calls[-1]

    monkeypatch.setattr(train_gpt, "backpropagate", spoil_the_fourth)
    with pytest.raises(Diverged, match="a gradient is not finite at step 4"):
        train(tmp_path, "--steps=20")


def test_runs_with_no_seed_are_independent():
    options = train_gpt.trainer_parser("test").parse_args(["--device=cpu"])
    assert len({train_gpt.plan_run(options).seed for _ in range(3)}) == 3
