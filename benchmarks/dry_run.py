"""Run a recipe's script on a null H100, which needs no GPU. It finds crashes, late compiles and host waits, and
estimates the time and the memory. It computes no numbers, so it cannot find wrong ones."""

import json
import os
import re
import sys
import tempfile
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import train_gpt
from benchmarks.null_gpu.findings import REPORT_FORMAT, judge_script, judge_tour, report_text
from benchmarks.null_gpu.launch import null_environment, run_rank
from benchmarks.null_gpu.timeline import Interval, read_trace
from optimizers import RecipeError, TorchOptimizer
from optimizers.checks import kinds_of_step
from optimizers.engine.collectives import assign_shards
from optimizers.stages.covariance import InputCovariance, input_reader
from speedrun.bundle.checks import check_script
from speedrun.bundle.host import Host
from speedrun.bundle.script import write_script
from speedrun.data.shards import (
    FINEWEB_FOLDER,
    FINEWEB_TRAIN_SHARDS,
    HEADER_BYTES,
    SHARD_TOKENS,
    fineweb_names,
    shard_header,
)
from speedrun.disk import write_whole
from speedrun.errors import Refusal, brief_errors
from speedrun.presets import BENCHMARK, NODE_GPUS, PRESETS, check_ranks
from speedrun.recipes import bundled
from speedrun.run.config import Config
from speedrun.run.options import Parser, add_supervision_options, add_trainer_options, add_upstream_option, positive_int
from speedrun.run.preflight import config_elsewhere

SCRIPT_STEPS, WARM_STEPS = 14, 4
MOST_KINDS = 200
SHOWN_LINES = 40  # of the output of a rank that crashed


