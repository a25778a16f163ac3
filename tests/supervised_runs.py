"""Runs at a toy size: in this process, or in real ones under the project's supervisor."""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from helpers import Started, logged_losses, toy_config, write_bytes_shards

import sample_gpt
import train_gpt
from speedrun import presets
from speedrun.run.monitor import Monitor

CPU = torch.device("cpu")


def train(folder, *options, script="# source", **changes):
    """The log of one run; None on the ranks that do not write it."""
    logs = Path(tempfile.mkdtemp(dir=folder))
    config = replace(toy_config("--log-dir", logs, *options), **changes)
    train_gpt.train(config, CPU, Monitor(config, script, config.departure()))
    return next(logs.iterdir(), None)


SAVING = ["--checkpoint-dir=saved", "--checkpoint-every=5"]
NEWTON = ["--recipe=newton", "--set=period=4", "--steps=40"]
SMALLER = {"num_layers": 1, "model_dim": 16, "head_dim": 8, "seq_len": 16, "batch_sequences": 6, "val_tokens": 384}


def toy_trainer(arguments, prepare=None):
    presets.PRESETS["tiny"] = replace(presets.PRESETS["tiny"], **SMALLER, val_every=8)
    sys.argv = ["train_gpt.py", "--device=cpu", "--data=shards", *arguments]
    if prepare:
        prepare()
    train_gpt.main()


def make_home(folder):
    """Two training shards, so that a resumed run has to find its place in the second."""
    text = (train_gpt.__doc__ * 30).encode()
    write_bytes_shards(folder / "shards", t_val_0=text[:400], t_train_1=text[:1500], t_train_2=text[7:])
    return folder


def start(home, *arguments, ranks=2, prepare=None, **env):
    return Started(ranks, toy_trainer, home, arguments, prepare, **env)


def finish(home, *arguments, status=0, **options):
    started = start(home, *arguments, **options)
    assert started.wait()[0] == status, started.said()
    assert "Traceback" not in started.said()
    return started.said()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def steps_saved(home):
    return sorted(int(path.stem[5:]) for path in home.glob("saved/step-*.pt"))


def outcome(home):
    [log] = home.glob("logs/*.txt")
    return logged_losses(log), sample_gpt.load_model(home / "saved")[0].state_dict()
