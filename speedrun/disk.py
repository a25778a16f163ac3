"""Write so that nothing is lost: one process to a folder, whole files, and room for them."""

import fcntl
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO

from speedrun.errors import Refusal


@contextmanager
def locked(folder: Path, doing: str, wait: bool = False) -> Iterator[None]:
    """Make the folder and hold it. `doing` completes "another process is … FOLDER"."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise Refusal(f"another process is {doing} {folder}.") from None
        yield
    finally:
        os.close(handle)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def text_checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def checksum_of(path: Path) -> str:
    """CRC-32. A file is read again only if it may have changed."""
    found = path.stat()
    return read_checksum(path.absolute(), found.st_ino, found.st_size, found.st_ctime_ns)


@cache
def read_checksum(path: Path, *version: int) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def check_room(folder: Path, size: float, what: str) -> int:
    """The free bytes where this folder is, or would be made."""
    there = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not there.is_dir() or not os.access(there, os.W_OK):
        raise Refusal(f"{what} cannot be written: {there} is not a folder that you may write to.")
    if (free := shutil.disk_usage(there).free) < size:
        raise Refusal(f"{what} need {size / 1e9:.2f} GB, and {there} has {free / 1e9:.2f} GB free.")
    return free
