"""The commands as users type them."""

import sys

import pytest
from helpers import ROOT, logged_losses, run, speedrun

from optimizers import RECIPE_NAMES


def test_the_list_of_recipes_has_their_published_results():
    lines = speedrun("recipes")[1].splitlines()
    assert [line.split()[0] for line in lines[1:-2]] == list(RECIPE_NAMES)
    assert lines[2].split()[:4] == ["muon", "3250", "3.2787", "(10)"]


SPEEDRUN = [sys.executable, "-m", "speedrun"]


@pytest.mark.long
def test_from_text_to_a_log_in_another_directory(tmp_path):
    (home := tmp_path / "mes données").mkdir()
    (home / "book.txt").write_text((ROOT / "train_gpt.py").read_text() * 3)
    assert not run(*SPEEDRUN, "data", "tokenize", "book.txt", "--out=s h", "--tokenizer=bytes", cwd=home).returncode
    for name in ("train_gpt.py", "sample_gpt.py", "optimizers.py"):  # as in an attempt's folder, or another clone
        (home / name).write_text("print('not ours')")
    options = ["--device=cpu", "--data", "s h", "--steps=4", "--seed=3", "--recipe=muon"]
    done = run(*SPEEDRUN, "train", "--nproc-per-node=2", *options, cwd=home)
    assert done.returncode == 0 and "not ours" not in done.stdout, done.stderr
    [log] = home.glob("logs/*.txt")
    losses = logged_losses(log)
    assert done.stdout.splitlines()[-2:] == [f"Final validation loss: {losses[4]:.5f}", f"Log: logs/{log.name}"]
    assert "world_size 2" in done.stdout and "vocab_size=320" in done.stdout
    assert speedrun("extract", log) == speedrun("bundle", "--preset=tiny", *options[:2], home / "s h", *options[3:])
    assert all(word in done.stderr for word in ("left", "loss", "tokens/s"))

    assert not run(sys.executable, ROOT / "train_gpt.py", *options, "--log-dir=plain", cwd=home).returncode
    assert logged_losses(next(home.glob("plain/*.txt"))) == pytest.approx(losses, abs=1e-3)
