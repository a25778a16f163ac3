import gc
import io
import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from benchmarks.plain import PUBLISHED_STEPS
from optimizers import ContraMuon, ContraSoftMuon, HTMuon, Muon, NewtonMuon, SoftMuon
from speedrun.cli import run_speedrun
from speedrun.data.sources import PythonText
from speedrun.run.options import trainer_parser
from speedrun.run.preflight import config_here
from train_gpt import build_model

gc.set_threshold(100_000)  # each full collection walks all of torch

ROOT = Path(__file__).parent.parent
# Those that the plain optimizer holds; the best two have their own, and the rest are made of the same stages.
FIRST_RECIPES = tuple(PUBLISHED_STEPS)
TOY = {"vocab_size": 37, "num_layers": 2, "model_dim": 16, "head_dim": 8}


def toy_model(recipe="muon", dtype=torch.float32, **size):
    """A small GPT with no zero weights, so that every parameter has a gradient from the first step."""
    torch.manual_seed(0)
    model = build_model(recipe, **TOY | size)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(dtype)


def toy_config(*options):
    config = config_here(trainer_parser("test").parse_args(["--device=cpu", "--seed=0", *map(str, options)]))
    sizes = {"num_layers": 1, "model_dim": 16, "head_dim": 8, "seq_len": 16, "batch_sequences": 8, "val_tokens": 1024}
    return replace(config, **sizes, data=PythonText(1024))


def toy_batch(step, rows=12):
    tokens = torch.randint(TOY["vocab_size"], (rows, 9), generator=torch.Generator().manual_seed(step))
    return tokens[:, :-1], tokens[:, 1:]


def seeded_gradients(model, step, scale=1.0):
    generator = torch.Generator().manual_seed(step)
    return [scale * torch.randn(p.shape, generator=generator).to(p.dtype) for p in model.parameters()]


def synthetic_step(model, optimizer, step, scale=1.0, rank=0, ranks=1):
    """Real activations, but given gradients, so that errors do not feed back. The ranks' shares differ."""
    if (step + 1) % 32 == 0 or any(one.due(step) for one in getattr(optimizer, "probes", ())):
        model(*(part.tensor_split(ranks)[rank] for part in toy_batch(step))).backward()
    for parameter, grad in zip(model.parameters(), seeded_gradients(model, step, scale), strict=True):
        parameter.grad = grad / ranks + (rank - (ranks - 1) / 2) * grad.flip(0)
    optimizer.step()
    optimizer.zero_grad()


def weights_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def distance(found, wanted):
    return float((found.double() - wanted.double()).norm() / wanted.double().norm())


def with_spectrum(rows, columns, values, seed=0):
    """A float64 matrix with these singular values, and its singular vectors."""
    generator = torch.Generator().manual_seed(seed)
    left, right = (
        torch.linalg.qr(torch.randn(side, len(values), generator=generator, dtype=torch.float64)).Q
        for side in (rows, columns)
    )
    return left * values @ right.T, left, right


def run(*command, cwd=ROOT, **env):
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"} | env
    command = [str(part) for part in command]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=420, check=False)


def torchrun(ranks, *command, **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    return run(*launcher, *command, **options)


class Started:
    """Real processes with torchrun's variables, forked from one that has imported torch: that saves seconds."""

    def __init__(self, ranks, target, folder, *arguments, **env):
        multiprocessing.set_forkserver_preload(["helpers", "torch._dynamo", "speedrun.run.worker"])
        with socket.socket() as spare:
            spare.bind(("127.0.0.1", 0))
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(spare.getsockname()[1]), "WORLD_SIZE": str(ranks)}
        self.outputs = Path(tempfile.mkdtemp(dir=folder, prefix=".output"))
        self.processes = [
            multiprocessing.get_context("forkserver").Process(
                target=be_rank, args=(rank, target, folder, arguments, self.outputs, os.environ | env)
            )
            for rank in range(ranks)
        ]
        for process in self.processes:
            process.start()

    def said(self, rank=0):
        return path.read_text() if (path := self.outputs / str(rank)).exists() else ""

    def wait(self, seconds=300):
        """Each rank's status. As under torchrun, one that fails ends the others, here after two seconds."""
        deadline = time.monotonic() + seconds
        while any(process.is_alive() for process in self.processes) and time.monotonic() < deadline:
            if any(process.exitcode for process in self.processes):
                deadline = min(deadline, time.monotonic() + 2)
            time.sleep(0.02)
        for process in self.processes:
            process.kill()
            process.join()
        return [process.exitcode for process in self.processes]


