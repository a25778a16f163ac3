"""Scripts in upstream's form, in a small host of our own."""

import difflib
import re
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, logged_losses, speedrun, torchrun, toy_config, write_bytes_shards
from sample_logs import verify

import train_gpt
from optimizers import RECIPE_NAMES
from speedrun.data.sources import ShardFiles
from speedrun.logs.reading import read_runs
from speedrun.logs.rules import BASELINE
from speedrun.run.monitor import Monitor

HOST = (ROOT / "tests/small_host.py").read_text()
STEPS = "--steps=20"
# Its names are the host's too, and its init leaves most weights as the model's constructor made them.
IDEA = """
from __future__ import annotations
import numpy as F
from optimizers import *

step = p = model = total = 0.5
def batches(): return F.float32(step + p + model + total).item()

class Block(Stage):
    def direction(self, update: NotDefined, _):
        return update * batches()

def init(model):
    model.proj.weight.data.mul_(0.1)

RECIPE = Recipe(steps=20, scored_at=13, init=init, groups={"*": Group([Adam(0.8, 0.9), Block()], lr=0.003)})
"""


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clone" / BASELINE).parent.mkdir(parents=True)
    shutil.copy(ROOT / "tests/small_host.py", tmp_path / "clone" / BASELINE)
    text = HOST.encode()
    write_bytes_shards(tmp_path / "clone/data/text", t_val_0=text[:400], t_train_1=text[400:3400])
    (tmp_path / "idea.py").write_text(IDEA)
    return tmp_path / "clone"


def outside_the_open_sections(script):
    sections = re.split(r"(?m)^ *#{40}\n *# +(.*?) +#\n *#{40}\n", script)
    closed = [text for title, text in zip(["", *sections[1::2]], sections[::2], strict=True) if "Optim" not in title]
    return "".join(closed).splitlines()


@pytest.mark.parametrize(
    "name",
    [name if name in ("muon", "frontier") else pytest.param(name, marks=pytest.mark.long) for name in RECIPE_NAMES],
)
def test_outside_the_open_sections_few_lines_differ_and_each_says_why(clone, name):
    status, script, said = speedrun("bundle", name, "--upstream", clone)
    if name.startswith("gpt2"):
        assert status == 2 and "another model" in said
        return
    changed = [line for line in difflib.ndiff(*map(outside_the_open_sections, (HOST, script))) if line[0] in "+-"]
    assert status == 0 and 0 < len(changed) <= 15 and all("# " in line for line in changed if line[0] == "+")
    assert script.partition("Optimizer")[0] == HOST.partition("Optimizer")[0]


def own_losses(clone, recipe, seed, *options):
    config = toy_config("--recipe", recipe, STEPS, "--log-dir=own", *options)
    data = ShardFiles(clone / "data/text", {"t_val_0.bin": 400, "t_train_1.bin": 3000})
    config = replace(config, data=data, val_tokens=384, val_every=1, val_every_late=1, seed=seed)
    train_gpt.train(config, torch.device("cpu"), monitor := Monitor(config, "# source"))
    return logged_losses(monitor.path), config.scored_step


@pytest.mark.parametrize(
    ("recipe", "options", "compiled"),
    [
        ("idea.py", [], ""),
        pytest.param("newton", ["--set=period=3"], "1", marks=pytest.mark.long),
        pytest.param("newton-frontier", ["--set=Toner.period=3", "--set=Soap=off"], "", marks=pytest.mark.long),
        pytest.param("muon", [], "", marks=pytest.mark.long),
    ],
)
def test_each_trial_of_a_launch_has_the_losses_of_its_seed_in_our_own_trainer(clone, recipe, options, compiled):
    assert (
        speedrun("bundle", recipe, STEPS, *options, "--seed=4", "--upstream", clone, "--out", clone / "run.py")[0] == 0
    )
    done = torchrun(2, "run.py", 2, cwd=clone, COMPILE=compiled)
    assert done.returncode == 0, done.stderr
    trials = read_runs(next(clone.glob("logs/*.txt")))
    assert [trial.seed for trial in trials] == [4, 5] and verify(clone / "logs")["n"] == 2
    for trial in trials:
        wanted, scored_step = own_losses(clone, recipe, trial.seed, *options)
        found = {step: one.losses["val_loss"] for step, one in trial.validations.items()}
        assert found.keys() >= {0, 8, 16, 20, scored_step}
        assert found == pytest.approx({step: wanted[step] for step in found}, abs=2e-4)
    if "newton" in recipe:  # so the agreement shows that its hooks have fired
        without = "--set=Toner=off" if recipe.startswith("newton-") else "--set=Newton=off"
        assert abs(own_losses(clone, recipe, 5, *options, without)[0][20] - found[20]) > 0.003


