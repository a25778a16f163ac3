"""Where a run's tokens come from. Each source opens as a list of shards, the validation shard first."""

import random
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from speedrun.refusal import Refusal
from speedrun.shards import HEADER_BYTES, SHARD_TOKENS, Tokens, fineweb_names

PYTHON_TEXT = ("*.py", "pydoc_data/topics.py", "asyncio/*.py", "email/*.py", "logging/*.py", "unittest/*.py")
PASSAGE_LINES = 8


def open_shard(path: Path, tokens: int, way_out: str) -> Tokens:
    if not path.is_file() or path.stat().st_size != HEADER_BYTES + 2 * tokens:
        raise Refusal(f"{path} is missing or does not hold {tokens} tokens. {way_out}")
    return np.memmap(path, dtype="<u2", mode="r", offset=HEADER_BYTES)


class Source(Protocol):
    def open_shards(self) -> list[Tokens]: ...


@dataclass(frozen=True)
class FineWeb:
    folder: Path
    train_shards: int

    def __str__(self) -> str:
        return "FineWeb"

    def open_shards(self) -> list[Tokens]:
        way_out = f"Fetch it with `python data/cached_fineweb10B.py {self.train_shards}`."
        return [open_shard(self.folder / name, SHARD_TOKENS, way_out) for name in fineweb_names(self.train_shards)]


@dataclass(frozen=True)
class ShardFiles:
    folder: Path
    tokens: dict[str, int]  # by the name of each shard

    def __str__(self) -> str:
        return str(self.folder)

    def open_shards(self) -> list[Tokens]:
        return [
            open_shard(self.folder / name, count, "Tokenize the text again.") for name, count in self.tokens.items()
        ]


@dataclass(frozen=True)
class PythonText:
    """Python's standard library and language reference, as bytes, in shuffled passages."""

    val_tokens: int

    def __str__(self) -> str:
        return "Python's own text"

    def open_shards(self) -> list[Tokens]:
        library, passages = Path(sysconfig.get_path("stdlib")), []
        for path in sorted(path for pattern in PYTHON_TEXT for path in library.glob(pattern)):
            lines = path.read_bytes().splitlines(keepends=True)
            passages += [b"".join(lines[top : top + PASSAGE_LINES]) for top in range(0, len(lines), PASSAGE_LINES)]
        random.Random(0).shuffle(passages)
        tokens = np.frombuffer(b"".join(b"\0" + passage for passage in passages), dtype=np.uint8).astype(np.uint16)
        tokens[tokens == 0] = 256  # the end of a text
        return np.split(tokens, [self.val_tokens + 1])


@dataclass(frozen=True)
class MadeUpText:
    """Pairs of tokens: the first as frequent as words are, and the second follows from it. Shards repeat."""

    vocab_size: int
    tokens: int

    def __str__(self) -> str:
        return "made-up text"

    def open_shards(self) -> list[Tokens]:
        first = (self.vocab_size ** np.random.default_rng(0).random(self.tokens // 2 + 1)).astype(np.int64) - 1
        tokens = np.stack([first, (7 * first + 3) % (self.vocab_size - 47)], axis=1).ravel().astype(np.uint16)
        return [tokens] * 1000
