"""Under the real torchrun: two nodes on the loopback address, and a restart after a rank is killed."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from helpers import logged_losses, short_text
from test_runs import steps_saved, wait_for

from benchmarks.kills import children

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
