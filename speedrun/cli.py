"""The `speedrun` command line. Only the commands that need torch load it."""

import gc
import importlib
import math
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from speedrun.data.shards import FINEWEB_FOLDER, FINEWEB_TRAIN_SHARDS, TEXT_FORMATS, VOCABULARIES
from speedrun.errors import brief_errors
from speedrun.logs.rules import LOSS_PER_STEP, TARGET
from speedrun.presets import PROXY
from speedrun.run.options import (
    Parser,
    add_launch_options,
    add_ranks_option,
    add_run_options,
    add_sample_options,
    add_supervision_options,
    add_trainer_options,
    add_upstream_option,
    add_watching_options,
    positive_int,
    seed_int,
)

MOST_SEEDS, MOST_TRIALS = 1000, 500
PICTURES = "methods, iterates, sums, fit, shares"


def finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ArgumentTypeError(f"{text!r} is not a finite number")
    return number


def positive_float(text: str) -> float:
    if (number := finite_float(text)) <= 0:
        raise ArgumentTypeError(f"{text!r} is not above 0")
    return number


def trial_count(text: str) -> int:
    if (count := positive_int(text)) > MOST_TRIALS:
        raise ArgumentTypeError(f"a search takes at most {MOST_TRIALS} trials")
    return count


def seed_count(text: str) -> int:
    if (count := positive_int(text)) > MOST_SEEDS:
        raise ArgumentTypeError(f"it is the number of runs, at most {MOST_SEEDS}; --first-seed says where they start")
    return count


def add_seed_options(parser: ArgumentParser, seeds_required: bool) -> None:
    add = parser.add_argument
    add(
        "--seeds",
        type=seed_count,
        required=seeds_required,
        metavar="N",
        help="the number of runs; it can be raised later",
    )
    add("--out", type=Path, required=True, metavar="DIR")
    add("--first-seed", type=seed_int, metavar="N", help="default: 0")
    add("--retry-crashed", action="store_true", help="run again the seeds that crashed or lost their logs")


def add_options_of_runs(parser: ArgumentParser) -> None:
    add_ranks_option(parser, "ranks of one run; default: all GPUs for track3, one GPU otherwise, or up to 2 on a CPU")
    about = "send the runs to Slurm, with these options of sbatch; parallel=N is how many may run at once"
    parser.add_argument("--slurm", nargs="*", action="extend", metavar="NAME=VALUE", help=about)
    add_run_options(parser)
    add_watching_options(parser)


def add_attempt_options(parser: ArgumentParser, seeds_required: bool) -> None:
    add_seed_options(parser, seeds_required)
    add_options_of_runs(parser)


def add_search_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE")
    about = "such as 'hidden.lr=log(0.01,0.1)'; also uniform(A,B), int(A,B), choice(A,B,…) and KEY*=…"
    add("--space", nargs="+", action="extend", required=True, metavar="KEY=RANGE", help=about)
    add("--trials", type=trial_count, required=True, metavar="N", help="runs of one seed; it can be raised later")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--confirm", type=positive_int, default=3, metavar="N", help="how many of the best; default: %(default)s")
    add("--seeds", type=seed_count, default=4, metavar="N", help="fresh ones for each of those; default: %(default)s")
    add("--first-seed", type=seed_int, metavar="N", help="of the trials; the fresh ones follow it; default: 0")
    add("--fork-at", type=positive_int, metavar="STEP", help="start every trial from the baseline's run at this step")
    about = f"what a step is worth, if the space changes their number; default on the benchmark: {LOSS_PER_STEP:g}"
    add("--loss-per-step", type=positive_float, metavar="X", help=about)
    add("--retry-crashed", action="store_true", help="run again what has crashed")
    add("--json", action="store_true")
    add_options_of_runs(parser)


def add_screen_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="your file, or a built-in recipe; --set changes it, and not the baseline")
    about = "the baseline, also as 'RECIPE KEY=VALUE …'; default: the recipe that the idea builds on, or muon"
    add("--against", metavar="RECIPE", help=about)
    add("--seeds", type=seed_count, default=4, metavar="N", help="runs of each; default: %(default)s")
    add("--first-seed", type=seed_int, metavar="N", help="default: 0")
    add("--out", type=Path, default=Path("runs/screen"), metavar="DIR", help="default: %(default)s")
    add("--retry-crashed", action="store_true", help="run again what has crashed")
    add("--json", action="store_true")
    add_run_options(parser, PROXY)
    parser.set_defaults(slurm=None, nproc_per_node=1)


