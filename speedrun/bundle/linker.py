"""Join modules into one namespace. The user's modules go in whole, and ours only as far as they are used."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from speedrun.bundle.modules import (
    LIBRARIES,
    Defined,
    Import,
    Imported,
    Library,
    Module,
    Statement,
    Symbol,
    may_be_imported,
)
from speedrun.bundle.syntax import FUNCTIONS, Edit, Mention, Text, as_comment, condensed, last_line, mentions
from speedrun.errors import Refusal

# Classes of other libraries call methods that no line of ours names, such as `forward`. These do not.
INERT_BASES = ("abc", "typing.Protocol")
# What a reviewer has come to read stays as it is written. The rest of our code is condensed.
IN_FULL = ("optimizers.stages", "optimizers.recipes", "optimizers.torch_optim", "speedrun.hyperparameters")
CPU_SHORTCUT = re.compile(r"^@cpu\.shortcut\(.*\)\n", re.MULTILINE)


class Use(NamedTuple):
    symbol: Symbol
    start: int
    end: int
    hidden: frozenset[str] = frozenset()  # local names at that place, which it must not be renamed to
    is_assigned_in_a_function: bool = False  # as `helper.GAIN = 2`, which must not become a local variable


@dataclass(eq=False)
class Part:
    """A member of a class that is kept only if some code names it or, with no `member`, the rest of the text."""

    member: str | None
    start: int
    end: int
    uses: list[Use] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    builtins: set[str] = field(default_factory=set)


@cache  # for the variants of a sweep
def read_syntax(source: str | ast.Module) -> tuple[ast.Module, dict[ast.AST, ast.AST], list[Mention]]:
    """The tree, each node's parent, and the top-level names in it."""
    tree = ast.parse(source) if isinstance(source, str) else source
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    return tree, parents, list(mentions(tree))


class Code:
    """One top-level statement of ours."""

    def __init__(self, source: str, module: Module, library: Library) -> None:
        self.module, self.library, self.text = module, library, Text(source)
        self.tree, self.parents, mentioned = read_syntax(source if module.is_ours else module.tree)
        self.parts = [*self.optional_members(), Part(None, 0, len(self.text.data))]
        for mention in mentioned:
            self.note(mention)
        for node in self.parents:
            if isinstance(node, ast.Attribute):
                self.part_at(node).attributes.add(node.attr)

    def optional_members(self) -> list[Part]:
        """Our `__post_init__` methods only check settings, which passed when the recipe was made."""
        if not (self.module.is_ours and isinstance(node := self.tree.body[0], ast.ClassDef)):
            return []
        bases = (self.library.resolve(self.module, ast.unparse(base).partition(".")[0]) for base in node.bases)
        if any(isinstance(base, Imported) and base.path not in INERT_BASES for base in bases):
            return []
        parts, top = [], node.lineno
        for member in node.body:
            name = member.name if isinstance(member, ast.FunctionDef) else ""
            if isinstance(member, ast.AnnAssign) and "ClassVar" in ast.unparse(member.annotation):
                name = ast.unparse(member.target)
            if name == "__post_init__" or (name and not name.startswith("__")):
                parts.append(Part(name, *self.text.lines(top, last_line(member))))
            top = last_line(member)
        return parts

    def part_at(self, node: ast.expr | ast.stmt) -> Part:
        position = self.text.line_starts[node.lineno - 1]
        return next(part for part in self.parts if part.start <= position < part.end)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def refuse(self, node: ast.AST, hint: str) -> Refusal:
        return Refusal(f"{self.module.label}: `{ast.unparse(node)}` cannot go into the run's script. {hint}")

    def note(self, mention: Mention) -> None:
        node: ast.expr | ast.stmt = mention.node
        found = self.library.resolve(self.module, mention.name)
        while isinstance(found, Module):
            if not isinstance(outer := self.parents[node], ast.Attribute):
                raise self.refuse(outer, f"Import the names that you need from {found.name}.")
            node, found = outer, self.library.attribute(found, outer.attr)
        if found is None:
            if node is not mention.node:
                raise self.refuse(node, "That module has no such name.")
            self.part_at(node).builtins.add(mention.name)
            return
        start, end = self.text.span(node)
        if isinstance(node, ast.stmt):  # the name after def, class or global
            place = re.compile(rb"[\s,](%b)\b" % re.escape(mention.name.encode())).search(self.text.data, start)
            start, end = place.span(1) if place else (start, start)
        is_assigned = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
        is_inner = is_assigned and any(isinstance(outer, (*FUNCTIONS, ast.ClassDef)) for outer in self.around(node))
        self.part_at(node).uses.append(Use(found, start, end, mention.hidden, is_inner))

    def renamings(self, part: Part, names: Mapping[Symbol, str]) -> Iterator[Edit]:
        for use in part.uses:
            name = f"globals()[{names[use.symbol]!r}]" if use.is_assigned_in_a_function else names[use.symbol]
            if use.end > use.start and self.text.read(use.start, use.end) != name:
                yield Edit(use.start, use.end, name)


def parse_ours(source: str, module: Module, library: Library, for_cpu: bool) -> Code:
    source = source if for_cpu else CPU_SHORTCUT.sub("", source)
    return Code(source if module.name.startswith(IN_FULL) else condensed(source), module, library)


