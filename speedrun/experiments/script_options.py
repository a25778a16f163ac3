"""The variables and arguments of a given script: what it is told, and that each run gets a seed of its own."""

import ast
import difflib
import os
import re
import shlex
from dataclasses import replace

from speedrun.bundle.recipe_file import LAUNCHERS_VARIABLES, SECRET_VARIABLES
from speedrun.errors import Refusal
from speedrun.logs.script import Script, imported_names
from speedrun.logs.script_values import Input, Launch

SEED_FIELD = "{seed}"
# These belong to the machine, so they may change when an attempt goes on elsewhere.
MACHINE_VARIABLES = re.compile(
    r"CUDA_VISIBLE_DEVICES|OMP_NUM_THREADS|(SLURM|TORCHELASTIC|XDG)_\w+|(PYTHON)?PATH|HOME|USER|HOSTNAME|PWD|TMPDIR"
)
# These have an effect although the script does not read them.
LIBRARY_VARIABLES = re.compile(
    r"(CUDA|CUBLAS|CUDNN|NCCL|GLOO|TORCH|PYTORCH|TRITON|OMP|MKL|PYTHON|LD_|HF_|WANDB_)\w*|CC|CXX"
)
OTHER_PARSERS = {"absl", "click", "docopt", "fire", "getopt", "hydra", "optparse", "tyro", "typer"}
GLOBAL_SEEDING = r"(torch\.((random|cuda)\.)?)?manual_seed(_all)?"
LIBRARY_SEEDING = r"(.*\.)?(set_seed|seed_everything)"
OTHER_SEEDING = r".*\.manual_seed|(.*\.)?(random\.seed|default_rng|RandomState)"


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d{1,12}\.?\d*|\.\d+)(e[-+]?\d+)?", text, re.IGNORECASE))


def is_secret(name: str, value: str) -> bool:
    """A short number is no secret under a name such as KEY_LR. A password in an address is one under any name."""
    is_setting = is_number(value) and "PASSW" not in name.upper()
    return bool(SECRET_VARIABLES.search(name) and not is_setting) or bool(re.search(r"://[^/\s]*:[^/\s]*@", value))


def settings_of(script: Script) -> list[str]:
    """The variables that it reads, apart from the launcher's and the machine's."""
    others = (LAUNCHERS_VARIABLES, MACHINE_VARIABLES)
    return [name for name in script.variables if not any(kind.fullmatch(name) for kind in others)]


def as_options(variables: dict[str, str]) -> str:
    """As they are typed. A shell leaves `{seed}` alone, so it needs no quotes."""
    words = [f"{name}={value}" for name, value in variables.items()]
    return " ".join(
        f"--env {word if re.fullmatch(r'[A-Za-z0-9_]+={seed}', word) else shlex.quote(word)}" for word in words
    )


def read_variables(texts: list[str]) -> dict[str, str]:
    given: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (equals and name.isidentifier()):
            raise Refusal(f"--env {text!r} is not of the form NAME=VALUE.")
        if is_secret(name, value):
            raise Refusal(f"--env is saved with the attempt, and {name} looks like a secret. Export it in your shell.")
        if LAUNCHERS_VARIABLES.fullmatch(name) or name == "CUDA_VISIBLE_DEVICES":
            raise Refusal(f"the launcher sets {name} for each run. Leave out --env {name}.")
        if given.setdefault(name, value) != value:
            raise Refusal(f"--env gives {name} twice, as {given[name]!r} and as {value!r}.")
    return given


def shell_variables(script: Script) -> dict[str, str]:
    """The script's settings that the shell holds. A secret is not among them: it is passed on, and never saved."""
    found = {name: os.environ[name] for name in settings_of(script) if name in os.environ}
    return {name: value for name, value in found.items() if not is_secret(name, value)}


def frozen_variables(launch: Launch) -> dict[str, str | None]:
    """With None for each setting that must stay unset."""
    unset = [name for name in settings_of(launch.script) if not is_secret(name, os.getenv(name, ""))]
    return {**dict.fromkeys(unset), **launch.variables}


def seedings(script: Script) -> tuple[list[ast.Call], list[ast.Call]]:
    """The calls that seed torch's global generator, and those that seed another."""
    library = [call for call in script.calls(LIBRARY_SEEDING) if ast.unparse(call.func) not in script.functions]
    main = [call for call in script.calls(GLOBAL_SEEDING) + library if script.may_run(call)]
    return main, [call for call in script.calls(OTHER_SEEDING) if call not in main]


def seed_inputs(launch: Launch, call: ast.Call) -> list[Input]:
    """Those that may differ between two launches."""
    found = [one for node in (*call.args, *call.keywords) for one in launch.inputs(node)]
    return [one for one in found if one.kind != "ranks" and not LAUNCHERS_VARIABLES.fullmatch(one.name)]


def given_text(launch: Launch, way: Input) -> str | None:
    if way.kind == "variable":
        return launch.variables.get(way.name)
    if way.kind == "option":
        return str(launch.given_options[way.name]) if way.name in launch.given_options else None
    return " ".join(launch.arguments) or None


def differs(launch: Launch, ways: list[Input]) -> bool:
    return any(way.kind == "chance" or SEED_FIELD in (given_text(launch, way) or "") for way in ways)


def seed_words(script: Script, way: Input) -> list[str]:
    """The arguments that give the seed to an option, or to `sys.argv`."""
    flag = max(script.flags(script.options[way.name]), key=len) if way.kind == "option" else ""
    return [flag, SEED_FIELD] if flag.startswith("-") else [SEED_FIELD]


