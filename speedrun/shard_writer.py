"""Write a folder of shards so that an unfinished one never passes for whole."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from speedrun.disk import locked
from speedrun.refusal import Refusal
from speedrun.shards import (
    MANIFEST_NAME,
    SHARD_TOKENS,
    Tokens,
    list_shards,
    shard_header,
    shard_name,
    write_manifest,
)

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
