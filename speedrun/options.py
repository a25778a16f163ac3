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


def trainer_parser(prog: str) -> Parser:
    parser = Parser(prog=prog, description="Train the benchmark's GPT with a recipe.", allow_abbrev=False)
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--recipe", default="contra-soft", metavar="NAME|FILE.py", help="default: %(default)s")
    add("--preset", choices=PRESETS, help="default: track3 on GPUs, tiny on a CPU")
    add("--steps", type=positive_int, metavar="N", help="stretch the recipe to this many steps")
    add("--seed", type=seed_int, metavar="N", help="of the initial weights; default: a new one, which is logged")
    add("--data", type=Path, metavar="DIR", help="shards; default: data/fineweb10B, or Python's own text for tiny")
    add("--log-dir", type=Path, default=Path("logs"), metavar="DIR", help="default: %(default)s")
    add("--micro-batch", type=positive_int, metavar="N", help="sequences in a forward pass; lower it to save memory")
    add("--device", choices=("cuda", "cpu"), help="default: cuda if the machine has GPUs")
    add("--bf16", action=switch, help="bf16 embedding, activations and iteration; default: on for GPUs")
    add("--compile", action=switch, help="torch.compile the model and the optimizer; default: on for GPUs")
    return parser
