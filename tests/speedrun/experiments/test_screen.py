"""An idea beside its baseline on the proxy."""

import json
import tarfile
from pathlib import Path

import pytest
from helpers import ROOT, logged_losses, short_text, speedrun

from speedrun.experiments.calibration import Measured, read_calibration, track_record
from speedrun.experiments.screen import built_on, verdict_lines
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import config_elsewhere

OTHER_HEAD = """from dataclasses import replace
from optimizers import Adam, Group, load_recipe
muon = load_recipe("muon")
RECIPE = replace(muon, groups=muon.groups | {"proj.weight": Group([Adam(0.8, 0.95)], lr=RATE)})
"""


def config_of(*options):
    return config_elsewhere(trainer_parser("").parse_args(["--preset=proxy", *map(str, options)]))


@pytest.mark.parametrize(("name", "steps"), [("muon", 600), ("soap-muon", 647)])
def test_every_recipe_is_scored_at_the_same_step_on_a_cpu(name, steps):
    config = config_of("--recipe", name)
    assert (config.steps, config.scored_step, config.device) == (steps, 600, "cpu")
    assert config.loss_scale * config.batch_tokens == pytest.approx(512 * 1024)


@pytest.mark.parametrize(
    ("source", "baseline"),
    [
        ("from optimizers.recipes.contra_soft import RECIPE", "contra-soft"),
        ("from optimizers.recipes import toner\nRECIPE = toner.RECIPE", "toner"),
        ("from optimizers import load_recipe\nRECIPE = load_recipe('normuon')", "normuon"),
        ("from optimizers.recipes import toner, contra\nRECIPE = toner.RECIPE", "muon"),
    ],
)
def test_the_baseline_is_the_recipe_that_a_file_builds_on(tmp_path, source, baseline):
    (tmp_path / "idea.py").write_text(source)
    assert built_on(config_of("--recipe", tmp_path / "idea.py", "--steps=50")) == baseline


def test_the_track_record_counts_pairs_with_a_like_gap_and_a_held_out_recipe():
    rows = [("a", 10, True, 1.0), ("b", 20, False, 1.007), ("c", 30, False, 0.992), ("d", 30, True, 0.999)]
    recipes = [Measured(name, steps, held_out, [loss]) for name, steps, held_out, loss in rows]
    assert track_record(recipes, -0.006) == (0.005, 0.01, 1, 3)  # a-b is right; a-c and b-d are wrong; c-d is a tie
    assert track_record(recipes, 0.015).pairs == 0  # b and c were both used in the design


def test_the_calibration_is_what_its_logs_say(tmp_path):
    recipes = read_calibration()
    with tarfile.open(next(ROOT.glob("records/not_the_benchmark/*_proxy/logs.tar.xz"))) as archive:
        archive.extractall(tmp_path, filter="data")
    for one in recipes:
        logs = sorted(tmp_path.glob(f"leaderboard/{one.recipe}/seed-*.txt"))
        assert one.losses == [logged_losses(log)[600] for log in logs]
    assert len(recipes) == 18 and all(track_record(recipes, gap).pairs for gap in (0, 0.005, 0.01, 0.02, 9))


@pytest.mark.parametrize(
    ("verdict", "losses", "words"),
    [("better", [1, 1], "Better: on the proxy, x is better than y"), ("unclear", [1, 1], "cannot tell x from y"),
     ("diverged", [1, float("inf")], "Worse: x diverged in 1 of 2 runs")],
)  # fmt: skip
def test_the_verdict_is_in_plain_words(verdict, losses, words):
    result = {"idea": "x", "baseline": "y", "verdict": verdict, "seeds": [0, 1], "losses": losses, "difference": -1}
    result |= {"baseline_losses": [2, 2], "interval": 0, "track_record": {"low": 0, "high": 1, "right": 3, "pairs": 4}}
    said = "\n".join(verdict_lines(result, ["--steps", "5"]))
    assert words in said and ("3 of 4 pairs" in said) == ("without --steps 5" in said) == (verdict != "diverged")


@pytest.mark.long
def test_a_screen_reuses_its_baseline_and_runs_an_edited_idea_afresh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--steps=4", "--seeds=2", "--batch=8", short_text(tmp_path)]
    Path("idea.py").write_text(OTHER_HEAD.replace("RATE", "1e-6"))
    status, said, told = speedrun("screen", "idea.py", *options)
    assert status == 0 and said.startswith("Worse: on the proxy, idea.py is worse than muon.") and "4 to run" in told
    first = json.loads(speedrun("screen", "idea.py", *options, "--json")[1])
    new, old = ([logged_losses(Path(first[key], f"seed-{seed}.txt"))[4] for seed in (0, 1)]
                for key in ("folder", "baseline_folder"))  # fmt: skip
    assert first["difference"] == pytest.approx((sum(new) - sum(old)) / 2)
    Path("idea.py").write_text(OTHER_HEAD.replace("RATE", "1e38"))
    status, said, told = speedrun("screen", "idea.py", *options)
    assert status == 0 and "Worse: idea.py diverged in 2 of 2 runs" in said and "2 to run" in told


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "is the baseline itself"), (["--set=steps=9"], "as many steps"), (["--seeds=1"], "two")],
)
def test_a_screen_that_could_tell_nothing_is_refused_before_anything_is_written(tmp_path, options, message):
    status, _, told = speedrun("screen", "muon", "--out", tmp_path / "out", *options)
    assert status == 2 and message in told and not (tmp_path / "out").exists()


@pytest.mark.long
def test_a_stage_that_holds_a_lambda_goes_into_the_proxys_script(tmp_path):
    source = """from dataclasses import dataclass
from optimizers import *

@dataclass(frozen=True)
class Mapped(Stage):
    function: object

    def direction(self, update, step):
        return self.function(update)

RECIPE = Recipe(steps=99, init=default_init, groups={"*": Group([Mapped(lambda x: x.sign()), Adam(0.9, 0.9)], lr=0.01)})
"""
    (tmp_path / "idea.py").write_text(source)
    status, script, told = speedrun("bundle", tmp_path / "idea.py", "--preset=proxy", "--steps=6")
    assert status == 0 and "carried over to the proxy" in script and "Scale(factor=4.0)" in script, told
