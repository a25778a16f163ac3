"""The benchmark's shard format, and the manifest that names the tokenizer of a folder of shards."""

import json
import re
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from speedrun.catalogue import VOCABULARIES, Vocabulary
from speedrun.refusal import Refusal

Tokens: TypeAlias = NDArray[np.uint16]

SHARD_MAGIC, SHARD_VERSION = 20240520, 1
HEADER_BYTES = 1024
SHARD_TOKENS = 100_000_000
SHARD_NAME = re.compile(r"(?:^|[\W_])(train|val)[\d_-]*\.bin$")
MANIFEST_NAME, MANIFEST_FORMAT = "manifest.json", 1


def shard_name(split: str, index: int) -> str:
    """The name of a split's shard `index`, from 0. As in the benchmark, training shards are numbered from 1."""
    return f"text_{split}_{index + (split == 'train'):06d}.bin"


def fineweb_names(train_shards: int) -> list[str]:
    return ["fineweb_val_000000.bin", *(f"fineweb_train_{number:06d}.bin" for number in range(1, train_shards + 1))]


def shard_header(tokens: int) -> bytes:
    return np.array([SHARD_MAGIC, SHARD_VERSION, tokens], dtype="<i4").tobytes().ljust(HEADER_BYTES, b"\0")


def list_shards(folder: Path, split: str) -> list[Path]:
    # Hidden files are left out: macOS puts a ._ twin beside each file that it copies.
    paths = (path for path in folder.glob("*.bin") if not path.name.startswith("."))
    return sorted(path for path in paths if (found := SHARD_NAME.search(path.name)) and found[1] == split)


def map_shard(path: Path) -> Tokens:
    """The tokens of a shard, memory-mapped, after a check of its header and length."""
    size = path.stat().st_size
    if size < HEADER_BYTES:
        raise Refusal(f"{path} is truncated: it is shorter than a shard's header. Fetch or tokenize it again.")
    magic, version, count = np.fromfile(path, dtype="<i4", count=3).tolist()
    if magic != SHARD_MAGIC:
        raise Refusal(f"{path} is not a shard: its magic number is {magic}, not {SHARD_MAGIC}.")
    if version != SHARD_VERSION:
        raise Refusal(f"{path} is a shard of version {version}; this release reads version {SHARD_VERSION}.")
    if size != (expected := HEADER_BYTES + 2 * count):
        fault = "truncated" if size < expected else "too long"
        raise Refusal(
            f"{path} is {fault}: {count} tokens need {expected} bytes, not {size}. Fetch or tokenize it again."
        )
    return np.memmap(path, dtype="<u2", mode="r")[HEADER_BYTES // 2 :]


def batches_in(shard_tokens: int, batch_tokens: int) -> int:
    """A batch is read from `pos` only if pos + B + 1 is below the shard's length."""
    return max(0, (shard_tokens - 2) // batch_tokens)


def write_manifest(folder: Path, tokenizer: str, shards: list[str]) -> None:
    manifest = {"format": MANIFEST_FORMAT, "tokenizer": tokenizer, "shards": shards}
    (folder / MANIFEST_NAME).write_text(json.dumps(manifest, indent=2) + "\n")


def read_vocabulary(folder: Path) -> Vocabulary:
    """That of the manifest, whose shards must all be there. Without one it is GPT-2's, as in the benchmark."""
    path = folder / MANIFEST_NAME
    if not path.exists():
        return VOCABULARIES["gpt2"]
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != MANIFEST_FORMAT:
            raise Refusal(f"{path} has format {manifest['format']}; this release reads format {MANIFEST_FORMAT}.")
        for name in manifest["shards"]:
            if not (folder / name).exists():
                raise Refusal(f"{folder / name} is missing, though {MANIFEST_NAME} lists it. Tokenize the text again.")
        return VOCABULARIES[manifest["tokenizer"]]
    except (ValueError, KeyError, TypeError) as error:
        raise Refusal(f"{path} is not a manifest of `speedrun data tokenize` ({error!r}).") from None
