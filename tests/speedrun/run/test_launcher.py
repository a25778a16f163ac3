"""The checks of the machine before ranks start, and ranks that are stuck or killed."""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, logged_losses, run, short_text
from supervised_runs import NEWTON, start, steps_saved, wait_for

import train_gpt
from benchmarks.kills import children
from speedrun.cli import run_speedrun
from speedrun.data import fetching
from speedrun.data.sources import Dataset, PythonText, assume_fineweb
from speedrun.run import launcher, preflight

SPEEDRUN = [sys.executable, "-m", "speedrun"]


def test_missing_data_is_refused_before_any_rank_starts(tmp_path):
    done = run(*SPEEDRUN, "train", "--nproc-per-node=2", "--device=cpu", "--data=nowhere", cwd=tmp_path)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 2
    assert done.stderr.startswith("error: there is no shard") and not list(tmp_path.iterdir())


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describe a machine; what the launcher would start or fetch is recorded instead."""
    actions = []
    monkeypatch.setattr(launcher, "run_torchrun", lambda command: actions.append(command) or 0)
    monkeypatch.setattr(fetching, "fetch_fineweb", lambda shards, _: actions.append(shards))
    monkeypatch.setattr(preflight, "find_fineweb", assume_fineweb)
    monkeypatch.setattr(preflight, "find_python_text", lambda *_: Dataset(PythonText(1), 320, 1))
    monkeypatch.setattr(launcher, "rank_environment", lambda *_: {})  # it would outlive the test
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


TRAIN = [sys.executable, "-m", "speedrun", "train", "--device=cpu", "--recipe=muon", "--seed=0", "--nproc-per-node=2"]


def launch(folder, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*TRAIN, *arguments], cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes)


@pytest.mark.long
def test_two_nodes_of_two_ranks_are_restarted_after_a_rank_is_killed(tmp_path):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        meeting = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{spare.getsockname()[1]}"]
    options = [
        "--local-addr=127.0.0.1",
        "--max-restarts=2",
        "--steps=12",
        short_text(tmp_path),
        "--checkpoint-dir=saved",
        "--checkpoint-every=2",
    ]
    nodes = [launch(tmp_path, *meeting, *options) for _ in range(2)]
    try:
        wait_for(lambda: steps_saved(tmp_path))
        os.kill(children(nodes[1].pid)[-1], signal.SIGKILL)
        said = [node.communicate(timeout=200)[0] for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    assert [node.returncode for node in nodes] == [0, 0], said
    [log] = tmp_path.glob("logs/*.txt")
    assert log.read_text().count("on CPU with world_size 4") == 2 and "Resumed after step" in log.read_text()
    assert logged_losses(log)[12] < logged_losses(log)[0] - 1


def hang_rank_1():
    backpropagate, calls = train_gpt.backpropagate, []

    def hanging(*arguments):
        calls.append(None)
        time.sleep(99 * (len(calls) > 9 and os.environ["RANK"] == "1"))
        return backpropagate(*arguments)

    train_gpt.backpropagate, launcher.LEAST_PATIENCE_S = hanging, 1


def test_a_rank_that_is_stuck_in_a_collective_leaves_soon_after_sigterm(home):
    started = start(home, *NEWTON, prepare=hang_rank_1)
    wait_for(lambda: "step:8/40" in started.said())
    time.sleep(0.5)
    started.processes[0].terminate()
    assert started.wait(20)[0] == 143 and "do not answer" in started.said()
