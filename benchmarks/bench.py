"""Our trainer beside a plain one: times on this machine, and counts for the benchmark on 1, 8 and 64 ranks."""

import json
import os
import subprocess
import sys
from argparse import BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from benchmarks.contenders import BASELINE_RECIPES, VOCABULARY, made_up_config
from benchmarks.counts import count_all
from benchmarks.tables import count_lines, hardware, timing_lines
from benchmarks.timing import TIMED, time_one
from optimizers.engine.collectives import rank, world_size
from speedrun.errors import brief_errors
from speedrun.presets import check_ranks
from speedrun.run.config import Config
from speedrun.run.machine import check_compiler, choose_device, gpu_limits_explained, rank_environment, usual_ranks
from speedrun.run.monitor import process_group
from speedrun.run.options import Parser, add_ranks_option, positive_int
from speedrun.run.preflight import usual_preset


def bench_parser() -> Parser:
    parser = Parser(prog="./run.sh bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--recipes", nargs="+", choices=TIMED, default=TIMED, help="default: all")
    add("--only", choices=("times", "counts"))
    add("--preset", choices=VOCABULARY, help="of the times; default: track3 on GPUs, tiny on a CPU")
    add("--rounds", type=positive_int, default=5, metavar="N", help="default: %(default)s")
    add("--micro-batch", type=positive_int, metavar="N", help="of both; lower it if memory runs out")
    add("--compile", action=BooleanOptionalAction, help="both; default: on for GPUs")
    add("--device", choices=("cuda", "cpu"))
    add("--json", type=Path, default=Path("bench.json"), metavar="FILE", help="default: %(default)s")
    add_ranks_option(parser, "default: all GPUs, or up to 2 on a CPU")
    return parser


def config_of(options: Namespace, recipe: str, device: str) -> Config:
    compiled = device == "cuda" if options.compile is None else options.compile
    changes = {"micro_batch": options.micro_batch} if options.micro_batch else {}
    return made_up_config(recipe, options.preset or usual_preset(device), device, compiled, **changes)


def note(options: Namespace, section: str, key: str, found: Any, lines: list[str]) -> None:
    """Each figure is saved as soon as it is known."""
    if rank() == 0:
        saved = json.loads(options.json.read_text())
        saved[section][key] = found
        options.json.write_text(json.dumps(saved, indent=1) + "\n")
        print("\n".join(lines), flush=True)


def time_on_this_rank(options: Namespace, kind: str) -> None:
    with gpu_limits_explained(kind), process_group(kind) as device:
        config = config_of(options, "muon", kind)
        setting = f"{config.preset}, {world_size()} ranks, compiled={config.compiled}, bf16={config.bf16}"
        note(options, "times", "on", f"{hardware(device)}; {setting}", [f"Times on {hardware(device)}; {setting}"])
        for recipe in options.recipes:
            found = time_one(recipe, lambda name: config_of(options, name, kind), device, options.rounds)
            note(options, "times", recipe, found, timing_lines(recipe, found))


def main() -> int:
    options = bench_parser().parse_args()
    device = choose_device(options.device)
    if "RANK" in os.environ:
        time_on_this_rank(options, device)
        return 0
    ranks, config, status = options.nproc_per_node or usual_ranks(device), config_of(options, "muon", device), 0
    check_ranks(config.batch_sequences, ranks)
    if config.compiled:
        check_compiler(device)
    options.json.write_text(json.dumps({"format": 1, "times": {}, "counts": {}}))
    if options.only != "counts":
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        command = [*launcher, "-m", "benchmarks.bench", *sys.argv[1:]]
        status = subprocess.run(command, env=os.environ | rank_environment(device, ranks), check=False).returncode
    if options.only != "times":
        print("\nCounts, not times: one rank's step of the benchmark, in a GPU's dtypes")
        for recipe in (recipe for recipe in options.recipes if recipe.removesuffix("-late") in BASELINE_RECIPES):
            found = count_all(recipe, [1, 8, 64])
            note(options, "counts", recipe, found, count_lines(recipe, found))
    print(f"Wrote {options.json}")
    return status


if __name__ == "__main__":
    with brief_errors():
        sys.exit(main())
