"""The script of a run in upstream's form: the clone's own baseline, with our optimizer in its two open sections."""

import ast
import difflib
import textwrap
from typing import TYPE_CHECKING, Any

from optimizers.engine.cpu import OnCpu
from optimizers.engine.extensions import Evaluating, Measuring, Wrapping, extensions_for
from optimizers.engine.optimizer import Engine, initial_state
from optimizers.late_read import LateRead
from speedrun.bundle.host import INIT, OPTIMIZER, Host
from speedrun.bundle.linker import Linker
from speedrun.bundle.modules import Module
from speedrun.bundle.optimizer import OptimizerText, numbered
from speedrun.bundle.syntax import Text, last_line
from speedrun.logs.reading import LOG_FORMAT, seed_line
from speedrun.logs.rules import BASELINE, BENCHMARK_SIZES

if TYPE_CHECKING:
    from speedrun.run.config import Config


class Hosted(Engine):
    """One optimizer serves all the trials, because the compiled model would not notice a later trial's new hooks."""

    was_finite: Any = None

    def restart(self) -> None:
        """Forget the last trial, and begin from the model's present weights."""
        self.finish_step()
        self.t, self.was_finite = 0, None
        for stack in self.stacks:
            stack.state = initial_state(stack.group.stages, stack.weight())
        self.zero_grad()

    def step(self) -> None:
        super().step()
        self.was_finite = LateRead(self.finite)

    def has_diverged(self) -> bool:
        """Whether a gradient of the last step was not finite. That step changed nothing."""
        return self.was_finite is not None and not self.was_finite.tolist()


class HostedWrapping(Hosted, Wrapping):
    """Each trial has new instances of the classes of `torch.optim`."""

    def restart(self) -> None:
        super().restart()
        self.make_instances()


MARK = "# Written by `speedrun bundle --upstream`."
SECTION_TITLES = ("What stages are written with", "The engine, which shards the work", "This run's stages and recipe")

SETTINGS = """
from itertools import count
from types import SimpleNamespace
{import_line}
CONFIG = SimpleNamespace(
{seed_line}
    recipe={recipe},
    trials=count(),  # each further trial of one launch takes the next seed
)
"""
HYPERPARAMETERS = """
import sys
from contextlib import ExitStack
from optimizers import build_optimizer
from optimizers.inits import seed_everything
from speedrun.settings import CONFIG

# The recipe, with all the other hyperparameters, ends the section "Optimizer".
train_steps = {steps}
trial = next(CONFIG.trials){one_trial}
print0(f"Settings: seed={{CONFIG.seed + trial}} " + {settings}){departure}

# Initialize a new model on the CPU, so that the weights depend on the seed alone.
seed_everything(CONFIG.seed + trial)
new_model = {new_model}.float()
CONFIG.recipe.init(new_model)
model.load_state_dict(new_model.state_dict())
{same_input}
if trial == 0:
    on_gpu = next(model.parameters()).is_cuda
    optimizer = build_optimizer(CONFIG.recipe, model, train_steps, "bfloat16" if on_gpu else "float32", on_gpu)
else:
    optimizer.restart()
optimizer.warm_up(lambda: None)  # compile each phase of the optimizer; it sees no data and changes nothing
optimizers = [optimizer]{validation}

def set_hparams(step):  # the optimizer follows the recipe's schedules by itself
    if optimizer.has_diverged():
        print0(f"Diverged: a gradient is not finite at step {{step}}")
        sys.exit(1)
"""
ONE_TRIAL = '\nassert trial == 0, "a stage keeps state outside the optimizer, so launch each trial by itself"'
SAME_INPUT = """
for block in model.blocks:
    block.attn.same_input = ("q", "k", "v")  # so that their input is measured once
"""


