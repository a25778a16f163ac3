"""Sequences that are drawn at random from a whole text, as the proxy's batches are."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from speedrun.data.shards import VOCABULARIES, Tokens, list_shards, map_shard, read_vocabulary
from speedrun.data.sources import Dataset, PythonText, ShardFiles, check_tokens, validation_tokens
from speedrun.errors import Refusal
from speedrun.presets import Preset

BATCHES_IN_A_SHARD, POOL_FACTOR, MOST_PASSES = 100, 4, 4


def chain_of_windows(shards: list[Tokens], count: int, length: int, seed: int) -> Tokens:
    """`count` random windows of `length` tokens, one after the other.

    The trainer takes a window's last target from the next window. So the next is one that starts with the token which
    really follows, unless the pool has none left.
    """
    generator = np.random.RandomState(seed)  # numpy promises that this generator's numbers never change
    starts = np.array([max(len(shard) - length, 0) for shard in shards])
    counts = generator.multinomial(POOL_FACTOR * count, starts / starts.sum()).tolist()
    places = (generator.randint(0, max(high, 1), (size, 1)) for high, size in zip(starts.tolist(), counts, strict=True))
    pool = np.concatenate([shard[at + np.arange(length + 1)] for shard, at in zip(shards, places, strict=True)])
    pool, waiting = pool[generator.permutation(len(pool))], defaultdict(list)
    for at, first in enumerate(pool[count:, 0].tolist(), start=count):
        waiting[first].append(at)
    chain, following = [0], pool[:, -1].tolist()
    for spare in range(1, count):
        fitting = waiting[following[chain[-1]]]
        chain.append(fitting.pop() if fitting else spare)
    return pool[chain, :-1].ravel()


@dataclass(frozen=True)
class Windows:
    """They are the same for every seed, as the benchmark's batches are. A longer run only adds shards."""

    text: PythonText | ShardFiles
    seq_len: int
    batch_sequences: int
    val_tokens: int
    train_shards: int

    def __str__(self) -> str:
        return f"random windows of {self.text}"

    def open_shards(self) -> list[Tokens]:
        val, *train = self.text.open_shards()
        count = BATCHES_IN_A_SHARD * self.batch_sequences + 2  # the trainer needs two tokens after the last batch
        shards = [chain_of_windows(train, count, self.seq_len, seed) for seed in range(1, self.train_shards + 1)]
        return [chain_of_windows([val], self.val_tokens // self.seq_len + 1, self.seq_len, 0), *shards]


def text_of(data: object) -> object:
    return data.text if isinstance(data, Windows) else data


@cache
def python_text(val_tokens: int) -> tuple[PythonText, list[Tokens]]:
    return (text := PythonText(val_tokens)), text.open_shards()


def whole_text(folder: Path) -> tuple[ShardFiles, int]:
    """All the training shards in a folder, and the size of their vocabulary."""
    train, val = list_shards(folder, "train"), list_shards(folder, "val")
    if not (train and val):
        raise Refusal(
            f"{folder} is not a folder with shards for training and validation. Make one from your text:\n"
            "  ./run.sh data tokenize FILE… --tokenizer bytes --out DIR"
        )
    vocab_size, paths = read_vocabulary(folder).padded_size, (val[0], *train)
    tokens = {path.name: len(map_shard(path)) for path in paths}
    for path in paths:
        check_tokens(path, vocab_size)
    return ShardFiles(folder.resolve(), tokens), vocab_size


def find_windows(folder: Path | None, steps: int, preset: Preset) -> Dataset:
    """Of the shards in a folder, or else of Python's own text."""
    text: PythonText | ShardFiles
    if folder is None:
        (text, shards), vocab_size = python_text(POOL_FACTOR * preset.val_tokens), VOCABULARIES["bytes"].padded_size
    else:
        text, vocab_size = whole_text(folder)
        shards = text.open_shards()
    val_tokens = validation_tokens(shards[0], preset, f"the validation part of {text}")
    held = sum(len(shard) for shard in shards[1:] if len(shard) > preset.seq_len)
    if MOST_PASSES * held < steps * preset.batch_tokens:
        raise Refusal(
            f"too little data: {text} holds {held:,} tokens, and this run reads {steps * preset.batch_tokens:,}.\n"
            f"It may read a text up to {MOST_PASSES} times. Give more text with --data, or lower --steps."
        )
    train_shards = math.ceil(steps / BATCHES_IN_A_SHARD)
    return Dataset(
        Windows(text, preset.seq_len, preset.batch_sequences, val_tokens, train_shards), vocab_size, val_tokens
    )
