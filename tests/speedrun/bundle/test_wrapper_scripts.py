"""A recipe with `TorchOptimizer`, through the commands."""

import shutil

import pytest
from helpers import ROOT, assert_equal, logged_losses, run_alone, speedrun, torchrun, toy_config, write_bytes_shards
from supervised_runs import SAVING, finish, make_home, outcome, steps_saved, train

from speedrun.bundle.checks import check_script
from speedrun.bundle.script import write_script
from speedrun.logs.reading import read_runs
from speedrun.logs.rules import BASELINE

# torch's Adam and Muon have the names of classes of ours.
IDEA = f"""{(ROOT / "tests/sample_optimizers.py").read_text()}
from optimizers import *

RECIPE = Recipe(steps=12, init=default_init, groups={{
    "blocks.*.weight": Group([TorchOptimizer(torch.optim.Muon), TailAverage(0.5, 0.5)], lr=LinearCooldown(0.02)),
    "embed.weight": Group([Adam(0.8, 0.9)], lr=0.1),
    "proj.weight": Group([TorchOptimizer(torch.optim.Adafactor)], lr=0.02),
    "*": Group([TorchOptimizer(Handmade, squash=lambda x: x.sign())], lr=LinearCooldown(0.002)),
}})
"""
CHANGES = ["--set=all.beta=0.7", "--set=head.TorchOptimizer=TorchOptimizer(torch.optim.Adam, eps=1e-6)"]


@pytest.fixture(autouse=True)
def idea(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "idea.py").write_text(IDEA)
    return path


@pytest.mark.long
def test_the_script_alone_has_the_losses_of_the_run(tmp_path, idea):
    checked = check_script(toy_config("--recipe", idea, "--steps=12", *CHANGES))
    script = write_script(checked.config)
    assert checked.is_resumable and "class Handmade" in script and "save_instance" not in script
    wanted = logged_losses(train(tmp_path, "--recipe", idea, "--steps=12", *CHANGES))
    assert logged_losses(run_alone(script, tmp_path / "alone", ranks=1)) == wanted


def test_a_built_in_recipe_gets_the_extension_only_with_such_a_stage():
    assert "Wrapping" not in speedrun("bundle", "muon")[1]
    status, script, said = speedrun("bundle", "muon", "--set=embed.Adam=TorchOptimizer(torch.optim.Adafactor)")
    assert (status, said) == (0, "") and "class Wrapping" in script and "class Adafactor" not in script


def test_recipes_lists_the_settings_of_the_class():
    said = " ".join(speedrun("recipes", "idea.py", *CHANGES)[1].split())
    for line in ("hidden.TorchOptimizer.optimizer = Muon", "hidden.TorchOptimizer.ns_steps = 5", "beta = 0.7"):
        assert line in said


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch\n", "import torch, pytest\n", "imports pytest"),
        ("torch.optim.Adafactor", "torch.optim.LBFGS", "no closure"),
        ("size=1.0", "size=1.0, odd=range(3)", "cannot be saved"),
    ],
)
def test_refusals_come_before_the_run(idea, old, new, message):
    idea.write_text(IDEA.replace(old, new))
    status, _, said = speedrun("bundle", idea, "--preset=tiny", "--device=cpu")
    assert status == 2 and message in said


@pytest.mark.long
def test_a_checkpoint_goes_on_bit_for_bit(tmp_path):
    options = ["--recipe=idea.py", "--steps=12", "--seed=0", *SAVING, *CHANGES]
    finish(make_home(tmp_path), *options)
    losses, weights = outcome(tmp_path)
    for path in [*tmp_path.glob("logs/*"), *(one for one in tmp_path.glob("saved/*.pt") if "000010" not in one.name)]:
        path.unlink()
    assert steps_saved(tmp_path) == [10]
    assert "eps was 1e-06" in finish(tmp_path, *options, "--set=head.eps=0.1", "--resume", status=2)
    finish(tmp_path, *options, "--resume")
    assert outcome(tmp_path)[0] == losses
    assert_equal(outcome(tmp_path)[1], weights)


@pytest.mark.long
def test_in_upstreams_form_each_trial_starts_with_new_state(tmp_path):
    (host := tmp_path / "clone" / BASELINE).parent.mkdir(parents=True)
    text = shutil.copy(ROOT / "tests/small_host.py", host).read_bytes()
    write_bytes_shards(tmp_path / "clone/data/text", t_val_0=text[:400], t_train_1=text[400:3400])
    for seed, trials in ((4, 2), (5, 1)):
        options = ["--steps=12", f"--seed={seed}", "--upstream=clone", "--out=clone/run.py"]
        assert speedrun("bundle", "idea.py", *options)[0] == 0
        done = torchrun(2, "run.py", trials, cwd=tmp_path / "clone", COMPILE="")
        assert done.returncode == 0, done.stderr
    runs = [one for log in tmp_path.glob("clone/logs/*.txt") for one in read_runs(log) if one.seed == 5]
    assert len(runs) == 2 and runs[0].validations[12].losses == runs[1].validations[12].losses
