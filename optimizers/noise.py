"""Random numbers as a hash of where they are used, so that they need no generator and no state."""

import torch
from torch import Tensor

WORD = 2**32 - 1
MULTIPLIER = 0x45D9F3B  # Thomas Mueller's. Its product with a word fits in an int64.


def scramble(word: Tensor) -> Tensor:
    """A one-to-one map of 32-bit words, in which each bit of the result depends on all the bits given."""
    for _ in range(2):
        word = (word ^ (word >> 16)) * MULTIPLIER & WORD
    return word ^ (word >> 16)


def uniform(seeds: Tensor, t: Tensor, draw: int, rows: int, columns: int) -> Tensor:
    """`[count, rows, columns]` in (0, 1). A row of `seeds` has the run's seed, a parameter's, and its first row."""
    run, parameter, first_row = seeds[:, :, None, None].unbind(1)
    row, column = (torch.arange(size, device=seeds.device) for size in (rows, columns))
    word = scramble(run)
    for part in (parameter, t, draw, first_row + row[:, None], scramble(column)):
        word = scramble(word ^ part)
    return ((word >> 9).float() + 0.5) / 2**23
