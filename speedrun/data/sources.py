"""Where a run's tokens come from, and the checks that are made of them before the first step."""

import math
import os
import random
import shlex
import sysconfig
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from speedrun.data.shards import (
    FINEWEB_FOLDER,
    FINEWEB_TRAIN_SHARDS,
    HEADER_BYTES,
    SHARD_TOKENS,
    VOCABULARIES,
    Tokens,
    batches_in,
    fineweb_names,
    list_shards,
    map_shard,
    read_vocabulary,
)
from speedrun.errors import Refusal
from speedrun.logs.rules import BENCHMARK_SIZES, wrong_sizes
from speedrun.presets import Preset

PYTHON_TEXT = ("*.py", "pydoc_data/topics.py", "asyncio/*.py", "email/*.py", "logging/*.py", "unittest/*.py")
PASSAGE_LINES = 8


def open_shard(path: Path, tokens: int, hint: str) -> Tokens:
    if not path.is_file() or path.stat().st_size != HEADER_BYTES + 2 * tokens:
        raise FileNotFoundError(f"{path} is missing or does not hold {tokens} tokens. {hint}")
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
        hint = f"Fetch it with `python data/cached_fineweb10B.py {self.train_shards}`."
        return [open_shard(self.folder / name, SHARD_TOKENS, hint) for name in fineweb_names(self.train_shards)]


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


class Dataset(NamedTuple):
    data: Source
    vocab_size: int
    val_tokens: int


def fineweb_shards_for(steps: int, preset: Preset) -> int:
    count = math.ceil(steps / batches_in(SHARD_TOKENS, preset.batch_tokens))
    if count > FINEWEB_TRAIN_SHARDS:
        raise Refusal(f"{steps} steps need {count} shards and FineWeb has {FINEWEB_TRAIN_SHARDS}. Lower --steps.")
    return count


def how_to_fetch(folder: Path, steps: int, preset: Preset) -> str:
    elsewhere = "" if folder == FINEWEB_FOLDER else f" --out {shlex.quote(str(folder))}"
    return f"./run.sh data fetch {fineweb_shards_for(steps, preset)}{elsewhere}"


def shards_needed(shards: list[Tokens], steps: int, preset: Preset, name: str, hint: str) -> int:
    enough_for = 0
    for count, shard in enumerate(shards, start=1):
        enough_for += batches_in(len(shard), preset.batch_tokens)
        if enough_for >= steps:
            return count
    fewer = f", or pass --steps {enough_for}" if enough_for else ""
    raise Refusal(
        f"too little data: {name} holds {enough_for} steps of {preset.batch_tokens} tokens, not {steps}.\n"
        f"{hint}{fewer}."
    )


def validation_tokens(shard: Tokens, preset: Preset, name: object) -> int:
    """The benchmark needs all of its validation tokens; another preset takes the whole batches that there are."""
    is_benchmark = not wrong_sizes(BENCHMARK_SIZES | vars(preset))
    least = preset.val_tokens if is_benchmark else preset.batch_tokens
    if len(shard) <= least:
        raise Refusal(
            f"too little validation data: {name} holds {len(shard)} tokens and this preset needs {least + 1}."
        )
    return min(preset.val_tokens, (len(shard) - 1) // preset.batch_tokens * preset.batch_tokens)


@cache  # or each variant of a sweep would read all the shards again
def highest_token(path: Path, modified_ns: int) -> int:
    return int(map_shard(path).max(initial=0))


def check_tokens(path: Path, vocab_size: int) -> None:
    if os.getenv("LOCAL_RANK", "0") != "0":  # one rank of a node reads them, and its refusal ends the others
        return
    if (highest := highest_token(path.absolute(), path.stat().st_mtime_ns)) >= vocab_size:
        raise Refusal(f"{path} holds the token {highest}, beyond the vocabulary of {vocab_size}.")


def find_shards(folder: Path, steps: int, preset: Preset) -> Dataset:
    train_paths, val_paths = list_shards(folder, "train"), list_shards(folder, "val")
    for split, paths in (("train", train_paths), ("val", val_paths)):
        if not paths:
            raise Refusal(
                f"there is no shard *_{split}_*.bin in {folder}.\nFetch FineWeb with "
                f"`{how_to_fetch(folder, steps, preset)}`, or make shards with `./run.sh data tokenize`."
            )
    vocab_size = read_vocabulary(folder).padded_size
    shards = {path: map_shard(path) for path in (val_paths[0], *train_paths)}
    val_tokens = validation_tokens(shards[val_paths[0]], preset, val_paths[0])

    named_fineweb = all(path.name.startswith("fineweb_") for path in shards)
    hint = f"Fetch the rest with `{how_to_fetch(folder, steps, preset)}`" if named_fineweb else "Tokenize more text"
    train = [shards[path] for path in train_paths]
    count = shards_needed(train, steps, preset, str(folder), hint)
    used = [val_paths[0], *train_paths[:count]]
    for path in used:
        check_tokens(path, vocab_size)

    is_fineweb = named_fineweb and all(len(shards[path]) == SHARD_TOKENS for path in used)
    for path, name in zip(used, fineweb_names(count), strict=True):
        if is_fineweb and path.name != name:
            raise Refusal(f"{folder / name} is missing, so the data would not be the benchmark's.\n{hint}.")
    tokens = {path.name: len(shards[path]) for path in used}
    data = FineWeb(folder, count) if is_fineweb else ShardFiles(folder.resolve(), tokens)
    return Dataset(data, vocab_size, val_tokens)


@cache
def find_python_text(steps: int, preset: Preset) -> Dataset:
    data = PythonText(preset.val_tokens)
    shards_needed(data.open_shards()[1:], steps, preset, str(data), "Give --data")
    return Dataset(data, VOCABULARIES["bytes"].padded_size, preset.val_tokens)


def assume_fineweb(steps: int, preset: Preset) -> Dataset:
    """For a script that will run on another machine."""
    data = FineWeb(FINEWEB_FOLDER, fineweb_shards_for(steps, preset))
    return Dataset(data, VOCABULARIES["gpt2"].padded_size, preset.val_tokens)
