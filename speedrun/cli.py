"""The `speedrun` command. Each subcommand imports what it needs, so that only training loads torch."""

import shlex
import sys
from argparse import Namespace
from pathlib import Path

from speedrun.options import Parser, positive_int
from speedrun.refusal import brief_errors
from speedrun.shards import FINEWEB_FOLDER, VOCABULARIES


def tokenize_command(options: Namespace) -> None:
    from speedrun.tokenizing import tokenize_files

    tokens = tokenize_files(options.files, options.val, options.out, options.tokenizer)
    print(f"Wrote {tokens['train']:,} training and {tokens['val']:,} validation tokens.")
    print(f"Train on them with --data {shlex.quote(str(options.out))}")


def fetch_command(options: Namespace) -> None:
    from speedrun.hub import fetch_fineweb

    fetch_fineweb(options.shards, options.out)
    print(f"{options.out} holds the validation shard and the first {options.shards} training shards.")


def speedrun_parser() -> Parser:
    parser = Parser(prog="speedrun", description="Train the optimization benchmark's GPT, and prepare its data.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("train", help="train under torchrun, on all GPUs")
    data = commands.add_parser("data", help="make or fetch shards").add_subparsers(required=True, metavar="ACTION")

    tokenize = data.add_parser("tokenize", help="turn text into shards")
    tokenize.set_defaults(run=tokenize_command)
    add = tokenize.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help='UTF-8 text, or .jsonl with a "text" field; also .gz, .xz')
    add("--out", required=True, type=Path, metavar="DIR")
    add("--val", nargs="+", action="extend", type=Path, default=[], metavar="FILE", help="default: the last tenth")
    add("--tokenizer", choices=VOCABULARIES, default="gpt2", help="default: %(default)s")

    fetch = data.add_parser("fetch", help="download the benchmark's shards")
    fetch.set_defaults(run=fetch_command)
    fetch.add_argument("shards", type=positive_int, metavar="N", help="training shards, of 200 MB and 190 steps each")
    fetch.add_argument("--out", type=Path, default=FINEWEB_FOLDER, metavar="DIR", help="default: %(default)s")
    return parser


def run_speedrun(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    with brief_errors():
        if arguments[:1] == ["train"]:
            from speedrun.launch import launch_training

            sys.exit(launch_training(arguments[1:]))
        options = speedrun_parser().parse_args(arguments)
        options.run(options)
