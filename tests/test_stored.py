"""What earlier releases stored still opens, and goes on as they would have.

stored/0.3.1.tar.xz was written by that release, on a CPU with one rank:
- run/: the shards, run.json and the checkpoint of step 6, of RUN below at the toy sizes of supervised_runs.py.
- finished/: the log and the weights of that run, unbroken.
- attempt/: `attempt muon --seeds 1 --steps 2 --preset tiny`.
- classes.pt: two of the classes after three steps, the inputs of three more, and the weights after those.

stored/0.4.0.tar.xz was written in the same way by that release, with `tiny` at the sizes of SIZES_OF_0_4 below:
- run/: idea.py, the module that it imports, the shards, run.json and the checkpoint of step 6, of RUN_OF_0_4.
- attempt/: `attempt contra-soft --seeds 2 --steps 14 --preset tiny`, of format 2. Seed 1 was stopped after step 7.
- finished/: the log and the weights of that run, and the log of that seed, unbroken.

stored/0.7.0.tar.xz has such a run/ and finished/log.txt, of `newton-contra-soft` as that release had it.
"""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, logged_losses, speedrun
from sample_logs import verify
from supervised_runs import finish

import sample_gpt
from optimizers import ContraSoftMuon, NewtonMuon
from speedrun import RELEASE, presets
from speedrun.experiments.attempt import Attempt
from speedrun.experiments.freezing import python_text_checksum

# Today this has two lengths, another scored step and a shorter period.
RUN = ["--recipe=newton", "--set=steps=6000", "--steps=12", "--checkpoint-dir=saved", "--resume"]
RUN_OF_0_4 = ["--recipe=idea.py", "--steps=12", "--checkpoint-dir=saved", "--resume"]
SIZES_OF_0_4 = {"model_dim": 8, "val_every": 4, "val_every_late": 4}  # where they differ from the toy sizes


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/0.3.1.tar.xz", tmp_path, filter="data")
    return tmp_path


def test_a_checkpoint_goes_on_to_the_weights_of_its_own_release_and_verify_says_so(stored):
    home = stored / "run"
    assert "Decay was Decay and is absent" in finish(home, *RUN, "--set=Decay=off", ranks=1, status=2)
    for _ in range(2):
        finish(home, *RUN, ranks=1)
    [log] = home.glob("logs/*.txt")
    assert logged_losses(log) == pytest.approx(logged_losses(stored / "finished/log.txt"), abs=1e-4)
    found, wanted = (sample_gpt.load_model(folder)[0].state_dict() for folder in (home / "saved", stored / "finished"))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)
    assert f"after step 6 by release {RELEASE}" in speedrun("verify", log)[1]
    assert "resumed" not in speedrun("verify", stored / "finished/log.txt")[1]


def test_an_attempt_is_judged_and_takes_more_seeds(stored, monkeypatch):
    monkeypatch.chdir(stored)
    assert verify("attempt")["losses"] == [5.17334]
    first = (log := stored / "attempt/seed-0.txt").read_text()
    log.write_text(first.replace("val_loss:5.17334", "val_loss:5.17333"))
    assert "has been edited" in verify("attempt")["refused"]
    log.write_text(first)
    assert speedrun("attempt", "--out=attempt", "--seeds=2")[0] == 0 and verify("attempt")["n"] == 2
    assert Attempt.open(stored / "attempt").checksums
    assert speedrun("submit", "attempt", "--name=x", "--not-benchmark")[0] == 0
    assert "was not checked" in next(stored.glob("records/*/*/README.md")).read_text()


@pytest.mark.parametrize(("kind", "settings"), [(ContraSoftMuon, {"steps": 6}), (NewtonMuon, {"period": 2})])
def test_the_state_of_a_class_goes_on(stored, kind, settings):
    saved = torch.load(stored / "classes.pt")[kind.__name__]
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 6), torch.nn.Linear(6, 3))
    optimizer = kind(model, lr=0.02, **settings)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    for inputs in saved["inputs"]:
        optimizer.zero_grad()
        model(inputs).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), saved["final"], rtol=0, atol=1e-4)


@pytest.fixture
def stored_by_0_4(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/0.4.0.tar.xz", tmp_path, filter="data")
    return tmp_path


def take_the_sizes_of_0_4():
    presets.PRESETS["tiny"] = replace(presets.PRESETS["tiny"], **SIZES_OF_0_4)


def test_a_run_of_a_recipe_file_goes_on_unless_its_helper_has_been_edited(stored_by_0_4):
    home, unbroken, options = stored_by_0_4 / "run", stored_by_0_4 / "finished", {"prepare": take_the_sizes_of_0_4}
    text = (helper := home / "own_helper.py").read_text()
    helper.write_text(text.replace("SHARE = 0.5", "SHARE = 0.25"))
    assert "the checksum of the module own_helper was" in finish(home, *RUN_OF_0_4, ranks=1, status=2, **options)
    helper.write_text(text)
    assert "Resumed after step 6 " in finish(home, *RUN_OF_0_4, ranks=1, **options)
    [log] = home.glob("logs/*.txt")
    assert logged_losses(log) == pytest.approx(logged_losses(unbroken / "log.txt"), abs=1e-4)
    found, wanted = (sample_gpt.load_model(folder)[0].state_dict() for folder in (home / "saved", unbroken))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3)
    assert f"after step 6 by release {RELEASE}" in speedrun("verify", log)[1]


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_attempt_of_format_2_goes_on_from_its_checkpoint_and_its_seeds_are_pooled(stored_by_0_4, monkeypatch, ranks):
    monkeypatch.chdir(stored_by_0_4)
    saved = json.loads((stored_by_0_4 / "attempt/attempt.json").read_text())
    assert saved["format"] == 2 and "yet to run seed 1" in verify("attempt")["refused"]
    if saved["checksums"] != [python_text_checksum()]:
        pytest.skip("the attempt trains on Python's own text, and this Python has another")
    status, _, said = speedrun("attempt", "--out=attempt", f"--nproc-per-node={ranks}")
    assert status == 0, said
    log, wanted = stored_by_0_4 / "attempt/seed-1.txt", logged_losses(stored_by_0_4 / "finished/seed-1.txt")
    assert "Resumed after step 7 " in log.read_text()
    assert logged_losses(log) == pytest.approx(wanted, abs=1e-3)  # SOAP amplifies rounding
    assert verify("attempt")["losses"] == [5.22027, logged_losses(log)[14]]


def test_a_combination_goes_on_with_the_preconditioner_that_it_began_with(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/0.7.0.tar.xz", tmp_path, filter="data")
    home, options = tmp_path / "run", ["--recipe=newton-contra-soft", *RUN[2:]]
    assert "Resumed after step 6 " in finish(home, *options, ranks=1)
    assert "Final validation loss" in finish(home, *options, ranks=1)  # from what this release has stored
    [log] = home.glob("logs/*.txt")
    assert logged_losses(log)[12] == pytest.approx(logged_losses(tmp_path / "finished/log.txt")[12], abs=1e-3)
