"""Estimate how much of the validation text is also in the training text, from samples of its tokens.

The hash of a run of tokens is a sum over its pairs of neighbours, so one cumulative sum gives the hash of any run.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from speedrun.data.shards import HEADER_BYTES, Tokens

Hashes = NDArray[np.uint64]

SAMPLES = 1000
CHUNK_TOKENS = 2**16
MIXER = np.uint64(0x9E3779B97F4A7C15)


def running_hash(tokens: Tokens) -> Hashes:
    """The hash of tokens[a : b + 1] is the result's [b] − [a]."""
    mixed = np.zeros(len(tokens), dtype=np.uint64)
    mixed[1:] = tokens[:-1].astype(np.uint32) << 16 | tokens[1:]
    mixed *= MIXER
    mixed ^= mixed >> np.uint64(29)
    mixed *= mixed
    return np.cumsum(mixed, out=mixed)


def chunks_from_the_end(paths: list[Path], end_of_text: int, skips_last_document: bool) -> Iterator[Tokens]:
    """They are read, not mapped, so that memory does not grow with the text."""
    for path in reversed(paths):
        for offset in reversed(range(HEADER_BYTES, path.stat().st_size, 2 * CHUNK_TOKENS)):
            chunk = np.fromfile(path, dtype="<u2", count=CHUNK_TOKENS, offset=offset)
            if not skips_last_document:
                yield chunk
            elif len(starts := np.flatnonzero(chunk == end_of_text)):
                skips_last_document = False
                yield chunk[: starts[-1]]


def text_hashes(chunks: Iterable[Tokens], end_of_text: int, block: int) -> Iterator[Hashes]:
    """Of each whole document, and of the text cut into blocks."""
    for chunk in chunks:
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


def leaked_share(val: Tokens, train: list[Path], end_of_text: int, block: int) -> float:
    """Text that recurs within the validation text, as a licence does, is no leak. Nor is what a document repeats of
    itself, if the validation text is its end."""
    texts = (
        (val[top : top + CHUNK_TOKENS] for top in range(0, len(val), CHUNK_TOKENS)),
        chunks_from_the_end(train, end_of_text, skips_last_document=val[0] != end_of_text),
    )
    samples = sample_hashes(val, end_of_text, block)
    in_val, in_train = (count_copies(samples, text_hashes(text, end_of_text, block)) for text in texts)
    return sum(here <= 1 <= there for here, there in zip(in_val, in_train, strict=True)) / len(samples)