def is_main_test(node: ast.AST) -> bool:
    sides = {ast.unparse(side) for side in (node.left, *node.comparators)} if isinstance(node, ast.Compare) else set()
    return sides == {"__name__", "'__main__'"}


class Binding(NamedTuple):
    """A name that an import of the user's must still bind in the script."""

    imported: Import
    own: Symbol
    value: Symbol | None  # something that the script holds; None if it stays an import


class UsersCode(Code):
    """A whole module of the user's. Only what one namespace makes necessary is changed."""

    def __init__(self, module: Module, library: Library) -> None:
        self.edits: list[Edit] = []
        super().__init__(module.source + "\n", module, library)
        self.helpers: dict[int, list[Module]] = {}  # by the place of the top-level statement that imports them
        self.bindings: dict[ast.Import | ast.ImportFrom, list[Binding]] = {}
        for node in self.parents:
            if isinstance(node, ast.Import | ast.ImportFrom) and not self.runs_only_as_main(node):
                self.note_import(node)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.parts[-1].attributes.add(node.value)  # for getattr
            elif isinstance(node, ast.Compare) and is_main_test(node):  # in the script, it would be true
                self.edits.append(Edit(*self.text.span(node), str(isinstance(node.ops[0], ast.NotEq))))
        self.helpers = dict(sorted(self.helpers.items()))

    def runs_only_as_main(self, node: ast.AST) -> bool:
        path = [node, *self.around(node)]
        tests = (outer.test for inner, outer in pairwise(path) if isinstance(outer, ast.If) and inner in outer.body)
        return any(is_main_test(test) and " == " in ast.unparse(test) for test in tests)

    def note(self, mention: Mention) -> None:
        if self.runs_only_as_main(mention.node):
            return
        if mention.name == "__file__" and self.module.path is not None:
            path = self.module.path.absolute()
            path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
            self.edits.append(Edit(*self.text.span(mention.node), repr(str(path))))
        super().note(mention)

    def note_import(self, node: ast.Import | ast.ImportFrom) -> None:
        named = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or "."]
        imports = self.module.import_nodes.get(node)
        if imports is not None and isinstance(node, ast.ImportFrom) and node.level:
            named = [imports[0].module] if imports else []
        for name in named:
            is_inlined = imports is not None and name != "train_gpt" and self.library.open(name) is not None
            if not is_inlined and not may_be_imported(name):
                raise Refusal(
                    f"{self.module.label} imports {name}, but a run's script may import only Python's own modules and "
                    f"{', '.join(LIBRARIES)}.\nImport the project's names and your own at the top of the file."
                )
        if imports is None:
            return
        paths = [one.submodule or one.path for one in imports] + named
        packages = (path.rsplit(".", cut)[0] for path in paths for cut in reversed(range(path.count(".") + 1)))
        helpers = (self.library.modules.get(name) for name in dict.fromkeys(packages))
        statement = [node, *self.around(node)][-2]
        position = self.text.span(statement)[0] if isinstance(statement, ast.stmt) else 0
        self.helpers.setdefault(position, []).extend(one for one in helpers if one and not one.is_ours)
        self.bindings[node] = list(self.bindings_of(imports, is_star=node.names[0].name == "*"))
        for _, own, source in self.bindings[node]:
            self.parts[-1].uses += [Use(symbol, 0, 0) for symbol in (own, source) if symbol]

    def bindings_of(self, imports: list[Import], is_star: bool) -> Iterator[Binding]:
        for one in imports:
            own, source = self.library.resolve(self.module, one.name), self.library.source_of(one)
            if one.module == "__future__" or not isinstance(own, Symbol) or not isinstance(source, Symbol):
                continue
            is_inlined, is_defined = self.library.open(one.module) is not None, one.name in self.module.defined
            is_used = self.module.reads_before_defining(one.name) if is_defined else one.name in self.library.mentioned
            if (is_used or not is_star) and not (is_inlined and own == source):
                yield Binding(one, own, source if is_inlined else None)

    def import_edit(self, node: ast.Import | ast.ImportFrom, names: Mapping[Symbol, str]) -> Edit | None:
        """An import of something that the script holds becomes a comment, and an assignment if one is needed."""
        bindings = self.bindings[node]
        is_plain = all(value is None and names[own] == imported.name for imported, own, value in bindings)
        if is_plain and len(bindings) == len(node.names) and node.names[0].name != "*":
            return None
        code = "; ".join(
            f"{names[own]} = {names[value]}" if value else imported.written_as(names[own])
            for imported, own, value in bindings
        )
        (start, end), (line_start, line_end) = self.text.span(node), self.text.lines(node.lineno - 1, last_line(node))
        if start != line_start or self.text.read(end, line_end).partition("#")[0].strip():
            return Edit(start, end, code or "pass")
        return Edit(start, end, f"{as_comment(self.text.read(start, end))}\n{code}".rstrip())

    def written(self, names: Mapping[Symbol, str], start: int, end: int) -> str:
        edits = [*self.edits, *self.renamings(self.parts[-1], names)]
        edits += filter(None, (self.import_edit(node, names) for node in self.bindings))
        return self.text.edited([edit for edit in edits if start <= edit.start < end], start, end)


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
        return f"{text}\n    pass" if re.fullmatch(r"(@.*\n)*class [^:]*:( +#.*)?", text) else text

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