def add_reproduce_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = "What follows `--` goes to the script, as in `-- --seed {seed}`."
    parser.set_defaults(script_arguments=[])
    add("source", nargs="?", type=Path, metavar="LOG|SCRIPT", help="with none, go on with the script that is in --out")
    add_seed_options(parser, seeds_required=False)
    add_ranks_option(parser, "ranks of one run; default: all GPUs, or up to 2 on a CPU")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("--env", action="append", default=[], metavar="NAME=VALUE", help="for the script; {seed} is each run's seed")
    add("--published", type=Path, metavar="PATH", help="logs to compare with; default: LOG and its like", **several)
    add("--step", type=positive_int, metavar="S", help="the step to compare; default: the published result's")
    add("--field", metavar="F", help="the loss to compare; default: the published result's")
    add("--data", type=Path, metavar="DIR", help="the shards; default: where the script looks, or FineWeb is fetched")
    add("--modules", type=Path, metavar="DIR", help="a folder with modules that the script imports")
    add("--device", choices=("cuda", "cpu"), help="for a script that runs on both; default: cuda if there are GPUs")
    add("--allow-differences", action="store_true", help="go on although the settings are not the published ones")
    add("--dry-run", action="store_true", help="with ./run.sh: start the script on a null H100, and write nothing")


def add_training_commands(command: Callable[..., ArgumentParser]) -> None:
    train = command("train", "run.launcher.launch_training", "train under torchrun, on all GPUs")
    train.epilog = "`./run.sh help` and `speedrun --help` list the other commands."
    doctor = command("doctor", "run.doctor.doctor", "check this machine for a run, and estimate the run's time")
    for parser in (train, doctor):
        add_trainer_options(parser)
        add_supervision_options(parser)
        add_launch_options(parser)
    add_sample_options(command("sample", "run.launcher.sample", "print text from a run's final weights"))

    add = command("recipes", "recipes.recipes", "list the recipes, or one recipe's stages and keys").add_argument
    add("name", nargs="?", metavar="NAME|FILE.py")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="show the recipe after this change")

    add = command("spectrum", "spectrum.spectrum", "draw what a method does to singular values").add_argument
    add("what", nargs="?", default="methods", metavar="WHAT", help=f"{PICTURES}, or a recipe; default: methods")
    add("--recipe", metavar="NAME|FILE.py", help="the same as a recipe for WHAT")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change a setting of the recipe")
    add("--power", type=finite_float, metavar="P", help="of Soft-Muon and HTMuon; default: 0.1, or several for fit")
    add("--contra", type=finite_float, metavar="C", help="default: 0.25, or several for shares")
    add("--out", "-o", type=Path, default=Path("spectrum.png"), metavar="FILE", help="default: %(default)s")

    bundle = command("bundle", "recipes.bundle", "write a run as one script; by default, of the benchmark on GPUs")
    bundle.add_argument("name", nargs="?", metavar="RECIPE", help="the same as --recipe")
    bundle.add_argument("--out", "-o", type=Path, metavar="FILE", help="default: print it")
    add_upstream_option(bundle)
    add_trainer_options(bundle)
    bundle.set_defaults(seed=0)

    about = "try an idea on a CPU beside a baseline, and say whether it is better"
    add_screen_options(command("screen", "experiments.screen.screen", about))

    attempt = command("attempt", "experiments.commands.attempt", "freeze a script and run it over planned seeds")
    attempt.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="with none, go on with the script that is in --out"
    )
    add_upstream_option(attempt)
    add_attempt_options(attempt, seeds_required=False)

    sweep = command("sweep", "experiments.commands.sweep", "rank variants of a recipe over shared seeds")
    add = sweep.add_argument
    add("recipes", nargs="+", metavar="RECIPE", help="or 'RECIPE KEY=VALUE …'; the first is the baseline")
    add("--grid", action="append", default=[], metavar="KEY=A,B,…", help="an axis of the grid; also KEY*=A,B,…")
    add("--ablate", nargs="*", metavar="STAGE", help="leave out each in turn; default: the hidden matrices' stages")
    add("--fork-at", type=positive_int, metavar="STEP", help="start every variant from the baseline's run at this step")
    add("--json", action="store_true")
    add_attempt_options(sweep, seeds_required=True)

    add_search_options(command("search", "experiments.search.search", "search for better settings, and confirm them"))

    about = "run a record's own script over planned seeds, and compare with its logs; this runs the given code"
    add_reproduce_options(command("reproduce", "experiments.reproduce.reproduce", about))


