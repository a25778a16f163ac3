"""Runs that are stopped, fill the disk or diverge. The processes and the signals are real."""

import os
import resource
import signal
import sys
from dataclasses import replace

import pytest
import torch
from helpers import run, short_text
from supervised_runs import NEWTON, SAVING, finish, outcome, start, steps_saved, wait_for

import train_gpt
from speedrun.run import checkpoints, supervisor

SPEEDRUN = [sys.executable, "-m", "speedrun"]

DIVERGING_RECIPE = """
from optimizers import *

class Explodes(Schedule):
    def at(self, clock):
        return float("inf") if clock.t == 2 else 0.01

RECIPE = Recipe(steps=9, init=default_init, groups={"*": Group([Adam(0.8, 0.9)], lr=Explodes())})
"""


@pytest.mark.long
def test_a_loss_that_is_not_finite_stops_all_ranks_and_names_the_step(tmp_path):
    (tmp_path / "idea.py").write_text(DIVERGING_RECIPE)
    options = ["--device=cpu", "--recipe=idea.py", "--steps=9", short_text(tmp_path)]
    done = run(*SPEEDRUN, "train", "--nproc-per-node=2", *options, cwd=tmp_path)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.count("error: the training loss is nan at step 4") == 1
    log = next(tmp_path.glob("logs/*.txt")).read_text()
    assert "class Explodes(Schedule):" in log and log.endswith("Diverged: the training loss is nan at step 4\n")


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGTERM, 2), (signal.SIGINT, 3)])
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint_that_any_ranks_go_on_from(number, ranks, home, unbroken):
    arguments = [*NEWTON, "--seed=1", "--checkpoint-dir=saved", "--checkpoint-every=99"]
    started = start(home, *arguments)
    wait_for(lambda: "step:8/40" in started.said())
    os.kill(started.processes[1].pid, number)
    assert started.wait()[1] == 128 + number
    [step], [log] = steps_saved(home), home.glob("logs/*.txt")
    assert 8 <= step < 40 and log.read_text().endswith(f"Stopped after step {step}\n") and "--resume" in started.said()
    finish(home, *arguments, "--resume", ranks=ranks)
    if ranks == 2:
        torch.testing.assert_close(outcome(home), unbroken[1], rtol=0, atol=0)
    assert outcome(home)[0] == pytest.approx(unbroken[1][0], abs=5e-3)


def fill_the_disk():
    """After the first checkpoint, the kernel refuses to let a file grow to the size of another."""
    save = checkpoints.save_tensors

    def save_then_limit(*arguments):
        save(*arguments)
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))

    checkpoints.save_tensors = save_then_limit


def test_with_a_full_disk_the_run_goes_on_and_the_checkpoint_before_still_loads(home, unbroken):
    assert "no checkpoint of step 10 could be written" in finish(
        home, *NEWTON, *SAVING, "--seed=1", prepare=fill_the_disk
    )
    assert steps_saved(home) == [5] and not list(home.glob("saved/.*"))
    finish(home, *NEWTON, *SAVING, "--resume")
    torch.testing.assert_close(outcome(home), unbroken[1], rtol=0, atol=0)


def leave_no_room():
    def save(*arguments, save=checkpoints.save_tensors):
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, resource.RLIM_INFINITY))
        try:
            save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    supervisor.save_tensors = save


def test_a_full_disk_at_the_last_save_is_explained_and_the_weights_can_be_had_later(home, unbroken):
    said = finish(home, *NEWTON, *SAVING, "--seed=1", prepare=leave_no_room, status=2)
    assert "weights.pt could not be written" in said and "too large" in said and "--resume" in said
    finish(home, *NEWTON, *SAVING, "--resume")
    torch.testing.assert_close(outcome(home), unbroken[1], rtol=0, atol=0)


def test_a_run_that_diverges_keeps_its_last_checkpoint(home):
    rate = "--set=hidden.lr=Switch(0.02, 1e999, at_step=1500)"  # infinite from the sixth of 9 steps
    arguments = ["--recipe=muon", "--steps=9", rate, "--checkpoint-dir=saved", "--checkpoint-every=1"]
    assert "so the run has stopped" in finish(home, *arguments, status=1)
    assert steps_saved(home) == [4, 5]
    for path in home.glob("saved/step-*.pt"):
        assert all(weight.isfinite().all() for weight in torch.load(path)["model"].values())
    first = next(home.glob("logs/*")).read_text()
    finish(home, *arguments, "--resume", status=1)
    assert [path.read_text() for path in home.glob("logs/.*")] == [first]


def spoil_the_fourth_gradient():
    calls, backpropagate = [], train_gpt.backpropagate

    def spoiling(model, *rest):
        calls.append(backpropagate(model, *rest))
        print(f"pass {len(calls)}", flush=True)
        return calls[-1]

    def set_up(*given, set_up=train_gpt.set_up):
        model, optimizer = set_up(*given)
        model.proj.bias.register_hook(lambda grad: grad / (len(calls) != 3 or os.environ["RANK"] == "0"))
        return model, optimizer

    train_gpt.backpropagate, train_gpt.set_up = spoiling, set_up


def test_a_bad_gradient_of_one_rank_under_a_finite_loss_stops_the_run_one_step_late(home):
    said = finish(home, "--steps=20", prepare=spoil_the_fourth_gradient, status=1)
    assert "a gradient is not finite at step 4" in said and "pass 5" in said and "pass 6" not in said


def warm_up_without_compiling():
    """A compiled run warms up before it resumes, and that step's weights are then still on their way."""
    train, set_up = train_gpt.train, train_gpt.set_up
    train_gpt.train = lambda config, *rest: train(replace(config, compiled=True), *rest)
    train_gpt.set_up = lambda config, device: set_up(replace(config, compiled=False), device)


def test_the_warm_up_does_not_undo_a_checkpoint(home, unbroken):
    arguments = [*NEWTON, "--seed=1", "--checkpoint-dir=saved", "--checkpoint-every=30"]
    finish(home, *arguments)
    for path in (home / "saved/step-000040.pt", home / "saved/weights.pt", *home.glob("logs/*")):
        path.unlink()
    assert "Resumed after step 30" in finish(home, *arguments, "--resume", prepare=warm_up_without_compiling)
    torch.testing.assert_close(outcome(home), unbroken[1], rtol=0, atol=0)
