"""Run a script's definitions in this process, and reach them by the names that they have in the project."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import isfunction
from types import ModuleType
from typing import Any

import torch

SCRIPT_MODULE = "run_script"


class LoadedScript:
    def __init__(self, text: str, file_name: str = "the run's script") -> None:
        # Dataclasses and torch.compile look up a definition's module by its name.
        sys.modules[SCRIPT_MODULE] = module = ModuleType(SCRIPT_MODULE)
        self.definitions = vars(module)
        exec(compile(text, file_name, "exec", dont_inherit=True), self.definitions)

    def __getattr__(self, name: str) -> Any:
        """The linker adds an underscore to a name of ours that the recipe file uses too."""
        return self.definitions.get(f"{name}_") or self.definitions[name]


@contextmanager
def patches_undone() -> Iterator[None]:
    """Put back the functions of torch that a loaded script replaces. The recipe file has made its patches already."""
    owners = [torch, torch.Tensor, torch.linalg, torch.nn.functional, torch.nn.init, torch.nn.Linear, torch.nn.Module]
    before = [dict(vars(owner)) for owner in owners]
    try:
        yield
    finally:
        for owner, members in zip(owners, before, strict=True):
            for name, member in list(vars(owner).items()):
                if isfunction(member) and member.__globals__.get("__name__") == SCRIPT_MODULE:
                    delattr(owner, name)
                    if name in members:
                        setattr(owner, name, members[name])
