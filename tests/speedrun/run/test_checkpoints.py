"""Runs that are killed and resumed, and what a resumed run may not change. The processes are real."""

import os
import random
import signal
import time
from functools import partial

import pytest
import torch
from helpers import speedrun
from supervised_runs import NEWTON, SAVING, finish, make_home, outcome, start, steps_saved, wait_for

from speedrun.bundle import modules
from speedrun.logs.reading import read_runs
from speedrun.run import checkpoints, supervisor


def kill_in_a_save():
    def save_half(path, kind, content):
        with checkpoints.replacing(path) as file:
            file.write(b"PK half")
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoints.save_tensors = save_half


@pytest.mark.long
@pytest.mark.parametrize(
    "recipe",
    [NEWTON, ["--recipe=soap-muon", "--steps=40"]],
    ids=["newton", "soap-muon"],
)
def test_killed_and_resumed_runs_end_as_an_unbroken_one(recipe, home, tmp_path_factory):
    chance, arguments = random.Random(0), [*recipe, *SAVING, "--resume"]
    finish(home, *arguments, status=-signal.SIGKILL, prepare=kill_in_a_save)  # before any checkpoint, with no seed
    for after in (5, 20):
        started = start(home, *arguments)
        wait_for(lambda after=after: steps_saved(home)[-1:] >= [after])
        time.sleep(chance.uniform(0, 0.05))
        chance.choice(started.processes).kill()
        assert all(started.wait())
        if after == 5:
            finish(home, *arguments, status=-signal.SIGKILL, prepare=kill_in_a_save)
    finish(home, *arguments)
    [log] = home.glob("logs/*.txt")
    [run] = read_runs(log)
    finish(
        other := make_home(tmp_path_factory.mktemp("other")), *recipe, f"--seed={run.seed}", "--checkpoint-dir=saved"
    )
    torch.testing.assert_close(outcome(home), outcome(other), rtol=0, atol=0)
    times = [validation.seconds for validation in run.validations.values()]
    assert times == sorted(times) and not run.revalidated and "Resumed after step" in log.read_text()
    assert {path.name for path in home.glob("saved/*")} == {
        "run.json",
        "step-000035.pt",
        "step-000040.pt",
        "weights.pt",
    }
    text = log.read_text()
    assert "Final validation loss" in finish(home, *arguments) and log.read_text() == text


class Hostile:
    def __reduce__(self):
        return open, ("was-run", "w")


def test_what_differs_or_is_damaged_is_refused_and_nothing_is_lost(home):
    def refusal(*arguments):
        return finish(home, *NEWTON, "--checkpoint-dir=saved", *arguments, status=2, ranks=1)

    finish(home, *NEWTON, "--seed=1", "--checkpoint-dir=saved", ranks=1, HF_TOKEN="hf_a_secret")
    files = {path: path.read_bytes() for path in (*home.glob("saved/*"), *home.glob("logs/*"))}
    assert not any(b"hf_a_secret" in content for content in files.values())
    assert "Add --resume" in refusal()
    assert "seed was 1 and is 2; steps was 40 and is 30" in refusal("--resume", "--seed=2", "--steps=30")
    assert "period was 4 and is 5" in refusal("--resume", "--set=period=5")
    assert "recipe was newton and is gpt2-newton" in refusal("--resume", "--recipe=gpt2-newton")
    shard = (path := home / "shards/t_train_2.bin").read_bytes()
    path.write_bytes(shard[:-2] + b"\1\0")
    assert "the data's checksum was" in refusal("--resume")
    assert files == {path: path.read_bytes() for path in files}
    last = home / "saved/step-000040.pt"
    last.write_bytes(files[last][:150_000] + b"\xff\xff" + files[last][150_002:])
    assert "step-000040.pt is damaged" in refusal("--resume")
    torch.save({"format": 1, "kind": "checkpoint", "run": Hostile()}, last)
    assert "more than tensors" in refusal("--resume") and not (home / "was-run").exists()


