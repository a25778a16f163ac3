"""Read plain text, JSON Lines, CSV and Parquet as a stream of passages, in bounded memory."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import shlex
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from speedrun.errors import Refusal

# By their suffix: their first bytes, and what opens them.
COMPRESSIONS: dict[str, tuple[bytes, Callable[..., Any]]] = {
    ".gz": (rb"\x1f\x8b", gzip.open),
    ".xz": (rb"\xfd7zXZ", lzma.open),
    ".bz2": (rb"BZh\d1AY", bz2.open),
}
SUFFIXES = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
NOT_TEXT = {
    rb".{257}ustar": "a tar archive. Unpack it, and name the files in it",
    rb"PK\x03\x04": "a zip archive, as a .docx or .epub is too. Unpack it or save it as text",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Decompress it with unzstd",
    rb"%PDF-": "a PDF. Save its text, as with pdftotext",
    rb"\xff\xfe|\xfe\xff|([^\0]\0){2}|(\0[^\0]){2}": "not UTF-8 text, but UTF-16. Save it as UTF-8",
}
# The first line is JSON, or the second is: a file that was split by size begins within a line.
LOOKS_LIKE_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"|[^\n]*\}\r?\n\{"')
HEAD_BYTES = 2**16
PARQUET_ROWS = 256
BLOCK_CHARACTERS = 2**16

# No GPT-2 token holds a non-space followed by a space, so a cut there changes no token.
LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)


class Passage(NamedTuple):
    text: str
    starts_document: bool


def cut_document(blocks: Iterable[str]) -> Iterator[Passage]:
    """One document, cut at the ends of words. A document of nothing but white space is skipped."""
    held: list[str] = []
    first = True
    for block in blocks:
        if held and (found := LAST_WORD_END.match(block)):
            yield Passage("".join([*held, found[0]]), first)
            held, first, block = [], False, block[found.end() :]
        held.append(block)
    rest = "".join(held)
    if not first or rest.strip():
        yield Passage(rest, first)


def lacks_field(where: str, field: str, found: Iterable[str]) -> Refusal:
    others = ", ".join(map(repr, list(found)[:8]))
    return Refusal(f'{where}: there is no string "{field}"' + (f". Give --field, one of {others}." if others else "."))


def json_lines_texts(file: TextIO, path: Path, field: str) -> Iterator[str]:
    for number, line in enumerate(file, start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise Refusal(
                f"{path}, line {number}: not JSON ({error.msg}).\n"
                "Put one object on each line or, if the file is prose, give --format text."
            ) from None
        if not isinstance(record, dict):
            raise Refusal(f'{path}, line {number}: each line must be one object with a string "{field}".')
        if not isinstance(record.get(field), str):
            raise lacks_field(f"{path}, line {number}", field, (k for k, v in record.items() if isinstance(v, str)))
        yield record[field]


def table_texts(file: TextIO, path: Path, field: str) -> Iterator[str]:
    """The header shows the separator: a comma, a semicolon or a tab, with or without a space after it."""
    csv.field_size_limit(2**31 - 1)
    header = file.readline()
    separator = max(",;\t", key=header.count) if path.suffix.lower() != ".tsv" else "\t"
    is_spaced = f"{separator} " in header
    rows = csv.reader(chain([header], file), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    try:
        names = [name.strip().lower() for name in next(rows, [])]
        if field.lower() not in names:
            raise lacks_field(f"{path}, line 1", field, names)
        for row in (row for row in rows if "".join(row).strip()):
            if len(row) != len(names):
                raise csv.Error("it does not have one value for each column")
            yield row[names.index(field.lower())]
    except csv.Error as error:
        raise Refusal(f"{path}, line {rows.line_num}: {error}. If it is prose, give --format text.") from None


def parquet_texts(path: Path, field: str, on_bytes: Callable[[int], object]) -> Iterator[str]:
    if find_spec("pyarrow") is None:
        raise Refusal(
            f"{path} is Parquet, which needs the package: {shlex.quote(sys.executable)} -m pip install pyarrow"
        )
    import pyarrow.parquet

    try:
        with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
            strings = [
                column.name for column in file.schema_arrow if re.search(r"^(\w*|dict.*=)string", str(column.type))
            ]
            if field not in strings:
                raise lacks_field(str(path), field, strings)
            for batch in file.iter_batches(PARQUET_ROWS, columns=[field]):
                yield from filter(None, batch.column(0).to_pylist())
                on_bytes(path.stat().st_size * len(batch) // file.metadata.num_rows)
    except (pyarrow.ArrowException, OSError) as error:
        raise Refusal(f"{path} is damaged, compressed as a whole, or not a Parquet file: {error}") from None


class Counted(io.RawIOBase):
    """A file that tells of each read. A read is short only at the end, even from a pipe."""

    def __init__(self, file: io.BufferedReader, on_bytes: Callable[[int], object]) -> None:
        self.file, self.on_bytes = file, on_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.on_bytes(count := self.file.readinto(buffer))
        return count


def decompressed(file: io.BufferedReader, path: Path) -> io.BufferedReader:
    for suffix, (start, opener) in COMPRESSIONS.items():
        if re.match(start, file.peek()) or path.suffix.lower() == suffix:
            return io.BufferedReader(opener(file), HEAD_BYTES)
    return file


def format_of(path: Path, head: bytes) -> str:
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    for start, what in NOT_TEXT.items():
        if re.match(start, head, re.DOTALL):
            raise Refusal(f"{path} is {what}.")
    suffixes = [suffix.lower() for suffix in path.suffixes if not re.fullmatch(r"\.(\d+|gz|xz|bz2)", suffix.lower())]
    return SUFFIXES.get("".join(suffixes[-1:]), "jsonl" if LOOKS_LIKE_JSON.match(head) else "text")


def prose_blocks(file: TextIO, path: Path, is_trusted: bool) -> Iterator[str]:
    for block in iter(partial(file.read, BLOCK_CHARACTERS), ""):
        if "\0" in block and not is_trusted:
            raise Refusal(
                f"{path} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8, or give --format text."
            )
        yield block


def read_passages(
    path: Path, on_bytes: Callable[[int], object], given_format: str | None = None, field: str = "text"
) -> Iterator[Passage]:
    """A text file is one document, and the other formats have one in each row. `on_bytes` hears of each read."""
    try:
        with path.open("rb") as raw:
            stream = decompressed(io.BufferedReader(Counted(raw, on_bytes), HEAD_BYTES), path)
            kind, file = given_format or format_of(path, stream.peek()), io.TextIOWrapper(stream, "utf-8-sig")
            if kind == "text":
                yield from cut_document(prose_blocks(file, path, is_trusted=given_format == "text"))
                return
            if kind == "parquet":
                texts = parquet_texts(path, field, on_bytes)
            elif kind == "jsonl":
                texts = json_lines_texts(file, path, field)
            else:
                texts = table_texts(file, path, field)
            for text in texts:
                tops = range(0, len(text), BLOCK_CHARACTERS)
                yield from cut_document(text[top : top + BLOCK_CHARACTERS] for top in tops)
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text. Save it as UTF-8, plain or compressed as .gz, .xz or .bz2.") from None
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
        if getattr(error, "errno", None):
            raise
        raise Refusal(f"{path} is damaged, or is not compressed as its name says: {error}") from None
