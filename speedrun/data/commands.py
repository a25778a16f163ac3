"""`data tokenize` and `data fetch`."""

import shlex
from argparse import Namespace

from speedrun.data.tokenizing import tokenize_files
from speedrun.errors import Refusal


def tokenize(options: Namespace) -> None:
    if options.field and options.format == "text":
        raise Refusal("plain text has no fields. Leave out --field, or give another --format.")
    reading = options.format, options.field or "text", options.allow_overlap
    tokens = tokenize_files(options.files, options.val, options.out, options.tokenizer, *reading)
    print(f"Wrote {tokens['train']:,} training and {tokens['val']:,} validation tokens.")
    print(f"Train on them with --data {shlex.quote(str(options.out))}")


def fetch(options: Namespace) -> None:
    from speedrun.data.fetching import fetch_fineweb

    fetch_fineweb(options.shards, options.out)
    print(f"{options.out} holds the validation shard and the first {options.shards} training shards.")
