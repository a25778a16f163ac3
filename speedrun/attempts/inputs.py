"""Every run of an attempt reads the same data and the same files."""

import zlib
from functools import cache
from pathlib import Path

from speedrun.attempts.folder import Attempt
from speedrun.disk import checksum_of
from speedrun.refusal import Refusal
from speedrun.sources import PythonText


@cache
def python_text_checksum() -> str:
    return f"{zlib.crc32(PythonText(0).open_shards()[1].data):08x}"


def missing_inputs(attempt: Attempt) -> list[str]:
    return [path for path in (*attempt.shards, *attempt.inputs.values()) if not Path(path).exists()]


def current_checksums(attempt: Attempt) -> list[str]:
    """Of each shard, or else of Python's own text; and then of each file that the recipe reads."""
    data = [checksum_of(Path(shard)) for shard in attempt.shards] or [python_text_checksum()]
    return data + [checksum_of(Path(path)) for path in attempt.inputs.values()]


def check_inputs(attempt: Attempt) -> None:
    """The first call notes the checksums. The caller saves them."""
    if missing := missing_inputs(attempt):
        raise Refusal(f"{missing[0]} is missing. Put it back, or repeat the command that began the attempt.")
    found = current_checksums(attempt)
    attempt.checksums = attempt.checksums or found
    names = [*(attempt.shards or [str(PythonText(0))]), *attempt.inputs.values()]
    if found != attempt.checksums:
        changed = [name for name, now, was in zip(names, found, attempt.checksums, strict=False) if now != was]
        raise Refusal(
            f"{changed[0] if changed else 'the list of files that the recipe reads'} is not as it was when "
            f"{attempt.folder} began, and all its seeds must read the same.\n"
            "Put it back as it was, or give a new --out."
        )
