"""Read a training script without running it: its names, and the variables, options and modules that it reads."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from speedrun.errors import Refusal
from speedrun.logs.reading import SEED_LINE, read_runs, read_text, split_source

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
CONDITIONS = (ast.If, ast.IfExp, ast.Try, ast.BoolOp, ast.Match, *FUNCTIONS)
ENVIRONMENT = re.compile(r"(\w+\.)?environ")
VARIABLE_READER = re.compile(r"(\w+\.)?(getenv|environ\.(get|setdefault|pop))")
# In a capture of the console, the name of the log comes between the source and the separator.
TRAILING_LOG_NAME = re.compile(r"\n[\w./-]+\.txt\s*\Z")


class Variable(NamedTuple):
    """One place that reads a variable of the environment."""

    name: str
    default: ast.expr | None
    node: ast.expr


def called(node: ast.AST) -> str:
    """The dotted name that a call calls, with `?` for a part that is not a name. It is empty for other nodes."""
    if not isinstance(node, ast.Call):
        return ""
    return dotted(node.func)


def dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def keywords(call: ast.Call) -> dict[str, ast.expr]:
    return {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


def variable_key(node: ast.AST) -> tuple[ast.expr, ast.expr | None] | None:
    """The name and the default, if this node reads one variable of the environment."""
    match node:
        case ast.Call(args=[key, *rest]) if VARIABLE_READER.fullmatch(called(node)):
            return key, rest[0] if rest else keywords(node).get("default")
        case ast.Subscript(value=mapping, slice=key, ctx=ast.Load()) if ENVIRONMENT.fullmatch(dotted(mapping)):
            return key, None
        case ast.Compare(left=key, comparators=[mapping]) if ENVIRONMENT.fullmatch(dotted(mapping)):
            return key, None
    return None


def imported_names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name.partition(".")[0] for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return [node.module.partition(".")[0]]
    return []


def parse(text: str, name: object) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise Refusal(f"the source in {name} is not Python: {error}.") from None


class Script:
    """`helpers` are the texts of the modules beside it. Their names are taken to be the script's own."""

    def __init__(self, text: str, name: object, helpers: Iterable[str] = ()) -> None:
        self.text, self.name, self.tree = text, name, parse(text, name)
        self.own_statements = set(self.tree.body)
        self.tree.body[:0] = [node for helper in helpers for node in parse(helper, f"a module of {name}").body]
        self.nodes: list[ast.AST] = []  # in the order of the text
        self.parents: dict[ast.AST, ast.AST] = {}
        waiting: list[ast.AST] = [self.tree]
        while waiting:
            self.nodes.append(node := waiting.pop())
            children = list(ast.iter_child_nodes(node))
            self.parents |= dict.fromkeys(children, node)
            waiting += reversed(children)
        self.places = {node: place for place, node in enumerate(self.nodes)}
        self.all_calls = [(called(node), node) for node in self.nodes if isinstance(node, ast.Call)]
        self.functions = {node.name: node for node in self.nodes if isinstance(node, ast.FunctionDef)}

    def calls(self, pattern: str) -> list[ast.Call]:
        return [call for name, call in self.all_calls if re.fullmatch(pattern, name)]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def scope(self, node: ast.AST) -> ast.AST:
        return next((one for one in self.ancestors(node) if isinstance(one, FUNCTIONS)), self.tree)

    def always_runs(self, node: ast.AST) -> bool:
        return not any(isinstance(one, CONDITIONS) for one in self.ancestors(node))

    def may_run(self, node: ast.AST) -> bool:
        """False inside a plain function whose name is never used."""
        scope = self.scope(node)
        if not isinstance(scope, ast.FunctionDef) or self.parents[scope] is not self.tree or scope.decorator_list:
            return True
        return any(scope.name in (getattr(one, "id", None), getattr(one, "attr", None)) for one in self.nodes)

    def sets_variable(self, name: str) -> bool:
        stored = [node for node in self.nodes if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)]
        return any(ENVIRONMENT.fullmatch(dotted(node.value)) and self.literal(node.slice) == name for node in stored)

    def quote(self, node: ast.expr | ast.stmt) -> str:
        is_own = not self.own_statements.isdisjoint([node, *self.ancestors(node)])
        return f"line {node.lineno}{'' if is_own else ' of a module'}, `{ast.unparse(node).splitlines()[0][:100]}`"

    @cached_property
    def assignments(self) -> dict[tuple[ast.AST, str], list[ast.expr]]:
        """By scope and name. A loop's variable gets what it loops over, and an attribute is listed as `.name`."""
        found: dict[tuple[ast.AST, str], list[ast.expr]] = defaultdict(list)
        for node in self.nodes:
            match node:
                case ast.Assign(targets=targets, value=value):
                    pass
                case ast.AnnAssign(target=target, value=ast.expr() as value) | ast.For(target=target, iter=value):
                    targets = [target]
                case ast.AugAssign(target=target, value=value) | ast.NamedExpr(target=target, value=value):
                    targets = [target]
                case _:
                    continue
            for part in (part for target in targets for part in ast.walk(target)):
                if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store):
                    found[self.tree, f".{part.attr}"].append(value)
                elif isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    is_field = isinstance(self.parents[node], ast.ClassDef)
                    found[(self.tree, f".{part.id}") if is_field else (self.scope(node), part.id)].append(value)
        return dict(found)

    def passed_to(self, function: ast.AST, name: str) -> list[ast.expr] | None:
        """What the calls of a function give for one of its parameters. None if it has no such parameter."""
        if not isinstance(function, ast.FunctionDef):
            return None
        own = function.args
        positional = [one.arg for one in (*own.posonlyargs, *own.args) if one.arg not in ("self", "cls")]
        defaults: dict[str, ast.expr | None] = dict(zip(reversed(positional), reversed(own.defaults), strict=False))
        defaults |= {one.arg: default for one, default in zip(own.kwonlyargs, own.kw_defaults, strict=True)}
        if name not in positional and name not in defaults:
            return None
        calls = self.calls(rf"(.*\.)?{function.name}")
        given = [defaults | dict(zip(positional, call.args, strict=False)) | keywords(call) for call in calls]
        return [value for one in given if (value := one.get(name)) is not None]

    def bindings(self, use: ast.Name) -> list[ast.expr]:
        """The expressions whose value the name may hold at this place."""
        scope = self.scope(use)
        passed = self.passed_to(scope, use.id)
        if passed is None and (scope, use.id) not in self.assignments:
            scope = self.tree
        values = self.assignments.get((scope, use.id), [])
        if scope is self.scope(use):
            around = set(self.ancestors(use))
            values = [one for one in values if self.places[one] < self.places[use] and one not in around]
        for at in reversed(range(len(values))):
            statement = self.parents[values[at]]
            if self.parents[statement] is scope and not isinstance(statement, ast.AugAssign):
                return values[at:]  # it always runs, so it replaces those before it
        return [*(passed or []), *values]

    def origin(self, node: ast.expr) -> ast.expr | ast.stmt:
        """The statement that gives the first name in an expression its value, followed as far as it goes."""
        found: ast.expr | ast.stmt = node
        seen = {node}
        while values := [one for name in ast.walk(node) if isinstance(name, ast.Name) for one in self.bindings(name)]:
            if (node := values[0]) in seen:
                break
            seen.add(node)
            found = next(one for one in self.ancestors(node) if isinstance(one, ast.stmt))
            if isinstance(found, ast.For):
                break
        return found

    def literal(self, node: ast.expr) -> str | None:
        if isinstance(node, ast.Name) and len(values := self.bindings(node)) == 1:
            node = values[0]
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None

    @cached_property
    def variable_reads(self) -> dict[ast.AST, Variable | None]:
        """None stands for a read whose name is computed. A function such as `env_int(name, default)` is followed."""
        reads: dict[ast.AST, Variable | None] = {}
        for node in self.nodes:
            if isinstance(node, ast.expr) and (found := variable_key(node)):
                key, default = found
                places = [(node, key, default)]
                scope = self.scope(node)
                if isinstance(scope, ast.FunctionDef) and [one.arg for one in scope.args.args[:1]] == [dotted(key)]:
                    calls = [call for call in self.calls(scope.name) if call.args]
                    places = [(call, call.args[0], next(iter(call.args[1:]), None)) for call in calls]
                for place, key, default in places:
                    reads[place] = Variable(name, default, place) if (name := self.literal(key)) else None
        return reads

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """The first read of each."""
        found: dict[str, Variable] = {}
        for read in filter(None, self.variable_reads.values()):
            found.setdefault(read.name, read)
        return found

    @cached_property
    def options(self) -> dict[str, ast.Call]:
        """Each call of argparse's `add_argument`, by the attribute that it sets."""
        found = {}
        for call in self.calls(r".*\.add_argument"):
            flags = sorted(self.flags(call), key=lambda flag: not flag.startswith("--"))
            named = self.literal(keywords(call)["dest"]) if "dest" in keywords(call) else None
            found[named or (flags[0].lstrip("-").replace("-", "_") if flags else "")] = call
        return found

    def flags(self, call: ast.Call) -> list[str]:
        return [flag for node in call.args if (flag := self.literal(node))]

    def option_read(self, node: ast.AST) -> str | None:
        """`seed`, for `args.seed`."""
        if isinstance(node, ast.Attribute) and node.attr in self.options:
            waiting, seen = [node.value], set()
            while waiting:
                if re.search(r"parse_\w*args|get_args", called(owner := waiting.pop())):
                    return node.attr
                if isinstance(owner, ast.Name) and owner not in seen:
                    seen.add(owner)
                    waiting += self.bindings(owner)
                elif function := self.functions.get(called(owner)):
                    waiting += [one for one in ast.walk(function) if called(one).endswith("args")]  # type: ignore[misc]
        return None

    def reads_argv(self, node: ast.AST) -> bool:
        """Apart from the script's own name."""
        if dotted(node) not in ("sys.argv", "argv"):
            return False
        parent = self.parents[node]
        return not (isinstance(parent, ast.Subscript) and ast.unparse(parent.slice) == "0")

    @cached_property
    def own_settings(self) -> dict[str, ast.expr] | None:
        """In a script of this project, the settings that stand with the marked seed."""
        if not (mark := SEED_LINE.search(self.text)):
            return None
        line = self.text.count("\n", 0, mark.start()) + 1
        given = (keywords(call) for _, call in self.all_calls)
        return next((one for one in given if "seed" in one and one["seed"].lineno == line), None)

    @cached_property
    def length(self) -> ast.expr | None:
        """The number after the slash in its lines `step:125/3250`."""
        if self.own_settings and "steps" in self.own_settings:
            return self.own_settings["steps"]
        for node in self.nodes:
            match node:
                case ast.JoinedStr(
                    values=[ast.Constant(value="step:"), _, ast.Constant(value="/"), ast.FormattedValue() as total, *_]
                ):
                    return total.value
        return None


