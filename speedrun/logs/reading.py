"""The format of a log, and the reading of one file: its source, and the runs in it. The file is only ever data."""

import ast
import hashlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from speedrun.errors import Refusal
from speedrun.logs.rules import OTHER_MODEL, wrong_sizes

LOG_FORMAT, LOG_SEPARATOR = 2, "=" * 100
NOT_THE_BENCHMARK = "NOT THE BENCHMARK"
FORKED = "it is forked after step"  # among the reasons why a run is not the benchmark
RESUMED = "Resumed after step"
SCRIPT_DIFFERS = "its script differs from the one above"
OTHER_CODE = re.compile(rf"{RESUMED} (\d+) .*; {SCRIPT_DIFFERS}(?: \((release [\w.+-]+)\))?")

SEED_MARK = "# the only line that differs between the runs of a result"
SEED_LINE = re.compile(rf"    seed=\d+,  {SEED_MARK}")


def seed_line(seed: int) -> str:
    return f"    seed={seed},  {SEED_MARK}"


def with_seed(script: str, seed: int) -> str:
    return SEED_LINE.sub(seed_line(seed), script)


def fingerprint(script: str) -> str:
    """The same for scripts that differ only in the seed, or in the white space that editors change."""
    lines = "\n".join(line.rstrip() for line in script.strip().split("\n"))
    if SEED_MARK in lines:
        lines = with_seed(lines, 0)
    else:  # upstream's scripts mark no line
        lines = "\n".join(line for line in lines.split("\n") if "seed" not in line.lower())
    return hashlib.sha256(lines.encode()).hexdigest()


MOST_BYTES = 2**28

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
PREFIXED_SEPARATOR = re.compile(r"^((?:\[[\w .:-]{1,40}\]:? ?| *\d+: )*)={100}[ \t]*$", re.MULTILINE)
# Python's comments and strings, so as to skip them, and the two kinds of line that cannot be Python.
SOURCE_TOKEN = re.compile(
    r"""\#[^\n]*+
    | \"\"\"(?:[^"\\]++|\\.|"(?!""))*+\"\"\" | '''(?:[^'\\]++|\\.|'(?!''))*+'''
    | "(?:[^"\\\n]++|\\.)*+" | '(?:[^'\\\n]++|\\.)*+'
    | \n(?P<separator>={100}[ \t]*(?=\n|\Z))(?P<running>\s+Running\ )?
    | \n(?P<result>step:\d)""",
    re.VERBOSE | re.DOTALL,
)
OPENING_SEPARATOR = re.compile(r"\s*={100}[ \t]*(?=\n(?!Running ))")
NEXT_SOURCE = re.compile(r'\n(?=import \w|from [\w.]+ import |"""|# file: )')
VALIDATION = re.compile(r"step:\s*(\d{1,9})/(\d{1,9})\s")
LOSS = re.compile(r"\b((?:[a-z]+_)?val\w*loss\w*):\s*([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))(?![\w.])", re.I)
TRAIN_LOSS = re.compile(r"\btrain_loss:(\d+\.\d+)")
TIME = re.compile(r"train_time:\s*(\d+\.?\d*)(m?s)\b")
RUNNING = re.compile(r"Running (?:py)?torch\b", re.IGNORECASE)
HARDWARE = re.compile(r"Running.* on (?:device_name=)?(.+?)\s+with world_size[ =](\d{1,9})")
SETTING = re.compile(r"""(\w{1,60})=('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\S+)""")
SEED = re.compile(r"\bseed[=: ]\s*(\d{1,20})\b")


class Validation(NamedTuple):
    losses: dict[str, float]  # a loss that is not finite is held as inf
    seconds: float | None