def add_log_commands(command: Callable[..., ArgumentParser]) -> None:
    command("extract", "experiments.judging.extract", "print the script at the head of a log").add_argument(
        "log", type=Path
    )

    add = command(
        "verify", "experiments.judging.verify", "test logs against the rule: 0 passes, 1 does not, 2 refused"
    ).add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="logs, or folders of them")
    add("--step", type=positive_int, metavar="S", help="default: the logs' scored step, or the last that all runs have")
    add("--field", metavar="F", help="default: val_loss, or the one that a reproduction is scored on")
    add("--target", type=finite_float, default=TARGET, metavar="L", help="default: %(default)s")
    add("--track", type=int, choices=(1, 3), help="whose test; default: 1 for logs with times in ms")
    add("--json", action="store_true")

    add = command("compare", "experiments.judging.compare", "test whether one result beats another").add_argument
    for side in ("new", "old"):
        add(side, type=Path, metavar=side.upper(), help="a log, or a folder of them")
        add(f"--{side}-step", type=positive_int, metavar="S", help="default: as for verify")
        add(f"--{side}-field", metavar="F")
    add("--field", metavar="F", help="for each result that has it; default: as for verify")
    add("--json", action="store_true")

    add = command(
        "rank", "experiments.judging.rank_attempts", "rank attempts of the same seeds, as a sweep does"
    ).add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="the first is the baseline")
    add("--json", action="store_true")

    add = command("plot", "experiments.judging.plot", "draw the loss of some results").add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="logs, or folders of them")
    add(
        "--out",
        "-o",
        type=Path,
        default=Path("plot.png"),
        metavar="FILE",
        help=".png, .svg or .pdf; default: %(default)s",
    )
    add("--x", choices=("steps", "time"), default="steps")
    add("--label", action="append", default=[], metavar="TEXT", help="one for each curve")
    add("--field", default="val_loss", metavar="F", help="default: %(default)s")
    add("--target", type=finite_float, default=TARGET, metavar="L", help="default: %(default)s")

    add = command(
        "submit", "experiments.judging.submit", "check an attempt, and write its record for a pull request"
    ).add_argument
    add("folder", type=Path, metavar="DIR")
    add("--name", required=True)
    add("--description", default="", metavar="TEXT", help="default: the name")
    add("--author", action="append", default=[], metavar="@HANDLE")
    add("--number", type=positive_int, metavar="N", help="of the table's row; default in a clone: the next")
    add("--against", metavar="ROW|PATH", help="compare with a record: its number in the clone's table, or its logs")
    add("--upstream", type=Path, metavar="DIR", help="the clone to write into; default: that of `attempt --upstream`")
    add("--step", type=positive_int, metavar="S", help="default: the recipe's scored step")
    add("--not-benchmark", action="store_true", help="save a result that is not on the benchmark, labelled as such")
    add("--records", type=Path, metavar="DIR", help="default: records, here or in the clone")


def add_data_commands(command: Callable[..., ArgumentParser]) -> None:
    add = command("tokenize", "data.tokenizing.tokenize", "turn text into shards").add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="text, JSON Lines, CSV or Parquet; also .gz, .xz, .bz2")
    add("--out", required=True, type=Path, metavar="DIR")
    add("--val", nargs="+", action="extend", type=Path, default=[], metavar="FILE", help="default: the last tenth")
    add("--tokenizer", choices=VOCABULARIES, default="gpt2", help="default: %(default)s")
    add("--format", choices=TEXT_FORMATS, help="of all the files; default: what each one's name and first bytes show")
    add("--field", metavar="NAME", help="the key or the column that holds the text; default: text")
    add("--allow-overlap", action="store_true", help="go on although the validation text is in the training text")

    add = command("fetch", "data.fetching.fetch", "download the benchmark's shards").add_argument
    about = "training shards, of 200 MB and 190 steps each; default: all %(default)s"
    add("shards", nargs="?", type=positive_int, default=FINEWEB_TRAIN_SHARDS, metavar="N", help=about)
    add("--out", type=Path, default=FINEWEB_FOLDER, metavar="DIR", help="default: %(default)s")


def subcommands(parser: ArgumentParser) -> Callable[..., ArgumentParser]:
    """A function that adds a command, given its name, the path of its function in this package, and its summary."""
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: str, about: str) -> ArgumentParser:
        added = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        added.set_defaults(function=function)
        return added

    return command


def speedrun_parser() -> Parser:
    parser = Parser(prog="speedrun", description="From an idea for an optimizer to a record on the benchmark.")
    parser.epilog = "In a clone, ./run.sh also has `dry-run`, `test`, `bench` and `gpu-report`."
    add_training_commands(command := subcommands(parser))
    add_log_commands(command)
    add_data_commands(subcommands(command("data", "", "make or fetch shards")))
    return parser


def load_command(path: str) -> Callable[..., int | None]:
    """A quarter of the time that importing torch takes would go to collecting garbage that it does not make."""
    module, _, name = f"speedrun.{path}".rpartition(".")
    if module not in sys.modules:
        gc.disable()
        importlib.import_module(module)
        gc.freeze()
        gc.enable()
    return getattr(sys.modules[module], name)


def run_speedrun(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with brief_errors():
        options = speedrun_parser().parse_args(arguments)
        options.arguments = arguments[1:]
        function = load_command(options.function)
        # Only the commands that have loaded the optimizers can meet a bad recipe.
        with brief_errors(*[sys.modules["optimizers"].RecipeError] if "optimizers" in sys.modules else []):
            sys.exit(function(options) or 0)
