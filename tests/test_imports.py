"""Imports run one way, and what only reads logs or text needs no torch."""

import ast
import sys
from importlib.util import resolve_name

from helpers import ROOT, run

# Each may import those after it, and none before it.
LAYERS = ["train_gpt", *(f"speedrun.{name}" for name in ("experiments", "run", "bundle", "data", "logs")), "optimizers"]


def imported_by(node, package):
    """Full names, also of imports inside functions. Those under TYPE_CHECKING never run."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from imported_by(child, package)


def test_imports_run_one_way():
    trainers = ["train_gpt", "older_gpt", "sample_gpt"]
    forbidden = {layer: LAYERS[:position] for position, layer in enumerate(LAYERS) if position}
    forbidden |= {"speedrun": trainers, "optimizers": ["speedrun", *trainers]}
    forbidden["speedrun.logs"] += ["torch", "optimizers"]
    wrong = []
    for package, others in forbidden.items():
        paths = list(ROOT.joinpath(*package.split(".")).rglob("*.py"))
        assert paths, package
        for path in paths:
            names = imported_by(ast.parse(path.read_bytes()), ".".join(path.relative_to(ROOT).parent.parts))
            wrong += [f"{path}: {name}" for name in names if any(f"{name}.".startswith(f"{one}.") for one in others)]
    assert not wrong


def test_only_training_imports_torch():
    logs = [f"logs.{path.stem}" for path in ROOT.glob("speedrun/logs/[a-z]*.py")]
    modules = ", ".join(
        f"speedrun.{name}"
        for name in ("cli", *logs, "data.fetching", "data.tokenizing", "experiments.judging", "experiments.record")
    )
    check = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert run(sys.executable, "-c", check).returncode == 0
