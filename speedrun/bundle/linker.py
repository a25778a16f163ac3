"""Join modules into one namespace. The user's modules go in whole, and ours only as far as they are used."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby

from speedrun.bundle.code import Code, Part, UsersCode, parse_ours
from speedrun.bundle.modules import LIBRARIES, Defined, Import, Imported, Library, Module, Statement, Symbol
from speedrun.bundle.syntax import Edit, as_comment

SPARE_BLANK_LINES = re.compile(r"\n\n+")
ONE_LINER = re.compile(r"(#.*\n)*.*")
RECIPES = "optimizers.recipes."


class Linker:
    """`reserved` names belong to a text around the result. Of those, `present` are imports that it has already."""

    def __init__(
        self, library: Library, for_cpu: bool, reserved: Collection[str] = (), present: Collection[Imported] = ()
    ) -> None:
        self.library, self.for_cpu, self.reserved, self.present = library, for_cpu, reserved, present
        self.ours: dict[Statement, Code] = {}
        self.users: dict[Module, UsersCode] = {}
        self.kept: dict[Part, Code] = {}
        self.attributes: set[str] = set()
        self.names: dict[Symbol, str] = {}

    # ---- What goes in ----

    def keep_module(self, module: Module) -> None:
        for statement in module.statements:
            self.keep_statement(statement, module)
        if not module.is_ours and module not in self.users:
            self.users[module] = code = UsersCode(module, self.library)
            for helper in (helper for helpers in code.helpers.values() for helper in helpers):
                self.keep_module(helper)
            self.keep_part(code.parts[-1], code)

    def keep_statement(self, statement: Statement, module: Module) -> None:
        if statement not in self.ours:
            self.ours[statement] = code = parse_ours(statement.source, module, self.library, self.for_cpu)
            self.keep_part(code.parts[-1], code)

    def keep_part(self, part: Part, code: Code) -> None:
        self.kept[part] = code
        self.attributes |= part.attributes
        for symbol in (use.symbol for use in part.uses if isinstance(use.symbol, Defined)):
            for statement in symbol.module.statements:
                if symbol.name in statement.binds:
                    self.keep_statement(statement, symbol.module)

    def keep(self, *roots: Module) -> None:
        """These modules, and all that they lead to."""
        for module in roots:
            self.keep_module(module)
        while named := [
            (part, code)
            for code in self.ours.values()
            for part in code.parts
            if part.member in self.attributes and part not in self.kept
        ]:
            for part, code in named:
                self.keep_part(part, code)

    def choose_names(self, wanted: Mapping[Defined, str], pinned: Module | None) -> None:
        """Of two names that clash, one gets an underscore. Those of `pinned` never do, and the user's do last."""
        hidden: dict[Symbol, set[str]] = defaultdict(set)
        places: dict[Symbol, int] = {}  # of the user's symbols; the recipe file comes before its helpers
        for part, code in self.kept.items():
            for symbol, _, _, local_names, _ in part.uses:
                hidden[symbol] |= local_names
                if (home := symbol.module if isinstance(symbol, Defined) else code.module) in self.users:
                    places.setdefault(symbol, list(self.users).index(home))
        fixed = (one for one in hidden if one in self.present or (isinstance(one, Defined) and one.module is pinned))
        self.names = {symbol: symbol.name for symbol in fixed}
        taken = {*self.reserved, *self.names.values(), *(name for part in self.kept for name in part.builtins)}
        for symbol in sorted(hidden, key=lambda symbol: places.get(symbol, len(self.users))):
            name = wanted.get(symbol, symbol.name) if isinstance(symbol, Defined) else symbol.name
            while name in taken or name in hidden[symbol]:
                name += "_"
            taken.add(self.names.setdefault(symbol, name))

    # ---- The text ----

    def needs(self) -> dict[Module, set[Module]]:
        found: dict[Module, set[Module]] = defaultdict(set)
        for part, code in self.kept.items():
            found[code.module] |= {use.symbol.module for use in part.uses if isinstance(use.symbol, Defined)}
        return found

    def our_modules(self) -> list[Module]:
        """Each after those that it uses, and otherwise by name."""
        needs, order = self.needs(), dict[Module, None]()

        def visit(module: Module, path: tuple[Module, ...]) -> None:
            if module.is_ours and module not in order and module not in path:
                for needed in sorted(needs[module], key=lambda module: module.name):
                    if needed not in self.library.stand_ins.values():  # those are only called, and may come later
                        visit(needed, (*path, module))
                order[module] = None

        for module in sorted(needs, key=lambda module: module.name):
            visit(module, ())
        return list(order)

    def import_lines(self) -> list[str]:
        """Those that our code needs. The user's stay where they were written."""
        found: dict[Symbol, Import] = {}
        for part, code in self.kept.items():
            if code.module.is_ours:
                used = {use.symbol for use in part.uses}.difference(self.present)
                found |= {one: code.module.imports[one.name] for one in used if isinstance(one, Imported)}
        lines, members, standard = set(), defaultdict(list), []
        for symbol, one in found.items():
            line = one.written_as(self.names[symbol])
            if one.attribute:
                members[one.module].append(line.partition(" import ")[2])
            elif one.module in sys.stdlib_module_names:
                standard.append(line.removeprefix("import "))
            else:
                lines.add(line)
        lines |= {f"import {', '.join(sorted(standard))}"} if standard else set()
        lines |= {f"from {module} import {', '.join(sorted(names))}" for module, names in members.items()}
        return sorted(lines, key=lambda line: (re.split(r"[ .,]", line)[1] in LIBRARIES, line[0] == "f", line))

    def future_imports(self) -> list[str]:
        """They apply to the whole script, and must open it."""
        found = {one for module in self.users for one in module.imports.values() if one.module == "__future__"}
        return sorted(one.written_as(one.name) for one in found)

    def our_statement(self, code: Code) -> str:
        edits = [Edit(part.start, part.end, "") for part in code.parts if part not in self.kept]
        edits += [edit for part in code.parts if part in self.kept for edit in code.renamings(part, self.names)]
        text = SPARE_BLANK_LINES.sub("\n", code.text.edited(edits).rstrip())
        return f"{text}\n    pass" if re.fullmatch(r"(@.*\n)*class .*:( +#.*)?", text) else text

    def our_text(self, modules: list[Module]) -> str:
        blocks = []
        for module in modules:
            own = [self.our_statement(self.ours[one]) for one in module.statements if one in self.ours]
            if module.name.startswith(RECIPES) and "RECIPE" in module.defined:  # its docstring gives the credit
                own[0] = f"{as_comment(ast.get_docstring(module.tree) or '')}\n{own[0]}".lstrip()
            blocks += own
        runs = groupby(blocks, key=lambda block: ONE_LINER.fullmatch(block) is not None)
        return "\n\n".join(("\n" if is_short else "\n\n").join(run) for is_short, run in runs)

    def whole_text(self, module: Module) -> str:
        """Of a module of ours whose statements are all kept, with its own blank lines."""
        return "".join(one.gap + self.our_statement(self.ours[one]) + "\n" for one in module.statements).strip()

    def users_text(self, module: Module, done: set[Module]) -> Iterator[str]:
        """Each helper stands where Python would run it: at its first import."""
        done.add(module)
        code, start, title = self.users[module], 0, f"# ---- {module.label!r}, as written ----"
        for position, helpers in code.helpers.items():
            for helper in (helper for helper in helpers if helper not in done):
                if before := code.written(self.names, start, position).strip("\n"):
                    yield f"{title}\n{before}"
                    title = f"# ---- {module.label!r}, continued ----"
                start = position
                yield from self.users_text(helper, done)
        if rest := code.written(self.names, start, len(code.text.data)).strip("\n"):
            yield f"{title}\n{rest}"
