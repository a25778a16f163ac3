"""Estimate how much of the validation text is also in the training text, from samples of its tokens.

The hash of a run of tokens is a sum over its pairs of neighbours, so one cumulative sum gives the hash of any run.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from speedrun.shards import Tokens

Hashes = NDArray[np.uint64]

SAMPLES = 1000
CHUNK_TOKENS = 2**18
MIXER = np.uint64(0x9E3779B97F4A7C15)


def running_hash(tokens: Tokens) -> Hashes:
    """The hash of tokens[a : b + 1] is the result's [b] − [a]."""
    mixed = np.zeros(len(tokens), dtype=np.uint64)
    mixed[1:] = tokens[:-1].astype(np.uint32) << 16 | tokens[1:]
    mixed *= MIXER
    mixed ^= mixed >> np.uint64(29)
    mixed *= mixed
    return np.cumsum(mixed, out=mixed)


def text_hashes(shards: Iterable[Tokens], end_of_text: int, block: int) -> Iterator[Hashes]:
    """Of each whole document, and of the text cut into blocks."""
    for chunk in (shard[top : top + CHUNK_TOKENS] for shard in shards for top in range(0, len(shard), CHUNK_TOKENS)):
        running, starts = running_hash(chunk), np.flatnonzero(chunk == end_of_text)
        ends = np.append(starts[1:], len(chunk))[: len(starts)] - 1
        yield np.concatenate([np.diff(running[::block]), running[ends] - running[starts]])


def sample_hashes(val: Tokens, end_of_text: int, block: int) -> list[Hashes]:
    """For each sample, the hashes of which a copy would show one: its short document's, or a block's at any offset."""
    samples = []
    for place in np.linspace(0, len(val) - 1, min(SAMPLES, len(val))).astype(int):
        low = max(0, place - 2 * block)
        near = val[low : place + 2 * block + 1]
        starts = np.flatnonzero(near == end_of_text)
        start = max(starts[starts <= place - low], default=0)
        running = running_hash(near[start : min(starts[starts > place - low], default=len(near))])
        is_short = len(running) <= 2 * block
        samples.append(running[-1:] - running[0] if is_short else running[block : 2 * block] - running[:block])
    return samples


def count_copies(samples: list[Hashes], text: Iterable[Hashes]) -> list[int]:
    wanted = np.unique(np.concatenate(samples))
    counts = np.zeros(len(wanted), dtype=np.int64)
    for hashes in text:
        places = np.searchsorted(wanted, hashes).clip(max=len(wanted) - 1)
        np.add.at(counts, places[wanted[places] == hashes], 1)
    return [int(counts[np.searchsorted(wanted, sample)].sum()) for sample in samples]


def shared_share(val: Tokens, train: Iterable[Tokens], end_of_text: int, block: int) -> float:
    """Text that recurs within the validation text, as a licence or a heading does, is not counted."""
    samples = sample_hashes(val, end_of_text, block)
    in_val, in_train = (count_copies(samples, text_hashes(text, end_of_text, block)) for text in ([val], train))
    return sum(here <= 1 <= there for here, there in zip(in_val, in_train, strict=True)) / len(samples)
