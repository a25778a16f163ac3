"""From users' files to shards."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import random
import re
import sys
import tarfile

import numpy as np
import pyarrow.parquet
import pytest
import tiktoken
from helpers import read_shard, run, speedrun
from tiktoken_ext.openai_public import r50k_pat_str

from speedrun.data import documents, tokenizing
from speedrun.data.shards import ShardFolder, list_shards, read_vocabulary
from speedrun.errors import Refusal

TEXTS = ["Naïve café — 日本語 🙂\n\n\nafter blank lines\u2028too", "a literal <|endoftext|> stays", "last\n"]
JSON_LINES = "".join(json.dumps({"text": text, "id": 1}, ensure_ascii=False) + "\n" for text in TEXTS).encode()


def table(texts, dialect="excel"):
    csv.writer(text := io.StringIO(), dialect).writerows([("id", "text"), *enumerate(texts)])
    return text.getvalue().encode()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def archive():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("book.txt"))
    return file.getvalue()


def read_split(folder, split):
    return np.concatenate([read_shard(path) for path in list_shards(folder, split)])


def as_tokens(*texts):
    return [token for text in texts for token in (256, *text.encode())]


def tokenize(folder, name, content):
    (folder / name).write_bytes(content)
    (folder / "held out.txt").write_text("held out")
    tokenizing.tokenize_files([folder / name], [folder / "held out.txt"], folder / "out", "bytes")
    return read_split(folder / "out", "train").tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSON_LINES),
        ("a.jsonl.gz", gzip.compress(JSON_LINES, mtime=0)),
        ("c4.json.gz", gzip.compress(JSON_LINES, mtime=0)),
        ("Données 2.JSONL.XZ", lzma.compress(JSON_LINES)),
        ("windows.jsonl", b"\xef\xbb\xbf" + JSON_LINES.replace(b"\n", b"\r\n")),
        ("gaps.ndjson", b'\n{"text": ""}\n  \n{"text": " \\n"}\n' + JSON_LINES.rstrip()),
        ("docs.jsonl.00", JSON_LINES),
        ("dump.txt", JSON_LINES),
        ("part-0001", gzip.compress(JSON_LINES, mtime=0)),
        ("a.jsonl.bz2", bz2.compress(JSON_LINES)),
        ("a.csv", table(TEXTS)),
        ("a.TSV", b"\xef\xbb\xbf" + table(TEXTS, "excel-tab")),
        ("tabs.csv", table(TEXTS, "excel-tab").replace(b"id\ttext", b"ID \tText") + b"  \n"),
        ("a.parquet", parquet(text=[*TEXTS, None, ""], id=[1] * 5)),
        ("0000", parquet(text=TEXTS)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_json_lines_as_people_save_them(tmp_path, name, content):
    assert tokenize(tmp_path, name, content) == as_tokens(*TEXTS)
    assert read_split(tmp_path / "out", "val").tolist() == as_tokens("held out")
    assert read_vocabulary(tmp_path / "out").padded_size == 320


@pytest.mark.parametrize("save", [bytes, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")])
def test_a_text_file_is_one_document(tmp_path, save):
    text = "\n".join(TEXTS) * 3000
    assert tokenize(tmp_path, "book", save(text.encode())) == as_tokens(text)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSON_LINES + b"{oops\n", "a.jsonl, line 4: not JSON"),
        ("a.jsonl", b'{"content": "x"}', 'line 1: .* string "text"'),
        ("a.jsonl", b'{"text": null}', 'line 1: .* string "text"'),
        ("a.txt", "café".encode("cp1252"), "a.txt is not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "a.txt is not UTF-8"),
        ("a.txt.gz", b"plain", "a.txt.gz is damaged"),
        ("a.jsonl.xz", lzma.compress(JSON_LINES)[:-20], "a.jsonl.xz is damaged"),
        ("a.txt", "text".encode("utf-16-le"), "but UTF-16"),
        ("a.txt", "text".encode("utf-16-be"), "but UTF-16"),
        ("a.txt", b"prose " * 20000 + b"\0", "NUL bytes"),
        ("books.tar.gz", archive(), "a tar archive"),
        ("books", archive(), "a tar archive"),
        ("a.docx", b"PK\3\4", "a zip archive"),
        ("a.txt", json.dumps([{"text": "x"}], indent=1).encode(), "line 1: not JSON"),
        ("a.jsonl.01", JSON_LINES[5:], "line 1: not JSON"),
        ("xab", JSON_LINES[5:], "line 1: not JSON"),
        ("a.csv", b"id,body\n1,x", "--field, one of 'id', 'body'"),
        ("a.csv", b"text\none, two", "line 2: it does not have one value"),
        ("a.parquet", parquet(body=["x"], text=[1]), "--field, one of 'body'"),
        ("a.parquet", parquet(text=TEXTS)[:-9], "a.parquet is damaged"),
        ("a.txt", b" \n", "too little text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_leaves_no_shard(tmp_path, name, content, message):
    with pytest.raises(Refusal, match=message):
        tokenize(tmp_path, name, content)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("content", "options", "texts"),
    [
        (JSON_LINES, ["--format=text"], [JSON_LINES.decode()]),
        (JSON_LINES.replace(b'"text"', b'"body"'), ["--field=body"], TEXTS),
        (parquet(body=TEXTS), ["--field=body"], TEXTS),
        (table(TEXTS), ["--format=csv"], TEXTS),
    ],
    ids=["text", "jsonl", "parquet", "csv"],
)
def test_the_format_and_the_field_can_be_given(tmp_path, content, options, texts):
    (tmp_path / "a").write_bytes(content)
    assert speedrun("data", "tokenize", tmp_path / "a", "--out", tmp_path / "o", "--tokenizer=bytes", *options)[0] == 0
    assert [*read_split(tmp_path / "o", "train"), *read_split(tmp_path / "o", "val")] == as_tokens(*texts)


def prose(seed, words):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("etaoinshr", k=chance.randint(2, 7))) for _ in range(words))


BOOK, OTHER_BOOK, LICENCE = prose(0, 60_000), prose(1, 9000), prose(2, 200)
NOTES = [prose(seed, 3 + seed % 90) for seed in range(3, 600)]


@pytest.mark.parametrize(
    ("train", "val", "leaks"),
    [
        ([BOOK, OTHER_BOOK], [OTHER_BOOK], True),
        ([BOOK + OTHER_BOOK], [OTHER_BOOK], True),
        ([BOOK], [BOOK[1001:9000]], True),
        (NOTES[:500], NOTES[:484:-1], True),
        (NOTES[:500], NOTES[480:], True),
        ([BOOK, BOOK], [], True),
        (NOTES * 2, [], True),
        ([BOOK], [OTHER_BOOK], False),
        (NOTES[:500], NOTES[500:], False),
        ([LICENCE + note for note in NOTES[:500]], [LICENCE + note for note in NOTES[500:]], False),
        ([OTHER_BOOK * 3], [], False),
    ],
    ids=itertools.count(),
)
def test_validation_text_that_is_in_the_training_text_is_refused(tmp_path, train, val, leaks):
    for name, texts in (("train", train), ("val", val)):
        (tmp_path / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    command = ["data", "tokenize", tmp_path / "train", "--out", tmp_path / "o", "--tokenizer=bytes"]
    status, _, said = speedrun(*command, *["--val", tmp_path / "val"] * bool(val))
    assert (status, "also in the training text" in said) == (2 * leaks, leaks)
    if leaks:
        assert speedrun(*command, *["--val", tmp_path / "val"] * bool(val), "--allow-overlap")[0] == 0


def test_shards_are_never_overwritten_and_validation_is_never_trained_on(tmp_path):
    first = tokenize(tmp_path, "a.txt", b"first")
    with pytest.raises(Refusal, match="already holds shards"):
        tokenize(tmp_path, "a.txt", b"second")
    assert read_split(tmp_path / "out", "train").tolist() == first
    with pytest.raises(Refusal, match="both for training and as --val"):
        tokenizing.tokenize_files([tmp_path / "a.txt"], [tmp_path / "out/../a.txt"], tmp_path / "other", "bytes")


def test_a_killed_call_leaves_no_shard_and_the_next_one_works(tmp_path):
    writer = (
        "import os, pathlib, numpy; from speedrun.data.shards import ShardFolder\n"
        "with ShardFolder(pathlib.Path('out'), 'bytes', 4) as out: out.append('train', numpy.ones(9)); os._exit(9)"
    )
    assert run(sys.executable, "-c", writer, cwd=tmp_path).returncode == 9
    assert not list_shards(tmp_path / "out", "train")
    assert tokenize(tmp_path, "a.txt", b"again") == as_tokens("again")


@pytest.mark.parametrize("most", [50, 10**6])
def test_without_val_the_end_is_held_out_and_no_token_is_lost(tmp_path, monkeypatch, most):
    monkeypatch.setattr(tokenizing, "MOST_HELD_OUT", most)
    tokens = np.array(as_tokens(*(f"document number {index}" for index in range(200))), dtype=np.uint16)
    with ShardFolder(tmp_path, "bytes", shard_tokens=1000) as folder:
        tokenizing.write_with_held_out_end(np.array_split(tokens, 37), folder, 256)
    train, val = read_split(tmp_path, "train"), read_split(tmp_path, "val")
    assert [*train, *val] == tokens.tolist()
    assert val[0] == 256 and 0 <= len(val) - min(most, len(tokens) // 10) < 20
    assert [len(read_shard(path)) for path in list_shards(tmp_path, "train")][:-1] == [1000] * (len(train) // 1000)


def test_cutting_a_document_changes_no_gpt2_token():
    pieces = ["a", "b", " ", "\n", "'s", "'", "1", ".", "\t", "é", "\x1c", "\xa0"]
    merges = [(first + second).encode() for first in pieces for second in pieces]
    words = dict.fromkeys([bytes([byte]) for byte in range(256)] + [piece.encode() for piece in pieces] + merges)
    ranks = {word: rank for rank, word in enumerate(words)}
    encode = tiktoken.Encoding("toy", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={}).encode_ordinary
    chance = random.Random(0)
    for _ in range(300):
        text = "a" + "".join(chance.choices(pieces, k=200))
        passages = list(documents.cut_document(re.findall(".{1,17}", text, re.DOTALL)))
        assert [passage.starts_document for passage in passages] == [True] + [False] * (len(passages) - 1)
        assert len(passages) > 1 and [token for part, _ in passages for token in encode(part)] == encode(text)


def test_the_command_takes_gpt2s_vocabulary_from_the_hub(tmp_path, hub):
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    alphabet = [*map(chr, printable), *(chr(256 + index) for index in range(256 - len(printable)))]
    vocab = {word: index for index, word in enumerate([*alphabet, "hi", "Ġhi"])}
    hub.files["/openai-community/gpt2/resolve/main/vocab.json"] = json.dumps(vocab).encode()
    hub.files["/openai-community/gpt2/resolve/main/merges.txt"] = "#version: 0.2\nh i\nĠ hi\n".encode()
    (tmp_path / "a.txt").write_text("hi" + " hi" * 18)
    done = run(sys.executable, "-m", "speedrun", "data", "tokenize", "a.txt", "--out", "o", cwd=tmp_path, **hub.env)
    assert "18 training and 2 validation tokens" in done.stdout, done.stderr
    assert read_split(tmp_path / "o", "train").tolist() == [50256, 256] + [257] * 16
    assert read_vocabulary(tmp_path / "o").padded_size == 50304
