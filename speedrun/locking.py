"""Keep two processes from writing to one folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from speedrun.refusal import Refusal


@contextmanager
def locked(folder: Path, doing: str) -> Iterator[None]:
    """Make the folder and hold it. `doing` completes "another process is … FOLDER"."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refusal(f"another process is {doing} {folder}.") from None
        yield
    finally:
        os.close(handle)
