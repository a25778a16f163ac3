"""The training loss, the stages' reports and the matrices' statistics, from a run to its files and its plot."""

import json

import pytest
import torch
from helpers import logged_losses, speedrun, synthetic_step, toy_model
from supervised_runs import finish, make_home
from test_tracking import wandb_history

from optimizers import RecipeError, build_optimizer, load_recipe
from speedrun.errors import Refusal
from speedrun.logs.figures import figures_file, figures_line, read_figures
from speedrun.logs.plot import make_curve
from speedrun.logs.reading import read_runs
from speedrun.run.figures import stage_reports

IDEA = """
from dataclasses import dataclass
from optimizers import *

@dataclass(frozen=True)
class Watch(Stage):
    rowwise = True

    def constrain(self, weight, step):
        step.report("square", weight.square())
        step.report("t", step.t)
        step.report("lost", weight * float("nan"))
        return weight

RECIPE = Recipe(steps=16, init=default_init, groups={"*": Group([Adam(0.9, 0.95), Watch()], lr=LinearCooldown(0.01))})
"""
RUN = ["--recipe=idea.py", "--steps=16", "--seed=0", "--matrices", "--checkpoint-every=11", "--resume"]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    (home := make_home(tmp_path_factory.mktemp("watched"))).joinpath("idea.py").write_text(IDEA)
    finish(home, *RUN, "--checkpoint-dir=saved", ranks=3)
    return home, next(home.glob("logs/*.txt"))


def test_reports_are_of_whole_parameters_on_three_ranks(watched):
    home, log = watched
    figures, weights = read_figures(log), torch.load(home / "saved/weights.pt")["model"]
    assert list(figures) == [8, 16] and figures[8]["t/embed.weight"] == 7 and "NaN" not in figures_file(log).read_text()
    wanted = {f"square/{name}": float(weight.square().mean()) for name, weight in weights.items()}
    assert {name: figures[16][name] for name in wanted} == pytest.approx(wanted, rel=1e-4)
    top = float(torch.linalg.matrix_norm(weights["proj.weight"], 2))
    assert figures[16]["weight_sigma1/proj.weight"] == pytest.approx(top, rel=1e-4)


@pytest.mark.long
def test_a_resumed_run_has_the_same_figures_and_training_losses(watched):
    home, log = watched
    before = figures_file(log).read_text(), read_runs(log)[0].train_losses
    for path in (home / "saved/step-000016.pt", home / "saved/weights.pt", log):
        path.unlink()
    assert "Resumed after step 11" in finish(home, *RUN, "--checkpoint-dir=saved", ranks=3)
    assert (figures_file(log).read_text(), read_runs(log)[0].train_losses) == before and list(before[1]) == [8, 16]


def test_plot_draws_them_and_verify_passes_over_their_file(watched, tmp_path):
    runs, figures = read_runs(log := watched[1]), read_figures(log)
    assert make_curve("", runs, "t", by_time=False).losses == [[7], [15]]
    pair = [figures[8][f"square/blocks.0.mlp.{name}.weight"] for name in ("fc", "proj")]
    assert make_curve("", runs, "square/*mlp*weight", by_time=False).losses[0] == [pytest.approx(sum(pair) / 2)]
    assert speedrun("plot", log.parent, "--field=train_loss", "--out", tmp_path / "a.png")[0] == 0
    assert (
        "val_loss, lost, square, t, train_loss" in speedrun("plot", log, "--field=none", "--out", tmp_path / "a.png")[2]
    )
    assert "figures" not in speedrun("verify", log.parent)[1].replace(str(log.parent), "")


def test_a_line_that_was_cut_short_is_left_out_and_other_damage_is_refused(tmp_path):
    line, path = figures_line(1, {"a/b": 2.0}), figures_file(log := tmp_path / "log.txt")
    path.write_bytes(b"\xef\xbb\xbf" + (line + line[:20]).replace("\n", "\r\n").encode())
    assert read_figures(log) == {1: {"a/b": 2.0}}
    for text, message in ((f"{line}[]\n", "line 2"), (json.dumps({"format": 2}), "format 2")):
        path.write_text(text)
        with pytest.raises(Refusal, match=message):
            read_figures(log)


def test_a_report_is_part_of_the_compiled_step(tmp_path, graphs):
    (tmp_path / "idea.py").write_text(IDEA)
    model = toy_model(recipe := load_recipe(str(tmp_path / "idea.py")), num_layers=1)
    optimizer = build_optimizer(recipe, model, compiled=True)
    optimizer.warm_up(lambda: None)
    count = len(graphs)
    for step in range(3):
        synthetic_step(model, optimizer, step)
    assert stage_reports(optimizer)["t/embed.weight"] == 2 and len(graphs) == count


def test_a_report_of_another_shape_is_refused(tmp_path):
    (tmp_path / "idea.py").write_text(IDEA.replace("weight.square()", "weight.flatten()"))
    model = toy_model(recipe := load_recipe(str(tmp_path / "idea.py")))
    with pytest.raises(RecipeError, match="must be one number"):
        synthetic_step(model, build_optimizer(recipe, model), 0)


@pytest.mark.long
def test_an_attempt_has_them_beside_its_logs_and_in_wandb(home, monkeypatch):
    (home / "idea.py").write_text(IDEA)
    monkeypatch.chdir(home)
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_DIR": home,
        "HOME": home,
        "WANDB_ERROR_REPORTING": False,
    }.items():
        monkeypatch.setenv(name, str(value))
    run = ["--layers=1", "--seq-len=16", "--batch=6", "--data=shards", "--steps=4", "--val-every=2", "--device=cpu"]
    status, _, said = speedrun("attempt", "idea.py", *run, "--seeds=1", "--out=a", "--wandb-matrices")
    rows, figures, [logged] = wandb_history(home), read_figures(log := home / "a/seed-0.txt"), read_runs(log)
    assert status == 0 and rows[4]["val_loss"] == pytest.approx(logged_losses(log)[4], abs=1e-5), said
    assert logged.train_losses[4] == pytest.approx((rows[3]["train_loss"] + rows[4]["train_loss"]) / 2, abs=1e-5)
    for name in ("square/proj.weight", "update_to_weight/proj.weight"):
        assert rows[4][name] == pytest.approx(figures[4][name], rel=1e-4)
    assert rows[1]["lr/all.lr"] == 0.01
