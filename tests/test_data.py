"""Reading shards: the benchmark's order of tokens, and what is refused."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from helpers import ROOT, run, toy_config, write_shard

import train_gpt
from speedrun.data.shards import shard_header, write_manifest
from speedrun.data.sources import find_python_text, find_shards
from speedrun.errors import Refusal
from speedrun.presets import PRESETS

CONFIG = toy_config()
BATCH = CONFIG.batch_tokens


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_batches_follow_the_benchmarks_rule(tmp_path, monkeypatch, ranks):
    lengths = [3 * BATCH + 1, 2 * BATCH + 2, BATCH, 2 * BATCH + 50]
    shards = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    for number, shard in enumerate(shards):
        write_shard(tmp_path / f"medieval_train_{number:06d}.bin", shard)
    write_shard(tmp_path / "medieval_val_000000.bin", shards[0])
    (tmp_path / "._medieval_train_000000.bin").write_bytes(b"left by macOS")
    data, share = find_shards(tmp_path, 6, CONFIG).data.open_shards()[1:], BATCH // ranks
    for rank in range(ranks):
        monkeypatch.setattr(Ranks, "current", lambda rank=rank: Ranks(rank, ranks))
        batches = list(train_gpt.training_batches(data, replace(CONFIG, micro_batch=3), torch.device("cpu")))
        assert len(batches) == 6
        index = position = 0
        for batch in batches:
            while position + BATCH + 1 >= len(shards[index]):
                index, position = index + 1, 0
            tokens = shards[index][position + rank * share :][: share + 1].tolist()
            inputs, targets = (torch.cat(parts) for parts in zip(*batch, strict=True))
            assert inputs.size(1) == CONFIG.seq_len
            assert (inputs.flatten().tolist(), targets.flatten().tolist()) == (tokens[:-1], tokens[1:])
            position += BATCH


GOOD = np.ones(5 * BATCH)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: os.truncate(path, 1500), "a_train_000002.bin is truncated"),
        (lambda path: os.truncate(path, 0), "a_train_000002.bin is truncated"),
        (lambda path: os.truncate(path, 9000), "a_train_000002.bin is too long"),
        (lambda path: write_shard(path, GOOD, magic=1), "a_train_000002.bin is not a shard"),
        (lambda path: write_shard(path, GOOD, version=2), "a_train_000002.bin is a shard of version 2"),
        (lambda path: write_shard(path, [*GOOD, 320]), "a_train_000002.bin holds the token 320"),
        (lambda path: write_shard(path, []), "holds 4 steps .* not 6.\n.*--steps 4"),
        (lambda path: path.unlink(), "a_train_000002.bin is missing"),
        (lambda path: write_shard(path.with_name("a_val_000000.bin"), [1] * BATCH), "too little validation"),
        (lambda path: path.with_name("a_val_000000.bin").unlink(), "no shard \\*_val_"),
        (lambda path: path.with_name("manifest.json").write_text("[]"), "manifest.json is not a manifest"),
        (lambda path: path.with_name("manifest.json").write_text('{"format": 2}'), "has format 2"),
    ],
)
def test_bad_data_is_refused_in_a_line_or_two(tmp_path, spoil, message):
    names = ["a_val_000000.bin", "a_train_000001.bin", "a_train_000002.bin"]
    for name in names:
        write_shard(tmp_path / name, GOOD)
    write_manifest(tmp_path, "bytes", names)
    assert find_shards(tmp_path, 6, CONFIG).vocab_size == 320
    spoil(tmp_path / names[2])
    with pytest.raises(Refusal, match=message) as refusal:
        find_shards(tmp_path, 6, CONFIG)
    assert str(refusal.value).count("\n") <= 1


def test_only_track3_on_all_of_fineweb_in_bf16_is_the_benchmark(tmp_path):
    for name in ("val_000000", "train_000001", "train_000003"):
        (path := tmp_path / f"fineweb_{name}.bin").write_bytes(shard_header(10**8))
        os.truncate(path, 1024 + 2 * 10**8)  # sparse
    track3 = PRESETS["track3"]
    found = find_shards(tmp_path, 190, track3)
    assert (found.val_tokens, found.vocab_size, track3.batch_tokens) == (10_485_760, 50304, 524288)
    assert [len(shard) for shard in found.data.open_shards()] == [10**8] * 2
    config = replace(CONFIG, **asdict(track3) | found._asdict() | {"steps": 190}, preset="track3", bf16=True)
    assert config.departures() == []
    assert replace(config, bf16=False).departures() == ["the activations are not bf16"]
    assert replace(config, data=CONFIG.data).departures() == ["the data is not FineWeb"]
    with pytest.raises(Refusal, match=r"fineweb_train_000002\.bin is missing"):
        find_shards(tmp_path, 191, track3)
    with pytest.raises(Refusal, match=r"holds 380 steps.*\n.*`\./run\.sh data fetch 18 --out"):
        find_shards(tmp_path, 3250, track3)


def test_the_older_models_vocabulary_is_not_padded(tmp_path):
    for name in ("a_val_000000.bin", "a_train_000001.bin"):
        write_shard(tmp_path / name, [50257] * 5000)
    assert toy_config("--data", tmp_path, "--steps=1").vocab_size == 50304
    with pytest.raises(Refusal, match="beyond the vocabulary of 50257"):
        toy_config("--data", tmp_path, "--steps=1", "--recipe=gpt2-muon")


def test_pythons_own_text_is_enough_for_tiny():
    tiny = PRESETS["tiny"]
    val = find_python_text(4 * tiny.steps, tiny).data.open_shards()[0]
    assert len(val) == tiny.val_tokens + 1
    assert b"def " in val[val < 256].astype(np.uint8).tobytes()
    with pytest.raises(Refusal, match="too little data"):
        find_python_text(10**6, tiny)


def test_fetch_downloads_only_what_is_missing(tmp_path, hub):
    for name in ("val_000000", "train_000001", "train_000002"):
        hub.files[f"/datasets/kjj0/fineweb10B-gpt2/resolve/main/fineweb_{name}.bin"] = shard_header(2) + b"\1\0\2\0"
    write_shard(tmp_path / "data/fineweb10B/fineweb_train_000001.bin", [7])
    done = run(sys.executable, "-m", "speedrun", "data", "fetch", 2, cwd=tmp_path, **hub.env)
    assert done.returncode == 0 and "Fetching 2 FineWeb shards (0.4 GB)" in done.stdout, done.stderr
    assert sorted(hub.downloads) == ["fineweb_train_000002.bin", "fineweb_val_000000.bin"]
    assert len(list(tmp_path.glob("data/fineweb10B/*.bin"))) == 3
    done = run(sys.executable, "-m", "speedrun", "data", "fetch", 3, cwd=tmp_path, **hub.env)
    assert done.returncode == 2 and "could not download fineweb_train_000003.bin" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_killed_download_leaves_no_part_and_the_next_call_goes_on(tmp_path, hub):
    names = [f"fineweb_{name}.bin" for name in ("val_000000", "train_000001", "train_000002")]
    whole = shard_header(5000) + b"\1\0" * 5000
    hub.files |= {f"/datasets/kjj0/fineweb10B-gpt2/resolve/main/{name}": whole for name in names}
    (folder := tmp_path / "fineweb10B").mkdir()
    (folder / names[1]).write_bytes(whole[:-2])
    script, hub.stalls_in = shutil.copy(ROOT / "data/cached_fineweb10B.py", tmp_path), names[2]
    with subprocess.Popen([sys.executable, script, "2"], env=os.environ | hub.env) as process:
        while not (hub.stalled.wait(0.02) and sum(path.read_bytes() == whole for path in folder.glob("*.bin")) == 2):
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert not (folder / names[2]).exists()
    hub.stalls_in, hub.downloads = None, []
    assert run(sys.executable, script, 2, **hub.env).returncode == 0 and hub.downloads == [names[2]]
    assert {path.name: path.read_bytes() for path in folder.glob("[!.]*")} == dict.fromkeys(names, whole)
