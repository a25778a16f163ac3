"""The tokens that a run reads, checked before its first step."""

import math
import random
import shlex
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from speedrun.presets import BENCHMARK, PRESETS, Preset
from speedrun.refusal import Refusal
from speedrun.shards import (
    FINEWEB_FOLDER,
    FINEWEB_TRAIN_SHARDS,
    SHARD_TOKENS,
    VOCABULARIES,
    Tokens,
    batches_in,
    fineweb_names,
    list_shards,
    map_shard,
    read_vocabulary,
)

PYTHON_TEXT = ("*.py", "pydoc_data/topics.py", "asyncio/*.py", "email/*.py", "logging/*.py", "unittest/*.py")
PASSAGE_LINES = 8


@dataclass(frozen=True, kw_only=True)
class Dataset:
    name: str
    train: list[Tokens]
    val: Tokens  # whole batches, and one more token for the last target
    vocab_size: int
    is_fineweb: bool


def fineweb_shards_for(steps: int, preset: Preset) -> int:
    count = math.ceil(steps / batches_in(SHARD_TOKENS, preset.batch_tokens))
    if count > FINEWEB_TRAIN_SHARDS:
        raise Refusal(f"{steps} steps need {count} shards and FineWeb has {FINEWEB_TRAIN_SHARDS}. Lower --steps.")
    return count


def how_to_fetch(folder: Path, steps: int, preset: Preset) -> str:
    elsewhere = "" if folder == FINEWEB_FOLDER else f" --out {shlex.quote(str(folder))}"
    return f"./run.sh data fetch {fineweb_shards_for(steps, preset)}{elsewhere}"


def shards_needed(shards: list[Tokens], steps: int, preset: Preset, name: str, way_out: str) -> int:
    enough_for = 0
    for count, shard in enumerate(shards, start=1):
        enough_for += batches_in(len(shard), preset.batch_tokens)
        if enough_for >= steps:
            return count
    fewer = f", or pass --steps {enough_for}" if enough_for else ""
    raise Refusal(
        f"too little data: {name} holds {enough_for} steps of {preset.batch_tokens} tokens, not {steps}.\n"
        f"{way_out}{fewer}."
    )


def validation_part(shard: Tokens, preset: Preset, name: object) -> Tokens:
    """The benchmark needs all of its validation tokens; another preset takes the whole batches that there are."""
    least = preset.val_tokens if preset == PRESETS[BENCHMARK] else preset.batch_tokens
    if len(shard) <= least:
        raise Refusal(
            f"too little validation data: {name} holds {len(shard)} tokens and this preset needs {least + 1}."
        )
    return shard[: min(preset.val_tokens, (len(shard) - 1) // preset.batch_tokens * preset.batch_tokens) + 1]


def open_shards(folder: Path, steps: int, preset: Preset) -> Dataset:
    train_paths, val_paths = list_shards(folder, "train"), list_shards(folder, "val")
    for split, paths in (("train", train_paths), ("val", val_paths)):
        if not paths:
            raise Refusal(
                f"there is no shard *_{split}_*.bin in {folder}.\nFetch FineWeb with "
                f"`{how_to_fetch(folder, steps, preset)}`, or make shards with `./run.sh data tokenize`."
            )
    vocab_size = read_vocabulary(folder).padded_size
    shards = {path: map_shard(path) for path in (val_paths[0], *train_paths)}
    val = validation_part(shards[val_paths[0]], preset, val_paths[0])

    named_fineweb = all(path.name.startswith("fineweb_") for path in shards)
    way_out = f"Fetch the rest with `{how_to_fetch(folder, steps, preset)}`" if named_fineweb else "Tokenize more text"
    train = [shards[path] for path in train_paths]
    count = shards_needed(train, steps, preset, str(folder), way_out)
    used = [val_paths[0], *train_paths[:count]]
    for path in used:
        if (highest := shards[path].max(initial=0)) >= vocab_size:
            raise Refusal(f"{path} holds the token {highest}, beyond the vocabulary of {vocab_size}.")

    is_fineweb = named_fineweb and all(len(shards[path]) == SHARD_TOKENS for path in used)
    for path, name in zip(used, fineweb_names(count), strict=True):
        if is_fineweb and path.name != name:
            raise Refusal(f"{folder / name} is missing, so the data would not be the benchmark's.\n{way_out}.")
    return Dataset(name=str(folder), train=train[:count], val=val, vocab_size=vocab_size, is_fineweb=is_fineweb)


def open_python_text(steps: int, preset: Preset) -> Dataset:
    """Python's standard library and language reference, as bytes, in shuffled passages."""
    library, vocabulary, name = Path(sysconfig.get_path("stdlib")), VOCABULARIES["bytes"], "Python's own text"
    passages = []
    for path in sorted(path for pattern in PYTHON_TEXT for path in library.glob(pattern)):
        lines = path.read_bytes().splitlines(keepends=True)
        passages += [b"".join(lines[top : top + PASSAGE_LINES]) for top in range(0, len(lines), PASSAGE_LINES)]
    random.Random(0).shuffle(passages)
    tokens = np.frombuffer(b"".join(b"\0" + passage for passage in passages), dtype=np.uint8).astype(np.uint16)
    tokens[tokens == 0] = vocabulary.end_of_text
    val = validation_part(tokens, preset, name)
    train = [tokens[len(val) :]]
    shards_needed(train, steps, preset, name, "Give --data")
    return Dataset(name=name, train=train, val=val, vocab_size=vocabulary.padded_size, is_fineweb=False)


def open_dataset(folder: Path | None, steps: int, preset: Preset) -> Dataset:
    return open_python_text(steps, preset) if folder is None else open_shards(folder, steps, preset)
