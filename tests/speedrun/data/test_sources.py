"""Finding a run's tokens, and what is refused."""

import os
from dataclasses import asdict, replace

import numpy as np
import pytest
from helpers import toy_config, write_shard

from speedrun.data.shards import shard_header, write_manifest
from speedrun.data.sources import find_python_text, find_shards
from speedrun.errors import Refusal
from speedrun.presets import PRESETS

CONFIG = toy_config()
BATCH = CONFIG.batch_tokens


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
    assert config.departure() == ""
    assert replace(config, bf16=False).departure() == "NOT THE BENCHMARK: the activations are not bf16."
    assert replace(config, data=CONFIG.data).departure() == "NOT THE BENCHMARK: the data is not FineWeb."
    with pytest.raises(Refusal, match=r"fineweb_train_000002\.bin is missing"):
        find_shards(tmp_path, 191, track3)
    with pytest.raises(Refusal, match=r"holds 380 steps.*\n.*`\./run\.sh data fetch 18 --out"):
        find_shards(tmp_path, 3250, track3)


def test_pythons_own_text_is_enough_for_tiny():
    tiny = PRESETS["tiny"]
    val = find_python_text(4 * tiny.steps, tiny).data.open_shards()[0]
    assert len(val) == tiny.val_tokens + 1
    assert b"def " in val[val < 256].astype(np.uint8).tobytes()
    with pytest.raises(Refusal, match="too little data"):
        find_python_text(10**6, tiny)
