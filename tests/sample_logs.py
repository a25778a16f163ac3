"""Logs as upstream's trainers write them."""

import json

from helpers import speedrun

RULE = "=" * 100
RUNNING = "Running PyTorch 2.11.0+cu130 compiled for CUDA 13.0 on NVIDIA H100 80GB HBM3 with world_size 8"
SOURCE = 'import torch\n\n\ndef main():\n    print("=" * 100)  # it\'s a rule\n'


def lines(final, planned=500, last=500, pace=0.15):
    """A run whose loss falls by 0.0001 a step."""
    losses = {0: 10.82584} | {step: final + 0.0001 * (planned - step) for step in (125, 250, 375, 475, planned)}
    return "".join(
        f"step:{step}/{planned} val_loss:{loss:.5f} train_time:{step * pace:.3f}s step_avg:{1000 * pace:.2f}ms\n"
        for step, loss in losses.items()
        if step <= last
    )


def log(results, source=SOURCE, header=""):
    return f"{source}\n{RULE}\n{RUNNING}\n{header}{RULE}\n{results}"


def write_logs(folder, *texts):
    folder.mkdir(exist_ok=True)
    for index, text in enumerate(texts):
        (folder / f"{index}.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def verify(*arguments):
    status, out, _ = speedrun("verify", *arguments, "--json")
    return json.loads(out) | {"status": status}