@dataclass(eq=False)
class Run:
    path: Path
    fingerprint: str = ""  # of its source, if it has one
    header: list[str] = field(default_factory=list)
    planned: int | None = None
    validations: dict[int, Validation] = field(default_factory=dict)
    train_losses: dict[int, float] = field(default_factory=dict)  # each the mean since the validation before
    in_milliseconds: bool = False  # as on Track 1
    diverged: bool = False
    seed: int | None = None
    trial: int | None = None  # its place in a file that holds several
    revalidated: set[int] = field(default_factory=set)
    other_code: list[str] = field(default_factory=list)  # each resumption by other code than the log's script

    @property
    def name(self) -> str:
        return f"{self.path}" + (f" (trial {self.trial})" if self.trial else "")

    @property
    def last_step(self) -> int:
        return next(reversed(self.validations), 0)

    @property
    def settings(self) -> dict[str, object]:
        """What the header says of the run's settings."""
        return read_settings(tuple(line for line in self.header if re.search("Settings: |Sizes: |Using ", line)))

    @property
    def departure(self) -> str | None:
        """Why the run is not the benchmark: what its log says, or else what the settings in a log of ours show."""
        said = next((line.partition(": ")[2] for line in self.header if line.startswith(NOT_THE_BENCHMARK)), None)
        if said or "log_format" not in (settings := self.settings):
            return said
        wrong = wrong_sizes(settings) + [OTHER_MODEL] * (settings.get("benchmark_model") == "False")
        fixed = {"bf16": "True"} | ({} if settings["log_format"] == 1 else {"data": "FineWeb"})  # 1 names the folder
        wrong += [
            f"{key} is {settings.get(key)}, not {value}" for key, value in fixed.items() if settings.get(key) != value
        ]
        return f"{'; '.join(wrong)}." if wrong else None

    @property
    def is_forked(self) -> bool:
        return FORKED in (self.departure or "")

    @property
    def hardware(self) -> tuple[str, int] | None:
        return next(((found[1], int(found[2])) for line in self.header if (found := HARDWARE.search(line))), None)

    def loss_at(self, step: int, field: str) -> float | None:
        """A run that has diverged has an infinite loss from then on."""
        if step in self.validations:
            return self.validations[step].losses.get(field)
        return math.inf if self.diverged and self.last_step < step <= (self.planned or step) else None


@lru_cache(maxsize=16384)
def read_settings(lines: tuple[str, ...]) -> dict[str, object]:
    settings: dict[str, object] = {}
    for key, text in SETTING.findall("\n".join(lines)):
        try:
            settings[key] = int(text) if text.isdecimal() else ast.literal_eval(text) if text[0] in "'\"" else text
        except (ValueError, SyntaxError):
            settings[key] = text
    return settings


def read_text(path: Path) -> str:
    """Without colour codes or a launcher's prefix."""
    if path.stat().st_size > MOST_BYTES:
        raise Refusal(f"{path} is over {MOST_BYTES >> 20} MB, too large for a log. Move it, or name the logs.")
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    text = COLOUR.sub("", text).replace("\0", "")  # a crash can leave zeros in a file
    line_start = text.rfind("\n", 0, max(text.find("=" * 100), 0)) + 1
    if (found := PREFIXED_SEPARATOR.search(text, line_start)) and found[1]:
        text = f"\n{text}".replace(f"\n{found[1]}", "\n").replace(f"\n{found[1].rstrip()}\n", "\n\n")[1:]
    return text


def source_end(text: str, start: int) -> int:
    """At the first separator outside Python's strings that `Running` follows, or else the first before any result."""
    first = None
    for token in SOURCE_TOKEN.finditer(text, start):
        if token["running"]:
            return token.start()
        if token.lastgroup and first is None:
            first = token.start() if token["separator"] else start
    return start if first is None else first


def split_source(text: str) -> Iterator[tuple[str, str]]:
    """The source and the rest of each log in the text; there are several if logs were joined."""
    start = opening.end() if (opening := OPENING_SEPARATOR.match(text)) else 0
    while start < len(text):
        end = source_end(text, start)
        following = NEXT_SOURCE.search(text, end + 1) if end > start else None
        if following is None or source_end(text, following.start()) == following.start():
            yield text[start:end], text[end:]
            return
        yield text[start:end], text[end : following.start()]
        start = following.start()


