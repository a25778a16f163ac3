"""What wandb gets, offline."""

import json

import pytest
import torch
from helpers import logged_losses
from supervised_runs import finish


def wandb_history(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, whole, rows = path.read_bytes(), 7, b"", {}
    while at + 7 <= len(data):  # LevelDB's log: blocks of 32 KB, and fragments with a checksum, a length and a kind
        if (left := 32768 - at % 32768) < 7:
            at += left
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            record, whole = Record.FromString(whole), b""
            row = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            rows |= {row["_step"]: row} if row else {}
            rows |= {"config": {item.key for item in record.run.config.update}} if record.HasField("run") else {}
    return rows


def test_wandb_gets_the_figures_offline_even_when_logged_out(home):
    private = {"HOME": str(home), "NETRC": str(home / "none"), "WANDB_ERROR_REPORTING": "false"}
    saving = ["--checkpoint-dir=saved", "--checkpoint-every=15"]
    said = finish(home, "--steps=16", "--wandb-matrices", *saving, **private, WANDB_BASE_URL="http://127.0.0.1:9")
    rows, [log] = wandb_history(home), home.glob("logs/*.txt")
    assert "kept offline" in said and {"seed", "world_size", "recipe/hidden.rest.lr.peak"} <= rows["config"]
    assert {step: rows[step]["val_loss"] for step in (0, 8, 16)} == pytest.approx(logged_losses(log), abs=1e-5)
    assert rows[1]["lr/hidden.rest.lr"] == 0.0375 and rows[1]["train_loss"] > rows[16]["train_loss"]
    assert rows[1]["schedule/hidden.rest.ContraToSoft.contra"] == 0.2 and rows[8]["tokens_per_second"] > 0
    name = "blocks.0.mlp.fc.weight"
    assert [step for step in range(17) if f"update_to_weight/{name}" in rows[step]] == [8, 16]
    assert 0.3 * rows[8]["lr/hidden.mlp.lr"] < rows[8][f"update_to_weight/{name}"] < 0.1  # the recipe's floor
    before, after = (torch.load(home / f"saved/step-{step:06d}.pt")["model"][name] for step in (15, 16))
    assert rows[16][f"update_to_weight/{name}"] == pytest.approx(float((after - before).norm() / after.norm()))
    assert rows[8][f"weight_sigma1/{name}"] > rows[8][f"weight_sigma2/{name}"] > rows[8][f"update_sigma1/{name}"]


def break_wandb():
    import wandb

    wandb.Run.log = lambda *_, **__: 1 / 0


def test_wandb_cannot_end_a_run(home):
    said = finish(home, "--steps=4", "--wandb", ranks=1, prepare=break_wandb, WANDB_MODE="offline", HOME=str(home))
    assert said.count("wandb failed") == 1 and "Final validation loss" in said
