"""Turn text files into a folder of shards."""

import os
import shlex
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from tqdm import tqdm

from speedrun.data.documents import Passage, read_passages
from speedrun.data.leakage import leaked_share
from speedrun.data.shards import VOCABULARIES, ShardFolder, Tokens, list_shards, map_shard
from speedrun.errors import Refusal
from speedrun.presets import BENCHMARK, PRESETS

Encoder: TypeAlias = Callable[[str], np.ndarray]

GPT2_REPOSITORY = "openai-community/gpt2"
JOB_CHARACTERS = 2**18
MOST_HELD_OUT = PRESETS[BENCHMARK].val_tokens + 1
MOST_OVERLAP = 0.05
BLOCK_TOKENS = {"gpt2": 32, "bytes": 128}  # about two lines of prose


def encode_bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(errors="replace"), dtype=np.uint8)


def load_gpt2_encoding() -> Any:
    from tiktoken import Encoding
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks
    from tiktoken_ext.openai_public import r50k_pat_str

    from speedrun.data.fetching import download

    merges, vocab = (str(download(GPT2_REPOSITORY, name)) for name in ("merges.txt", "vocab.json"))
    ranks = data_gym_to_mergeable_bpe_ranks(merges, vocab)
    # With no special tokens, "<|endoftext|>" in a document is ordinary text.
    return Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def load_gpt2_encoder() -> Encoder:
    encoding = load_gpt2_encoding()
    return lambda text: np.array(encoding.encode_ordinary(text), dtype=np.uint16)


def in_jobs(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    job, characters = [], 0
    for passage in passages:
        job.append(passage)
        characters += len(passage.text)
        if characters >= JOB_CHARACTERS:
            yield job
            job, characters = [], 0
    if job:
        yield job


def encode_passages(passages: Iterable[Passage], encode: Encoder, end_of_text: int) -> Iterator[Tokens]:
    """The tokens in order, encoded on all cores, with only a few jobs in memory."""
    opening = np.array([end_of_text], dtype=np.uint16)

    def encode_job(job: list[Passage]) -> Tokens:
        parts = []
        for text, starts_document in job:
            parts += [opening, encode(text)] if starts_document else [encode(text)]
        return np.concatenate(parts, dtype=np.uint16)

    cores = os.cpu_count() or 1
    pending: deque[Future[Tokens]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for job in in_jobs(passages):
            pending.append(pool.submit(encode_job, job))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def write_with_held_out_end(chunks: Iterable[Tokens], folder: ShardFolder, end_of_text: int) -> None:
    """Validate on the last tenth, or on as much as the benchmark does if that is less."""
    tail: deque[Tokens] = deque([np.empty(0, dtype=np.uint16)])
    in_tail = total = 0
    for chunk in chunks:
        tail.append(chunk)
        in_tail, total = in_tail + len(chunk), total + len(chunk)
        while in_tail - len(tail[0]) >= 2 * MOST_HELD_OUT:
            in_tail -= len(tail[0])
            folder.append("train", tail.popleft())
    tokens = np.concatenate(tail)
    wanted = min(MOST_HELD_OUT, total // 10)
    cut = len(tokens) - wanted
    # Go back to the start of the document, if that at most doubles the share.
    starts = np.flatnonzero(tokens[cut - wanted : cut + 1] == end_of_text)
    if len(starts):
        cut += int(starts[-1]) - wanted
    folder.append("train", tokens[:cut])
    folder.append("val", tokens[cut:])


def check_overlap(folder: ShardFolder, is_allowed: bool) -> None:
    train, (val, *_) = (list_shards(folder.unfinished, split) for split in ("train", "val"))
    end_of_text = VOCABULARIES[folder.tokenizer].end_of_text
    share = leaked_share(map_shard(val)[:MOST_HELD_OUT], train, end_of_text, BLOCK_TOKENS[folder.tokenizer])
    found = f"about {share:.0%} of the validation text is also in the training text"
    if share >= MOST_OVERLAP and not is_allowed:
        raise Refusal(
            f"{found}, so its loss would mislead.\n"
            "Take the copies out, or give other text as --val. If you mean it so, pass --allow-overlap."
        )
    if share >= 0.01:
        print(f"note: {found}.", file=sys.stderr)


def tokenize_files(
    train: list[Path],
    val: list[Path],
    out: Path,
    tokenizer: str,
    given_format: str | None = None,
    field: str = "text",
    allow_overlap: bool = False,
) -> dict[str, int]:
    """Write the shards, and return the number of tokens in each split."""

    def encode_files(paths: list[Path]) -> Iterator[Tokens]:
        passages = (one for path in paths for one in read_passages(path, progress.update, given_format, field))
        return encode_passages(passages, encode, end_of_text)

    for path in train + val:
        if path.is_dir() or not path.exists():
            raise Refusal(f"{path} is a folder; name the files in it." if path.is_dir() else f"{path} does not exist.")
    if both := {path.resolve() for path in train} & {path.resolve() for path in val}:
        raise Refusal(f"{min(both)} is given both for training and as --val, so validation would mean nothing.")
    end_of_text = VOCABULARIES[tokenizer].end_of_text
    size = sum(path.stat().st_size for path in train + val)
    with ShardFolder(out, tokenizer) as folder:
        encode = load_gpt2_encoder() if tokenizer == "gpt2" else encode_bytes
        with tqdm(total=size, unit="B", unit_scale=True, desc="tokenizing") as progress:
            if val:
                for split, paths in (("val", val), ("train", train)):
                    for chunk in encode_files(paths):
                        folder.append(split, chunk)
            else:
                write_with_held_out_end(encode_files(train), folder, end_of_text)
        for split, tokens in folder.tokens.items():
            if not tokens:
                raise Refusal(f"the files hold too little text: there are no {split} tokens.")
        check_overlap(folder, allow_overlap)
    return folder.tokens


def tokenize(options: Namespace) -> None:
    if options.field and options.format == "text":
        raise Refusal("plain text has no fields. Leave out --field, or give another --format.")
    reading = options.format, options.field or "text", options.allow_overlap
    tokens = tokenize_files(options.files, options.val, options.out, options.tokenizer, *reading)
    print(f"Wrote {tokens['train']:,} training and {tokens['val']:,} validation tokens.")
    print(f"Train on them with --data {shlex.quote(str(options.out))}")
