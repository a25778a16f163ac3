"""Read plain text and JSON Lines as a stream of passages, in bounded memory."""

import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tqdm.utils import CallbackIOWrapper

from speedrun.refusal import Refusal

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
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


def json_lines_texts(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(file, start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise Refusal(f"{path}, line {number}: not JSON ({error.msg}). Put one object on each line.") from None
        if not isinstance(record, dict) or not isinstance(record.get("text"), str):
            raise Refusal(f'{path}, line {number}: each line must be an object with a string "text".')
        yield record["text"]


def read_passages(path: Path, on_bytes: Callable[[int], object]) -> Iterator[Passage]:
    """A text file is one document, and a JSON Lines file has one on each line. `on_bytes` hears of each read."""
    name = Path(path.name.lower())
    decompress = DECOMPRESSORS.get(name.suffix)
    is_json_lines = (name.with_suffix("") if decompress else name).suffix in JSON_LINES_SUFFIXES
    try:
        with path.open("rb", buffering=0) as raw:
            counted: Any = CallbackIOWrapper(on_bytes, raw)
            file = TextIOWrapper(decompress(counted) if decompress else counted, encoding="utf-8-sig")
            if is_json_lines:
                for text in json_lines_texts(file, path):
                    tops = range(0, len(text), BLOCK_CHARACTERS)
                    yield from cut_document(text[top : top + BLOCK_CHARACTERS] for top in tops)
            else:
                yield from cut_document(iter(partial(file.read, BLOCK_CHARACTERS), ""))
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text. Save it as UTF-8, plain or compressed as .gz or .xz.") from None
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise Refusal(f"{path} is damaged or is not a {name.suffix} file: {error}") from None
