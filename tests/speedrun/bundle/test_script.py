"""The script at the head of a log is the run."""

import ast
import os
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, documented_recipe, logged_losses, on_ranks, run, run_alone, speedrun, toy_config

import train_gpt
from optimizers import RECIPE_NAMES
from speedrun.bundle.script import write_script
from speedrun.data.shards import shard_header
from speedrun.run.monitor import Monitor
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import config_elsewhere

CPU = torch.device("cpu")

# Names that clash with the project's and with builtins, every kind of import, and settings that have no literal.
AWKWARD_RECIPE = '''
"""An idea's notes, which hold
====================================================================================================
Running PyTorch 9
step:70/70 val_loss:1.00000 train_time:1.000s step_avg:1.00ms
"""
from __future__ import annotations

import os, sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as F
import optimizers.matrices
import optimizers as o
from optimizers import *
from optimizers.matrices import frobenius as size

sys.path.insert(0, str(Path(__file__).parent))
from neighbour import Halved

share = 0.25; home = os.getenv("NO_SUCH_VARIABLE"); TABLE = {}
TABLE["é"] = round = 0.5
calls = 0
muon = load_recipe("muon")


def upcast(x):
    global calls
    calls += 1
    return x * F.float32(TABLE["é"]).item()


def unused():
    return Soap(period=3)


@dataclass(frozen=True)
class Block(o.Stage):
    share: Setting = 0.25

    def init_state(self, weight):
        return {"average": weight.clone()}

    def direction(self, update, step):
        """
====================================================================================================
Running PyTorch 9
step:70/70 val_loss:1.00000 train_time:1.000s step_avg:1.00ms
"""
        frobenius = size(update)
        ratio = optimizers.matrices.ratio(self.share * size(step.weight), frobenius)
        step.state["average"].lerp_(step.weight, 0.5)
        return upcast(update) * ratio.clamp(min=round) * sum([size for size in (0.5, 0.5)])

    def evaluated(self, weight, state):
        return state["average"]


class Plain(Stage):
    def __init__(self, power):
        self.factor = 2**power

    def direction(self, update, step):
        return update * self.factor


def Linear(model, gain):
    muon.init(model)
    model.embed.weight.data.mul_(gain)


groups = dict(muon.groups)
groups["blocks.*.weight"] = Group([Nesterov(), Spectral(), Block(share), Plain(1), Halved()], lr=LinearCooldown(0.02))
RECIPE = replace(muon, groups=groups, init=partial(Linear, gain=0.5))

if __name__ == "__main__":
    sys.exit("only when it is run by itself")
'''
NEIGHBOUR = """
from optimizers import Stage

def upcast(x):
    return x / 2

class Halved(Stage):
    def direction(self, update, step):
        return upcast(update)
"""


def log_of(config, trainer=train_gpt, script="# source"):
    trainer.train(config, CPU, monitor := getattr(trainer, "Monitor", Monitor)(config, script))
    return monitor.path


def short_config(name, folder):
    if name == "file":
        (folder / "idea.py").write_text(AWKWARD_RECIPE)
        (folder / "neighbour.py").write_text(NEIGHBOUR)
    options = ["--recipe", folder / "idea.py", "--set", "Block.share=Ramp(0.3, 0, end=3000)"]
    period = "--set=Toner.period=4" if name.startswith("newton-") else "--set=Newton.period=4"
    options = options if name == "file" else ["--recipe", name, *[period] * ("newton" in name)]
    return toy_config(*options, "--steps=17", "--log-dir", folder / name)


def train_from_the_modules(folder):
    config = short_config(os.environ["RECIPE"], folder)
    return str(log_of(config, script=write_script(config)))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("file", marks=pytest.mark.long),
        *(pytest.param(name, marks=pytest.mark.slow) for name in RECIPE_NAMES),
    ],
)
def test_a_logs_script_logs_the_same_losses_under_torchrun(tmp_path, monkeypatch, name):
    monkeypatch.setenv("RECIPE", name)
    log = Path(on_ranks(2, train_from_the_modules, tmp_path)[0])
    status, script, _ = speedrun("extract", log)
    again = run_alone(script, tmp_path / "again")
    assert status == 0 and speedrun("extract", again)[1] == script
    assert results(again) == results(log) and len(results(log)) >= 2


def test_the_script_of_every_recipe_logs_the_same_losses_without_the_project(tmp_path):
    """All in one process, which saves starting torch for each."""
    logs = {}
    for name in RECIPE_NAMES:
        logs[name] = log_of(config := short_config(name, tmp_path), script=write_script(config))
        (logs[name].parent / "script.py").write_text(speedrun("extract", logs[name])[1])
    driver = """import os, runpy, sys
sys.modules.update(optimizers=None, speedrun=None, train_gpt=None)
for folder in sys.argv[1:]:
    os.chdir(folder)
    runpy.run_path("script.py", run_name="__main__")"""
    done = run(sys.executable, "-c", driver, *(log.parent for log in logs.values()))
    assert done.returncode == 0, done.stderr
    for log in logs.values():
        assert [results(again) for again in log.parent.glob("logs/*.txt")] == [results(log)]
    assert len({results(log)[-1] for log in logs.values()}) == len(RECIPE_NAMES)


def results(log):
    return re.findall(r"step:\d+/\d+ val_loss:.*(?= train_time)", log.read_text().rpartition("=" * 100)[2])