def read_validation(line: str) -> tuple[int, int, Validation, bool] | None:
    if not ((counted := VALIDATION.search(line)) and (losses := LOSS.findall(line, counted.end()))):
        return None
    time = TIME.search(line)
    seconds = float(time[1]) / (1000 if time[2] == "ms" else 1) if time else None
    values = {name: value if math.isfinite(value := float(text)) else math.inf for name, text in losses}
    return int(counted[1]), int(counted[2]), Validation(values, seconds), bool(time and time[2] == "ms")


def read_results(path: Path, script: str, results: str) -> list[Run]:
    """A new run starts at a `Running` line, and wherever the step goes back."""
    runs, seed, previous_line = [run := Run(path, script)], None, ""
    is_timed, is_started = "train_time:" in results, bool(script)
    for line in results.split("\n"):
        repeats, previous_line = line == previous_line, line
        if "val" in line and (found := read_validation(line)):
            step, planned, validation, in_milliseconds = found
            if repeats or (is_timed and validation.seconds is None):  # with no time, the line was cut short
                continue
            is_again = step == run.last_step and planned == run.planned and len(run.validations) > 1
            if is_again and not any(other.validations.get(step) == validation for other in runs):
                if run.validations[step].losses.keys() & validation.losses.keys():
                    run.revalidated.add(step)
                run.validations[step].losses.update(validation.losses)
                continue
            if is_again and run.validations[step] == validation:
                continue
            if run.validations and (step <= run.last_step or planned != run.planned):
                runs.append(run := Run(path, script, run.header))
            if not run.validations:
                run.planned, run.in_milliseconds, run.seed = planned, in_milliseconds, seed
            run.validations[step] = validation
            if trained := TRAIN_LOSS.search(line):
                run.train_losses[step] = float(trained[1])
            run.diverged = min(validation.losses.values()) == math.inf
        elif "step:" in line:
            continue
        elif RESUMED in line:
            if found_code := OTHER_CODE.search(line):
                run.other_code.append(f"after step {found_code[1]} by {found_code[2] or 'another script'}")
        elif "Diverged: " in line and run.validations:
            run.diverged = True
        else:
            if RUNNING.search(line):
                if run.validations or any(RUNNING.search(earlier) for earlier in run.header if earlier != line):
                    runs.append(run := Run(path, script))
                is_started = True
            if "seed" in line and (said := SEED.search(line)):
                seed = int(said[1])
            if not run.validations and len(run.header) < 200:
                run.header.append(line[max(line.find(NOT_THE_BENCHMARK), 0) :][:2000])
    return runs if is_started or run.validations else []


def read_runs(path: Path) -> list[Run]:
    """Empty if the file is not a log. A log that ends before its first validation is a run too."""
    runs = []
    for source, results in split_source(read_text(path)):
        # Prose with a rule in it is not a run that crashed.
        is_log = VALIDATION.search(results) or RUNNING.search(results) or re.search(r"(?m)^import ", source)
        runs += read_results(path, source.strip() and fingerprint(source), results) if is_log else []
    return runs


def first_run_text(text: str) -> str:
    """A log up to the last validation of its first run, or all of it if it holds no other run."""
    source, results = next(split_source(text), ("", ""))
    lines, last_step, end = results.split("\n"), -1, 0
    for at, line in enumerate(lines):
        if "val" in line and (found := read_validation(line)):
            if found[0] < last_step:
                return text[: text.index(source)] + source + "\n".join(lines[:end]) + "\n"
            last_step, end = found[0], at + 1
    return text


def read_source(path: Path) -> str:
    source = next(split_source(read_text(path)), ("", ""))[0]
    if not source.strip():
        raise Refusal(f"{path} holds no source: a log starts with its script and then a line of 100 '='.")
    return source.strip("\n") + "\n"
