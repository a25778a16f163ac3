"""Check and time every fast path on one GPU, with no network. Attach the folder that it writes to a bug report.

It needs only torch and numpy: `python -m benchmarks.gpu_report`, in a clone. With no GPU it takes a toy form.
"""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.contenders import BASELINE_RECIPES
from benchmarks.null_gpu.device import switch_on
from benchmarks.null_gpu.launch import null_environment
from benchmarks.report.accuracy import check_classes, check_iteration, check_model, check_roots, check_update
from benchmarks.report.one_rank import time_ranks
from benchmarks.report.prices import check_prices
from benchmarks.report.running import check_attention, check_training, check_waits, profile, time_recipe
from benchmarks.report.setting import Bench
from benchmarks.tables import hardware
from benchmarks.timing import TIMED
from optimizers import RECIPE_NAMES
from speedrun.errors import Refusal, brief_errors
from speedrun.presets import BENCHMARK
from speedrun.run.machine import check_compiler, choose_device
from speedrun.run.options import Parser, positive_int

LEAST_PART_S = 5
BUDGET_S, NULL_BUDGET_S = 560, 7200
# The first three compile nothing. After them, parts that share graphs stand together.
FIRST_PARTS = (
    "uncompiled", "cudnn", "waits", "model", "train-muon", "update-muon", "time-muon", "profile", "iteration",
    "train-contra-soft", "update-contra-soft", "time-contra-soft", "train-newton", "time-newton",
    "train-soap-muon", "update-soap-muon", "time-soap-muon",
    "train-frontier", "update-frontier", "time-frontier-late", "time-frontier", "classes",
    "roots", "train-toner", "train-soap-toner", "prices",
)  # fmt: skip


def list_parts() -> dict[str, Callable[[Bench], Iterator[str]]]:
    """In the order in which they run."""
    parts: dict[str, Callable[[Bench], Iterator[str]]] = {
        "uncompiled": partial(check_training, recipe="contra-soft", may_compile=False),
        "cudnn": check_attention,
        "waits": check_waits,
        "model": check_model,
        "profile": profile,
        "iteration": check_iteration,
        "roots": check_roots,
        "classes": check_classes,
        "prices": check_prices,
    }
    parts |= {f"train-{name}": partial(check_training, recipe=name) for name in RECIPE_NAMES}
    parts |= {f"update-{name}": partial(check_update, recipe=name) for name in BASELINE_RECIPES}
    parts |= {f"time-{name}": partial(time_recipe, name=name) for name in TIMED}
    parts |= {f"rank-{name}": partial(time_ranks, recipe=name) for name in (*BASELINE_RECIPES, "soap-toner")}
    return {name: parts[name] for name in FIRST_PARTS} | parts


def report_parser() -> Parser:
    parser = Parser(prog="./run.sh gpu-report", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--only", nargs="+", default=["*"], metavar="PART", help=f"names or patterns of: {', '.join(list_parts())}")
    add("--budget", type=positive_int, metavar="SECONDS", help=f"default: {BUDGET_S}")
    add("--out", type=Path, default=Path("gpu-report"), metavar="DIR", help="default: %(default)s")
    add("--micro-batch", type=positive_int, metavar="N", help="lower it on a GPU with under 80 GB")
    add("--compile", action=BooleanOptionalAction, help="default: on for a GPU")
    add("--device", choices=("cuda", "cpu"))
    add("--null-gpu", action="store_true", help="run the parts on the null GPU: no number is checked or reported")
    return parser


def run_part(name: str, options: Namespace, scratch: Path) -> None:
    """In a process of its own, with a process group of one rank. Its result is saved after each line."""
    os.setsid()  # so that the compiler's workers end with it
    on_gpu = options.device == "cuda"
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    bench = Bench(device, BENCHMARK if on_gpu else "toy", options.compile, options.micro_batch, not options.null_gpu)
    result: dict[str, Any] = {"status": "stopped", "on": hardware(device), "lines": [], "figures": bench.figures}
    if options.null_gpu:
        switch_on(Path(os.devnull), rank=0, ranks=1)
        result |= {"on": f"the null GPU, where no number is checked; torch {torch.__version__}", "figures": {}}

    def save(line: str = "") -> None:
        result["lines"] += line.splitlines()
        (scratch / "next").write_text(json.dumps(result))
        (scratch / "next").replace(scratch / "result")

    try:
        if on_gpu:
            torch.cuda.set_device(device)
        place: dict[str, Any] = {"init_method": f"file://{scratch / 'store'}", "rank": 0, "world_size": 1}
        dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None, **place)
        for line in list_parts()[name](bench):
            save(line if bench.has_numbers else "")
        result["status"] = "passed"
        save()
    except (Exception, Refusal) as error:
        result["status"] = "FAILED"
        save(str(error) if isinstance(error, AssertionError) and error.args else traceback.format_exc(limit=-12))
    os._exit(0)


