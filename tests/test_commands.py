"""The commands as users type them, and the checks of the machine that come before training."""

import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, logged_losses, run, short_text, speedrun

from speedrun import hub, launch, planning
from speedrun.cli import run_speedrun
from speedrun.data.sources import Dataset, PythonText, assume_fineweb

SPEEDRUN = [sys.executable, "-m", "speedrun"]

DIVERGING_RECIPE = """
from optimizers import *

class Explodes(Schedule):
    def at(self, clock):
        return float("inf") if clock.t == 2 else 0.01

RECIPE = Recipe(steps=9, init=default_init, groups={"*": Group([Adam(0.8, 0.9)], lr=Explodes())})
"""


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


@pytest.mark.long
def test_a_loss_that_is_not_finite_stops_all_ranks_and_names_the_step(tmp_path):
    (tmp_path / "idea.py").write_text(DIVERGING_RECIPE)
    options = ["--device=cpu", "--recipe=idea.py", "--steps=9", short_text(tmp_path)]
    done = run(*SPEEDRUN, "train", "--nproc-per-node=2", *options, cwd=tmp_path)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.count("error: the training loss is nan at step 4") == 1
    log = next(tmp_path.glob("logs/*.txt")).read_text()
    assert "class Explodes(Schedule):" in log and log.endswith("Diverged: the training loss is nan at step 4\n")


def test_the_ranks_refuse_with_one_voice(tmp_path):
    done = run(*SPEEDRUN, "train", "--nproc-per-node=2", "--device=cpu", "--data=nowhere", cwd=tmp_path)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 2
    assert done.stderr.startswith("error: there is no shard") and not list(tmp_path.iterdir())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describe a machine; what the launcher would start or fetch is recorded instead."""
    actions = []
    monkeypatch.setattr(launch, "run_torchrun", lambda command: actions.append(command) or 0)
    monkeypatch.setattr(hub, "fetch_fineweb", lambda shards, _: actions.append(shards))
    monkeypatch.setattr(planning, "find_fineweb", assume_fineweb)
    monkeypatch.setattr(planning, "find_python_text", lambda *_: Dataset(PythonText(1), 320, 1))
    monkeypatch.setattr(launch, "rank_environment", lambda *_: {})  # it would outlive the test
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for variable in ("CC", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(variable, raising=False)

    def describe(
        listed=0, usable=0, smi=None, compiler=True, headers=True, capability=(9, 0), cuda="13.0", memory=85e9
    ):
        smi = smi or "".join(f"echo 'GPU {index}: NVIDIA H100'\n" for index in range(listed))
        for program, script in (("nvidia-smi", smi), ("gcc", compiler and "true")):
            if script:
                (tmp_path / program).write_text(f"#!/bin/sh\n{script}")
                (tmp_path / program).chmod(0o755)
        if headers:
            (tmp_path / "Python.h").touch()
        monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: usable > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: usable)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=memory))
        return actions

    return describe


def exit_status(*arguments):
    with pytest.raises(SystemExit) as stopped:
        run_speedrun(["train", *arguments])
    return stopped.value.code


def test_with_gpus_it_fetches_what_track3_needs_and_uses_them_all(machine):
    actions = machine(listed=8, usable=8)
    assert exit_status("--recipe", "muon") == 0
    assert actions == [18, ["--standalone", "--nproc-per-node=8", str(ROOT / "train_gpt.py"), "--recipe", "muon"]]


@pytest.mark.parametrize(
    ("description", "arguments"),
    [({}, []), ({"smi": "echo No devices were found; exit 6"}, []), ({"listed": 8}, ["--device=cpu"])],
)
def test_the_cpu_is_used_with_no_gpu_or_when_asked_for(machine, description, arguments):
    actions = machine(**description)
    assert exit_status(*arguments) == 0
    assert actions == [["--standalone", "--nproc-per-node=1", str(ROOT / "train_gpt.py"), *arguments]]


@pytest.mark.parametrize(
    ("description", "arguments", "message"),
    [
        ({"listed": 8, "cuda": None}, [], "built without CUDA"),
        ({"listed": 8}, ["--preset=tiny"], "driver supports CUDA 13.0"),
        ({"listed": 8, "usable": 7}, [], "lists 8 GPUs and torch can use 7"),
        ({"smi": "echo Driver/library version mismatch; exit 18"}, [], "version mismatch"),
        ({"listed": 8, "usable": 8, "compiler": False}, [], "needs a C compiler"),
        ({"listed": 8, "usable": 8, "headers": False}, [], "needs Python's headers"),
        ({"listed": 1, "usable": 1, "capability": (7, 5)}, [], "too old for bf16"),
        ({"listed": 6, "usable": 6}, [], "6 ranks do not divide the 512 sequences"),
        ({}, ["--device=cuda"], "torch can use 0"),
        ({}, ["--nproc-per-node=3"], "1, 2, 4, 8, 16, 32."),
        ({}, ["--recipe=moun"], "Did you mean 'muon'"),
        ({"listed": 8, "usable": 8}, ["--set=momentum=Ramp(0.9, 95, end=9)"], "below 1"),
        ({"listed": 8, "usable": 8}, ["--recipe=frontier", f"--steps={10**9}"], "Lower --steps"),
        ({}, ["--steps=0"], "at least 1"),
        ({}, [f"--seed={2**32}"], "from 0 to"),
    ],
)
def test_refused_before_anything_starts(machine, capsys, description, arguments, message):
    actions = machine(**description)
    assert exit_status(*arguments) == 2 and not actions
    said = capsys.readouterr().err
    assert message in said and len(said.splitlines()) <= 2


def test_only_training_imports_torch():
    modules = ", ".join(f"speedrun.{name}" for name in ("cli", "commands.data", "commands.judging", "attempts.record"))
    check = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert run(sys.executable, "-c", check).returncode == 0
