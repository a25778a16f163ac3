"""The checks and the trial of `speedrun doctor`."""

from helpers import speedrun
from supervised_runs import finish


def test_the_trial_of_the_doctor_estimates_the_run_and_writes_nothing(home):
    said = finish(home, "--trial=3", "--steps=30")
    assert "gloo on 2 ranks" in said and "for 30 steps of contra-soft" in said and not (home / "logs").exists()


def test_the_doctor_names_every_fault(home, monkeypatch):
    monkeypatch.chdir(home)
    (home / "file").touch()
    status, said, _ = speedrun("doctor", "--device=cpu", "--data=shards", "--checkpoint-dir=file/saved")
    assert status == 2 and [line.split()[1] for line in said.splitlines() if line.startswith("FAIL")] == [
        "data",
        "disk",
    ]
