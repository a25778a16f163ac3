"""The trainer's command line."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from speedrun.errors import Refusal
from speedrun.presets import PRESETS

RENDEZVOUS_OPTIONS = ("rdzv_backend", "rdzv_endpoint", "rdzv_id", "node_rank", "master_addr", "master_port")
TORCHRUN_OPTIONS = ("nnodes", *RENDEZVOUS_OPTIONS, "rdzv_conf", "local_addr", "max_restarts", "monitor_interval")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message} (see {self.prog} --help)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A command that has `script_arguments` gets all that follows `--` there."""
        if self.get_default("script_arguments") is None or "--" not in args:
            return super().parse_known_args(args, namespace)
        options, unknown = super().parse_known_args(args[: args.index("--")], namespace)
        options.script_arguments = args[args.index("--") + 1 :]
        return options, unknown


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def seed_int(text: str) -> int:
    # torch's CPU generator keeps 32 bits, so a larger seed would silently repeat a smaller one's run.
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {2**32 - 1}")
    return int(text)


def add_run_options(parser: argparse.ArgumentParser, preset: str | None = None) -> None:
    """The options that shape a run, besides its recipe and seed. A command may fix the `preset`."""
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting; see `speedrun recipes NAME`")
    if preset:
        parser.set_defaults(preset=preset)
    else:
        add("--preset", choices=PRESETS, help="default: track3 on GPUs, tiny on a CPU")
    add("--steps", type=positive_int, metavar="N", help="stretch the recipe to this many steps")
    add("--layers", type=positive_int, metavar="N", help="default: the preset's, as for the next five")
    add("--width", type=positive_int, metavar="N", help="of the model")
    add("--head-dim", type=positive_int, metavar="N", help="the width of one head of attention")
    add("--seq-len", type=positive_int, metavar="N", help="tokens in a sequence")
    add("--batch", type=positive_int, metavar="N", help="sequences in a step, over all ranks")
    add("--val-every", type=positive_int, metavar="N", help="steps between validations")
    add("--data", type=Path, metavar="DIR", help="shards; default: FineWeb; Python's own text for tiny and proxy")
    add("--micro-batch", type=positive_int, metavar="N", help="sequences in a forward pass; default: what fits the GPU")
    add("--device", choices=("cuda", "cpu"), help="default: cuda if the machine has GPUs")
    add("--bf16", action=switch, help="bf16 embedding, activations and iteration; default: on for GPUs")
    add("--compile", action=switch, help="torch.compile the model and the optimizer; default: on for GPUs")
    add("--cudnn-attention", action=switch, help="try cuDNN before FlashAttention; default: if torch prefers it")


def add_ranks_option(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument("--nproc-per-node", "--nproc_per_node", type=positive_int, metavar="N", help=about)


def add_launch_options(parser: argparse.ArgumentParser) -> None:
    add_ranks_option(parser, "ranks on this node; default: all GPUs, or up to 2 on a CPU")
    group = parser.add_argument_group("passed to torchrun")
    for name in TORCHRUN_OPTIONS:
        group.add_argument(*dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]), metavar="X")


def add_trainer_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--recipe", default="contra-soft", metavar="NAME|FILE.py", help="default: %(default)s")
    add("--seed", type=seed_int, metavar="N", help="of the initial weights; default: a new one, which is logged")
    add("--log-dir", type=Path, default=Path("logs"), metavar="DIR", help="default: %(default)s")
    add_run_options(parser)


def add_upstream_option(parser: argparse.ArgumentParser) -> None:
    about = "your clone of modded-nanogpt: the script is then its baseline, with this recipe's optimizer"
    parser.add_argument("--upstream", type=Path, metavar="DIR", help=about)


def add_watching_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--matrices", action="store_true", help="note each matrix's update and spectrum at validations, beside the log")
    add("--wandb", action="store_true", help="log to Weights & Biases too")
    add("--wandb-matrices", action="store_true", help="--wandb and --matrices")


def watching(options: argparse.Namespace) -> list[str]:
    """Those of these options that are given."""
    return [f"--{name.replace('_', '-')}" for name in ("matrices", "wandb", "wandb_matrices") if getattr(options, name)]


def add_supervision_options(parser: argparse.ArgumentParser) -> None:
    """What surrounds a run and is no part of its script."""
    add = parser.add_argument
    add("--checkpoint-dir", type=Path, metavar="DIR", help="save there regularly, on SIGTERM or Ctrl-C, and at the end")
    add("--checkpoint-every", type=positive_int, metavar="N", help="steps; default: a tenth of the run")
    about = "also save checkpoints at these steps, and never remove them"
    add("--keep-at", type=positive_int, nargs="+", action="extend", default=[], metavar="STEP", help=about)
    about = "fork: start from another run's checkpoint, with this recipe"
    add("--from", dest="fork_from", type=Path, metavar="CHECKPOINT", help=about)
    add("--resume", action="store_true", help="go on from the last checkpoint in DIR, if there is one")
    add("--save-weights", type=Path, metavar="FILE", help="the final weights; default: weights.pt in DIR")
    add_watching_options(parser)
    add("--trial", type=positive_int, help=argparse.SUPPRESS)  # how `doctor` starts the trainer


def add_sample_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", type=Path, metavar="FILE|DIR", help="of --save-weights, or the --checkpoint-dir of a finished run")
    add("--prompt", default="", metavar="TEXT")
    add("--tokens", type=positive_int, default=200, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.8, metavar="T", help="0 takes the likeliest; default: %(default)s")
    add("--seed", type=seed_int, metavar="N", help="default: a new one")


def trainer_parser(prog: str) -> Parser:
    parser = Parser(prog=prog, description="Train the benchmark's GPT with a recipe.", allow_abbrev=False)
    add_trainer_options(parser)
    add_supervision_options(parser)
    return parser
