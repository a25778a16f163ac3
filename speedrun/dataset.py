"""Find the data of a run, and check it before the first step."""

import math
import os
import shlex
from functools import cache
from pathlib import Path
from typing import NamedTuple

from speedrun.catalogue import FINEWEB_FOLDER, FINEWEB_TRAIN_SHARDS, VOCABULARIES
from speedrun.presets import BENCHMARK, PRESETS, Preset
from speedrun.refusal import Refusal
from speedrun.shards import SHARD_TOKENS, Tokens, batches_in, fineweb_names, list_shards, map_shard, read_vocabulary
from speedrun.sources import FineWeb, PythonText, ShardFiles, Source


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


def validation_tokens(shard: Tokens, preset: Preset, name: object) -> int:
    """The benchmark needs all of its validation tokens; another preset takes the whole batches that there are."""
    least = preset.val_tokens if preset == PRESETS[BENCHMARK] else preset.batch_tokens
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
    way_out = f"Fetch the rest with `{how_to_fetch(folder, steps, preset)}`" if named_fineweb else "Tokenize more text"
    train = [shards[path] for path in train_paths]
    count = shards_needed(train, steps, preset, str(folder), way_out)
    used = [val_paths[0], *train_paths[:count]]
    for path in used:
        check_tokens(path, vocab_size)

    is_fineweb = named_fineweb and all(len(shards[path]) == SHARD_TOKENS for path in used)
    for path, name in zip(used, fineweb_names(count), strict=True):
        if is_fineweb and path.name != name:
            raise Refusal(f"{folder / name} is missing, so the data would not be the benchmark's.\n{way_out}.")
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
