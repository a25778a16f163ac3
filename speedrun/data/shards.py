"""The benchmark's shard format, the manifest that names a folder's tokenizer, and the writing of both."""

import json
import os
import re
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from speedrun.disk import locked
from speedrun.errors import Refusal

TEXT_FORMATS = ("text", "jsonl", "csv", "parquet")
FINEWEB_FOLDER = Path("data/fineweb10B")
FINEWEB_TRAIN_SHARDS = 103


@dataclass(frozen=True)
class Vocabulary:
    end_of_text: int  # the last token; it starts each document
    padded_size: int  # the model's, rounded up for fast products


VOCABULARIES = {"gpt2": Vocabulary(50256, 50304), "bytes": Vocabulary(256, 320)}


Tokens: TypeAlias = NDArray[np.uint16]

SHARD_MAGIC, SHARD_VERSION = 20240520, 1
HEADER_BYTES, SHARD_TOKENS = 1024, 100_000_000
SHARD_NAME = re.compile(r"(?:^|[\W_])(train|val)[\d_-]*\.bin$")
MANIFEST_NAME, MANIFEST_FORMAT = "manifest.json", 1


def shard_name(split: str, index: int) -> str:
    """The name of a split's shard `index`, from 0. As in the benchmark, training shards are numbered from 1."""
    return f"text_{split}_{index + (split == 'train'):06d}.bin"


def fineweb_names(train_shards: int) -> list[str]:
    return ["fineweb_val_000000.bin", *(f"fineweb_train_{at:06d}.bin" for at in range(1, train_shards + 1))]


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


UNFINISHED_FOLDER = ".unfinished"


class ShardFolder:
    """Shards grow in a hidden folder, and move up into `out` when the `with` block ends well."""

    def __init__(self, out: Path, tokenizer: str, shard_tokens: int = SHARD_TOKENS) -> None:
        self.out, self.tokenizer, self.shard_tokens = out, tokenizer, shard_tokens
        self.unfinished = out / UNFINISHED_FOLDER
        self.tokens = {"train": 0, "val": 0}

    def __enter__(self) -> Self:
        with ExitStack() as held:
            held.enter_context(locked(self.out, "writing shards to"))
            if list_shards(self.out, "train") or list_shards(self.out, "val") or (self.out / MANIFEST_NAME).exists():
                raise Refusal(
                    f"{self.out} already holds shards or a {MANIFEST_NAME}. Remove them or give another --out."
                )
            shutil.rmtree(self.unfinished, ignore_errors=True)  # left by a call that was killed
            self.unfinished.mkdir()
            self.lock = held.pop_all()
        return self

    def append(self, split: str, tokens: Tokens) -> None:
        while len(tokens):
            index, filled = divmod(self.tokens[split], self.shard_tokens)
            part, tokens = tokens[: self.shard_tokens - filled], tokens[self.shard_tokens - filled :]
            with (self.unfinished / shard_name(split, index)).open("r+b" if filled else "wb") as file:
                file.write(shard_header(filled + len(part)))
                file.seek(0, os.SEEK_END)
                file.write(part.astype("<u2").tobytes())
            self.tokens[split] += len(part)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                shards = sorted(path.name for path in self.unfinished.iterdir())
                write_manifest(self.unfinished, self.tokenizer, shards)
                # The manifest goes first, so that a reader notices any shard that has not followed.
                for name in (MANIFEST_NAME, *shards):
                    (self.unfinished / name).rename(self.out / name)
        finally:
            shutil.rmtree(self.unfinished)
            self.lock.close()