def be_rank(rank, target, folder, arguments, outputs, env):
    os.environ.update(env, RANK=str(rank), LOCAL_RANK=str(rank))
    os.chdir(folder)
    torch.set_num_threads(1)
    with (outputs / str(rank)).open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    target(*arguments)


class InOrder(dist.ProcessGroupGloo):
    """One worker thread, in order as NCCL is. Two assign one string with no lock, which can corrupt the heap."""

    def __init__(self, store, rank, size, timeout, enable_reconfigure=False):
        assert not enable_reconfigure
        options = self._Options()
        options._devices, options._threads, options._timeout = [self.create_default_device()], 1, timeout
        super().__init__(store, rank, size, options)


def save_result(function, folder):
    with patch("torch.distributed.distributed_c10d.ProcessGroupGloo", InOrder):
        dist.init_process_group("gloo")
    torch.save(function(folder), folder / f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()


def on_ranks(ranks, function, folder):
    """Call a module's `function(folder)` in real processes over gloo, and return each rank's result."""
    started = Started(ranks, save_result, folder, function, folder)
    assert started.wait() == [0] * ranks, "\n".join(map(started.said, range(ranks)))
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(ranks)]


def write_shard(path, tokens, magic=20240520, version=1):
    header = np.zeros(256, dtype="<i4")
    header[:3] = magic, version, len(tokens)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header.tobytes() + np.asarray(tokens, dtype="<u2").tobytes())


def write_bytes_shards(folder, **texts):
    for name, text in texts.items():
        write_shard(folder / f"{name}.bin", np.frombuffer(text, dtype=np.uint8))
    manifest = {"format": 1, "tokenizer": "bytes", "shards": [f"{name}.bin" for name in texts]}
    (folder / "manifest.json").write_text(json.dumps(manifest))


def short_text(folder):
    """The option for 14 steps of `tiny` and one batch to validate on. Python's own text has 16, which take seconds."""
    text = (ROOT / "train_gpt.py").read_bytes() * 9
    write_bytes_shards(folder / "short", t_val_0=text[:2049], t_train_1=text[: 14 * 2048 + 2])
    return f"--data={folder / 'short'}"


def read_shard(path):
    header = np.fromfile(path, dtype="<i4", count=256)
    tokens = np.fromfile(path, dtype="<u2", offset=1024)
    assert header.tolist() == [20240520, 1, len(tokens)] + [0] * 253
    return tokens


def logged_losses(log):
    results = log.read_text().split("\n" + "=" * 100 + "\n")[2]
    return {int(step): float(loss) for step, loss in re.findall(r"^step:(\d+)/\d+ val_loss:(\S+)", results, re.M)}


def speedrun(*arguments):
    """A command in this process: its status, output and errors."""
    out, errors = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with redirect_stdout(out), redirect_stderr(errors), pytest.raises(SystemExit) as stopped:
        run_speedrun([str(argument) for argument in arguments])
    return stopped.value.code, out.buffer.getvalue().decode(), errors.getvalue()


def run_alone(script, folder, ranks=2):
    """Launch a script with no arguments, in an empty folder where this project cannot be imported; return its log."""
    (bars := folder.with_name(f"{folder.name}-bars")).mkdir()
    for name in ("optimizers", "speedrun", "train_gpt"):
        (bars / f"{name}.py").write_text("raise ImportError('the project is not here')")
    folder.mkdir()
    (folder / "script.py").write_text(script)
    done = torchrun(ranks, "script.py", cwd=folder, PYTHONPATH=str(bars))
    assert done.returncode == 0, done.stderr
    [log] = folder.glob("logs/*.txt")
    return log


def documented_recipe():
    return re.search(r"```python\n(.*?)```", (ROOT / "docs/writing.md").read_text(), re.DOTALL)[1]


def update_of(kind, grad, group=None, **options):
    """The step of a torch-style class from zero, at a rate of 1 with no momentum."""
    weight = torch.nn.Parameter(torch.zeros_like(grad))
    weight.grad = grad
    kind([{"params": [weight], **(group or {})}], lr=1, weight_decay=0, momentum=0, **options).step()
    return -weight.detach()


CLASSES = {
    "muon": Muon,
    "contra": ContraMuon,
    "soft": SoftMuon,
    "contra-soft": partial(ContraSoftMuon, steps=6),
    "ht-svd": HTMuon,
    "ht-ns": partial(HTMuon, method="ns"),
    "newton": partial(NewtonMuon, period=2),
}


def train_steps(model, optimizer, steps, rank=0, ranks=1):
    for step in steps:
        optimizer.zero_grad()
        model(*(part.tensor_split(ranks)[rank] for part in toy_batch(step))).mul(ranks / 96).backward()
        optimizer.step()


def assert_equal(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