def read_script(path: Path) -> str:
    """The text of a script, or the source at the head of a log."""
    if not path.is_file():
        what = "is a folder. Give one of its logs" if path.is_dir() else "does not exist. Give a log or a script"
        raise Refusal(f"{path} {what}.")
    text = read_text(path)
    source = next(split_source(text), ("", ""))[0]
    if not source.strip() and path.suffix.lower() == ".py":
        return text.rstrip("\n") + "\n"
    if not re.search(r"(?m)^\s*(import|from) \w", source):
        raise Refusal(
            f"{path} is not a .py file, nor a log that starts with its source.\n"
            "Give the script, and name its logs with --published."
        )
    if source.lstrip().startswith("# file: "):
        raise Refusal(f"{path} starts with several modules, as logs of format 1 do, and not with one script.")
    return TRAILING_LOG_NAME.sub("", source).strip("\n") + "\n"


def is_training_script(path: Path) -> bool:
    """Or a log of one. A recipe file may hold a small training loop too, but it names its RECIPE."""
    if path.suffix.lower() != ".py":
        return bool(read_runs(path))
    if SEED_LINE.search(text := read_text(path)):
        return True
    try:
        script = Script(text, path)
    except Refusal:
        return bool(read_runs(path))
    if any(map(script.always_runs, script.calls(r"(.*\.)?init_process_group"))):
        return True
    if any("RECIPE" in (getattr(node, field, None) for field in ("id", "name", "asname")) for node in script.nodes):
        return False
    return bool(script.calls(r"(.*\.)?(init_process_group|backward)")) or ("step:" in text and "val_loss" in text)
