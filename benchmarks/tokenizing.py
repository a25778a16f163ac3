"""Time `speedrun data tokenize` on one and on ten copies of some files, beside tiktoken's own batch encoding."""

import json
import lzma
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.commands import time_command
from speedrun.data.shards import VOCABULARIES, map_shard
from speedrun.data.tokenizing import load_gpt2_encoding
from speedrun.errors import brief_errors
from speedrun.run.options import Parser

COPIES = 10


def main() -> None:
    parser = Parser(prog="python -m benchmarks.tokenizing", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.jsonl.xz")
    parser.add_argument("--val", required=True, type=Path, metavar="FILE.jsonl.xz")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for copies in (1, COPIES):  # first, since a child's peak of memory starts at its parent's
            arguments = [*map(str, options.files * copies), f"--val={options.val}", f"--out={scratch}/{copies}"]
            ours, megabytes = time_command(["data", "tokenize", *arguments], Path())
            print(f"× {copies}: {ours:.1f} s, {megabytes:.0f} MB", flush=True)
        lines = [line for path in options.files for line in lzma.decompress(path.read_bytes()).splitlines()]
        texts, encoding, start = [json.loads(line)["text"] for line in lines], load_gpt2_encoding(), time.perf_counter()
        for _ in range(COPIES):
            encoding.encode_ordinary_batch(texts, num_threads=os.cpu_count())
        theirs = time.perf_counter() - start
        print(f"tiktoken alone, on texts in memory, × {COPIES}: {theirs:.1f} s; we take {ours / theirs:.2f} times that")
        tokens = np.concatenate([map_shard(path) for path in sorted(Path(scratch, str(COPIES)).glob("*_train_*.bin"))])
        documents = np.split(tokens, np.flatnonzero(tokens == VOCABULARIES["gpt2"].end_of_text))[1:]
        for document, text in zip(documents, texts * COPIES, strict=True):
            assert encoding.decode(document[1:].tolist()) == text, "a document does not decode to its text"
        print(f"All {len(documents)} documents decode back to their text.")


if __name__ == "__main__":
    with brief_errors():
        main()
