"""`./run.sh reproduce … --dry-run`: that command's checks, and then its first launch, on a null H100."""

import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from benchmarks.dry_run import NODE_GPUS, SCRIPT_STEPS, WARM_STEPS, Crashed, Node, passes_of, write_empty_shards
from benchmarks.null_gpu.findings import judge_script, report_text
from speedrun.cli import speedrun_parser
from speedrun.errors import Refusal, brief_errors
from speedrun.experiments.attempt import SCRIPT
from speedrun.experiments.published import check_like_published
from speedrun.experiments.reproduce import Plan, plan_reproduction, tell
from speedrun.experiments.script_needs import needed_device
from speedrun.experiments.tries import ScriptTry


def first_try(plan: Plan, options: Namespace, scratch: Path) -> ScriptTry:
    """As `reproduce` prepares it, but in a scratch folder, and with zeros for FineWeb."""
    data = options.data
    if plan.data and plan.data.is_fineweb and not plan.data.folder.is_absolute():
        write_empty_shards(data := scratch / "shards")
    plan.find_data(data)
    plan.attempt.folder = scratch / "attempt"
    attempt = plan.write(options)
    return ScriptTry.prepare(attempt, attempt.seeds[0])


def main() -> int:
    options = speedrun_parser().parse_args()
    options.seeds, options.nproc_per_node = options.seeds or 1, options.nproc_per_node or NODE_GPUS
    if options.source is None:
        raise Refusal("a dry run needs the LOG or SCRIPT.")
    if options.nproc_per_node > NODE_GPUS:
        raise Refusal(f"the estimates are for one node, of up to {NODE_GPUS} GPUs. Lower --nproc-per-node.")
    plan = plan_reproduction(options, device="cuda")
    if "cpu" in (options.device, needed_device(plan.launch)):
        raise Refusal(
            "a dry run is of the path that GPUs take, and this script would run on a CPU. Leave out --dry-run."
        )
    tell(f"This runs the code of {options.source.name} as you, with no sandbox.")
    own = plan.launch.script.own_settings or {}
    micro_batch, sequences = (plan.launch.known(own.get(name)) for name in ("micro_batch", "batch_sequences"))
    passes = passes_of(options.nproc_per_node, micro_batch or plan.launch.constant("mbs"), sequences)
    with tempfile.TemporaryDirectory(prefix="dry-run-") as scratch:
        first = first_try(plan, options, Path(scratch))
        job = {"path": str(first.folder / SCRIPT), "steps": SCRIPT_STEPS, "passes": passes}
        node = Node(options.nproc_per_node, triton=False, folders={0: first.folder}, variables=first.environment({}))
        try:
            traces = node.run(options.source.name, job | {"arguments": first.program()[1:]})
            report = judge_script(traces, WARM_STEPS, SCRIPT_STEPS)
        except Crashed as crash:
            report = {"faults": [str(crash)]}
        for run in first.runs()[:1]:
            check_like_published(first.attempt, run)
    print(report_text(report, kernels=False))
    return 1 if report["faults"] else 0


if __name__ == "__main__":
    with brief_errors():
        sys.exit(main())
