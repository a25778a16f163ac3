"""What release 0.3.1 stored still opens, and goes on as that release would have.

stored/0.3.1.tar.xz was written by that release, on a CPU with one rank:
- run/: the shards, run.json and the checkpoint of step 6, of RUN below at the toy sizes of test_runs.py.
- finished/: the log and the weights of that run, unbroken.
- attempt/: `attempt muon --seeds 1 --steps 2 --preset tiny`.
- classes.pt: two of the classes after three steps, the inputs of three more, and the weights after those.
"""

import shutil

import pytest
import torch
from helpers import ROOT, logged_losses, speedrun
from sample_logs import verify
from test_runs import finish

import sample_gpt
from optimizers import ContraSoftMuon, NewtonMuon
from speedrun import RELEASE
from speedrun.experiments.attempt import Attempt

# Today this has two lengths, another scored step and a shorter period.
RUN = ["--recipe=newton", "--set=steps=6000", "--steps=12", "--checkpoint-dir=saved", "--resume"]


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