def further_validations(config: "Config") -> str:
    """The steps that the recipe validates and the baseline may not, as a Python set."""
    steps = [str(config.scored_step)] * (config.scored_step != config.steps)
    if fine := config.recipe.validated_finely_from:
        first = -(-fine * config.steps // (5 * config.recipe.steps)) * 5
        steps.append(f"*range({first}, {config.steps}, 5)")
    return f"{{{', '.join(steps)}}}" if steps else ""


def write_hyperparameters(config: "Config", host: Host, has_trials: bool) -> Module:
    settings = {"recipe": config.recipe_name, "data": str(config.data), "scored_step": config.scored_step}
    settings |= {
        name: getattr(config, name) for name in ("steps", "preset", *BENCHMARK_SIZES, "bf16", "benchmark_model")
    }
    settings |= {"form": "upstream", "log_format": LOG_FORMAT}
    words = [f"{key}={value!r} " for key, value in settings.items()]
    lines = ("".join(words[top : top + 5]) for top in range(0, len(words), 5))
    extensions, validated = extensions_for(config.recipe), further_validations(config)
    source = HYPERPARAMETERS.format(
        steps=config.steps,
        one_trial="" if has_trials else ONE_TRIAL,
        settings="\n       ".join(map(repr, lines)),
        departure=f"\nprint0({config.departure()!r})" if config.departure() else "",
        new_model=ast.unparse(host.new_model),
        same_input=SAME_INPUT * (Measuring in extensions),
        validation=f"\nalso_validated = {validated}" * bool(validated)
        + "\nvalidation_weights = ExitStack()" * (Evaluating in extensions),
    )
    return Module("speedrun.hyperparameters", source)


def edits_of_the_loop(config: "Config", host: Host) -> dict[tuple[int, int], str]:
    """The few lines that change outside the open sections, by the lines that they replace. Each says why."""

    def lines(node: ast.stmt) -> tuple[int, int]:
        return node.lineno - 1, last_line(node)

    def after(node: ast.stmt) -> tuple[int, int]:
        return last_line(node), last_line(node)

    gone = host.grad_sum if len(getattr(host.grad_loop, "body", ())) > 1 else host.grad_loop
    edits = {
        lines(gone): f"{' ' * gone.col_offset}# No all-reduce: the optimizer sums each gradient on its owner's rank.\n"
    }
    if further_validations(config):
        node, text = host.validation, Text(host.source)
        test = text.read(*text.span(node.test))
        why = "the scored step, and those near it"
        edits[node.lineno - 1, last_line(node.test)] = (
            f"{' ' * node.col_offset}if {host.step} in also_validated or ({test}):  # {why}\n"
        )
    if Evaluating in extensions_for(config.recipe):
        indent = " " * host.to_eval.col_offset
        edits[after(host.to_eval)] = (
            f"{indent}validation_weights.enter_context(optimizer.evaluation())  # the weights that are scored\n"
        )
        edits[after(host.to_train)] = f"{indent}validation_weights.close()  # back to the weights that are trained\n"
    return edits


def write_upstream_script(config: "Config", host: Host, has_trials: bool = True, for_cpu: bool = False) -> str:
    """`has_trials` says that a launch may hold several. `for_cpu` adds the routes that only make a CPU faster."""
    hosted = HostedWrapping if Wrapping in extensions_for(config.recipe) else Hosted
    optimizer = OptimizerText(config, None, more_extensions=[hosted, OnCpu] if for_cpu else [hosted])
    source = SETTINGS.format(
        import_line=optimizer.import_line, seed_line=seed_line(config.seed), recipe=optimizer.recipe
    )
    settings = optimizer.library.modules["speedrun.settings"] = Module("speedrun.settings", source)
    init = write_hyperparameters(config, host, has_trials)
    linker = Linker(optimizer.library, for_cpu, host.names, host.imports)
    linker.attributes |= {"step", "zero_grad", "evaluation"}  # for the loop, which the linker does not read
    optimizer.link(linker, init, pinned=init)
    parts = optimizer.parts(linker)
    recipe = f"{parts.stages}\n\n{linker.our_text([settings])}"
    texts = [parts.basics, f"{parts.engine}\n\n{parts.extensions}", recipe]
    sections = numbered(SECTION_TITLES, texts)
    opening = [
        f"{MARK} The last of its {len(SECTION_TITLES)} parts is what is particular to this run.",
        *linker.import_lines(),
    ]
    edits = edits_of_the_loop(config, host)
    edits[host.sections[OPTIMIZER]] = "\n" + "\n\n".join(["\n".join(opening), *sections]) + "\n\n\n"
    edits[host.sections[INIT]] = "\n" + textwrap.indent(linker.whole_text(init), host.indent) + "\n\n\n"
    if future := linker.future_imports():
        top = next(node.lineno - 1 for node in host.module.import_nodes)
        edits[top, top] = "".join(f"{line}  # for the recipe file; it must come first\n" for line in future)
    lines = list(host.lines)
    for (first, end), text in sorted(edits.items(), reverse=True):
        lines[first:end] = [text]
    return "".join(lines)


def diff_from_baseline(host: Host, script: str) -> str:
    """From the baseline, as a unified diff."""
    lines = [f"{line}\n" for line in script.split("\n")[:-1]]
    return "".join(difflib.unified_diff(host.lines, lines, f"a/{BASELINE}", f"b/{BASELINE}"))
