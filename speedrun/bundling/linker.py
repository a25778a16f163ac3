"""Join modules into one text that holds only what its last module leads to."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from speedrun.bundling.folding import Facts, fold
from speedrun.bundling.modules import LIBRARIES, Defined, Imported, Library, Module, Statement, Symbol, may_be_imported
from speedrun.bundling.pieces import Parsed, Piece
from speedrun.bundling.spans import Edit
from speedrun.refusal import Refusal

OUTSIDE_INPUTS = {"environ", "getenv", "argv", "__file__"}
SPARE_BLANK_LINES = re.compile(r"\n\n+(?!\n| +def | +@)")
ONE_ASSIGNMENT = re.compile(r"(#.*\n)*\w+(:.*)? = .*")
SECTIONS = {
    "optimizers.engine.": "The sharded engine",
    "optimizers": "The optimizer",
    "speedrun": "Loss, data, ranks and log",
}


def check_import(module: str, user: Module) -> None:
    if not may_be_imported(module):
        raise Refusal(
            f"{user.label} imports {module}, but a run's script may import only Python's own modules and "
            f"{', '.join(LIBRARIES)}.\nImport the project's names at the top of the file, and write the rest into it."
        )


def check_self_contained(parsed: Parsed) -> None:
    for node in parsed.parents:
        if isinstance(node, ast.Import):
            for alias in node.names:
                check_import(alias.name, parsed.module)
        elif isinstance(node, ast.ImportFrom):
            check_import(node.module or ".", parsed.module)
        elif getattr(node, "attr", getattr(node, "id", None)) in OUTSIDE_INPUTS:
            raise parsed.refuse(node, "Make that value a field of a stage, and change it with --set.")
    if clash := parsed.module.defined & parsed.module.imports.keys():
        raise Refusal(f"{parsed.module.label} both imports and defines {min(clash)}. Rename one of them.")


class Linker:
    def __init__(self, library: Library, facts: Facts) -> None:
        self.library, self.facts = library, facts
        self.parsed: dict[Statement, Parsed] = {}
        self.kept: dict[Piece, Parsed] = {}
        self.attributes: set[str] = set()
        self.users_modules: set[Module] = set()

    def keep_statement(self, statement: Statement, module: Module) -> None:
        if statement in self.parsed:
            return
        source = fold(statement.source, self.facts) if module.is_project else statement.source
        self.parsed[statement] = parsed = Parsed(source, module, self.library)
        if not module.is_project:
            check_self_contained(parsed)
        self.keep_piece(parsed.pieces[-1], parsed)
        self.keep_effects(module)

    def keep_effects(self, module: Module | None) -> None:
        """What a user's file does when it is run, such as setting a flag of torch, is part of the run."""
        if module is None or module.is_project or module in self.users_modules:
            return
        self.users_modules.add(module)
        for name in (*module.stars, *(found.module for imports in module.imports.values() for found in imports)):
            self.keep_effects(self.library.open(name))
        for statement in module.statements:
            if statement.has_effects:
                self.keep_statement(statement, module)

    def keep_piece(self, piece: Piece, parsed: Parsed) -> None:
        self.kept[piece] = parsed
        self.attributes |= piece.attributes
        for use in piece.uses:
            if isinstance(use.symbol, Imported):
                check_import(use.symbol.path, parsed.module)
                continue
            if use.symbol.module.name == "train_gpt" and not parsed.module.is_project:
                check_import("train_gpt", parsed.module)  # torchrun runs that file; an import makes a second copy
            for statement in use.symbol.module.statements:
                if use.symbol.name in statement.binds:
                    self.keep_statement(statement, use.symbol.module)

    def keep_all(self, module: Module) -> None:
        for statement in module.statements:
            self.keep_statement(statement, module)
        while named := [
            (piece, parsed)
            for parsed in self.parsed.values()
            for piece in parsed.pieces
            if piece.method in self.attributes and piece not in self.kept
        ]:
            for piece, parsed in named:
                self.keep_piece(piece, parsed)

    def choose_names(self) -> dict[Symbol, str]:
        """Users' names stay as they are if they can. Of two that clash, the other gets an underscore."""
        hidden: dict[Symbol, set[str]] = defaultdict(set)
        for piece in self.kept:
            for use in piece.uses:
                hidden[use.symbol] |= use.hidden
        taken = {name for piece in self.kept for name in piece.builtins}
        names = {}
        for symbol in sorted(hidden, key=lambda symbol: isinstance(symbol, Imported) or symbol.module.is_project):
            name = symbol.name
            if (
                isinstance(symbol, Defined)
                and symbol.module.name.startswith("optimizers.recipes.")
                and name == "RECIPE"
            ):
                name = f"{symbol.module.name.rpartition('.')[2].upper()}_RECIPE"
            while name in taken or name in hidden[symbol]:
                name += "_"
            names[symbol] = name
            taken.add(name)
        return names

    def module_order(self, last: list[Module]) -> list[Module]:
        """Each module after those that it uses, and otherwise section by section."""
        needs: dict[Module, set[Module]] = defaultdict(set)
        for piece, parsed in self.kept.items():
            needs[parsed.module] |= {use.symbol.module for use in piece.uses if isinstance(use.symbol, Defined)}
        order: dict[Module, None] = {}

        def visit(module: Module, path: tuple[Module, ...]) -> None:
            if module not in order and module not in path:
                for needed in sorted(needs[module], key=place):
                    visit(needed, (*path, module))
                order[module] = None

        def place(module: Module) -> tuple[int, str]:
            rank = 1 + 2 * module.name.startswith("optimizers.engine") + 3 * module.name.startswith("speedrun")
            return (9 + last.index(module) if module in last else rank + (not module.is_project), module.label)

        for module in sorted(needs, key=place):
            visit(module, ())
        return list(order)

    def import_lines(self, names: dict[Symbol, str]) -> list[str]:
        lines, members = set(), defaultdict(set)
        for symbol, name in names.items():
            if isinstance(symbol, Imported):
                first, *_ = imports = self.library.imports[symbol]
                if first.attribute:
                    members[first.module].add(first.attribute + f" as {name}" * (name != first.attribute))
                else:
                    lines.add(f"import {first.module}" + f" as {name}" * (name != first.module))
                lines |= {f"import {found.submodule}" for found in imports if "." in found.submodule}
        lines |= {f"from {module} import {', '.join(sorted(found))}" for module, found in members.items()}
        if any("annotations" in parsed.module.imports for parsed in self.parsed.values()):
            lines.add("from __future__ import annotations")

        def place(line: str) -> tuple[bool, bool, bool, str]:
            package = line.split()[1].partition(".")[0]
            return package != "__future__", package in LIBRARIES, line.startswith("from"), line

        return sorted(lines, key=place)

    def render(self, statement: Statement, names: dict[Symbol, str]) -> str:
        edits = []
        for piece in (parsed := self.parsed[statement]).pieces:
            if piece not in self.kept:
                edits.append(Edit(piece.start, piece.end, ""))
                continue
            for symbol, start, end, _ in piece.uses:
                if parsed.text.read(start, end) != names[symbol]:
                    edits.append(Edit(start, end, names[symbol]))
        source = parsed.text.edited(edits).rstrip()
        return SPARE_BLANK_LINES.sub("\n", source) if parsed.module.is_project else source

    def body(self, last: list[Module], names: dict[Symbol, str]) -> Iterator[str]:
        def title(module: Module) -> str:
            if not module.is_project:
                return f"From {module.label!r}"
            found = (title for prefix, title in SECTIONS.items() if module.name.startswith(prefix))
            return "" if module in last else next(found)

        for heading, modules in groupby(self.module_order(last), key=title):
            blocks = [f"# ---- {heading} ----"] if heading else []
            for module in modules:
                if not module.is_project and module.docstring:
                    blocks.append("\n".join(f"# {line}".rstrip() for line in module.docstring.splitlines()))
                blocks += [self.render(statement, names) for statement in module.statements if statement in self.parsed]
            for is_short, run in groupby(blocks, key=lambda block: ONE_ASSIGNMENT.fullmatch(block) is not None):
                yield ("\n" if is_short else "\n\n").join(run)

    def text(self, last: list[Module]) -> str:
        """It ends with the modules `last`."""
        names = self.choose_names()
        return "\n\n".join(["\n".join(self.import_lines(names)), *self.body(last, names)]) + "\n"