def how_to_pass(script: Script, way: Input) -> str:
    if way.kind == "variable":
        return as_options({way.name: SEED_FIELD})
    return " ".join(["--", *seed_words(script, way)])


def with_seed_passed(launch: Launch) -> Launch:
    """Add `{seed}` for a variable or an option that sets the seed, has `seed` in its name, and is not given."""
    if launch.script.own_settings:
        return launch
    main, others = seedings(launch.script)
    for call in main or others:
        ways = seed_inputs(launch, call)
        named = [way for way in ways if "seed" in way.name.lower()]
        is_given = any(given_text(launch, way) is not None for way in named)
        if not named or is_given or differs(launch, [way for way in ways if way.kind != "chance"]):
            continue
        if named[0].kind == "variable":
            launch = replace(launch, variables={**launch.variables, named[0].name: SEED_FIELD})
        elif len(words := seed_words(launch.script, named[0])) > 1:
            launch = replace(launch, arguments=[*launch.arguments, *words])
    return launch


def seed_variables(script: Script) -> set[str]:
    main, others = seedings(script)
    ways = [way for call in main or others for way in seed_inputs(Launch(script), call)]
    return {way.name for way in ways if way.kind == "variable" and "seed" in way.name.lower()}


def check_seeding(launch: Launch, runs: int) -> str:
    """Refuse if the launches would be one run. The result says how each gets its seed."""
    script = launch.script
    if script.own_settings:
        return "Each run's seed is written into the script's marked line."
    main, others = seedings(script)
    calls = main or others
    if not main and any(imported_names(node) == ["torch"] for node in script.nodes):
        # torch's own generator is unseeded, so a constant seed for another one does not make two runs the same.
        calls = [call for call in others if any("seed" in way.name.lower() for way in seed_inputs(launch, call))]
    passed = []
    for call in calls:
        ways = seed_inputs(launch, call)
        passed += [how_to_pass(script, way) for way in ways if way.kind != "chance" and differs(launch, [way])]
        if differs(launch, ways):
            continue
        if runs == 1:
            return f"The seed is fixed ({script.quote(call)}), so there can be only one run."
        fixed = (
            f"{script.name} fixes its seed ({script.quote(call)}), so {runs} launches would be one run {runs} times."
        )
        if ways := sorted(ways, key=lambda way: "seed" not in way.name.lower()):
            instead = "" if (text := given_text(launch, ways[0])) is None else f" in place of {text!r}"
            raise Refusal(f"{fixed}\nPass `{how_to_pass(script, ways[0])}`{instead}, with a new --out.")
        raise Refusal(
            f"{fixed}\nNo option or variable changes it: it comes from {script.quote(script.origin(call))}.\n"
            'Give --seeds 1. Or copy the script (`speedrun extract LOG`), put int(os.environ["SEED"]) there, '
            "and reproduce the copy with --published."
        )
    if passed:
        return f"Each run gets its seed by `{' '.join(dict.fromkeys(passed))}`."
    return "The script fixes no seed, so each launch is a new run."


def check_variables(launch: Launch) -> None:
    script = launch.script
    for name in launch.variables:
        if name in script.variables or LIBRARY_VARIABLES.fullmatch(name) or None in script.variable_reads.values():
            continue
        nearest = difflib.get_close_matches(name.upper(), settings_of(script), n=1, cutoff=0.4)
        hint = f"Did you mean {nearest[0]}?" if nearest else "Leave it out."
        if SEED_FIELD in launch.variables[name]:
            hint = f"Leave it out. {check_seeding(with_seed_passed(Launch(script)), 1)}"
        raise Refusal(f"{script.name} never reads the variable {name}. {hint}")
    for name in settings_of(script):
        node = script.variables[name].node
        is_needed = isinstance(node, ast.Subscript) and script.always_runs(node)
        if is_needed and name not in launch.variables and name not in os.environ and not script.sets_variable(name):
            raise Refusal(f"{script.name} needs the variable {name} ({script.quote(node)}). Give --env {name}=VALUE.")


def check_arguments(launch: Launch) -> None:
    script, arguments = launch.script, list(launch.arguments)
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if is_secret(flag.replace("-", "_") if flag.startswith("-") else "", value if equals else following or word):
            raise Refusal(
                "the script's arguments are saved with the attempt, and one looks like a secret. Leave it out."
            )
    reads_argv = any(map(script.reads_argv, script.nodes))
    if any(OTHER_PARSERS.intersection(imported_names(node)) for node in script.nodes) or "" in script.options:
        return
    if script.options:
        (launch.parser.parse_known_args if reads_argv else launch.parser.parse_args)(arguments)
        return
    if not arguments:
        return
    if not reads_argv:
        why = "reads no arguments"
    elif takes_trials(launch) and not any(Input("argv") in seed_inputs(launch, call) for call in seedings(script)[0]):
        why = "takes only a number of trials, and here each launch is one run: --seeds gives their number"
    else:
        return
    seeding = check_seeding(with_seed_passed(Launch(script, launch.variables)), 1)
    raise Refusal(f"{script.name} {why}.\nLeave out `-- {' '.join(arguments)}`. {seeding}")


def takes_trials(launch: Launch) -> bool:
    """Whether `sys.argv` gives the count of a loop that holds the loop over the steps."""
    loops = [node for node in launch.script.nodes if isinstance(node, ast.For)]
    outer = [one for one in loops if Input("argv") in launch.inputs(one.iter)]
    return any(isinstance(node, ast.For | ast.While) for loop in outer for node in loop.body) and not (
        launch.script.length and Input("argv") in launch.inputs(launch.script.length)
    )
