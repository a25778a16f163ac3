"""From a recipe file to a record, with real processes and real signals."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, documented_recipe, logged_losses, run_alone, short_text, speedrun
from sample_logs import verify

TINY = ["--device=cpu", "--preset=tiny"]


def manifest(folder):
    return json.loads((folder / "attempt.json").read_text())


def interrupt(command, folder, running, number, after=""):
    """Send a signal once the log of the try `running` holds the text `after`."""
    command = [sys.executable, "-m", "speedrun", *map(str, command)]
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}) as process:
        while not any(after in path.read_text() for path in folder.glob(f"work/{running}/logs/*.txt")):
            assert process.poll() is None
            time.sleep(0.02)
        assert speedrun("attempt", "--out", folder)[2].startswith("error: another process")
        process.send_signal(number)
    return process.returncode


@pytest.mark.long
def test_the_whole_way(tmp_path, monkeypatch):
    (home := tmp_path / "mes idées").mkdir()
    monkeypatch.chdir(home)
    (home / "idea.py").write_text(documented_recipe())
    out, options = home / "try 1", [*TINY, "--steps=8", "--nproc-per-node=2"]
    command = ["attempt", "idea.py", "--seeds=2", "--out", out, "--set", "hidden.lr=0.03", *options]

    assert interrupt(command, out, "seed-0-try-1", signal.SIGINT) == 130
    assert (manifest(out)["rounds"], manifest(out)["outcomes"]) == ([[0, 1]], {})
    assert interrupt(command, out, "seed-1-try-1", signal.SIGKILL) == -9
    first = (out / "seed-0.txt").read_bytes()
    assert "yet to run seed 1" in verify(out)["refused"]
    (home / "idea.py").write_text(documented_recipe().replace("min=1", "min=2"))
    assert "other settings or code" in speedrun(*command)[2]
    status, said, _ = speedrun("attempt", "--out", out)
    assert status == 0 and (out / "seed-0.txt").read_bytes() == first
    assert manifest(out)["starts"] == {"0": 2, "1": 1}  # the run that outlived its launcher was kept

    losses = [logged_losses(out / f"seed-{seed}.txt") for seed in (0, 1)]
    report = verify(out, "--target=5")
    assert (report["status"], report["losses"]) == (0, [one[8] for one in losses]) and report["not_the_benchmark"]
    assert f"mean {report['mean']:.5f}" in said and losses[0] != losses[1]

    (home / "idea.py").write_text(documented_recipe())
    last = out / "seed-1.txt"
    assert speedrun("bundle", "idea.py", "--seed=1", "--set=hidden.lr=0.03", *options[:-1]) == speedrun("extract", last)
    compared = json.loads(speedrun("compare", out, last, "--json")[1])
    assert compared["statistic"] == pytest.approx((losses[1][8] - report["mean"]) / 1.5**0.5)

    assert "--not-benchmark" in speedrun("submit", out, "--name=idea")[2] and not (home / "records").exists()
    assert speedrun("submit", out, "--name=idea", "--not-benchmark")[0] == 0
    [record] = home.glob("records/not_the_benchmark/*_idea")
    assert all("NOT THE BENCHMARK" in (record / name).read_text() for name in ("README.md", "row.md"))
    assert verify(record)["losses"] == report["losses"]
    again = run_alone(speedrun("extract", record / "seed-0.txt")[1], tmp_path / "elsewhere")
    assert logged_losses(again) == losses[0]


READING_RECIPE = """
import json
from optimizers import *
from optimizers.recipes.common import with_newton

GAIN = json.load(open("config.json"))

class Gain(Stage):
    def direction(self, update, step):
        return update * GAIN

hidden = Group([Nesterov(), Soap(period=3), Spectral(), Gain()], lr=0.02)
groups = {"blocks.*.weight": hidden, "*": Group([Adam(0.8, 0.9)], lr=0.01)}
RECIPE = with_newton(Recipe(steps=14, init=default_init, groups=groups, validated_finely_from=1), period=2)
"""


@pytest.mark.long
def test_an_interrupted_run_goes_on_from_its_checkpoint_and_all_seeds_read_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("idea.py").write_text(READING_RECIPE)
    (config := Path("config.json")).write_text("1")
    out, data = tmp_path / "a", short_text(tmp_path)
    command = ["attempt", "idea.py", "--seeds=1", "--out", out, *TINY, data, "--steps=14", "--nproc-per-node=1"]
    assert interrupt(command, out, "seed-0-try-1", signal.SIGTERM, after="step:0/14 val") == 143
    [checkpoint] = out.glob("work/seed-0-checkpoint/*.pt")

    for path in (config, tmp_path / "short/t_train_1.bin"):
        content = path.read_bytes()
        path.write_bytes(b"2" if path == config else content[:-2] + b"\1\0")
        assert all(
            f"{path.name} is not as it was" in speedrun(*again)[2] for again in (command, ["attempt", "--out=a"])
        )
        path.write_bytes(content)
    assert speedrun("attempt", "--out=a")[0] == 0 and not checkpoint.parent.exists()
    text, resumed = (log := out / "seed-0.txt").read_text(), logged_losses(log)
    assert f"Resumed after step {int(checkpoint.stem[5:])} " in text and not verify(out)["warnings"][1:]

    log.write_text(text, newline="\r\n")
    assert "refused" not in verify(out)
    log.write_text(text.replace(f"val_loss:{resumed[14]:.5f}", "val_loss:1.00000"))
    for reader in (["verify", out], ["rank", out], ["submit", out, "--name=x", "--not-benchmark"], command):
        assert "has been edited" in speedrun(*reader)[2]
    log.unlink()
    assert "seed-0.txt is missing" in speedrun(*command)[2]
    assert speedrun(*command, "--retry-crashed")[0] == 0 and logged_losses(log) == resumed  # this time unbroken
