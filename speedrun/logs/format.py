"""What the writer and the reader of a log agree on."""

import hashlib
import re

LOG_FORMAT = 2
LOG_SEPARATOR = "=" * 100
NOT_THE_BENCHMARK = "NOT THE BENCHMARK"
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
