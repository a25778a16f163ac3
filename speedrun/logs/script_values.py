"""What a script's expressions come to in one launch, and where they get their values. None of its code is run."""

import argparse
import ast
import operator
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple, NoReturn

from speedrun.errors import Refusal
from speedrun.logs.script import Script, called, dotted, keywords

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.USub: operator.neg,
    ast.Not: operator.not_, ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.In: lambda part, whole: part in whole, ast.NotIn: lambda part, whole: part not in whole,
}  # fmt: skip
PURE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": int, "float": float, "str": str, "bool": bool, "len": len, "min": min, "max": max,
    "Path": PurePosixPath, "pathlib.Path": PurePosixPath, "os.path.join": posixpath.join,
}  # fmt: skip
TEXT_METHODS = ("strip", "lower", "upper")
CHANCE = re.compile(
    r"(.*\.)?(time|time_ns|now|urandom|getpid|uuid[14]|initial_seed)|secrets\..*|random\.\w+|torch\.seed"
)


class Unknown(Exception):
    """Only a run could tell."""


class Input(NamedTuple):
    kind: Literal["variable", "option", "argv", "chance", "ranks"]
    name: str = ""


class ScriptsParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{self.prog} would not take these arguments: {message}.\n{self.format_usage().strip()}")


@dataclass(frozen=True)
class Launch:
    script: Script
    variables: Mapping[str, str] = field(default_factory=dict)
    arguments: Sequence[str] = ()
    ranks: int = 1

    @cached_property
    def parser(self) -> argparse.ArgumentParser:
        """One like the script's, which keeps each value as text."""
        parser = ScriptsParser(prog="the script", add_help=False, conflict_handler="resolve")
        for name, call in self.script.options.items():
            if not (flags := self.script.flags(call)):
                continue
            given, bare = keywords(call), Launch(self.script)
            shape: dict[str, Any] = {key: bare.known(given.get(key)) for key in ("action", "nargs", "required")}
            if "BooleanOptionalAction" in dotted(given.get("action", call)):
                shape["action"] = argparse.BooleanOptionalAction
            shape |= {"dest": name} if flags[0].startswith("-") else {}
            shape |= {"const": True} if "const" in given else {}
            parser.add_argument(*flags, default=argparse.SUPPRESS, **{key: one for key, one in shape.items() if one})
        return parser

    @cached_property
    def given_options(self) -> dict[str, Any]:
        return vars(self.parser.parse_known_args(self.arguments)[0])

    def known(self, node: ast.expr | None) -> Any:
        """The value, or None if only a run could tell."""
        try:
            return None if node is None else self.value(node)
        except (Unknown, Refusal, ArithmeticError, LookupError, TypeError, ValueError, RecursionError):
            return None

    def constant(self, name: str) -> Any:
        """The value of a global that is set once."""
        values = self.script.assignments.get((self.script.tree, name), [])
        return self.known(values[0]) if len(values) == 1 else None

    def value(self, node: ast.expr) -> Any:
        if read := self.script.variable_reads.get(node):
            return self.variable_value(node, read.name, read.default)
        if option := self.script.option_read(node):
            given = keywords(self.script.options[option])
            if option not in self.given_options and "default" not in given:
                raise Unknown
            text = self.given_options[option] if option in self.given_options else self.value(given["default"])
            return PURE_FUNCTIONS[dotted(given["type"])](text) if "type" in given and isinstance(text, str) else text
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name() if len(values := self.script.bindings(node)) == 1:
                statement = self.script.parents[values[0]]
                targets = getattr(statement, "targets", [])
                if not isinstance(statement, ast.For | ast.AugAssign) and all(dotted(one) != "?" for one in targets):
                    return self.value(values[0])
            case ast.Attribute() if dotted(node) == "sys.argv":
                return ["script.py", *self.arguments]
            case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.Set(elts=parts):
                return [self.value(part) for part in parts]
            case ast.Subscript(value=whole, slice=index):
                return self.value(whole)[self.value(index)]
            case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
                return OPERATORS[type(op)](self.value(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
                return OPERATORS[type(op)](self.value(left), self.value(right))
            case ast.Compare(left=left, ops=[test], comparators=[right]):
                return OPERATORS[type(test)](self.value(left), self.value(right))
            case ast.BoolOp(op=op, values=[*earlier, last]):
                for part in map(self.value, earlier):
                    if bool(part) == isinstance(op, ast.Or):
                        return part
                return self.value(last)
            case ast.IfExp(test=condition, body=body, orelse=other):
                return self.value(body if self.value(condition) else other)
            case ast.JoinedStr(values=parts):
                return "".join(map(self.value, parts))
            case ast.FormattedValue(value=inner, conversion=conversion, format_spec=spec):
                shown = repr(self.value(inner)) if conversion == ord("r") else self.value(inner)
                return format(shown, self.value(spec) if spec else "")
            case ast.Call() if called(node).endswith("get_world_size"):
                return self.ranks
            case ast.Call(func=ast.Attribute(value=owner, attr=method), args=[]) if method in TEXT_METHODS:
                return getattr(str, method)(self.value(owner))
            case ast.Call(args=given_arguments, keywords=[]) if called(node) in PURE_FUNCTIONS:
                return PURE_FUNCTIONS[called(node)](*map(self.value, given_arguments))
        raise Unknown

    def variable_value(self, node: ast.expr, name: str, default: ast.expr | None) -> Any:
        text = str(self.ranks) if name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE") else self.variables.get(name)
        if called(node) in self.script.functions or name in ("RANK", "LOCAL_RANK"):
            raise Unknown
        if isinstance(node, ast.Compare):
            return (text is None) == isinstance(node.ops[0], ast.NotIn)
        return self.value(default) if text is None and default else text

    def inputs(self, node: ast.AST) -> list[Input]:
        """All that may decide the value from outside, the nearest first. What is given hides its default."""
        return list(dict.fromkeys(self.walk_inputs(node, set())))

    def walk_inputs(self, node: ast.AST, seen: set[ast.AST]) -> Iterator[Input]:
        if node in seen:
            return
        seen.add(node)
        script, further = self.script, list(ast.iter_child_nodes(node))
        if read := script.variable_reads.get(node):
            yield Input("ranks") if read.name.endswith("WORLD_SIZE") else Input("variable", read.name)
            further = [read.default] if read.default and read.name not in self.variables else []
        elif option := script.option_read(node):
            yield Input("option", option)
            default = keywords(script.options[option]).get("default")
            further = [default] if default and option not in self.given_options else []
        elif script.reads_argv(node):
            yield Input("argv")
        elif isinstance(node, ast.Name):
            further = list(script.bindings(node))
        elif isinstance(node, ast.Attribute):
            further += script.assignments.get((script.tree, f".{node.attr}"), [])
        elif function := script.functions.get(called(node)):
            further += [one for one in ast.walk(function) if isinstance(one, ast.Return)]
        elif called(node).endswith("get_world_size"):
            yield Input("ranks")
        elif CHANCE.fullmatch(called(node)):
            yield Input("chance")
        for one in further:
            yield from self.walk_inputs(one, seen)
