"""The pictures of `speedrun spectrum`."""

import pytest
import torch
from helpers import speedrun

from optimizers import load_recipe
from speedrun import spectrum
from speedrun.spectrum import SIGMA, recipe_curves


@pytest.mark.parametrize(
    ("what", "count"), [("methods", 6), ("iterates", 13), ("sums", 13), ("fit", 5), ("shares", 4), ("soap-muon", 1)]
)
def test_each_picture_has_its_curves(what, count, tmp_path, monkeypatch):
    figures, save = [], spectrum.save_figure
    monkeypatch.setattr(spectrum, "save_figure", lambda figure, path: figures.append(figure) or save(figure, path))
    assert speedrun("spectrum", what, "-o", tmp_path / "a.svg")[0] == 0 and "<svg" in (tmp_path / "a.svg").read_text()
    [axes] = figures[0].axes
    curves = [torch.as_tensor(line.get_ydata()) for line in axes.get_legend_handles_labels()[0]]
    assert len(curves) == count == len({tuple(curve.tolist()) for curve in curves})
    assert all(curve.shape == SIGMA.shape and curve.isfinite().all() and curve.max() > 0 for curve in curves)


@pytest.mark.parametrize("arguments", [["adamw"], ["itrates"], ["--power", "1"], ["--contra", "0"], ["--set", "a=1"]])
def test_pictures_that_cannot_be_drawn_are_refused(arguments, tmp_path):
    status, _, errors = speedrun("spectrum", *arguments, "-o", tmp_path / "a.svg")
    assert status == 2 and errors.startswith("error:") and not any(tmp_path.iterdir())


def test_a_recipes_curve_follows_its_schedule():
    first, *_, last = (curve[SIGMA > 0.01] for curve in recipe_curves(load_recipe("contra-soft")).values())
    assert torch.all(first.diff() < 1e-6) and first[-1] < 0.95 * first[0]  # Contra damps the top
    assert last[0] < 0.8 * last[-1]  # Soft lifts it


@pytest.mark.parametrize("command", [["recipes"], ["spectrum"], ["spectrum", "--recipe"]], ids=" ".join)
@pytest.mark.parametrize("name", ["train.py", "log.txt"])
def test_a_training_script_or_its_log_is_not_run_as_a_recipe(command, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "open('ran', 'w').close()\nimport torch.distributed as dist\ndist.init_process_group('gloo')\n"
    results = "=" * 100 + "\nstep:5/5 val_loss:3.50000 train_time:1.000s step_avg:200.00ms\n"
    (tmp_path / name).write_text(script if name == "train.py" else script + results)
    status, _, errors = speedrun(*command, name)
    assert status == 2 and f"speedrun reproduce {name} --seeds" in errors
    assert [path.name for path in tmp_path.iterdir()] == [name]
