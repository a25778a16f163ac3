"""The command `screen`: an idea beside its baseline on the proxy, with a verdict in plain words."""

import ast
import math
import shlex
import sys
from argparse import Namespace
from contextlib import ExitStack
from typing import Any

from optimizers import RECIPE_NAMES
from speedrun.bundle.checks import one_examiner
from speedrun.bundle.optimizer import module_of
from speedrun.disk import locked
from speedrun.errors import Refusal
from speedrun.experiments.attempt import Attempt, slug
from speedrun.experiments.calibration import read_calibration, track_record
from speedrun.experiments.commands import RUNNING, given_run_options, run_to_the_end, tell_failures, variant_config
from speedrun.experiments.freezing import Draft, describe, freeze
from speedrun.experiments.runner import scored_loss
from speedrun.experiments.sweep import read_variant, with_interval
from speedrun.logs import rules
from speedrun.logs.reports import as_json, printable
from speedrun.logs.result import MANIFEST
from speedrun.run.config import Config

USUAL_BASELINE = "muon"


def built_on(idea: Config) -> str:
    """The built-in recipe that the idea changes, or that its file loads. With none or several, the usual one."""
    if idea.recipe_file is None:
        name, *changes = idea.recipe_name.split()
        return name if changes else USUAL_BASELINE
    by_module, found = {module_of(name): name for name in RECIPE_NAMES}, set[Any]()
    for node in (node for module in idea.recipe_file.modules.values() for node in ast.walk(module.tree)):
        if isinstance(node, ast.ImportFrom):
            modules = (node.module if one.name == "RECIPE" else f"{node.module}.{one.name}" for one in node.names)
            found |= {by_module.get(str(module)) for module in modules}
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("load_recipe"):
            found |= {one.value for one in node.args if isinstance(one, ast.Constant)}
    found &= set(RECIPE_NAMES)
    return found.pop() if len(found) == 1 else USUAL_BASELINE


def draft_of(config: Config, options: Namespace) -> Draft:
    """Its folder is named after its script. So a baseline runs once for all ideas, and an edited idea runs afresh."""
    draft = describe(config, options.out, ranks=1)
    first = f"-from-{options.first_seed}" if options.first_seed else ""
    draft.attempt.folder /= f"{slug(config.recipe_name)}-{draft.attempt.fingerprint[:10]}{first}"
    return draft


def with_seeds(draft: Draft, least: int, first: int | None) -> Attempt:
    """Seeds that were planned earlier stay, so that no result can be picked from them."""
    folder = draft.attempt.folder
    planned = len(Attempt.open(folder).seeds) if (folder / MANIFEST).exists() else 0
    return freeze(draft, max(least, planned), first)


def judged(idea: Attempt, baseline: Attempt) -> dict[str, Any]:
    new, old = ([scored_loss(one, seed) or math.inf for seed in idea.seeds] for one in (idea, baseline))
    difference, interval = rules.paired_difference(new, old)
    if "crashed" in idea.outcomes.values() or not all(map(math.isfinite, old)):
        verdict = "failed"
    else:
        verdict = "diverged" if interval is None else rules.judge(difference, interval)
    return {
        "idea": idea.recipe, "baseline": baseline.recipe, "verdict": verdict, "step": idea.scored_step,
        "difference": difference, "interval": interval, "seeds": idea.seeds, "losses": new, "baseline_losses": old,
        "track_record": None if interval is None else track_record(read_calibration(), difference)._asdict(),
        "folder": str(idea.folder), "baseline_folder": str(baseline.folder),
    }  # fmt: skip


def track_record_text(low: float, high: float, right: int, pairs: int) -> str:
    size = f"under {high:g}" if not low else f"over {low:g}" if math.isinf(high) else f"of {low:g} to {high:g}"
    return (
        f"With a gap {size}, the proxy put {right} of {pairs} pairs of published recipes "
        f"({right / pairs:.0%}) in the benchmark's order. A coin gets 50%."
    )


def verdict_lines(result: dict[str, Any], other_options: list[str]) -> list[str]:
    idea, baseline, verdict, count = result["idea"], result["baseline"], result["verdict"], len(result["seeds"])
    if verdict == "failed":
        return ["There is no verdict, because a run has crashed or the baseline has diverged."]
    if verdict == "diverged":
        diverged = sum(not math.isfinite(loss) for loss in result["losses"])
        return [f"Worse: {idea} diverged in {diverged} of {count} runs, and {baseline} in none."]
    new, old = rules.mean(result["losses"]), rules.mean(result["baseline_losses"])
    difference = with_interval(result["difference"], result["interval"], 4)
    lines = [
        f"Unclear: the proxy cannot tell {idea} from {baseline} with {count} seeds."
        if verdict == "unclear"
        else f"{verdict.capitalize()}: on the proxy, {idea} is {verdict} than {baseline}.",
        f"Its loss is {new:.4f} against {old:.4f}. The difference is {difference} (95%, {count} paired seeds).",
        track_record_text(**result["track_record"]),
    ]
    if other_options:
        lines.append(f"That was measured without {shlex.join(other_options)}.")
    return lines


def next_step(result: dict[str, Any], options: Namespace) -> list[str]:
    if result["verdict"] == "better":
        changes = [word for change in options.set for word in ("--set", change)]
        return [f"Next: {shlex.join(['./run.sh', 'dry-run', '--recipe', options.recipe, *changes])}"]
    if result["verdict"] == "unclear" and result["interval"]:
        return [f"Next: repeat this with --seeds {2 * len(result['seeds'])}. The runs so far are kept."]
    return []


@one_examiner()
def screen(options: Namespace) -> int:
    if options.seeds < 2:
        raise Refusal("an interval needs at least two seeds. Raise --seeds.")
    shared = Namespace(**vars(options) | {"set": []})
    idea = variant_config(options, options.recipe)
    against, changes = read_variant(options.against or built_on(idea))
    if (against, list(changes)) == (options.recipe, options.set):
        raise Refusal(f"{idea.recipe_name} is the baseline itself. Change it with --set, or give --against RECIPE.")
    baseline = variant_config(shared, against, changes)
    if (idea.scored_step, idea.recipe.older_model) != (baseline.scored_step, baseline.recipe.older_model):
        raise Refusal(
            f"{idea.recipe_name} and {baseline.recipe_name} must train the same model for as many steps.\n"
            "Give another baseline with --against, and set the length of both with --steps."
        )
    drafts = [draft_of(config, options) for config in (idea, baseline)]
    if drafts[0].attempt.folder == drafts[1].attempt.folder:
        raise Refusal(f"{options.recipe} and {against} give the same script, so there is nothing to compare.")
    print(f"Screening {idea.recipe_name} against {baseline.recipe_name}, in {options.out}.", file=sys.stderr)
    with ExitStack() as locks:
        for draft in drafts:
            locks.enter_context(locked(draft.attempt.folder, RUNNING))
        new = with_seeds(drafts[0], options.seeds, options.first_seed)
        old = with_seeds(drafts[1], len(new.seeds), options.first_seed)
        run_to_the_end([new, old], options.retry_crashed)
    result = judged(new, old)
    if options.json:
        print(as_json(result))
    else:
        tell_failures(new)
        tell_failures(old)
        other_options = given_run_options(Namespace(**vars(shared) | {"preset": None}))
        print(printable("\n".join([*verdict_lines(result, other_options), *next_step(result, options)])))
    return int(result["verdict"] == "failed")
