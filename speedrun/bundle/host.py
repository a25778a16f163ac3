"""Read the anatomy of upstream's baseline in a clone of modded-nanogpt. Nothing of it is run here."""

import ast
import re
from collections.abc import Callable, Iterator
from importlib.util import decode_source
from pathlib import Path
from typing import Any, TypeVar

from speedrun.bundle.modules import Imported, Module
from speedrun.bundle.syntax import last_line, mentions
from speedrun.errors import Refusal
from speedrun.logs.rules import BASELINE

Node = TypeVar("Node", bound=ast.AST)

BANNER = re.compile(r"(?m)^( *)#{20,}[ \t]*\n *# +(.*?) +#[ \t]*\n *#{20,}[ \t]*\n")
OPTIMIZER, SETUP, INIT, TRAINING = "Optimizer", "Setup", "Init & Optim Hyperparams", "Training and Validation"
SECTIONS = ["Dataloader", "Architecture", OPTIMIZER, SETUP, INIT, TRAINING]
GIVEN_BY_INIT = {"train_steps", "optimizers", "set_hparams"}


def is_call(node: ast.AST, function: str) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == function


class Host:
    """Lines are counted from 0. A section is given by its first line after the banner, and the next banner's first."""

    def __init__(self, clone: Path) -> None:
        self.clone, self.path = clone, clone / BASELINE
        if not self.path.is_file():
            raise Refusal(f"{clone} is not a clone of modded-nanogpt: it has no {BASELINE}.")
        try:
            self.source = decode_source(self.path.read_bytes()).rstrip() + "\n"
            self.module = Module("upstream", self.source)
        except (SyntaxError, ValueError) as error:
            raise self.changed(f"it is not Python ({error})") from None
        self.lines = [f"{line}\n" for line in self.source.split("\n")[:-1]]
        self.find_sections()
        self.find_loop()
        self.check_names()

    def changed(self, how: str) -> Refusal:
        return Refusal(
            f"{self.path} does not have the anatomy that this release knows: {how}.\n"
            "Restore that file with git if you have edited it. Otherwise check out an older commit of the clone."
        )

    def find_sections(self) -> None:
        banners = list(BANNER.finditer(self.source))
        if (titles := [banner[2] for banner in banners]) != SECTIONS:
            raise self.changed(f"its sections are {titles}, not {SECTIONS}")
        tops = [self.source.count("\n", 0, banner.start()) for banner in banners] + [len(self.lines)]
        self.sections = {title: (tops[at] + 3, tops[at + 1]) for at, title in enumerate(SECTIONS)}
        self.indent = banners[SECTIONS.index(INIT)][1]

    def nodes(self, section: str, kind: type[Node]) -> Iterator[Node]:
        lines = range(*self.sections[section])
        found = (node for node in ast.walk(self.module.tree) if isinstance(node, kind))
        return (node for node in found if getattr(node, "lineno", 0) - 1 in lines)

    def one(self, section: str, kind: type[Node], what: str, fits: Callable[[Node], object]) -> Node:
        if len(found := list(filter(fits, self.nodes(section, kind)))) != 1:
            raise self.changed(f"{section!r} should have one {what}, and has {len(found)}")
        return found[0]

    def find_loop(self) -> None:
        last = self.sections[TRAINING][0]
        self.one(SETUP, ast.For, "loop over the trials", lambda loop: loop.lineno < last < last_line(loop))
        self.new_model = self.one(SETUP, ast.Call, "call of GPT", lambda call: ast.unparse(call.func) == "GPT")
        self.to_eval, self.to_train, hparams, zero_grad = (
            self.one(TRAINING, ast.Expr, f"call of {name}", lambda node, name=name: is_call(node, name))  # type: ignore[misc]
            for name in ("model.eval", "model.train", "set_hparams", "model.zero_grad")
        )
        self.validation = self.one(
            TRAINING, ast.If, "`if` around the validation", lambda node: {self.to_eval, self.to_train} <= {*node.body}
        )
        loop = self.one(
            TRAINING, ast.For, "loop over the steps", lambda node: {self.validation, hparams} <= {*node.body}
        )
        if ast.unparse(loop.iter) != "range(train_steps + 1)":
            raise self.changed(f"its steps are {ast.unparse(loop.iter)}, not range(train_steps + 1)")
        self.step = ast.unparse(loop.target)
        sums = re.compile(r"dist\.all_reduce\(\w+\.grad(, (op=)?dist\.ReduceOp\.SUM)?\)")
        self.grad_sum = self.one(
            TRAINING, ast.Expr, "sum of the gradients", lambda node: sums.fullmatch(ast.unparse(node))
        )
        steps = self.one(
            TRAINING, ast.For, "loop over `optimizers`", lambda node: ast.unparse(node.iter) == "optimizers"
        )
        if list(map(ast.unparse, steps.body)) != [f"{ast.unparse(steps.target)}.step()"]:
            raise self.changed("its loop over `optimizers` does more than step them")
        # Whatever else touched a gradient would get this rank's share, and not the sum.
        between = [node for node in loop.body if self.grad_sum.lineno <= last_line(node) <= zero_grad.lineno]
        if between[1:] != [hparams, steps, zero_grad]:
            raise self.changed("the sum of the gradients is not followed by set_hparams, the step and zero_grad alone")
        self.grad_loop = between[0]
        if not isinstance(self.grad_loop, ast.For) or not all(
            node is self.grad_sum or isinstance(node, ast.Assert) for node in self.grad_loop.body
        ):
            raise self.changed("the loop that sums the gradients does more than that")

    def is_open(self, node: Any) -> bool:
        return any(node.lineno - 1 in range(*self.sections[title]) for title in (OPTIMIZER, INIT))

    def check_names(self) -> None:
        """The rest of the script may take nothing from the open sections but what ours give it too."""
        mentioned = list(mentions(self.module.tree))
        imports = {one for node, found in self.module.import_nodes.items() if not self.is_open(node) for one in found}
        self.imports = {Imported(one.path, one.name) for one in imports}
        self.names = {one.name for one in mentioned if not self.is_open(one.node)} | {one.name for one in imports}
        bound = [one for one in mentioned if not isinstance(getattr(one.node, "ctx", None), ast.Load)]
        kept = {one.name for one in bound if not self.is_open(one.node)} | {one.name for one in imports}
        if lost := self.names & (self.module.defined | self.module.imports.keys()) - kept - GIVEN_BY_INIT:
            raise self.changed(f"it uses `{min(lost)}` of an open section elsewhere")
        if lacking := {"model", "print0"} - kept:
            raise self.changed(f"it does not define `{min(lacking)}`")

    def number(self, node: ast.AST | None) -> int:
        """The value of a product of whole numbers and of the names of such products; otherwise 0."""
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.BinOp(op=ast.Mult()):
                return self.number(node.left) * self.number(node.right)
            case ast.Name():
                given = [one for one in ast.walk(self.module.tree) if isinstance(one, ast.Assign)]
                given = [one for one in given if ast.unparse(one.targets[0]) == node.id and one.lineno < node.lineno]
                return self.number(given[0].value) if len(given) == 1 and given[0] in self.module.tree.body else 0
        return 0

    def default_of(self, argument: str) -> int:
        """Of the one function that has this argument, if no call overrides it by name."""
        nodes = list(ast.walk(self.module.tree))
        values = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == argument] or [
            default
            for node in nodes
            if isinstance(node, ast.arguments)
            for name, default in zip(reversed(node.args), reversed(node.defaults), strict=False)
            if name.arg == argument
        ]
        return numbers.pop() if len(numbers := set(map(self.number, values))) == 1 else 0

    def sizes(self) -> dict[str, int]:
        """Under the names that our logs use. A size that the text does not show is 0."""
        given = {keyword.arg: self.number(keyword.value) for keyword in self.new_model.keywords}
        found = {name: given.get(name, 0) for name in ("vocab_size", "num_layers", "model_dim")}
        found |= {name: self.default_of(name) for name in ("head_dim", "seq_len")}
        batch, val_tokens, micro_batch = (
            self.number(ast.Name(name, lineno=len(self.lines))) for name in ("batch_size", "val_tokens", "mbs")
        )
        sequences = batch // found["seq_len"] if found["seq_len"] else 0
        return found | {"batch_sequences": sequences, "micro_batch": micro_batch, "val_tokens": val_tokens}

    def data_folder(self) -> Path | None:
        """Where it looks for shards, from the folder in which it is launched."""
        strings = (node.value for node in ast.walk(self.module.tree) if isinstance(node, ast.Constant))
        folders = {
            Path(text).parent for text in strings if isinstance(text, str) and re.fullmatch(r"\S+/\S+\.bin", text)
        }
        return folders.pop() if len(folders) == 1 else None