@pytest.mark.long
def test_an_attempt_runs_in_the_host_and_is_submitted_into_its_clone(clone, tmp_path):
    (clone / BASELINE).with_name("README.md").write_text(table := "| # | Steps |\n| - | - |\n| 5 | 3250 |\n")
    assert speedrun("attempt", "idea.py", "--upstream=clone", "--seeds=2", "--out=a")[0] == 0
    assert verify("a")["step"] == 13 and verify("a")["not_the_benchmark"]
    assert "not the benchmark" in speedrun("submit", "a", "--name=idea")[2]
    status, said, _ = speedrun("submit", "a", "--name=idea", "--not-benchmark")
    [record] = clone.glob("records/not_the_benchmark/*_idea")
    assert status == 0 and "| 6 | 13 |" in said and (clone / BASELINE).with_name("README.md").read_text() == table
    assert (record / "recipe/idea.py").read_text() == IDEA
    patched = run_patch(clone, record / "baseline.diff")
    assert patched == (record / "train_gpt.py").read_text() == speedrun("extract", record / "seed-0.txt")[1]


def run_patch(clone, diff):
    """The baseline after the diff."""
    lines, result, done = (clone / BASELINE).read_text().splitlines(True), [], 0
    for line in diff.read_text().splitlines(True)[2:]:
        if line.startswith("@@"):
            start = int(re.match(r"@@ -(\d+)", line)[1]) - 1
            result, done = result + lines[done:start], start
        else:
            assert line[0] == "+" or lines[done] == line[1:]
            result, done = result + [line[1:]] * (line[0] != "-"), done + (line[0] != "+")
    return "".join(result + lines[done:])


@pytest.mark.long
def test_a_gradient_that_is_not_finite_ends_the_launch(clone):
    speedrun("bundle", "adamw", STEPS, "--set=hidden.lr=1e30", "--upstream", clone, "--out", clone / "run.py")
    assert torchrun(1, "run.py", cwd=clone).returncode
    assert [run.diverged for run in read_runs(next(clone.glob("logs/*.txt")))] == [True]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Optimizer  ", "Optimiser  ", "its sections are"),
        ("            model.eval()\n", "", "one call of model.eval"),
        ("ReduceOp.SUM)\n        set", "ReduceOp.AVG)\n        set", "one sum of the gradients"),
        (
            "        set_hparams(step)\n",
            "        nn.utils.clip_grad_norm_(model.parameters(), 1)\n        set_hparams(step)\n",
            "not followed by",
        ),
        ("opt.step()", "opt.step(None)", "does more than step"),
        ("range(train_steps + 1)", "range(1, train_steps)", "its steps are"),
        ("mbs = 2", "mbs = 2\ndescent([])", "uses `descent` of an open section"),
        ("def print0", "def say", "does not define `print0`"),
        ("import os", "import", "not Python"),
    ],
)
def test_another_anatomy_is_refused(clone, old, new, message):
    assert old in HOST
    (clone / BASELINE).write_text(HOST.replace(old, new))
    status, out, said = speedrun("bundle", "muon", "--upstream", clone)
    assert status == 2 and message in said and not out and len(said.splitlines()) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.norm2.register_forward_hook(lambda _, x, y: 2 * y)", "must stay as it is"),
        ("model.embed.requires_grad_(False)", "must stay as it is"),
    ],
)
def test_an_init_that_the_hosts_model_would_not_get_is_refused(clone, tmp_path, change, message):
    (tmp_path / "idea.py").write_text(IDEA.replace("model.proj.weight.data.mul_(0.1)", change))
    assert message in speedrun("bundle", "idea.py", "--upstream", clone)[2]


def test_options_that_the_host_decides_are_refused_and_its_file_is_never_replaced(clone):
    assert "Leave out --preset" in speedrun("bundle", "muon", "--upstream", clone, "--preset=tiny")[2]
    assert "not a clone" in speedrun("bundle", "muon", "--upstream", clone / "data")[2]
    assert speedrun("bundle", "muon", "--upstream", clone, "--out", clone / BASELINE)[0] == 2
    assert (clone / BASELINE).read_text() == HOST


def test_a_clone_with_other_line_ends_gives_the_same_script(clone):
    clean = speedrun("bundle", "muon", "--upstream", clone)[1]
    (clone / BASELINE).write_text(HOST, "utf-8-sig", newline="\r\n")
    assert "class Spectral" in clean and speedrun("bundle", "muon", "--upstream", clone)[1] == clean


@pytest.mark.parametrize(("scale", "is_benchmark"), [("0.12", True), ("0.125", False)])
def test_the_hosts_own_model_is_checked(clone, scale, is_benchmark):
    edited = HOST.replace("scale=0.12", f"scale={scale}").replace(
        "(vocab_size, model_dim)\n", "(vocab_size, model_dim).bfloat16()\n"
    )
    (clone / BASELINE).write_text(edited)
    assert f"benchmark_model={is_benchmark}" in speedrun("bundle", "muon", "--upstream", clone)[1]