def dry_run_parser() -> Parser:
    parser = Parser(prog="./run.sh dry-run", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--nproc-per-node", "--nproc_per_node", type=positive_int, default=NODE_GPUS, metavar="N", help="default: 8")
    add("--rank", type=int, nargs="+", metavar="R", help="the ranks to run; default: enough to run every stage")
    add("--triton", action=BooleanOptionalAction, default=True, help="compile the kernels for an H100; default: on")
    add("--kernels", action="store_true", help="list the costliest kernels too")
    add("--json", type=Path, metavar="FILE", help="save the report there")
    add_trainer_options(parser)
    add_supervision_options(parser)  # so that a run's options can be pasted; a dry run stores nothing
    add_upstream_option(parser)
    add("--followed", type=positive_int, metavar="N", help=f"the steps to run with --upstream; default: {SCRIPT_STEPS}")
    add = parser.add_argument_group("in place of a recipe").add_argument
    add("--script", type=Path, metavar="FILE", help=f"run any torchrun script for --steps; default: {SCRIPT_STEPS}")
    about = "its first steps, which are not counted; default: %(default)s"
    add("--warm", type=positive_int, default=WARM_STEPS, metavar="N", help=about)
    return parser


def write_empty_shards(folder: Path) -> None:
    """FineWeb's shards, all zeros. They are sparse files, which take no room."""
    folder.mkdir(parents=True)
    for name in fineweb_names(FINEWEB_TRAIN_SHARDS):
        with (folder / name).open("wb") as shard:
            shard.write(shard_header(SHARD_TOKENS))
            shard.truncate(HEADER_BYTES + 2 * SHARD_TOKENS)


class Crashed(Exception):
    pass


class Node:
    """Each rank runs alone, in a folder of its own."""

    def __init__(self, size: int, triton: bool, folders: dict[int, Path], variables: Mapping[str, str]) -> None:
        self.size, self.folders, self.environment = size, folders, {**variables, **null_environment(triton)}

    @staticmethod
    def in_scratch(options: Namespace, scratch: Path, ranks: list[int]) -> "Node":
        folders = {rank: scratch / f"rank-{rank}" for rank in ranks}
        for folder in folders.values():
            folder.mkdir()
        return Node(options.nproc_per_node, options.triton, folders, os.environ)

    def run(self, what: str, job: dict[str, Any]) -> list[list[Interval]]:
        ranks = ", ".join(map(str, self.folders))
        print(
            f"Dry run of {what} on a null H100, as rank {ranks} of {self.size}. Every figure is an estimate.",
            flush=True,
        )
        print("Compiling takes some minutes the first time.", file=sys.stderr, flush=True)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(pool.map(lambda rank: self.trace_of(rank, job), self.folders))

    def trace_of(self, rank: int, job: dict[str, Any]) -> list[Interval]:
        status = run_rank(job, rank, self.size, self.environment, self.folders[rank])
        if status or os.getenv("TORCH_LOGS"):
            print("\n".join(self.output(rank).splitlines()[-SHOWN_LINES if status else 0 :]), file=sys.stderr)
        if status:
            raise Crashed(f"Rank {rank} crashed with the status {status}, as its output above says.")
        return read_trace(self.folders[rank] / "trace", self.size)

    def about(self) -> dict[str, Any]:
        said = re.search(r"^Attention: (.*)", self.output(next(iter(self.folders))), re.MULTILINE)
        return {"ranks_run": list(self.folders), "attention": said and said[1]}

    def output(self, rank: int) -> str:
        return (self.folders[rank] / "output").read_text(errors="replace")


def telling_ranks(config: Config, ranks: int) -> list[int]:
    """A few ranks that, between them, run every list of stages on every size of matrix.

    A measurement can cost more than the rest of a step, so stacks that have one also differ by their number of inputs.
    """
    with torch.device("meta"):
        model = train_gpt.model_class(config.recipe)(*config.model_sizes)
    layers, parameters = dict(model.named_modules()), dict(model.named_parameters())
    groups = {name: config.recipe.group_of(name) for name in parameters}
    measured = {name: [one for stage in groups[name].stages if (one := stage.measurement())] for name in parameters}
    leaders: dict[object, str] = {}  # as in the engine, layers whose input is measured on every step go with the first
    for name, parameter in parameters.items():
        is_shared = any(isinstance(one, InputCovariance) and one.period == 1 for one in measured[name])
        source = input_reader(layers, name.rpartition(".")[0]) if is_shared else name
        leaders.setdefault((source, groups[name], parameter.shape), name)
    work: dict[int, set[object]] = {rank: set() for rank in range(ranks)}
    for shards in assign_shards({name: parameters[name] for name in leaders.values()}, config.recipe, ranks):
        first = shards[0]
        stages = tuple(
            one.optimizer if isinstance(one, TorchOptimizer) else type(one) for one in groups[first.name].stages
        )
        inputs = len(shards) if measured[first.name] else None
        work[first.owner].add((stages, torch.atleast_2d(first.parameter).shape, inputs))
    chosen, left = [], set().union(*work.values())
    while left:
        chosen.append(max(work, key=lambda rank: len(work[rank] & left)))
        left -= work[chosen[-1]]
    return sorted(chosen)


def tour_recipe(options: Namespace, scratch: Path) -> dict[str, Any]:
    config = config_elsewhere(Namespace(**vars(options) | {"device": "cuda", "log_dir": Path("logs")}))
    check_ranks(config.batch_sequences, options.nproc_per_node)
    if (config := check_script(config).config).departure():
        print(config.departure())
    (script := scratch / "train_gpt.py").write_text(write_script(config), "utf-8")
    kinds, ranks = (
        kinds_of_step(config.recipe, config.steps),
        options.rank or telling_ranks(config, options.nproc_per_node),
    )
    if len(kinds) > MOST_KINDS:
        raise Refusal(
            f"the recipe has {len(kinds)} kinds of step, and a dry run takes up to {MOST_KINDS}. "
            "Each value of a setting in `branches_on` is a graph of its own, so give it only a few."
        )
    node = Node.in_scratch(options, scratch, ranks)
    traces = node.run(config.recipe_name, {"path": str(script), "visits": [kind.steps[0] for kind in kinds]})
    return {"recipe": config.recipe_name} | node.about() | judge_tour(kinds, traces)


def passes_of(ranks: int, micro_batch: int | None, sequences: int | None = None) -> int:
    """The backward passes of one rank in a step. The sizes that are not given are the benchmark's."""
    sizes = PRESETS[BENCHMARK]
    return max(1, (sequences or sizes.batch_sequences) // ranks // (micro_batch or sizes.micro_batch))


def follow_script(options: Namespace, scratch: Path) -> dict[str, Any]:
    steps, ranks = options.steps or SCRIPT_STEPS, options.rank or [0]
    if not options.script.is_file():
        raise Refusal(f"there is no script {options.script}.")
    if steps <= options.warm:
        raise Refusal(f"--steps must be more than --warm, which is {options.warm}.")
    passes = passes_of(options.nproc_per_node, options.micro_batch)
    node = Node.in_scratch(options, scratch, ranks)
    for folder in node.folders.values():
        write_empty_shards(folder / FINEWEB_FOLDER)
    traces = node.run(str(options.script), {"path": str(options.script.resolve()), "steps": steps, "passes": passes})
    return {"script": str(options.script)} | node.about() | judge_script(traces, options.warm, steps)


def follow_in_host(options: Namespace, scratch: Path) -> dict[str, Any]:
    """The script that `bundle --upstream` writes, from its start."""
    (script := scratch / "train_gpt.py").write_text(bundled(options), "utf-8")
    given = {"script": script, "steps": options.followed, "micro_batch": Host(options.upstream).sizes()["micro_batch"]}
    return follow_script(Namespace(**vars(options) | given), scratch) | {
        "script": f"{options.recipe} in upstream's form"
    }


def main() -> int:
    options = dry_run_parser().parse_args()
    if options.device == "cpu":
        raise Refusal("a dry run is of the path that GPUs take. Leave out --device cpu.")
    if options.nproc_per_node > NODE_GPUS:
        raise Refusal(f"the estimates are for one node, of up to {NODE_GPUS} GPUs. Lower --nproc-per-node.")
    if not all(0 <= rank < options.nproc_per_node for rank in options.rank or []):
        raise Refusal(f"--rank must be from 0 to {options.nproc_per_node - 1}.")
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="dry-run-") as scratch:
        try:
            work = follow_script if options.script else follow_in_host if options.upstream else tour_recipe
            report = work(options, Path(scratch))
        except Crashed as crash:
            report = {"faults": [str(crash)]}
    print(report_text(report, options.kernels))
    if options.json:
        about = {"format": REPORT_FORMAT, "ranks": options.nproc_per_node}
        write_whole(options.json, json.dumps(about | report, indent=1) + "\n")
    return 1 if report["faults"] else 0


if __name__ == "__main__":
    with brief_errors(RecipeError):
        sys.exit(main())
