"""The proxy's batches."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import write_bytes_shards

from speedrun.data.windows import chain_of_windows, find_windows
from speedrun.errors import Refusal
from speedrun.presets import PRESETS, PROXY

SMALL = replace(PRESETS[PROXY], seq_len=8, batch_sequences=4, val_tokens=64)


def random_text(length, low, high):
    return np.random.default_rng(low).integers(low, high, length, dtype=np.uint8).tobytes()


def test_windows_come_from_all_over_the_text_with_their_true_last_target():
    text = np.frombuffer(random_text(20_000, 0, 30), np.uint8).astype(np.uint16)
    places = {text[at : at + 9].tobytes(): at for at in range(len(text) - 8)}
    chain = chain_of_windows([text[:5000], text[:3], text[5000:]], 4001, 8, seed=1)
    starts = [places[chain[at : at + 9].tobytes()] for at in range(0, 32_000, 8)]
    assert np.histogram(starts, 4, (0, 20_000))[0] == pytest.approx([1000] * 4, rel=0.1)
    assert abs(np.corrcoef(starts[1:], starts[:-1])[0, 1]) < 0.05


def test_windows_of_rare_tokens_are_still_whole():
    chain = chain_of_windows([np.arange(60_000, dtype=np.uint16)], 100, 8, seed=1).reshape(100, 8)
    assert (np.diff(chain) == 1).all() and len(set(chain[:, 0])) > 95


def test_a_longer_run_reads_the_same_batches_first_and_no_validation_text(tmp_path):
    texts = {"t_val_0": random_text(500, 0, 10), "t_train_1": random_text(3000, 10, 20)}
    write_bytes_shards(tmp_path, **texts, t_train_2=random_text(3000, 15, 30))
    short, long = (find_windows(tmp_path, steps, SMALL).data.open_shards() for steps in (100, 101))
    assert (len(short), len(long)) == (2, 3) and all(map(np.array_equal, short, long))
    assert short[0].max() < 10 and set(short[1] // 10) == {1, 2} and not np.array_equal(long[1], long[2])


def test_too_little_text_and_a_text_file_are_refused(tmp_path):
    write_bytes_shards(tmp_path, t_val_0=b"a" * 100, t_train_1=b"b" * 800)
    assert find_windows(tmp_path, 100, SMALL).val_tokens == 64
    with pytest.raises(Refusal, match="holds 800 tokens, and this run reads 3,232"):
        find_windows(tmp_path, 101, SMALL)
    (tmp_path / "book.txt").write_text("words")
    with pytest.raises(Refusal, match="data tokenize"):
        find_windows(tmp_path / "book.txt", 1, SMALL)