@pytest.mark.parametrize("name", ["muon", "newton-frontier", "gpt2-muon"])
def test_the_script_for_gpus_takes_the_steps_of_the_modules(tmp_path, monkeypatch, name):
    """It has no shortcut for a CPU, but with its CUDA calls stubbed it runs on CPU tensors."""
    config = replace(short_config(name, tmp_path), bf16=True, device="cuda")
    (tmp_path / "script.py").write_text(write_script(config))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    script = SimpleNamespace(**runpy.run_path(str(tmp_path / "script.py")))
    script.CONFIG.log_dir = tmp_path
    found, wanted = logged_losses(log_of(script.CONFIG, script)), logged_losses(log_of(config))
    assert found == pytest.approx(wanted, abs=2e-3)


def defined_in(script):
    return {node.name for node in ast.walk(ast.parse(script)) if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def test_a_script_holds_only_what_its_run_uses():
    muon, newton = (speedrun("bundle", name)[1] for name in ("muon", "newton"))
    unused = {"Soap", "Contra", "Ramp", "EigenSpace", "PythonText", "state_dict", "refresh", "evaluated", "load_recipe"}
    unused |= {"OlderGPT", "Refreshing", "prepare", "set_branches", "as_stored", "shortcut", "OnCpu"}
    assert not (defined_in(muon) | defined_in(newton)) & unused
    assert {"Newton", "Measuring", "absorb"} <= defined_in(newton) - defined_in(muon)
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", newton, re.MULTILINE))
    assert imported - set(sys.stdlib_module_names) == {"torch", "numpy"}


def parts_of(script):
    return re.split(r"(?m)^(?=# ==== \d\. )", script)


def test_a_script_is_short_and_its_contents_lead_to_its_parts():
    script = speedrun("bundle", "muon")[1]
    lines, contents = script.splitlines(), re.findall(r"(?m)^  (\d\. .*): line (\d+)", script)
    assert len(contents) == 5 and all(lines[int(at) - 1] == f"# ==== {title} ====" for title, at in contents)
    assert len(lines) <= 800 and parts_of(script)[2].count("\n") <= 165


def test_the_engine_and_the_trainer_are_the_same_text_for_every_recipe_and_each_recipe_is_as_written():
    common = set()
    for name in (name for name in RECIPE_NAMES if not name.startswith("gpt2")):  # those have another model
        options = trainer_parser("").parse_args(["--recipe", name])
        parts = parts_of(write_script(config_elsewhere(options)))
        common.add(parts[3] + parts[4])
        source = (ROOT / f"optimizers/recipes/{name.replace('-', '_')}.py").read_text()
        last = ast.parse(source).body[-1]
        if name in ("muon", "frontier", "soap-muon"):
            assert "\n".join(source.splitlines()[last.lineno - 1 :]) in parts[2]
    assert len(common) == 1


def test_on_the_benchmark_only_the_seed_differs_and_no_path_is_absolute(tmp_path):
    for name in ("val_000000", "train_000001"):
        (path := tmp_path / f"fineweb_{name}.bin").write_bytes(shard_header(10**8))
        os.truncate(path, 1024 + 2 * 10**8)  # sparse
    one = speedrun("bundle", "--recipe=muon", "--steps=190", "--seed=1", "--data", tmp_path, "--log-dir", tmp_path)[1]
    other = speedrun("bundle", "--recipe=muon", "--steps=190", "--seed=2")[1]
    differing = [pair for pair in zip(one.splitlines(), other.splitlines(), strict=True) if pair[0] != pair[1]]
    assert [line.split("#")[0].strip() for line in differing[0]] == ["seed=1,", "seed=2,"] and len(differing) == 1
    assert "Path('data/fineweb10B')" in one and not re.search(r"""['"]/\w""", one)


def test_bundle_overwrites_only_its_own_scripts(tmp_path):
    assert [speedrun("bundle", name, "--out", tmp_path / "a.py")[0] for name in ("muon", "adamw")] == [0, 0]
    (tmp_path / "a.py").write_text("mine")
    assert speedrun("bundle", "muon", "--out", tmp_path / "a.py")[0] == 2 and (tmp_path / "a.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("return update *", "import tqdm\n        return update *", "imports tqdm"),
        ("return update *", "from optimizers import Adam\n        return update *", "at the top of the file"),
        ("return update *", "import os\n        return float(os.getenv('X', 1)) *", "reads the variable X while"),
        ('load_recipe("muon")', 'load_recipe("mu" + "on".lower())', "name of a built-in recipe"),
        ("muon = load_recipe", "import os; ALL = dict(os.environ); muon = load_recipe", "whole environment"),
        ("muon = load_recipe", "import optimizers; ALL = vars(optimizers); muon = load_recipe", "Import the names"),
        ("muon = load_recipe", "import train_gpt; muon = load_recipe", "imports train_gpt"),
        ('"blocks.*.weight": hidden', '"block.*.weight": hidden', "first match of no parameter"),
        ("muon = load_recipe", "muon = load_recip", "line 17: NameError"),
        ("muon = load_recipe", "muon = = load_recipe", "SyntaxError"),
    ],
)
def test_a_recipe_that_cannot_be_one_script_is_refused(tmp_path, old, new, message):
    (tmp_path / "idea.py").write_text(documented_recipe().replace(old, new))
    status, out, said = speedrun("bundle", tmp_path / "idea.py")
    assert status == 2 and message in said and len(said.splitlines()) <= 2 and not out


def test_a_recipe_file_from_another_system_gives_the_same_script(tmp_path):
    (tmp_path / "idea.py").write_text(documented_recipe())
    clean = speedrun("bundle", tmp_path / "idea.py")[1]
    (tmp_path / "idea.py").write_text(documented_recipe().rstrip(), "utf-8-sig", newline="\r\n")
    assert "class ColumnFloor" in clean and speedrun("bundle", tmp_path / "idea.py")[1] == clean
