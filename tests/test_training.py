"""The training loop at a toy size, in one process and in several."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import FIRST_RECIPES, logged_losses, on_ranks, toy_batch, toy_config, toy_model

import train_gpt
from optimizers import RECIPE_NAMES
from speedrun.errors import Diverged
from speedrun.run.monitor import Monitor
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import config_elsewhere, config_here

CPU = torch.device("cpu")


def train(folder, *options, script="# source", **changes):
    """The log of one run; None on the ranks that do not write it."""
    logs = Path(tempfile.mkdtemp(dir=folder))
    config = replace(toy_config("--log-dir", logs, *options), **changes)
    train_gpt.train(config, CPU, Monitor(config, CPU, script))
    return next(logs.iterdir(), None)


def losses_by_recipe(folder, *options):
    sooner = {"newton": ["--set=period=8"]}
    logs = {
        name: train(folder, "--recipe", name, "--steps=30", *sooner.get(name, []), *options) for name in FIRST_RECIPES
    }
    return {recipe: log and logged_losses(log) for recipe, log in logs.items()}


def in_both_dtypes(folder):
    return losses_by_recipe(folder), losses_by_recipe(folder, "--bf16")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return losses_by_recipe(tmp_path_factory.mktemp("alone"))


def assert_agree(found, wanted, tolerance=2e-3):
    for recipe in FIRST_RECIPES:
        allowed = max(tolerance, 0.05) if recipe == "contra-soft" else tolerance  # SOAP amplifies rounding
        assert found[recipe] == pytest.approx(wanted[recipe], abs=allowed), recipe


def test_every_recipe_learns_and_a_seed_repeats_exactly(tmp_path, alone):
    assert all(losses[30] < losses[0] - 1.5 for losses in alone.values())
    assert losses_by_recipe(tmp_path) == alone
    assert logged_losses(train(tmp_path, "--recipe=muon", "--steps=30", "--seed=1")) != alone["muon"]


@pytest.mark.parametrize("bf16", ["--no-bf16", "--bf16"])
@pytest.mark.parametrize("recipe", [name for name in RECIPE_NAMES if name not in FIRST_RECIPES])
def test_the_other_recipes_learn(tmp_path, recipe, bf16):
    log = train(tmp_path, "--recipe", recipe, "--steps=33", bf16)
    assert logged_losses(log)[33] < logged_losses(log)[0] - 0.5
    scored, raw = re.findall(r"val_loss:(\S+)(?: val_raw_loss:(\S+))?", log.read_text())[-1]
    assert bool(raw) == (recipe == "soap-muon" or "frontier" in recipe) and scored != raw


def test_the_older_model_has_its_own_sizes_and_the_mean_loss():
    config = config_elsewhere(trainer_parser("test").parse_args(["--recipe=gpt2-muon"]))
    assert (config.vocab_size, config.head_dim, config.batch_tokens) == (50257, 64, 524288)
    assert [step for step in range(6201) if config.validates_at(step)] == list(range(0, 6201, 100))
    assert config.departures() == ["the model is that of Track 1's record 4"]
    model, twin = toy_model("gpt2-muon"), toy_model("gpt2-muon")
    loss = twin(*toy_batch(0))
    assert train_gpt.backpropagate(model, [toy_batch(0)], config) == loss
    torch.testing.assert_close(model.embed.weight.grad * 524288, torch.autograd.grad(loss, twin.embed.weight)[0])


def test_frontier_validates_every_5_steps_at_the_end():
    config = config_elsewhere(trainer_parser("test").parse_args(["--recipe=frontier"]))
    assert [step for step in range(2360, 2451) if config.validates_at(step)] == [2375, *range(2400, 2451, 5)]


def test_another_micro_batch_agrees(tmp_path, alone):
    assert_agree(losses_by_recipe(tmp_path, "--micro-batch=3"), alone)


@pytest.mark.long
def test_four_ranks_agree(tmp_path, alone):
    first, *others = on_ranks(4, losses_by_recipe, tmp_path)
    assert_agree(first, alone)
    assert not any(any(losses.values()) for losses in others)


def test_two_ranks_agree_and_train_in_the_gpus_dtypes_too(tmp_path, alone):
    wide, narrow = on_ranks(2, in_both_dtypes, tmp_path)[0]
    assert_agree(wide, alone)
    assert_agree(narrow, alone, tolerance=0.06)
    assert all(narrow[recipe] != alone[recipe] for recipe in FIRST_RECIPES)


@pytest.mark.long
def test_a_compiled_run_compiles_nothing_once_the_clock_has_started(tmp_path, alone, graphs, monkeypatch):
    counts, validated = [], train_gpt.Monitor.validated
    monkeypatch.setattr(train_gpt.Monitor, "validated", lambda *args: (validated(*args), counts.append(len(graphs))))
    log = train(tmp_path, "--recipe=newton", "--steps=30", "--set=period=8", "--micro-batch=4", compiled=True)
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
    config = config_elsewhere(trainer_parser("test").parse_args([]))
    wanted = [*range(0, 2736, 125), *range(2750, 3040, 25), 3030, 3040]
    assert [step for step in range(3041) if config.validates_at(step)] == wanted


def test_a_bad_gradient_under_a_finite_loss_stops_the_run(tmp_path, monkeypatch):
    calls, backpropagate = [], train_gpt.backpropagate

    def spoil_the_fourth(model, *rest):
        calls.append(backpropagate(model, *rest))
        model.proj.bias.grad[0] /= len(calls) != 4
        return calls[-1]

    monkeypatch.setattr(train_gpt, "backpropagate", spoil_the_fourth)
    with pytest.raises(Diverged, match="a gradient is not finite at step 4"):
        train(tmp_path, "--steps=20")


def test_runs_with_no_seed_are_independent():
    options = trainer_parser("test").parse_args(["--device=cpu"])
    assert len({config_here(options).seed for _ in range(3)}) == 3