OWN_RECIPE = """
import json, os
from dataclasses import dataclass
from optimizers import *
from own_helper import shrunk
CONFIG = json.load(open("config.json"))

@dataclass(frozen=True)
class Mine(Stage):
    gains: list
    def direction(self, update, step):
        return shrunk(update) * self.gains[0] * CONFIG

stages = [Adam(0.8, 0.9), Mine([float(os.getenv("GAIN", 3))]), Decay(0.1)]
RECIPE = Recipe(steps=4, init=default_init, groups={"*": Group(stages[:: int(os.getenv("ORDER", 1))], lr=0.01)})
"""


def edit_the_library(release=None):
    """An edit that leaves a toy model's numbers as they are, so that only the checksums can show it."""
    read = modules.read_module
    modules.read_module = lambda name, text, *more: read(
        name, text.replace("2**20 if x.is_cpu", "2**21 if x.is_cpu"), *more
    )
    checkpoints.RELEASE = supervisor.RELEASE = release or checkpoints.RELEASE


@pytest.mark.long
def test_a_resumed_run_has_the_same_stages_settings_code_and_files(home):
    def resumed(*more, status=2, **options):
        return finish(
            home, "--recipe=idea.py", "--steps=7", *SAVING, "--resume", *more, status=status, ranks=1, **options
        )

    files = {"idea.py": OWN_RECIPE, "own_helper.py": "def shrunk(x):\n    return x / 2", "config.json": "1"}
    for name, text in files.items():
        (home / name).write_text(text)
    resumed(off := "--set=Decay=off", status=0)
    assert "was Adam → Mine and is Adam → Mine → Decay" in resumed()
    assert "was Adam → Mine and is Mine → Adam" in resumed(off, ORDER="-1")
    assert "Mine.gains was [3.0] and is [5.0]" in resumed(off, GAIN="5")
    for name, text in (("own_helper.py", "def shrunk(x):\n    return x / 33"), ("config.json", "2")):
        (home / name).write_text(text)
        assert f"{name.removesuffix('.py')} was" in resumed(off)
        (home / name).write_text(files[name] + "  # a comment" * name.endswith(".py"))
    assert "the module train_gpt has been edited" in resumed(off, prepare=edit_the_library)
    for name in ("saved/step-000007.pt", "saved/weights.pt", *home.glob("logs/*")):
        (home / name).unlink()
    resumed(off, status=0, prepare=partial(edit_the_library, "9.0"))
    assert "after step 5 by release 9.0" in speedrun("verify", home / "logs")[1]


def test_a_finished_run_is_never_replaced(home):
    def files():
        return {path: path.read_bytes() for path in (*home.glob("*.pt"), *home.glob("saved/w*"), *home.glob("logs/*"))}

    def run(*more, status=2):
        return finish(home, "--recipe=muon", "--steps=7", "--seed=1", *SAVING, *more, status=status, ranks=1)

    (home / "mine.pt").write_text("precious")
    assert "mine.pt exists" in run("--resume", "--save-weights=mine.pt")
    run("--resume", status=0)
    before, weights = files(), outcome(home)
    assert "left as it is" in run("--resume", "--save-weights=mine.pt")
    next(home.glob("mine-*.pt")).unlink()
    for name in ("step-000007.pt", "weights.pt"):
        (home / "saved" / name).unlink()
    run("--resume", status=0)  # the last steps are taken again, for the weights alone
    torch.testing.assert_close(outcome(home), weights, rtol=0, atol=0)
    before |= {(path := home / "saved/weights.pt"): path.read_bytes()}
    for checkpoint in home.glob("saved/step-*.pt"):
        checkpoint.unlink()
    assert "finished already" in run("--resume", status=0)
    assert "weights.pt exists" in run("--recipe=adamw")
    assert "no checkpoint is left" in run("--resume", "--save-weights=other.pt")
    (home / "saved/run.json").unlink()
    assert "weights.pt exists" in run("--recipe=adamw", "--resume")
    assert files() == before