def supervise(name: str, options: Namespace, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        process = multiprocessing.get_context("forkserver").Process(
            target=run_part, args=(name, options, Path(scratch))
        )
        started = time.monotonic()
        process.start()
        try:
            process.join(seconds)
            status = process.exitcode
        finally:
            process.kill()
            assert process.pid is not None
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        saved = Path(scratch, "result")
        result = json.loads(saved.read_text()) if saved.exists() else {"lines": []}
    if result.get("status", "stopped") == "stopped":
        result["status"] = "out of time" if status is None else "FAILED"
        result["lines"] += [] if status is None else [f"its process ended with the status {status}"]
    return result | {"seconds": round(time.monotonic() - started, 1)}


def part_text(name: str, result: dict[str, Any]) -> str:
    return "\n".join(
        [f"{name}: {result['status']} ({result['seconds']} s)", *(f"  {line}" for line in result["lines"])]
    )


def main() -> int:
    deadline, options = time.monotonic(), report_parser().parse_args()
    options.budget = options.budget or (NULL_BUDGET_S if options.null_gpu else BUDGET_S)
    deadline += options.budget
    for pattern in options.only:
        if not any(fnmatchcase(name, pattern) for name in list_parts()):
            raise Refusal(f"no part is named {pattern}. The parts are {', '.join(list_parts())}.")
    names = [name for name in list_parts() if any(fnmatchcase(name, pattern) for pattern in options.only)]
    if options.null_gpu:
        names = [name for name in names if name != "classes"]  # they would stop at flags that are made up
        os.environ.update(null_environment(triton=False))  # for the processes of the parts
    options.device = "cuda" if options.null_gpu else choose_device(options.device)
    options.compile = options.device == "cuda" if options.compile is None else options.compile
    if options.compile:
        check_compiler(options.device)
    options.out.mkdir(parents=True, exist_ok=True)
    multiprocessing.set_forkserver_preload(["benchmarks.report.accuracy", "benchmarks.report.running"])
    results: dict[str, Any] = {}
    for name in names:
        if (left := deadline - time.monotonic()) < LEAST_PART_S:
            break
        # A part that hangs must leave time for the others.
        results[name] = supervise(name, options, left if name == names[-1] else min(left, options.budget / 2))
        print(part_text(name, results[name]), flush=True)
        unrun = [other for other in names if results.get(other, {}).get("status") not in ("passed", "FAILED")]
        on = next((result["on"] for result in results.values() if "on" in result), options.device)
        text = [f"On {on}; compiled={options.compile}", *(part_text(*pair) for pair in results.items())]
        (options.out / "report.txt").write_text("\n".join([*text, f"Not run: {' '.join(unrun) or 'none'}\n"]), "utf-8")
        (options.out / "report.json").write_text(
            json.dumps({"format": 1, "parts": results, "not_run": unrun}, indent=1)
        )
    failed = [name for name, result in results.items() if result["status"] == "FAILED"]
    unrun = [name for name in names if name not in failed and results.get(name, {}).get("status") != "passed"]
    print(f"{len(names) - len(failed) - len(unrun)} passed; failed: {', '.join(failed) or 'none'}. See {options.out}")
    if unrun:
        print(f"The budget ran out. Compilation is cached, so go on with: --out OTHER --only {' '.join(unrun)}")
    return 1 if failed or not results else 0


if __name__ == "__main__":
    with brief_errors():
        sys.exit(main())
