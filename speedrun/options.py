"""The trainer's command line."""

import argparse
from pathlib import Path
from typing import NoReturn

from speedrun.presets import PRESETS
from speedrun.refusal import Refusal


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message} (see {self.prog} --help)")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def seed_int(text: str) -> int:
    # torch's CPU generator keeps 32 bits, so a larger seed would silently repeat a smaller one's run.
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {2**32 - 1}")
    return int(text)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """The options that shape a run, besides its recipe and seed."""
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting; see `speedrun recipes NAME`")
    add("--preset", choices=PRESETS, help="default: track3 on GPUs, tiny on a CPU")
    add("--steps", type=positive_int, metavar="N", help="stretch the recipe to this many steps")
    add("--data", type=Path, metavar="DIR", help="shards; default: data/fineweb10B, or Python's own text for tiny")
    add("--micro-batch", type=positive_int, metavar="N", help="sequences in a forward pass; lower it to save memory")
    add("--device", choices=("cuda", "cpu"), help="default: cuda if the machine has GPUs")
    add("--bf16", action=switch, help="bf16 embedding, activations and iteration; default: on for GPUs")
    add("--compile", action=switch, help="torch.compile the model and the optimizer; default: on for GPUs")
    add("--cudnn-attention", action="store_true", help="in place of FlashAttention; see if gpu-report finds it faster")


def add_ranks_option(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument("--nproc-per-node", "--nproc_per_node", type=positive_int, metavar="N", help=about)


def add_trainer_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--recipe", default="contra-soft", metavar="NAME|FILE.py", help="default: %(default)s")
    add("--seed", type=seed_int, metavar="N", help="of the initial weights; default: a new one, which is logged")
    add("--log-dir", type=Path, default=Path("logs"), metavar="DIR", help="default: %(default)s")
    add_run_options(parser)


def trainer_parser(prog: str) -> Parser:
    parser = Parser(prog=prog, description="Train the benchmark's GPT with a recipe.", allow_abbrev=False)
    add_trainer_options(parser)
    return parser
